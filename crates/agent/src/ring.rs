//! The writing end of the ring.
//!
//! A writer waits for room only so long. It then marks the ring as stalled, and until the recorder
//! has read on nobody waits: messages that do not fit are counted and dropped, the least needed first.

use crate::sys::{self, Clock, NANOS_PER_MILLI};
use crate::{own_stack, shared};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use ptally_wire::{self as wire, Header, Kind, Message, Payload, Slot, state};

const PREFETCH_AHEAD: u64 = 8;
/// A wait is made of steps this long.
const STEP_MILLIS: u64 = 5;
/// The longest wait for a ledger, however lively the recorder.
const LEDGER_MILLIS: u64 = 10_000;

/// What [`Ring::send`] returns for a message that was dropped.
pub const DROPPED: u64 = 0;

/// Measures a wait. A step that takes far too long, as when the whole job is stopped and
/// continued, is not held against the recorder.
struct Wait {
    heartbeat: u32,
    /// In nanoseconds: all of it, and the part since the heartbeat last changed.
    total: u64,
    silence: u64,
}

impl Wait {
    fn new() -> Self {
        Self {
            heartbeat: 0,
            total: 0,
            silence: 0,
        }
    }

    /// Sleeps for a step while `word` holds `expected`.
    fn step(&mut self, header: &Header, word: &AtomicU32, expected: u32) {
        const STEP: u64 = STEP_MILLIS * NANOS_PER_MILLI;
        self.heartbeat = header.heartbeat.load(SeqCst);
        let start = sys::now(Clock::Monotonic);
        let is_whole = sys::wait(word, expected, STEP_MILLIS, header);
        let taken = match start.zip(sys::now(Clock::Monotonic)) {
            Some((start, end)) => end.saturating_sub(start).min(4 * STEP),
            None if is_whole => STEP,
            None => STEP / 8,
        };
        self.total += taken;
        let is_silent = header.heartbeat.load(SeqCst) == self.heartbeat;
        self.silence = if is_silent { self.silence + taken } else { 0 };
    }
}

/// Whether another step after `nanos` would be more than the user allows.
fn is_too_long(nanos: u64, header: &Header) -> bool {
    nanos / NANOS_PER_MILLI + STEP_MILLIS >= header.max_wait_millis.load(Relaxed).into()
}

/// The shared memory, mapped for the life of the process.
#[derive(Clone, Copy)]
pub struct Ring {
    pub header: &'static Header,
    /// Kept apart from the header, where a stray write could make it point outside the mapping.
    pub capacity: u64,
}

impl Ring {
    /// # Safety
    /// `address` must be a mapping that stays, with room for a header and `capacity` slots, a
    /// power of two.
    #[inline(always)]
    pub unsafe fn at(address: usize, capacity: u64) -> Self {
        // SAFETY: the header is all atomics, so any content is valid.
        let header = unsafe { &*(address as *const Header) };
        Self { header, capacity }
    }

    /// The ring, if there ever was one.
    pub fn mapped() -> Option<Self> {
        Some(Self {
            header: shared::header()?,
            capacity: shared::capacity(),
        })
    }

    #[inline(always)]
    fn slot(&self, position: u64) -> &Slot {
        let slots = (core::ptr::from_ref(self.header).expose_provenance() + wire::HEADER_BYTES)
            as *const Slot;
        // SAFETY: the index is below the capacity, and slots are all atomics.
        unsafe { &*slots.add((position & (self.capacity - 1)) as usize) }
    }

    /// Whether the recorder is still there to read.
    pub fn is_open(&self) -> bool {
        self.header.state.load(Relaxed) == state::RECORDING && !self.has_recorder_died()
    }

    pub fn has_recorder_died(&self) -> bool {
        self.header.recorder_lock.0[0].load(Relaxed) & wire::OWNER_DIED != 0
    }

