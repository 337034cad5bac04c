//! Walks the frames of one thread, from the newest.

use super::layout::{Frames, Python, number};
use crate::Memory;

/// A frame: what runs, and how far it has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Call {
    /// The address of its code object.
    pub code: u64,
    /// The offset of its instruction, in bytes. It is negative before the first.
    pub offset: i32,
}

/// What a walk finds next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The caller of the call before.
    Call(Call),
    /// One native frame runs the calls since the last such step. This is an address within that
    /// frame, where the release keeps one.
    Entry(Option<u64>),
    /// The rest of the list cannot be read. No step follows.
    Lost,
}

/// The steps of one thread. Only a damaged list has no end, but callers must allow for one.
pub struct Steps<'a, M> {
    python: &'a Python,
    memory: &'a M,
    frame: u64,
    /// In 3.10 and 3.11, the record that the present native frame keeps on the stack.
    c_frame: u64,
    is_entry_due: bool,
}

impl<M> Clone for Steps<'_, M> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl Python {
    /// The frames of the thread whose state is at `thread`.
    #[inline(always)]
    pub fn steps<'a, M: Memory>(&'a self, memory: &'a M, thread: u64) -> Option<Steps<'a, M>> {
        let field = |offset| memory.field(thread, offset);
        let (frame, c_frame) = match self.layout.frames {
            Frames::Objects { c_frame, .. } => (field(24)?, c_frame.map_or(Some(0), field)?),
            Frames::Flagged => {
                let c_frame = field(56)?;
                (memory.field(c_frame, 8)?, c_frame)
            }
            Frames::Entries {
                newest,
                is_indirect: true,
                ..
            } => (memory.u64(field(newest)?)?, 0),
            Frames::Entries { newest, .. } => (field(newest)?, 0),
        };
        Some(Steps {
            python: self,
            memory,
            frame,
            c_frame,
            is_entry_due: false,
        })
    }
}

impl<M: Memory> Steps<'_, M> {
    /// The address of the frame that is read next.
    pub fn next_frame(&self) -> u64 {
        self.frame
    }

    /// Reads the frame, and moves on to its caller.
    #[inline(always)]
    fn read(&mut self) -> Option<Step> {
        /// The owners from this one on are the interpreter's own entry frames.
        const ENTRY_OWNER: u64 = 3;
        /// From 3.14 a reference may have flags in these bits.
        const TAG: u64 = 3;
        let (at, layout) = (core::mem::take(&mut self.frame), &self.python.layout);
        let call = |code: u64, instruction: u64| Call {
            code,
            offset: instruction
                .wrapping_sub(code)
                .wrapping_sub(layout.code.size) as i32,
        };
        Some(Step::Call(match layout.frames {
            Frames::Objects { position, unit, .. } => {
                let frame = self.memory.array::<112>(at)?;
                (self.frame, self.is_entry_due) = (number::<8>(&frame, 24), true);
                Call {
                    code: number::<8>(&frame, 32),
                    offset: (number::<4>(&frame, position) as u32).wrapping_mul(unit) as i32,
                }
            }
            Frames::Flagged => {
                let frame = self.memory.array::<72>(at)?;
                (self.frame, self.is_entry_due) = (number::<8>(&frame, 48), frame[68] != 0);
                call(number::<8>(&frame, 32), number::<8>(&frame, 56))
            }
            Frames::Entries { owner, .. } => {
                let frame = self.memory.array::<80>(at)?;
                self.frame = number::<8>(&frame, 8);
                if number::<1>(&frame, owner) >= ENTRY_OWNER {
                    return Some(Step::Entry(Some(at)));
                }
                call(number::<8>(&frame, 0) & !TAG, number::<8>(&frame, 56))
            }
        }))
    }

    /// The next call. It spares the reads that only [`Step::Entry`] needs, which are wrong after it.
    #[inline(always)]
    pub fn next_call(&mut self) -> Option<Call> {
        // Entry frames never follow one another, except while one is being set up.
        for _ in 0..4 {
            if self.frame == 0 {
                break;
            }
            if let Step::Call(call) = self.read()? {
                return Some(call);
            }
        }
        None
    }
}

impl<M: Memory> Iterator for Steps<'_, M> {
    type Item = Step;

    fn next(&mut self) -> Option<Step> {
        if core::mem::take(&mut self.is_entry_due) {
            let within = Some(self.c_frame).filter(|&at| at != 0);
            let previous = match self.python.layout.frames {
                Frames::Flagged => 16,
                _ => 8,
            };
            self.c_frame = (within.and_then(|at| self.memory.field(at, previous))).unwrap_or(0);
            return Some(Step::Entry(within));
        }
        (self.frame != 0).then(|| self.read().unwrap_or(Step::Lost))
    }
}
