//! What each event of the ring does to the heap source's state. Blocks have a loop of their own.

use super::Heap;
use super::image::{Image, Thread};
use super::mappings::{Content, Mapped};
use crate::cpu;
use crate::model::Model;
use crate::stacks::Frame;
use crate::unwind::End;
use ptally_os::linux::vitals;
use ptally_process::{Pid, Tid};
use ptally_store::PerfSample;
use ptally_wire::{Event, Message, Span};
use std::ops::Range;

/// The pages that a call covers if it is given `span`; none if it must fail.
fn pages(Span { address, bytes }: Span) -> Range<u64> {
    let page = vitals::page_size();
    let end = bytes
        .checked_next_multiple_of(page)
        .and_then(|bytes| address.checked_add(bytes));
    address
        ..end
            .filter(|&end| address.is_multiple_of(page) && end < 1 << 57)
            .unwrap_or(address)
}

impl Heap {
    /// Handles the message that was read last.
    #[inline(never)]
    pub(super) fn handle(&mut self, message: Message, model: &mut Model) {
        let payload = std::mem::take(&mut self.reader.payload);
        if let Some(event) = Event::decode(message, &payload) {
            self.apply(event, model);
        }
        self.reader.payload = payload;
    }

    fn thread_and_image(&mut self, thread: u32) -> Option<(&mut Thread, &mut Image)> {
        let thread = self.threads.get_mut(&thread)?;
        let image = self.images.get_mut(&thread.image)?;
        Some((thread, image))
    }

    /// Gives `None` for an event about an image that is unknown or not recorded.
    fn apply(&mut self, event: Event, model: &mut Model) -> Option<()> {
        match event {
            Event::Block(..) => unreachable!("`read_blocks` passes none on"),
            Event::Reattach { thread } => {
                let (thread, image) = self.thread_and_image(thread)?;
                let (address, block) = thread.detached.pop()?;
                image.blocks.insert(address, block?);
            }
            Event::Stack {
                thread,
                handle,
                kept,
                frames,
                is_truncated,
            } => {
                let (thread, image) = self.thread_and_image(thread)?;
                thread.define_stack(
                    handle as usize,
                    kept as usize,
                    frames,
                    is_truncated,
                    image,
                    model,
                );
            }
            Event::Source(frame) => {
                (self.images.get_mut(&frame.image)?).define_source(frame, model)
            }
            Event::Image(new) => self.begin_image(new, model),
            Event::Copied {
                thread,
                part,
                words,
            } => self.take_copied(thread, part, words, model)?,
            Event::Forking { image, fork } => self
                .images
                .get_mut(&image)?
                .expect_child(image, fork, self.now),
            Event::Thread {
                image,
                thread,
                tid,
                name,
            } => self.name_thread(image, thread, Tid(tid), name, model)?,
            Event::Module(module) => self.add_module(module, model)?,
            Event::Own { image, span } => {
                self.images.get_mut(&image)?.own_ranges.push(span.range())
            }
            Event::Offer {
                image,
                code,
                island,
                entries,
            } => self.take_offer(
                image,
                &super::placing::Offer {
                    code,
                    island,
                    entries,
                },
                model,
            )?,
            Event::Pause {
                image,
                ticket,
                reason,
            } => self.pause(image, ticket, reason),
            Event::Exit { image, peak_rss } => {
                // More than the address space can come only from a damaged ring.
                if (1..=super::blocks::LARGEST_BLOCK).contains(&peak_rss) {
                    let row = model.processes.row_mut(self.images.get(&image)?.upid);
                    if !row.is_earlier_peak(peak_rss) {
                        (row.peak_rss, row.peak_rss_final) = (row.peak_rss.max(peak_rss), true);
                    }
                }
                self.end_image(image, model)
            }
            Event::Unrecorded {
                image,
                pid,
                obstacle,
                path,
            } => self.expect_unrecorded(image, Pid(pid), obstacle, path, model),
            Event::NotStarted { pid } => self
                .unrecorded
                .retain(|unrecorded| unrecorded.pid != Pid(pid)),
            Event::Map {
                thread,
                stack,
                span,
                is_anonymous,
            } => {
                let (thread, image) = self.thread_and_image(thread)?;
                add_mapping(thread, image, stack, span, is_anonymous, model);
            }
            Event::Unmap { image, span } => {
                let image = self.images.get_mut(&image)?;
                image.mappings.remove(pages(span), model);
                image.forget_range(&pages(span));
            }
            Event::Remapping { thread, span } => {
                let (thread, image) = self.thread_and_image(thread)?;
                thread.remapping = image.mappings.remove(pages(span), model);
            }
            Event::Remapped {
                thread,
                stack,
                span,
                old_stays,
            } => {
                let (thread, image) = self.thread_and_image(thread)?;
                let old = std::mem::take(&mut thread.remapping);
                let anonymous = old.iter().all(|piece| piece.content != Content::File);
                if span.bytes == 0 || old_stays {
                    old.into_iter()
                        .for_each(|piece| image.mappings.insert(piece, model));
                }
                add_mapping(thread, image, stack, span, anonymous, model);
            }
            Event::Tick {
                thread,
                stack,
                leaf,
                time,
                periods,
            } => {
                let ts = if time == 0 { self.now } else { time };
                let (thread, image) = self.thread_and_image(thread)?;
                let sample = cpu_sample(thread, image, stack, leaf, ts, model);
                cpu::store_sample(model, image.upid, sample, periods);
            }
            Event::Declared(declaration) => self.declare(declaration, model)?,
            Event::Reporter { image, run, event } => self.follow_reporter(image, run, event)?,
            Event::Limited { image, limitation } => {
                self.note_limitation(image, limitation, model)?
            }
        }
        Some(())
    }
}

fn add_mapping(
    thread: &Thread,
    image: &mut Image,
    stack: u32,
    span: Span,
    anonymous: bool,
    model: &mut Model,
) {
    let mapped = Mapped {
        range: pages(span),
        place: thread.place(stack, image, model),
        content: match anonymous {
            true if stack == ptally_wire::ARENA => Content::Arena,
            true => Content::Anonymous,
            false => Content::File,
        },
        owner: thread.mapping_owner,
    };
    image.mappings.insert(mapped, model);
}

fn cpu_sample(
    thread: &Thread,
    image: &mut Image,
    stack: u32,
    leaf: u64,
    ts: u64,
    model: &mut Model,
) -> PerfSample {
    let mut callsite = thread.place(stack, image, model).callsite;
    if leaf != 0
        && let Some(leaf) = image.frame(leaf.wrapping_add(1), model)
    {
        callsite = model.stacks.callsite(Some(callsite), leaf);
    }
    let truncated = model.stacks.leaf_first(callsite).last() == Some(&Frame::Truncated);
    PerfSample {
        ts,
        utid: thread.utid,
        callsite,
        unwind_error: End::NoRule.error().filter(|_| truncated).map(str::to_owned),
        ..PerfSample::default()
    }
}
