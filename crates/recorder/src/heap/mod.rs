//! The heap source: reads the agents' ring and adds blocks and mappings up by call stack.

mod blocks;
mod image;
mod knowledge;
mod lifecycle;
mod link;
mod mappings;
mod owners;
mod reader;
mod reporters;
mod tally;

pub(crate) use knowledge::Knowledge;
use link::why_unseen;
pub use link::{Link, why_blocked};
pub use ptally_agent::wire::Obstacle;

use crate::cpu;
use crate::model::Model;
use crate::stacks::Frame;
use crate::unwind::End;
use blocks::Block;
use image::{Image, Thread};
use lifecycle::Unrecorded;
use mappings::Mapped;
use owners::Names;
use ptally_agent::wire::{Header, Kind, Message, state};
use ptally_os::linux::vitals;
use ptally_store::{PerfSample, Reason, Value, key};
use reader::Reader;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;
use tally::Peak;

/// How to record the heap.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Mean bytes between samples; 0 records every block.
    pub interval: u64,
    /// The ring's size, if not the usual.
    pub ring_bytes: Option<u64>,
    /// Whether allocators are asked to release their free pages as a process ends.
    pub purge: bool,
    /// Patterns, with `*`, for the names of the programs to record. With none, all are.
    pub programs: Vec<String>,
}

impl Options {
    /// For an agent that is there for its CPU timers alone: no allocation is ever sampled.
    pub fn nothing() -> Self {
        Self {
            interval: u64::MAX,
            ..Self::default()
        }
    }
}

/// A process that waits for its ledger.
pub(crate) struct Pause {
    pub upid: u32,
    pub reason: Reason,
    /// `None` if it is a reporter that holds the process.
    pub ticket: Option<u32>,
}

pub(crate) struct Heap {
    link: Link,
    options: Option<Options>,
    interval: u64,
    reader: Reader,
    /// By their ids on the wire.
    images: FxHashMap<u32, Box<Image>>,
    threads: FxHashMap<u32, Box<Thread>>,
    /// Images that are over, until the next snapshot has written them.
    retired: Vec<Image>,
    unrecorded: Vec<Unrecorded>,
    pauses: Vec<Pause>,
    names: Names,
    /// When programs are next asked for reports.
    next_report: u64,
    /// The heaps of all images together.
    tree: Peak,
    peaks_written: u64,
    /// When the messages at hand were read. They carry no time of their own.
    now: u64,
    abandoned: bool,
    /// The thread that last allocated, and most likely the next one too.
    busy_thread: u32,
}