    /// Whether a few more messages could make their writer wait.
    pub fn is_crowded(&self) -> bool {
        let tail = self.header.tail.0.load(Acquire);
        self.header.head.0.load(Relaxed).wrapping_sub(tail) >= self.capacity / 2
    }

    #[inline(always)]
    pub fn is_stalled(&self) -> bool {
        self.header.stalled.load(Relaxed) != 0
    }

    /// Whether a message of `kind` that takes `slots` would be dropped now.
    #[inline(always)]
    pub fn would_drop(&self, kind: Kind, slots: u64) -> bool {
        self.is_stalled() && {
            let kept_free = match kind {
                Kind::Allocate
                | Kind::CustomBlock
                | Kind::Map
                | Kind::Stack
                | Kind::Copied
                | Kind::Tick
                | Kind::Claim => self.capacity / 4,
                // Without these, what has been freed would pass for a leak.
                Kind::Free | Kind::CustomFree | Kind::Detach | Kind::Unmap => self.capacity / 16,
                _ => 0,
            };
            let tail = self.header.tail.0.load(Acquire);
            let backlog = self.header.head.0.load(Relaxed).wrapping_sub(tail);
            backlog.saturating_add(slots + kept_free) > self.capacity
        }
    }

    /// Counts a message as dropped. Returns [`DROPPED`], or `None` if the recorder is gone.
    pub fn count_dropped(&self) -> Option<u64> {
        self.header.dropped.fetch_add(1, Relaxed);
        self.is_open().then_some(DROPPED)
    }

    /// Writes a one-slot message. Returns its end or [`DROPPED`], or `None` if the recorder is gone.
    #[inline(always)]
    pub fn send(&self, message: Message) -> Option<u64> {
        if self.would_drop(message.kind(), 1) {
            return self.count_dropped();
        }
        let position = self.header.head.0.fetch_add(1, SeqCst);
        if self.is_routine(position) {
            self.slot(position).write(position, message);
            // The next atomic addition waits for this store, so its line should be here by then.
            crate::arch::prefetch_for_write(
                core::ptr::from_ref(self.slot(position + PREFETCH_AHEAD)).addr(),
            );
            return Some(position + 1);
        }
        let (kind, extra, [a, b, c]) = message.into_raw();
        Self::send_slowly(position, kind, extra, a, b, c)
    }

    /// All arguments are in registers, so that the caller needs no frame for them.
    #[cold]
    #[inline(never)]
    fn send_slowly(position: u64, kind: Kind, extra: u32, a: u64, b: u64, c: u64) -> Option<u64> {
        let message = Message::from_raw(kind, extra, [a, b, c]);
        own_stack::run(move || Self::mapped()?.send_at(position, message, None))
    }

    /// As [`Self::send`], for a message with a payload.
    pub fn send_with(&self, message: Message, payload: &Payload) -> Option<u64> {
        let slots = 1 + payload.words().div_ceil(3) as u64;
        if self.would_drop(message.kind(), slots) {
            return self.count_dropped();
        }
        let position = self.header.head.0.fetch_add(slots, SeqCst);
        self.send_at(position, message, Some(payload))
    }

    /// Whether `position` is neither close to the reader nor a point at which to wake it.
    #[inline(always)]
    fn is_routine(&self, position: u64) -> bool {
        let backlog = position.wrapping_sub(self.header.tail.0.load(Acquire));
        backlog < self.comfortable() && position & (self.wake_every() - 1) != 0
    }

    /// Past this backlog a writer waits once its message is written. It then holds no place,
    /// so stopping or killing it there holds nobody up.
    #[inline(always)]
    fn comfortable(&self) -> u64 {
        self.capacity - self.capacity / 4
    }

    #[inline(always)]
    fn wake_every(&self) -> u64 {
        self.capacity / 4
    }

