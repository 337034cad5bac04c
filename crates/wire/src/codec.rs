//! Each event's place in the words of a [`Message`], in both directions.

use crate::payload::{self, Payload, Word};
use crate::{
    Allocation, BlockEvent, Copied, Declaration, Event, Kind, Limitation, LoadedModule, Message,
    NewImage, Obstacle, PauseReason, ReporterEvent, ReturnAddresses, Sender, Source, SourceFrame,
    Span, pair,
};

#[inline(always)]
fn halves(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

impl BlockEvent {
    /// The message for the ring. `sender` is the image of a free, and the thread of any other.
    #[inline(always)]
    pub fn encode(self, sender: Sender) -> Message {
        let (Sender::Image(id) | Sender::Thread(id)) = sender;
        let allocation = |kind, new: Allocation| {
            Message::from_raw(
                kind,
                new.stack,
                [new.address, new.size, pair(id, new.added)],
            )
        };
        match self {
            Self::Allocate(new) => allocation(Kind::Allocate, new),
            Self::Reallocate(new) => allocation(Kind::Reallocate, new),
            Self::Free(address) => Message::from_raw(Kind::Free, 0, [address, 0, id.into()]),
            Self::Detach(address) => Message::from_raw(Kind::Detach, 0, [address, 0, id.into()]),
        }
    }

    /// What `message` says, if it is about a block.
    #[inline(always)]
    pub fn decode(message: Message) -> Option<(Sender, Self)> {
        let (kind, stack, [address, size, c]) = message.into_raw();
        let (id, added) = halves(c);
        let new = Allocation {
            address,
            size,
            stack,
            added,
        };
        Some(match kind {
            Kind::Allocate => (Sender::Thread(id), Self::Allocate(new)),
            Kind::Reallocate => (Sender::Thread(id), Self::Reallocate(new)),
            Kind::Free => (Sender::Image(id), Self::Free(address)),
            Kind::Detach => (Sender::Thread(id), Self::Detach(address)),
            _ => return None,
        })
    }
}

impl<'a> Event<'a> {
    /// The first slot, and what follows it.
    #[inline(always)]
    #[rustfmt::skip]
    pub fn encode(self) -> (Message, Option<Payload<'a>>) {
        use {Declaration as D, Kind as K, ReporterEvent as R};
        let texts = |numbers, texts| Some(Payload::texts(numbers, texts));
        let text = |text| texts([0; 2], [text, &[], &[]]);
        let at = |span: Span, low, high| [span.address, span.bytes, pair(low, high)];
        let (kind, extra, words, payload) = match self {
            Self::Block(sender, event) => return (event.encode(sender), None),
            Self::Reattach { thread } => (K::Reattach, 0, [0, 0, thread.into()], None),
            Self::Stack { thread, handle, kept, frames, is_truncated } => {
                let words = [handle.into(), kept.into(), pair(thread, is_truncated.into())];
                (K::Stack, 0, words, Some(Payload::frames(frames)))
            }
            Self::Copied { thread, part, words } => {
                let (which, value) = match part {
                    Copied::Words(address) => (0, address),
                    Copied::Registers => (1, 0),
                    Copied::Stack(handle) => (2, handle.into()),
                };
                (K::Copied, 0, [which, value, thread.into()], Some(Payload::frames(words)))
            }
            Self::Image(new) => {
                let (pids, origin) = (pair(new.pid, new.parent_pid), pair(new.forked_from, new.fork));
                let image = pair(new.image, new.has_built_in_allocator.into());
                (K::Image, 0, [pids, origin, image], texts([new.time, 0], [new.arguments, &[], &[]]))
            }
            Self::Forking { image, fork } => (K::Forking, 0, [0, 0, pair(image, fork)], None),
            Self::Thread { image, thread, tid, name } =>
                (K::Thread, 0, [tid.into(), image.into(), thread.into()], text(name)),
            Self::Module(LoadedModule { image, code, bias, time, build_id, path: [start, end] }) =>
                (K::Module, 0, at(code, image, 0), texts([bias, time], [build_id, start, end])),
            Self::Own { image, span } => (K::Own, 0, at(span, image, 0), None),
            Self::Offer { image, code, island, entries } =>
                (K::Offer, 0, [code, island, pair(image, entries)], None),
            Self::Pause { image, ticket, reason } =>
                (K::Pause, 0, [ticket.into(), reason as u64, image.into()], None),
            Self::Exit { image, peak_rss } => (K::Exit, 0, [peak_rss, 0, image.into()], None),
            Self::Unrecorded { image, pid, obstacle, path } =>
                (K::Unrecorded, 0, [pid.into(), obstacle as u64, image.into()], text(path)),
            Self::NotStarted { pid } => (K::NotStarted, 0, [pid.into(), 0, 0], None),
            Self::Map { thread, stack, span, is_anonymous } =>
                (K::Map, stack, at(span, thread, is_anonymous.into()), None),
            Self::Unmap { image, span } => (K::Unmap, 0, at(span, image, 0), None),
            Self::Remapping { thread, span } => (K::Remapping, 0, at(span, thread, 0), None),
            Self::Remapped { thread, stack, span, old_stays } =>
                (K::Remapped, stack, at(span, thread, old_stays.into()), None),
            Self::Tick { thread, stack, leaf, time, periods } =>
                (K::Tick, stack, [leaf, time, pair(thread, periods)], None),
            Self::Declared(D::Name { id, text: name }) => (K::Name, 0, [id, 0, 0], text(name)),
            Self::Declared(D::Scope { thread, owner }) => (K::Scope, 0, [owner, 0, thread.into()], None),
            Self::Declared(D::Range { image, span, owner, label }) =>
                (K::Range, 0, at(span, image, 0), texts([owner, 0], [label, &[], &[]])),
            Self::Declared(D::Allocate { thread, heap, block, stack }) =>
                (K::CustomBlock, stack, at(block, thread, heap), None),
            Self::Declared(D::Free { image, heap, span }) => (K::CustomFree, 0, at(span, image, heap), None),
            Self::Reporter { image, run, event } => match event {
                R::Start { name, handle } => (K::Reporter, 0, [name, handle, pair(image, run)], None),
                R::Report { path, description, kind, amount, claimed } =>
                    (K::Report, 0, [amount, kind, pair(image, run)], texts([claimed, 0], [path, description, &[]])),
                R::Claim(block) => (K::Claim, 0, at(block, image, run), None),
                R::End { has_hung } => (K::ReporterDone, 0, [has_hung.into(), 0, pair(image, run)], None),
            },
            Self::Limited { image, limitation } => (K::Limited, 0, [limitation as u64, 0, image.into()], None),
            Self::Source(SourceFrame { image, id, function, file, source }) =>
                (K::Source, 0, [id, source.to_word(), image.into()], texts([0; 2], [function, file, &[]])),
        };
        let extra = payload.map_or(extra, |payload| payload.words() as u32);
        (Message::from_raw(kind, extra, words), payload)
    }

    /// What `message` and its `payload` say, unless that is nonsense.
    #[inline]
    #[rustfmt::skip]
    pub fn decode(message: Message, payload: &'a [Word]) -> Option<Self> {
        use {Declaration as D, Kind as K, ReporterEvent as R};
        let (kind, stack, [a, b, c]) = message.into_raw();
        let (span, (id, high)) = (Span { address: a, bytes: b }, halves(c));
        let (image, thread, flag) = (id, id, high != 0);
        let text = || payload::texts(payload).map(|(_, [text, ..])| text);
        let reporter = |event| Self::Reporter { image, run: high, event };
        Some(match kind {
            K::More => return None,
            K::Allocate | K::Free | K::Detach | K::Reallocate => {
                let (sender, event) = BlockEvent::decode(message)?;
                Self::Block(sender, event)
            }
            K::Reattach => Self::Reattach { thread },
            K::Copied => {
                let part = *[Copied::Words(b), Copied::Registers, Copied::Stack(b as u32)].get(a as usize)?;
                Self::Copied { thread, part, words: ReturnAddresses::Words(payload) }
            }
            K::Stack => {
                let frames = ReturnAddresses::Words(payload);
                Self::Stack { thread, handle: a as u32, kept: b as u32, frames, is_truncated: flag }
            }
            K::Image => {
                let ((pid, parent_pid), (forked_from, fork)) = (halves(a), halves(b));
                let ([time, _], [arguments, ..]) = payload::texts(payload)?;
                Self::Image(NewImage { image, pid, parent_pid, forked_from, fork, has_built_in_allocator: flag, time, arguments })
            }
            K::Forking => Self::Forking { image, fork: high },
            K::Thread => Self::Thread { image: b as u32, thread, tid: a as u32, name: text()? },
            K::Module => {
                let ([bias, time], [build_id, start, end]) = payload::texts(payload)?;
                Self::Module(LoadedModule { image, code: span, bias, time, build_id, path: [start, end] })
            }
            K::Own => Self::Own { image, span },
            K::Offer => Self::Offer { image, code: a, island: b, entries: high },
            K::Pause => Self::Pause { image, ticket: a as u32, reason: PauseReason::from_number(b)? },
            K::Exit => Self::Exit { image, peak_rss: a },
            K::Unrecorded =>
                Self::Unrecorded { image, pid: a as u32, obstacle: Obstacle::from_number(b)?, path: text()? },
            K::NotStarted => Self::NotStarted { pid: a as u32 },
            K::Map => Self::Map { thread, stack, span, is_anonymous: flag },
            K::Unmap => Self::Unmap { image, span },
            K::Remapping => Self::Remapping { thread, span },
            K::Remapped => Self::Remapped { thread, stack, span, old_stays: flag },
            K::Tick => Self::Tick { thread, stack, leaf: a, time: b, periods: high },
            K::Name => Self::Declared(D::Name { id: a, text: text()? }),
            K::Scope => Self::Declared(D::Scope { thread, owner: a }),
            K::Range => {
                let ([owner, _], [label, ..]) = payload::texts(payload)?;
                Self::Declared(D::Range { image, span, owner, label })
            }
            K::CustomBlock => Self::Declared(D::Allocate { thread, heap: high, block: span, stack }),
            K::CustomFree => Self::Declared(D::Free { image, heap: high, span }),
            K::Reporter => reporter(R::Start { name: a, handle: b }),
            K::Report => {
                let ([claimed, _], [path, description, _]) = payload::texts(payload)?;
                reporter(R::Report { path, description, kind: b, amount: a, claimed })
            }
            K::Claim => reporter(R::Claim(span)),
            K::ReporterDone => reporter(R::End { has_hung: a != 0 }),
            K::Limited => Self::Limited { image, limitation: Limitation::from_number(a)? },
            K::Source => {
                let (_, [function, file, _]) = payload::texts(payload)?;
                Self::Source(SourceFrame { image, id: a, function, file, source: Source::from_word(b)? })
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MAX_PAYLOAD_WORDS, NO_STACK, Slot};

    /// `event` as the recorder gets it.
    fn send(event: Event) -> (Message, Vec<Word>) {
        let ((message, payload), slot) = (event.encode(), Slot::default());
        slot.write(7, message);
        let message = slot.read(7).unwrap();
        assert_eq!(
            message.payload_words(),
            payload.map(|payload| payload.words())
        );
        let word = |index| payload.unwrap().word(index).to_le_bytes();
        (
            message,
            (0..message.payload_words().unwrap_or(0))
                .map(word)
                .collect(),
        )
    }

    #[test]
    fn every_kind_of_event_survives_the_ring() {
        use {Declaration as D, ReporterEvent as R};
        // No two are equal, and each fills its type.
        let [image, thread, pid, one, two, three] = [1, 2, 3, 4, 5, 6].map(|n| u32::MAX - n);
        let [address, bytes, first, second, third] = [7, 8, 9, 10, 11].map(|n| u64::MAX - n);
        let (stack, span, text) = (NO_STACK - 1, Span { address, bytes }, &b"nine\0byte"[..]);
        let new = Allocation {
            address,
            size: bytes,
            stack,
            added: one,
        };
        let frames = ReturnAddresses::Indexed(4, &|index| first - index as u64);
        let reporter = |event| Event::Reporter {
            image,
            run: one,
            event,
        };
        #[rustfmt::skip]
        let events = [
            Event::Block(Sender::Thread(thread), BlockEvent::Allocate(new)),
            Event::Block(Sender::Image(image), BlockEvent::Free(address)),
            Event::Block(Sender::Thread(thread), BlockEvent::Detach(address)),
            Event::Block(Sender::Thread(thread), BlockEvent::Reallocate(new)),
            Event::Reattach { thread },
            Event::Stack { thread, handle: one, kept: two, frames, is_truncated: true },
            Event::Copied { thread, part: Copied::Stack(one), words: frames },
            Event::Image(NewImage {
                image, pid, parent_pid: one, forked_from: two, fork: three, has_built_in_allocator: true, time: first, arguments: text,
            }),
            Event::Forking { image, fork: one },
            Event::Thread { image, thread, tid: pid, name: text },
            Event::Module(LoadedModule { image, code: span, bias: first, time: second, build_id: &[0, 1, 0], path: [b"/lib/", text] }),
            Event::Own { image, span },
            Event::Offer { image, code: first, island: second, entries: one },
            Event::Pause { image, ticket: one, reason: PauseReason::Report },
            Event::Exit { image, peak_rss: first },
            Event::Unrecorded { image, pid, obstacle: Obstacle::Sandboxed, path: text },
            Event::NotStarted { pid },
            Event::Map { thread, stack, span, is_anonymous: true },
            Event::Unmap { image, span },
            Event::Remapping { thread, span },
            Event::Remapped { thread, stack, span, old_stays: true },
            Event::Tick { thread, stack, leaf: first, time: second, periods: one },
            Event::Declared(D::Name { id: first, text }),
            Event::Declared(D::Scope { thread, owner: first }),
            Event::Declared(D::Range { image, span, owner: first, label: b"" }),
            Event::Declared(D::Allocate { thread, heap: one, block: span, stack }),
            Event::Declared(D::Free { image, heap: one, span }),
            reporter(R::Start { name: first, handle: second }),
            reporter(R::Report { path: text, description: b"why", kind: first, amount: second, claimed: third }),
            reporter(R::Claim(span)),
            reporter(R::End { has_hung: true }),
            Event::Limited { image, limitation: Limitation::NoRoomForTimer },
            Event::Source(SourceFrame {
                image, id: first, function: b"f", file: text,
                source: Source { language: crate::Language::JavaScript, line: one, is_built_in: false, is_compiled: true },
            }),
        ];
        let kinds = events.map(|event| {
            let (message, payload) = send(event);
            assert_eq!(Event::decode(message, &payload), Some(event));
            message.kind()
        });
        assert_eq!(
            kinds[..],
            (1..).map_while(Kind::from_number).collect::<Vec<_>>()
        );
    }

    #[test]
    fn a_text_that_is_too_long_keeps_its_start() {
        let name = |text| Event::Declared(Declaration::Name { id: 1, text });
        let text: Vec<_> = (0..70_000).map(|at| (at % 251) as u8).collect();
        let (message, payload) = send(name(&text));
        let start = &text[..(MAX_PAYLOAD_WORDS - 3) * 8];
        assert_eq!(Event::decode(message, &payload), Some(name(start)));
    }
}