/// The pages that a call covers if it is given `bytes` at `address`; none if it must fail.
fn pages(address: u64, bytes: u64) -> Range<u64> {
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
    pub fn new(link: Link, options: Option<Options>) -> Self {
        Self {
            reader: Reader::new(link.header(), link.slots()),
            interval: options.as_ref().map_or(0, |options| options.interval),
            link,
            options,
            images: FxHashMap::default(),
            threads: FxHashMap::default(),
            retired: Vec::new(),
            unrecorded: Vec::new(),
            pauses: Vec::new(),
            names: Names::default(),
            next_report: 0,
            tree: Peak::default(),
            peaks_written: 0,
            now: 0,
            abandoned: false,
            busy_thread: 0,
        }
    }

    pub fn header(&self) -> &'static Header {
        self.link.header()
    }

    /// Handles the messages that are there. Returns whether so many more have come that the
    /// caller should not sleep.
    pub fn drain(&mut self, model: &mut Model) -> bool {
        self.drain_to(self.reader.head(), false, model)
            && self.reader.head() - self.reader.tail() >= self.reader.stride()
    }

    /// Returns whether it got to `head`.
    fn drain_to(&mut self, head: u64, final_pass: bool, model: &mut Model) -> bool {
        loop {
            self.now = ptally_os::now();
            let end = head.min(self.reader.tail() + self.reader.stride());
            while self.reader.tail() < end && self.handle_some(end, model) {}
            let stuck =
                self.reader.tail() < end && !self.reader.give_up_hole(head, self.now, final_pass);
            self.reader.release();
            if stuck || self.reader.tail() >= head {
                return !stuck;
            }
        }
    }

    /// Handles a few messages before `end`. Returns false if it met an incomplete one.
    fn handle_some(&mut self, end: u64, model: &mut Model) -> bool {
        const AT_ONCE: u64 = 64;
        let end = end.min(self.reader.tail() + AT_ONCE);
        let thread = self
            .threads
            .get(&self.busy_thread)
            .filter(|_| self.interval == 0);
        if let Some(image) = thread.and_then(|thread| self.images.get(&thread.image)) {
            image.blocks.warm(self.reader.coming_addresses(end));
        }
        while let Some(message) = self.handle_run(end, model) {
            self.handle(message, model);
        }
        self.reader.tail() >= end
    }

    /// Handles the busy thread's allocations and its image's frees without looking either up
    /// again. Returns the first other message.
    #[inline(always)]
    fn handle_run(&mut self, end: u64, model: &mut Model) -> Option<Message> {
        let thread = self
            .threads
            .get_mut(&self.busy_thread)
            .filter(|_| self.interval == 0);
        let Some((image, thread)) =
            thread.and_then(|thread| Some((self.images.get_mut(&thread.image)?, thread)))
        else {
            return self.reader.next(end);
        };
        loop {
            let message = self.reader.next(end)?;
            let (address, sender) = (message.a, message.c as u32);
            if message.kind == Kind::Free && sender == thread.image {
                if let Some(block) = image.blocks.remove(&address) {
                    image.count_free(address, block, 0, &mut self.tree);
                }
            } else if message.kind == Kind::Allocate && sender == self.busy_thread {
                let site = thread.site(message.extra, image, &self.names, model);
                image.allocate(
                    address,
                    Block::of(message, site),
                    0,
                    &mut self.tree,
                    self.now,
                );
            } else {
                return Some(message);
            }
        }
    }

    /// Gives `None` for a message about an image that is unknown or not recorded.
    #[inline(always)]
    fn handle(&mut self, message: Message, model: &mut Model) -> Option<()> {
        match message.kind {
            Kind::Free => {
                let image = self.images.get_mut(&(message.c as u32))?;
                let block = image.blocks.remove(&message.a)?;
                image.count_free(message.a, block, self.interval, &mut self.tree);
            }
            Kind::Allocate | Kind::Reallocate => {
                self.busy_thread = message.c as u32;
                let thread = self.threads.get_mut(&(message.c as u32))?;
                let image = self.images.get_mut(&thread.image)?;
                if message.kind == Kind::Reallocate
                    && let Some((address, Some(old))) = thread.detached.pop()
                {
                    image.count_free(address, old, self.interval, &mut self.tree);
                }
                if message.a != 0 {
                    let block = Block::of(
                        message,
                        thread.site(message.extra, image, &self.names, model),
                    );
                    image.allocate(message.a, block, self.interval, &mut self.tree, self.now);
                }
            }
            _ => self.handle_rarer(message, model)?,
        }
        Some(())
    }

    #[inline(never)]
    fn handle_rarer(&mut self, message: Message, model: &mut Model) -> Option<()> {
        let Message { kind, a, b, c, .. } = message;
        match kind {
            Kind::Image => self.begin_image(message, model),
            Kind::Thread => self.name_thread(message, model)?,
            Kind::Module => self.add_module(message, model)?,
            Kind::Own => self.images.get_mut(&(c as u32))?.own_ranges.push(a..b),
            Kind::Pause => self.pause(message),
            Kind::Exit => self.end_image(c as u32, model),
            Kind::Unrecorded => self.expect_unrecorded(message, model),
            Kind::NotStarted => self
                .unrecorded
                .retain(|unrecorded| u64::from(unrecorded.pid) != a),
            Kind::Unmap => {
                let image = self.images.get_mut(&(c as u32))?;
                image.mappings.remove(pages(a, b), model);
                image.forget_range(&pages(a, b));
            }
            Kind::Detach => {
                let block = self.images.get_mut(&(c as u32))?.blocks.remove(&a);
                self.threads.get_mut(&(b as u32))?.detached.push((a, block));
            }
            Kind::Name
            | Kind::Scope
            | Kind::Range
            | Kind::CustomBlock
            | Kind::CustomFree
            | Kind::Reporter
            | Kind::Report
            | Kind::Claim
            | Kind::ReporterDone => self.handle_declaration(message, model)?,
            _ => self.handle_of_thread(message, model)?,
        }
        Some(())
    }

    fn handle_of_thread(&mut self, message: Message, model: &mut Model) -> Option<()> {
        let thread = self.threads.get_mut(&(message.c as u32))?;
        let image = self.images.get_mut(&thread.image)?;
        let flag = message.c >> 32 != 0;
        match message.kind {
            Kind::Stack => thread.define_stack(message, &self.reader.payload, image, model),
            Kind::Tick => {
                let mut callsite = thread.place(message.extra, image, model).callsite;
                if let Some(leaf) = (message.a != 0)
                    .then(|| image.frame(message.a.wrapping_add(1), model))
                    .flatten()
                {
                    callsite = model.stacks.callsite(Some(callsite), leaf);
                }
                let truncated = model.stacks.leaf_first(callsite).last() == Some(&Frame::Truncated);
                let sample = PerfSample {
                    ts: message.b,
                    utid: thread.utid,
                    callsite: callsite.0,
                    unwind_error: End::NoRule.error().filter(|_| truncated).map(str::to_owned),
                    ..PerfSample::default()
                };
                cpu::store_sample(model, image.upid, sample, (message.c >> 32) as u32);
            }
            Kind::Reattach => {
                let (address, block) = thread.detached.pop()?;
                image.blocks.insert(address, block?);
            }
            Kind::Map => {
                let place = thread.place(message.extra, image, model);
                image.mappings.insert(
                    Mapped {
                        range: pages(message.a, message.b),
                        place,
                        anonymous: flag,
                        owner: thread.mapping_owner,
                    },
                    model,
                );
            }
            Kind::Remapping => {
                thread.remapping = image.mappings.remove(pages(message.a, message.b), model)
            }
            Kind::Remapped => {
                let old = std::mem::take(&mut thread.remapping);
                let (place, anonymous) = (
                    thread.place(message.extra, image, model),
                    old.iter().all(|piece| piece.anonymous),
                );
                if message.b == 0 || flag {
                    old.into_iter()
                        .for_each(|piece| image.mappings.insert(piece, model));
                }
                image.mappings.insert(
                    Mapped {
                        range: pages(message.a, message.b),
                        place,
                        anonymous,
                        owner: thread.mapping_owner,
                    },
                    model,
                );
            }
            _ => {}
        }
        Some(())
    }

    pub fn take_pauses(&mut self) -> Vec<Pause> {
        std::mem::take(&mut self.pauses)
    }

    fn image_of(&self, upid: u32) -> Option<&Image> {
        self.images
            .values()
            .map(Box::as_ref)
            .find(|image| image.upid == upid)
    }

    /// Whether the image has said that it is exiting.
    pub fn is_leaving(&self, upid: u32) -> bool {
        self.image_of(upid)
            .is_some_and(|image| image.tally.has_ended())
    }

    pub fn knowledge(&mut self, upid: u32, reason: Reason, model: &Model) -> Option<Knowledge> {
        self.options.as_ref()?;
        let image = self.images.values_mut().find(|image| image.upid == upid)?;
        let declared = owners::declared(image, &self.names, self.interval, reason);
        Some(Knowledge::of(image, declared, self.interval, model))
    }

    /// Opens a snapshot and writes the heap's changes to it. If the heap peaked since the last
    /// one, a snapshot of that moment comes first. Returns the time of the snapshot.
    pub fn snapshot(&mut self, model: &mut Model, now: u64) -> u64 {
        let peaked = std::mem::replace(&mut self.peaks_written, self.tree.count) != self.tree.count;
        let peak_ts = peaked.then(|| model.open_snapshot(self.tree.ts));
        let ts = model.open_snapshot(now);
        model
            .batch
            .metadata
            .extend(peak_ts.map(|peak_ts| (key::HEAP_PEAK, Value::Number(peak_ts))));
        for image in self
            .images
            .values_mut()
            .map(Box::as_mut)
            .chain(&mut self.retired)
        {
            image.blocks.shrink();
            image
                .tally
                .flush(&self.tree, peak_ts.unwrap_or(ts), ts, &mut model.batch);
            if image.tally.peak.size as u64 != model.processes.get(image.upid).row.heap_peak {
                let row = model.processes.row_mut(image.upid);
                (row.heap_peak, row.heap_peak_ts) =
                    (image.tally.peak.size as u64, Some(image.tally.peak.ts));
            }
        }
        for image in self.retired.drain(..) {
            model.batch.process_peaks.extend(image.tally.at_own_peak());
        }
        if self.options.is_some() {
            let counts = [
                (key::HEAP_EVENTS, self.reader.received),
                (key::HEAP_DROPPED, self.dropped()),
            ];
            model
                .batch
                .metadata
                .extend(counts.map(|(key, count)| (key, Value::Number(count))));
        }
        ts
    }

    fn dropped(&self) -> u64 {
        self.reader.lost + u64::from(self.header().dropped.load(Relaxed))
    }

    /// Switches the agents off and reads what they had sent.
    pub fn close(&mut self, model: &mut Model) {
        /// Time for a thread that still runs to fill the place it has taken.
        const GRACE: Duration = Duration::from_millis(20);
        self.notice_abandonment(model);
        let head = self.reader.head();
        self.header().state.store(state::CLOSED, SeqCst);
        if !self.drain_to(head, false, model) {
            std::thread::sleep(GRACE);
            self.drain_to(head, true, model);
        }
        self.retire_all(model);
        if self.dropped() > 0 {
            let text = format!(
                "{} heap events were lost: a process was killed or stopped while it wrote one, ran out of memory, or overwrote ptally's buffer",
                self.dropped()
            );
            model.note(self.now, None, text);
        }
    }

    /// Keeps the agent's files for a moment if a program is about to load them.
    pub fn see_launches_out(&self) {
        for _ in 0..250 {
            if self.header().launching.load(SeqCst) == 0 {
                break;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}
