//! Walks a stack until it ends or joins the thread's previous one.

use super::rule::{Base, Landing, Rule};
use super::{Check, load};
use crate::arch::{self, Registers, SIGNAL_CONTEXT};
use crate::machine_code::CONVINCING_CHAIN;
use crate::sys;
use ptally_wire::MAX_FRAMES;

const PAGE: usize = 4096;

/// A frame of the last stack.
#[derive(Clone, Copy)]
struct ProvenFrame {
    registers: Registers,
    /// How many checks prove the stack from this frame to the root.
    checks: u32,
    /// Whether the way to the root depends on this frame's `fp`.
    needs_fp: bool,
}

/// A frame of the walk in progress, and where its caller's registers were read (0: nowhere).
#[derive(Clone, Copy)]
struct Step {
    registers: Registers,
    sources: Registers,
    uses_fp: bool,
}

/// A thread's last stack, root first, with its proof. All zeroes is the empty state.
pub struct Walk {
    depth: usize,
    /// The root was not reached.
    truncated: bool,
    /// The proof does not show that a new walk would end where this one did.
    unproven: bool,
    /// The frame at which it ended, if the recorder is to go on from there; else `pc` is 0.
    left_at: Registers,
    /// Pages that the kernel confirmed readable, so that bad tables cannot make us fault.
    readable: [usize; 64],
    frames: [ProvenFrame; MAX_FRAMES],
    checks: [Check; 3 * MAX_FRAMES],
    steps: [Step; MAX_FRAMES],
}

