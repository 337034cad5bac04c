//! Makes one stack of a thread's native frames and its source frames, and sends it.

use super::found::{Found, Frames};
use super::memory::Guarded;
use super::{python, v8};
use crate::ring::DROPPED;
use crate::session::Session;
use crate::unwind::Walk;
use crate::unwind::rule::Rule;
use ptally_frames::{NativeFrame, mix};
use ptally_wire::{Event, MAX_FRAMES, NO_STACK, ReturnAddresses};

/// The native frames of the stack that is being taken.
#[derive(Clone, Copy)]
pub struct Natives<'a>(&'a Walk);

impl Natives<'_> {
    pub fn count(self) -> usize {
        self.0.depth()
    }

    /// Whether the first frame has callers that were not found.
    pub fn is_truncated(self) -> bool {
        self.0.is_truncated()
    }

    /// The frame `index` from the root.
    pub fn get(self, index: usize) -> NativeFrame {
        self.0
            .registers(index)
            .map_or_else(NativeFrame::default, |frame| NativeFrame {
                pc: frame.pc as u64,
                sp: frame.sp as u64,
                fp: frame.fp as u64,
            })
    }
}

/// What a thread needs for that. All zeroes is a new one.
#[repr(C)]
pub struct Merger {
    /// How many `words` the recorder has, and whether it has them as a truncated stack.
    depth: usize,
    is_truncated: bool,
    memory: Guarded,
    /// The last stack that was sent, root first: return addresses, and the ids of source frames.
    words: [u64; 2 * MAX_FRAMES],
    found: Frames,
    v8: v8::State,
}

impl Merger {
    /// Makes the next stack be sent whole.
    pub fn forget(&mut self) {
        self.depth = 0;
        self.memory.forget();
    }

    /// A hash of the source frames that a runtime keeps off the native stack. Equal native stacks
    /// may share a handle only if this is equal too. Its top bit is set.
    #[inline(always)]
    pub fn digest(&self) -> u64 {
        self.memory.refresh();
        python::digest(&self.memory) | 1 << 63
    }

    /// Finds the source frames for `walk`. Returns whether the walk's proof and the
    /// [`Self::digest`] are enough to recognise them.
    pub fn find(
        &mut self,
        session: Session,
        epoch: u64,
        walk: &Walk,
        rule_for: impl Fn(usize) -> Rule,
    ) -> bool {
        let mut found = Found::new(&mut self.found, session, epoch);
        python::frames(Natives(walk), &self.memory, &mut found);
        let state = (&self.memory, &self.v8);
        let has_v8 = v8::frames(Natives(walk), rule_for, state, &mut found);
        if has_v8 && python::is_present() {
            self.found.interleave();
        }
        !has_v8
    }

    /// A hash of `walk` and of all that was found for it.
    pub fn hash(&self, walk: &Walk) -> u64 {
        let Frames {
            count,
            is_cut,
            was_dropped,
            ..
        } = self.found;
        let flags = [walk.is_truncated(), is_cut, was_dropped].map(u64::from);
        let natives = (0..walk.depth()).map(|index| walk.pc(index) as u64);
        let sources = self.found.list.iter().take(count);
        let sources = sources.map(|&(id, at)| id.wrapping_add(at as u64));
        let start = flags[0] | flags[1] << 1 | flags[2] << 2;
        mix(
            natives.fold(start, mix),
            sources.fold(0, mix).rotate_left(32),
        )
    }

    /// Gives `handle` the stack of `walk` and of what was found for it. Source frames take the
    /// place of a native frame that `is_generated`. Returns the position after it, or [`DROPPED`].
    pub fn send(
        &mut self,
        session: Session,
        (thread, handle): (u32, u32),
        walk: &Walk,
        is_generated: impl Fn(usize) -> bool,
    ) -> u64 {
        if self.found.was_dropped {
            return DROPPED;
        }
        let mut kept = self.merge(walk, is_generated);
        loop {
            let count = (self.depth - kept).min(MAX_FRAMES);
            let (word, is_last) = (|index| self.words[kept + index], kept + count == self.depth);
            let end = session.send(Event::Stack {
                thread,
                handle: if is_last { handle } else { NO_STACK },
                kept: kept as u32,
                frames: ReturnAddresses::Indexed(count, &word),
                is_truncated: self.is_truncated,
            });
            if is_last || end == DROPPED {
                return end;
            }
            kept += count;
        }
    }

    /// Makes `words` the new stack. Returns how many at its root end are as they were.
    fn merge(&mut self, walk: &Walk, is_generated: impl Fn(usize) -> bool) -> usize {
        let is_truncated = walk.is_truncated() || self.found.is_cut;
        let mut kept = match core::mem::replace(&mut self.is_truncated, is_truncated) {
            old if old == is_truncated => self.depth,
            _ => 0,
        };
        let (words, mut depth) = (&mut self.words, 0);
        let mut push = |word| {
            if let Some(place) = words.get_mut(depth) {
                if core::mem::replace(place, word) != word {
                    kept = kept.min(depth);
                }
                depth += 1;
            }
        };
        let mut sources = self
            .found
            .list
            .iter()
            .take(self.found.count)
            .rev()
            .peekable();
        // Native frames between which source frames are missing would mislead.
        let first = (sources.peek().filter(|_| self.found.is_cut)).map_or(0, |&&(_, at)| at);
        for natives in first..=walk.depth() {
            if let Some(pc) = natives.checked_sub(1).map(|index| walk.pc(index)) {
                let runs_sources = sources.peek().is_some_and(|&&(_, at)| at <= natives);
                if !(runs_sources && is_generated(pc)) {
                    push(pc as u64);
                }
            }
            while let Some(&(id, _)) = sources.next_if(|&&(_, at)| at <= natives) {
                push(id);
            }
        }
        self.depth = depth;
        kept.min(depth)
    }
}
