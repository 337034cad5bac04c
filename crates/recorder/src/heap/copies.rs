//! Finishes the stacks that agents have followed only as far as a JVM's generated code.

use super::Heap;
use super::image::Image;
use crate::model::Model;
use crate::resolver::StackResolver;
use crate::unwind::{Code, Memory, Start, Subject, Unwinder, Walk, saved_registers};
use ptally_os::Registers;
use ptally_process::Tid;
use ptally_store::CallsiteId;
use ptally_wire::{COPIED_BYTES, Copied, ReturnAddresses};
use rustc_hash::FxHashMap;
use std::ops::Range;

const WORDS: usize = COPIED_BYTES / 8;
const RECENT_STACKS: usize = 4096;

/// What all threads' copies are unwound with.
#[derive(Default)]
pub(super) struct Copies {
    unwinder: Unwinder,
    recent: FxHashMap<Walk, CallsiteId>,
}

/// What a thread has sent of its stack.
#[derive(Default)]
pub(super) struct StackCopy {
    /// By address, round and round. Empty until some are sent.
    words: Vec<u64>,
    /// The addresses that hold for the stack at hand.
    range: Range<u64>,
    /// The registers, if a sample has just interrupted generated code.
    interrupted: Option<Box<Registers>>,
    /// The last frame that was unwound and its stack, until any word changes. One call of a native
    /// method often takes several blocks.
    last: Option<([u64; 4], CallsiteId)>,
}

impl Memory for StackCopy {
    fn word(&mut self, address: u64) -> Option<u64> {
        (self.range.contains(&address) && address.is_multiple_of(8)).then_some(())?;
        self.words.get((address / 8) as usize % WORDS).copied()
    }
}

impl Heap {
    /// Handles [`ptally_wire::Event::Copied`].
    pub(super) fn take_copied(
        &mut self,
        thread: u32,
        part: Copied,
        words: ReturnAddresses,
        model: &mut Model,
    ) -> Option<()> {
        let thread = self.threads.get_mut(&thread)?;
        let (copy, mut words) = (&mut thread.copy, words.iter());
        match part {
            Copied::Words(address) => {
                if copy.words.is_empty() {
                    // Only the pages that are written to become resident.
                    copy.words = vec![0; WORDS];
                }
                for (index, word) in ((address / 8) as usize..).zip(words) {
                    copy.words[index % WORDS] = word;
                }
                copy.last = None;
            }
            Copied::Registers => {
                let words: Vec<_> = words.collect();
                let registers = saved_registers(|index| words.get(index as usize).copied());
                (copy.interrupted, copy.last) = (registers.map(Box::new), None);
            }
            Copied::Stack(handle) => {
                let image = self.images.get_mut(&thread.image)?;
                let first = [words.next()?, words.next()?, words.next()?, words.next()?];
                let mut leaf = match copy.last {
                    Some((last, stack)) if last == first => stack,
                    _ => self.copies.unwind(first, copy, image, self.now, model),
                };
                copy.last = Some((first, leaf));
                for pc in words {
                    if let Some(frame) = image.frame(pc, model) {
                        leaf = model.stacks.callsite(Some(leaf), frame);
                    }
                }
                thread.set_stack(handle as usize, Some(leaf));
            }
        }
        Some(())
    }
}

impl Copies {
    /// The stack of a frame in `copy`, which ends at `end` and was made before `time`.
    fn unwind(
        &mut self,
        [pc, sp, fp, end]: [u64; 4],
        copy: &mut StackCopy,
        image: &Image,
        time: u64,
        model: &mut Model,
    ) -> CallsiteId {
        copy.range = sp..end;
        // An agent takes one past an interrupted instruction for a return address.
        let is_this = |it: &Registers| (it.pc().wrapping_add(1), it.sp()) == (pc, sp);
        let (registers, start) = match copy.interrupted.take().map(|it| *it).filter(is_this) {
            Some(registers) => (registers, Start::Interrupted),
            None => {
                let mut registers = Registers::default();
                registers.set(Registers::PROGRAM_COUNTER, pc);
                registers.set(Registers::STACK_POINTER, sp);
                registers.set(Registers::FRAME_POINTER, fp);
                (registers, Start::InCall)
            }
        };
        let (row, space, runtimes) = model.processes.for_unwinding(image.upid);
        let code = Code {
            space,
            modules: &model.modules,
            time: image.modules_time(),
        };
        let subject = Subject {
            runtimes: &mut *runtimes,
            pid: row.pid,
            tid: Tid::default(),
            time,
            is_stopped: false,
        };
        let walk = (self.unwinder).unwind(&registers, start, copy, code, Some(subject));
        for note in runtimes.take_notes() {
            model.note(time, Some(image.upid), note);
        }
        if let Some(&known) = self.recent.get(walk) {
            return known;
        }
        if self.recent.len() == RECENT_STACKS {
            self.recent.clear();
        }
        let mut resolver = StackResolver {
            modules: &model.modules,
            name_generated: |address| image.declared.ranges.name_at(address),
        };
        let stack = model.stacks.intern(resolver.stack(walk.frames()));
        self.recent.insert(walk.clone(), stack);
        stack
    }
}