impl Walk {
    /// Makes the next walk start afresh.
    pub fn forget(&mut self) {
        self.depth = 0;
        self.readable = [0; 64];
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn is_truncated(&self) -> bool {
        self.truncated
    }

    /// The return address of the frame `index` from the root.
    pub fn pc(&self, index: usize) -> usize {
        self.frames[index].registers.pc
    }

    /// The registers of that frame. `fp` holds only if the way to the root depends on it.
    pub fn registers(&self, index: usize) -> Option<Registers> {
        self.frames.get(index).map(|frame| frame.registers)
    }

    /// The caller of the first frame, if only the recorder can unwind it.
    pub fn left_at(&self) -> Option<Registers> {
        (self.left_at.pc != 0).then_some(self.left_at)
    }

    /// The checks that prove the stack, root first, and whether the first `fp` matters.
    pub fn proof(&self) -> Option<(&[Check], bool)> {
        let leaf = self.frames.get(self.depth.checked_sub(1)?)?;
        (!self.unproven).then(|| (&self.checks[..leaf.checks as usize], leaf.needs_fp))
    }

    /// Takes the stack of `start`. Returns how many frames at its root end are as they were.
    #[inline(always)]
    pub fn take(&mut self, start: Registers, mut rule_for: impl FnMut(usize) -> Rule) -> usize {
        // Old frames at or beyond this index can no longer be joined.
        let mut candidates = if self.unproven { 0 } else { self.depth };
        let (mut frame, mut count) = (start, 0);
        // How many guesses in a row led to `frame`, with no sign yet that they were right.
        let mut guesses = 0;
        self.left_at.pc = 0;
        let kept = loop {
            let guessed_rule = (guesses != 0).then(|| rule_for(frame.pc).after_guess());
            match guessed_rule.map(|rule| rule.landing) {
                None | Some(Landing::Open) => {}
                Some(Landing::Proves) => guesses = 0,
                Some(Landing::Refutes) => {
                    (self.truncated, self.unproven) = (true, false);
                    count -= self.disbelieve(guesses - 1);
                    break 0;
                }
            }
            while candidates > 0 && self.frames[candidates - 1].registers.sp < frame.sp {
                candidates -= 1;
            }
            if count + candidates <= MAX_FRAMES && self.joins(frame, &mut candidates) {
                break candidates;
            }
            let rule = guessed_rule.unwrap_or_else(|| rule_for(frame.pc));
            let mut step = Step {
                registers: frame,
                sources: Registers {
                    pc: 0,
                    sp: 0,
                    fp: 0,
                },
                uses_fp: false,
            };
            let caller = self.follow(rule, &mut step);
            self.steps[count] = step;
            count += 1;
            match caller {
                Some(caller) if caller.pc != 0 && count < MAX_FRAMES => {
                    frame = caller;
                    guesses += usize::from(rule.base == Base::Guess);
                }
                _ if rule.base == Base::Copied => {
                    (self.left_at, self.truncated, self.unproven) = (frame, true, true);
                    count -= 1;
                    break 0;
                }
                _ => {
                    // Only a table can say that a null return address ends the stack.
                    let at_null =
                        rule.base != Base::Guess && caller.is_some_and(|caller| caller.pc == 0);
                    self.truncated = rule.base != Base::Root && !at_null;
                    self.unproven = caller.is_some_and(|caller| caller.pc != 0);
                    count -= self.disbelieve(guesses);
                    break 0;
                }
            }
        };
        self.append(kept, count, frame);
        kept
    }

    /// How many of the last frames to drop, when that many `guesses` came to nothing.
    fn disbelieve(&mut self, guesses: usize) -> usize {
        let dropped = if guesses < CONVINCING_CHAIN {
            guesses
        } else {
            0
        };
        // The proof leaves out the words that they were read from.
        self.unproven |= dropped != 0;
        dropped
    }

    /// Whether `frame` is the old frame `candidates - 1`, with the same way to the root.
    #[inline(always)]
    fn joins(&self, frame: Registers, candidates: &mut usize) -> bool {
        let Some(old) = self.frames.get(candidates.wrapping_sub(1)) else {
            return false;
        };
        let same = old.registers.sp == frame.sp && old.registers.pc == frame.pc;
        if !same || (old.needs_fp && old.registers.fp != frame.fp) {
            return false;
        }
        // SAFETY: from the leaf on, each address is one that a walk would read next, and that
        // the last walk did read.
        let changed = |check: &Check| unsafe { load(check.address) } != check.value;
        let Some(first_changed) = self.checks[..old.checks as usize].iter().rposition(changed)
        else {
            return true;
        };
        while *candidates > 0 && self.frames[*candidates - 1].checks as usize > first_changed {
            *candidates -= 1;
        }
        false
    }

    /// Finds the caller's registers, and notes in `step` where they came from.
    #[inline(always)]
    fn follow(&mut self, rule: Rule, step: &mut Step) -> Option<Registers> {
        let frame = step.registers;
        let slot = |base: usize, words: i16| base.wrapping_add_signed(isize::from(words) * 8);
        let offset = rule.offset as isize;
        let (cfa, saves_from);
        if rule.base == Base::StackPointer {
            cfa = frame.sp.wrapping_add_signed(offset);
            saves_from = cfa;
        } else {
            match rule.base {
                Base::Root | Base::Unknown | Base::Copied => return None,
                Base::SignalContext => return self.cross_signal(step),
                _ => step.uses_fp = true,
            }
            let at = frame.fp.wrapping_add_signed(offset);
            (cfa, saves_from) = match rule.base {
                Base::SavedAtFramePointer => (self.read(at, &mut step.sources.sp)?, frame.fp),
                _ => (at, at),
            };
        }
        if cfa <= frame.sp || rule.is_implausible(frame) {
            return None;
        }
        let pc = self.read(slot(cfa, rule.return_slot), &mut step.sources.pc)?;
        let fp = match rule.frame_pointer_slot {
            Rule::UNCHANGED => frame.fp,
            words => self.read(slot(saves_from, words), &mut step.sources.fp)?,
        };
        Some(Registers {
            pc: arch::plain_address(pc),
            sp: cfa,
            fp,
        })
    }

    #[cold]
    fn cross_signal(&mut self, step: &mut Step) -> Option<Registers> {
        let context = step.registers.sp;
        Some(Registers {
            // The interrupted instruction is no return address; one past it is treated as one.
            pc: self
                .read(context + SIGNAL_CONTEXT.pc, &mut step.sources.pc)?
                .wrapping_add(1),
            sp: self.read(context + SIGNAL_CONTEXT.sp, &mut step.sources.sp)?,
            fp: self.read(context + SIGNAL_CONTEXT.fp, &mut step.sources.fp)?,
        })
    }

    #[inline(always)]
    fn read(&mut self, address: usize, source: &mut usize) -> Option<usize> {
        // A misaligned address keeps its low bits, and the top one is set, so that neither it
        // nor an empty entry ever matches.
        let page = address & !(PAGE - 8) | 1 << 63;
        let known = &mut self.readable[address / PAGE % 64];
        if *known != page || address >= 1 << 63 {
            if !address.is_multiple_of(8) || !sys::is_readable(address) {
                return None;
            }
            *known = page;
        }
        *source = address;
        // SAFETY: the kernel found the page readable, and it holds a frame of this thread.
        Some(unsafe { load(address) })
    }

    /// Puts the `count` new steps on top of the `kept` old frames, the last of which is `joint`.
    #[inline(always)]
    fn append(&mut self, kept: usize, count: usize, joint: Registers) {
        let (mut checks, mut needs_fp) = (0, false);
        if let Some(old) = self.frames.get_mut(kept.wrapping_sub(1)) {
            old.registers = joint;
            (checks, needs_fp) = (old.checks as usize, old.needs_fp);
        }
        let new_frames = self.frames[kept..kept + count].iter_mut();
        for (frame, step) in new_frames.zip(self.steps[..count].iter().rev()) {
            let Registers { pc, sp, fp } = step.sources;
            // Checks run in reverse, and the CFA must hold before anything is read through it.
            for address in [if needs_fp { fp } else { 0 }, pc, sp] {
                if address != 0 {
                    // SAFETY: `read` has just read this address.
                    let value = unsafe { load(address) };
                    self.checks[checks] = Check { address, value };
                    checks += 1;
                }
            }
            needs_fp = step.uses_fp || (needs_fp && fp == 0);
            *frame = ProvenFrame {
                registers: step.registers,
                checks: checks as u32,
                needs_fp,
            };
        }
        self.depth = kept + count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: usize = 0x999;
    const GENERATED: usize = 0x777;
    const NO_CALL: usize = 0x888;

    /// Frames are two words. Code at 0x100 and up finds its caller by the frame pointer.
    fn rule_for(pc: usize) -> Rule {
        match pc {
            ROOT => Rule::plain(Base::Root),
            GENERATED => Rule::GUESS,
            NO_CALL => Rule {
                landing: Landing::Refutes,
                ..Rule::plain(Base::Root)
            },
            0x100.. => Rule {
                base: Base::FramePointer,
                ..Rule::GUESS
            },
            _ => Rule {
                base: Base::StackPointer,
                ..Rule::GUESS
            },
        }
    }

    fn empty() -> Box<Walk> {
        // SAFETY: all zeroes is the empty state.
        unsafe { Box::new_zeroed().assume_init() }
    }

    fn take(walk: &mut Walk, pc: usize, stack: &[usize]) -> (usize, Vec<usize>) {
        let kept = walk.take(
            Registers {
                pc,
                sp: stack.as_ptr() as usize,
                fp: 0,
            },
            rule_for,
        );
        (
            kept,
            (0..walk.depth()).map(|index| walk.pc(index)).collect(),
        )
    }

    #[test]
    fn only_the_unchanged_root_end_is_reused() {
        let (mut walk, mut stack) = (empty(), [0, 2, 0, 3, 0, 4, 0, ROOT]);
        assert_eq!(take(&mut walk, 1, &stack), (0, vec![ROOT, 4, 3, 2, 1]));
        assert_eq!(take(&mut walk, 9, &stack), (4, vec![ROOT, 4, 3, 2, 9]));
        stack[5] = 7;
        assert_eq!(take(&mut walk, 9, &stack), (1, vec![ROOT, 7, 3, 2, 9]));
        assert!(!walk.is_truncated());
    }

    #[test]
    fn a_changed_frame_pointer_leads_elsewhere_past_stale_return_addresses() {
        let (mut walk, mut stack) = (empty(), [0, 0x100, 0, 5, 0, ROOT]);
        stack[0] = &raw const stack[2] as usize;
        assert_eq!(take(&mut walk, 1, &stack).1, [ROOT, 5, 0x100, 1]);
        stack[0] = &raw const stack[4] as usize;
        assert_eq!(take(&mut walk, 1, &stack).1, [ROOT, 0x100, 1]);
    }

    #[test]
    fn guessed_frames_are_kept_only_if_the_chain_proves_itself() {
        let whole = [ROOT, GENERATED, GENERATED, 1];
        for (last, expected) in [(ROOT, &whole[..]), (NO_CALL, &whole[2..]), (0, &whole[2..])] {
            let (mut walk, mut stack) = (empty(), [0, GENERATED, 0, GENERATED, 0, last]);
            stack[0] = &raw const stack[2] as usize;
            stack[2] = &raw const stack[4] as usize;
            assert_eq!(take(&mut walk, 1, &stack).1, expected);
            assert_eq!(walk.is_truncated(), last != ROOT);
        }
    }

    #[test]
    fn a_wild_frame_pointer_ends_the_stack_without_a_fault() {
        let mut walk = empty();
        for wild in [0, 0x7fff_ffff_f000, usize::MAX - 23] {
            assert_eq!(take(&mut walk, 1, &[wild, 0x100]).1, [0x100, 1]);
            assert!(walk.is_truncated());
        }
    }
}