    #[inline(never)]
    fn send_at(&self, position: u64, message: Message, payload: Option<&Payload>) -> Option<u64> {
        let words = payload.map_or(0, Payload::words);
        let end = position + 1 + words.div_ceil(3) as u64;
        let mut wait = Wait::new();
        if !self.wait_for_reader(end.saturating_sub(self.capacity), &mut wait) {
            self.header.abandoned.fetch_max(end, SeqCst);
            return self.count_dropped();
        }
        // The recorder has passed over the place, which may be another's by now.
        if self.header.tail.0.load(SeqCst) > position {
            return self.count_dropped();
        }
        let at = |index: usize| {
            payload
                .filter(|_| index < words)
                .map_or(0, |payload| payload.word(index))
        };
        for (next, first) in (position + 1..end).zip((0..).step_by(3)) {
            self.slot(next).write(
                next,
                Message::from_raw(Kind::More, 0, [at(first), at(first + 1), at(first + 2)]),
            );
        }
        self.slot(position).write(position, message);
        if (position.wrapping_sub(1) ^ (end - 1)) >= self.wake_every() {
            self.wake_recorder();
        }
        self.wait_for_reader(end.saturating_sub(self.comfortable()), &mut wait);
        self.is_open().then_some(end)
    }

    pub fn wake_recorder(&self) {
        let asleep = &self.header.asleep.0;
        if asleep.swap(0, SeqCst) != 0 {
            sys::futex_wake(asleep);
        }
    }

    /// Waits, for a bounded time, until the recorder has handled all before `position`.
    pub fn wait_until_read(&self, position: u64) {
        self.wait_for_reader(position, &mut Wait::new());
    }

    /// The same for work that takes the recorder long, and that it does once for each module.
    pub fn wait_for_work(&self, position: u64) {
        const WORK_MILLIS: u64 = 2000;
        let (header, mut wait) = (self.header, Wait::new());
        while header.tail.0.load(SeqCst) < position
            && wait.total < WORK_MILLIS * NANOS_PER_MILLI
            && self.is_open()
            && !self.is_stalled()
        {
            let heartbeat = header.heartbeat.load(SeqCst);
            header.waiting.store(1, SeqCst);
            self.wake_recorder();
            if header.tail.0.load(SeqCst) < position {
                wait.step(header, &header.heartbeat, heartbeat);
            }
        }
        self.wait_until_read(position);
    }

    /// Returns whether it has.
    fn wait_for_reader(&self, position: u64, wait: &mut Wait) -> bool {
        let header = self.header;
        let is_exact = header.interval.load(Relaxed) == 0;
        while header.tail.0.load(SeqCst) < position {
            let heartbeat = header.heartbeat.load(SeqCst);
            header.waiting.store(1, SeqCst);
            self.wake_recorder();
            if header.tail.0.load(SeqCst) >= position {
                break;
            }
            if self.is_stalled() || !self.is_open() {
                return false;
            }
            if is_too_long(if is_exact { wait.silence } else { wait.total }, header) {
                header.stalled.store(1, SeqCst);
                // A recorder that is not even alive is not worth a wait at exit either.
                if is_too_long(wait.silence, header) {
                    header.silent_beat.store(heartbeat.wrapping_add(1), SeqCst);
                }
                return false;
            }
            wait.step(header, &header.heartbeat, heartbeat);
        }
        true
    }

    /// Waits until the recorder answers `ticket`, for as long as it shows signs of life.
    pub fn wait_for_answer(&self, ticket: u32) {
        let (header, answer, mut wait) = (self.header, self.header.answer(ticket), Wait::new());
        let next_beat = || header.heartbeat.load(SeqCst).wrapping_add(1);
        self.wake_recorder();
        while self.is_open()
            && wait.total < LEDGER_MILLIS * NANOS_PER_MILLI
            && header.silent_beat.load(SeqCst) != next_beat()
        {
            let seen = answer.load(SeqCst);
            if seen == ticket {
                return;
            }
            if is_too_long(wait.silence, header) {
                return header.silent_beat.store(next_beat(), SeqCst);
            }
            wait.step(header, answer, seen);
        }
    }
}
