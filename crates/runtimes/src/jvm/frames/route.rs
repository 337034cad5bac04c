//! Follows generated code from an address to a place where its frame is known.
//!
//! HotSpot describes a frame only at calls and safepoints. Elsewhere it may be half built, half
//! gone, or lie under saved registers. But every way through the code treats the stack alike, so
//! any one that leads to such a place, or to a return, tells where the caller is.

use super::instructions::{Effect, Flow, Instruction, Machine};
use crate::frames::Memory;
use ptally_process::{Address, WORD};
use rustc_hash::FxHashSet;
use std::collections::VecDeque;
use std::ops::Range;

const MOST_INSTRUCTIONS: usize = 4096;
const WINDOW_BYTES: u64 = 1024;
const LONGEST_INSTRUCTION: u64 = 15;

/// A frame's caller.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Caller {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
}

impl Caller {
    /// The caller of a frame that ends at `end` with the saved frame pointer and return address.
    pub fn above(end: u64, mut stack: impl FnMut(u64) -> Option<u64>) -> Option<Self> {
        /// aarch64 may sign a return address in the bits above these.
        const ADDRESS_BITS: u64 = u64::MAX >> if cfg!(target_arch = "aarch64") { 16 } else { 0 };
        Some(Self {
            pc: stack(end.wrapping_sub(WORD))? & ADDRESS_BITS,
            sp: end,
            fp: stack(end.wrapping_sub(2 * WORD))?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Goal {
    /// A call, at which the frame has its usual size.
    WholeFrame,
    Return,
    /// A jump to code that will return in this code's place.
    TailJump,
}

#[derive(Debug, Default)]
pub(super) struct Route {
    /// The first described address on the way.
    pub described: Option<u64>,
    /// What happens to the stack until a goal, if one was found.
    way: Option<(Vec<Effect>, Goal)>,
}

/// The code of one blob, read as it is needed.
struct Code<'a> {
    machine: &'a Machine,
    memory: &'a dyn Memory,
    range: &'a Range<u64>,
    windows: Vec<(u64, Vec<u8>)>,
}

impl Code<'_> {
    fn at(&mut self, pc: u64) -> Option<Instruction> {
        self.range.contains(&pc).then_some(())?;
        let start = (pc - pc % WINDOW_BYTES).max(self.range.start);
        if !self.windows.iter().any(|window| window.0 == start) {
            let length = (WINDOW_BYTES + LONGEST_INSTRUCTION).min(self.range.end - start);
            (self.windows).push((start, self.memory.bytes(Address(start), length)?));
        }
        let (_, bytes) = self.windows.iter().find(|window| window.0 == start)?;
        (self.machine.decode)(bytes.get((pc - start) as usize..)?, pc)
    }
}

impl Route {
    /// Gives `None` if the code cannot be read. `is_described` is given for a compiled method. Any
    /// other code may end by jumping on with its caller's return address.
    pub fn find(
        machine: &Machine,
        start: u64,
        range: &Range<u64>,
        is_described: Option<&dyn Fn(u64) -> bool>,
        memory: &dyn Memory,
    ) -> Option<Self> {
        let mut code = Code {
            machine,
            memory,
            range,
            windows: Vec::new(),
        };
        code.at(start)?;
        let describes = |pc| is_described.is_some_and(|is_described| is_described(pc));
        let (mut route, mut tail_jump) = (Self::default(), None);
        let (mut queue, mut seen) = (VecDeque::from([(start, Vec::new())]), FxHashSet::default());
        // All ways advance in step, so the nearest place is found first.
        while let Some((pc, mut effects)) = queue.pop_front() {
            if seen.len() == MOST_INSTRUCTIONS {
                break;
            }
            let Some(instruction) = seen.insert(pc).then(|| code.at(pc)).flatten() else {
                continue;
            };
            let next = pc + instruction.length;
            route.described = route.described.or(describes(pc).then_some(pc));
            effects.extend(instruction.effects);
            match instruction.flow {
                Flow::Call if describes(next) => {
                    route.described.get_or_insert(next);
                    route.way.get_or_insert((effects, Goal::WholeFrame));
                }
                Flow::Next | Flow::Call => queue.push_back((next, effects)),
                Flow::Branch(to) => queue.extend([(next, effects.clone()), (to, effects)]),
                Flow::Jump(to) if range.contains(&to) => queue.push_back((to, effects)),
                // A stub that also jumps to a fixed place does so only when a check fails.
                Flow::IndirectJump if is_described.is_none() => {
                    tail_jump.get_or_insert((effects, Goal::TailJump));
                }
                Flow::Return => _ = route.way.get_or_insert((effects, Goal::Return)),
                Flow::Jump(_) | Flow::IndirectJump | Flow::Stop => {}
            }
            if route.way.is_some() && (route.described.is_some() || is_described.is_none()) {
                break;
            }
        }
        route.way = route.way.or(tail_jump);
        Some(route)
    }

    /// Whether it ends with an instruction that returns.
    pub fn returns(&self) -> bool {
        matches!(self.way, Some((_, Goal::Return)))
    }

    /// Acts the route out on `registers`. A whole frame has `frame_bytes`.
    pub fn caller(
        &self,
        machine: &Machine,
        registers: &mut [u64],
        frame_bytes: u64,
        stack: &mut dyn FnMut(u64) -> Option<u64>,
    ) -> Option<Caller> {
        let (effects, goal) = self.way.as_ref()?;
        let mut written: Vec<(u64, u64)> = Vec::new();
        let mut word = |written: &[(u64, u64)], at| {
            let last = written.iter().rfind(|(place, _)| *place == at);
            last.map(|&(_, value)| value).or_else(|| stack(at))
        };
        let value = |registers: &[u64], number: u8| registers.get(usize::from(number)).copied();
        for &effect in effects {
            let sp = value(registers, machine.sp)?;
            let (to, new) = match effect {
                Effect::Set(to, from, add) => {
                    (to, value(registers, from)?.wrapping_add_signed(add))
                }
                Effect::Align(bits) => (machine.sp, sp & bits),
                // What is not there was written on the way, by an instruction that is not followed.
                Effect::Load(to, at) => {
                    (to, word(&written, sp.wrapping_add_signed(at)).unwrap_or(0))
                }
                Effect::Store(from, at) => {
                    written.push((sp.wrapping_add_signed(at), value(registers, from)?));
                    continue;
                }
            };
            *registers.get_mut(usize::from(to))? = new;
        }
        let (sp, fp) = (value(registers, machine.sp)?, value(registers, machine.fp)?);
        let (pc, sp) = match (goal, machine.link) {
            (Goal::WholeFrame, _) => {
                return Caller::above(sp.wrapping_add(frame_bytes), |at| word(&written, at));
            }
            (_, Some(link)) => (value(registers, link)?, sp),
            (_, None) => (word(&written, sp)?, sp.wrapping_add(WORD)),
        };
        Some(Caller { pc, sp, fp })
    }
}

#[cfg(test)]
mod tests {
    use super::super::instructions::{aarch64, x86_64};
    use super::*;

    const CODE: u64 = 0x1_0000;
    const CALLER: Caller = Caller {
        pc: 0x7777,
        sp: 0x9000,
        fp: 0x9100,
    };

    /// Stops a method of 32 bytes of frame at each of `stops`: an offset, how deep its frame is
    /// there, and whether that holds the caller's frame pointer. A call returns to `described`.
    fn check(machine: &Machine, code: &[u8], described: u64, stops: &[(u64, u64, bool)]) {
        let memory = |at: Address, buffer: &mut [u8]| {
            buffer.copy_from_slice(code.get((at.0 - CODE) as usize..)?.get(..buffer.len())?);
            Some(())
        };
        let range = CODE..CODE + code.len() as u64;
        for &(offset, depth, is_saved) in stops {
            let mut registers = [0x5555; 33];
            let mut set = |number: u8, value| registers[usize::from(number)] = value;
            set(machine.sp, CALLER.sp - depth);
            if !is_saved {
                set(machine.fp, CALLER.fp);
                machine
                    .link
                    .into_iter()
                    .for_each(|link| set(link, CALLER.pc));
            }
            let mut stack = |at: u64| match CALLER.sp.checked_sub(at)? {
                8 if is_saved || machine.link.is_none() => Some(CALLER.pc),
                16 if is_saved => Some(CALLER.fp),
                below => (below <= depth).then_some(0x6666),
            };
            let is_described = |pc| pc == CODE + described;
            let route = Route::find(machine, CODE + offset, &range, Some(&is_described), &memory);
            let caller = route
                .unwrap()
                .caller(machine, &mut registers, 32, &mut stack);
            assert_eq!(caller, Some(CALLER), "at {offset}");
        }
    }

    #[test]
    fn the_caller_is_found_at_each_instruction_of_x86_64() {
        let code: [&[u8]; 9] = [
            &[0x55],                   // push rbp
            &[0x48, 0x83, 0xec, 0x10], // sub rsp, 16
            &[0x50],                   // push rax
            &[0x58],                   // pop rax
            &[0xe8, 0, 0, 0, 0],       // call
            &[0x48, 0x83, 0xc4, 0x10], // add rsp, 16
            &[0x5d],                   // pop rbp
            &[0x77, 0x40],             // ja
            &[0xc3],                   // ret
        ];
        let whole = [(1, 16), (5, 32), (6, 40), (7, 32), (12, 32), (16, 16)];
        let mut stops = vec![(0, 8, false), (17, 8, false), (19, 8, false)];
        stops.extend(whole.map(|(offset, depth)| (offset, depth, true)));
        check(&x86_64::MACHINE, &code.concat(), 12, &stops);
    }

    #[test]
    fn the_caller_is_found_at_each_instruction_of_aarch64() {
        let code: [u32; 9] = [
            0xd100_83ff, // sub sp, sp, #32
            0xa901_7bfd, // stp x29, x30, [sp, #16]
            0xa9bf_07e0, // stp x0, x1, [sp, #-16]!
            0xa8c1_07e0, // ldp x0, x1, [sp], #16
            0x9400_0000, // bl
            0xa941_7bfd, // ldp x29, x30, [sp, #16]
            0x9100_83ff, // add sp, sp, #32
            0x5400_0208, // b.hi
            0xd65f_03c0, // ret
        ];
        let bare = [(0, 0), (4, 32), (24, 32), (28, 0), (32, 0)];
        let mut stops = vec![
            (8, 32, true),
            (12, 48, true),
            (16, 32, true),
            (20, 32, true),
        ];
        stops.extend(bare.map(|(offset, depth)| (offset, depth, false)));
        let code = code.map(u32::to_le_bytes);
        check(&aarch64::MACHINE, code.as_flattened(), 20, &stops);
    }
}
