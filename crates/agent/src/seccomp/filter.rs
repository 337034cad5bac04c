//! Evaluates a seccomp filter, which is a classic BPF program, on the agent's calls.

use super::{Syscall, Syscalls};
use crate::arch;

/// `struct sock_filter`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Instruction {
    code: u16,
    if_true: u8,
    if_false: u8,
    constant: u32,
}

impl From<[u8; 8]> for Instruction {
    fn from([a, b, if_true, if_false, constant @ ..]: [u8; 8]) -> Self {
        Self {
            code: u16::from_ne_bytes([a, b]),
            if_true,
            if_false,
            constant: u32::from_ne_bytes(constant),
        }
    }
}

/// A word, or `None` where it differs from call to call.
type Value = Option<u32>;

#[derive(Clone, Copy)]
struct Machine {
    next: usize,
    a: Value,
    x: Value,
    memory: [Value; 16],
}

/// A filter that needs more steps, or more branches on unknown words, forbids the call.
const MOST_STEPS: u32 = 1 << 15;
const MOST_FORKS: u32 = 24;

/// The calls that `program` might not let through as they are.
pub fn forbidden_by(program: &[Instruction]) -> Syscalls {
    Syscalls::such_that(|call| {
        let start = Machine {
            next: 0,
            a: Some(0),
            x: Some(0),
            memory: [None; 16],
        };
        allows(program, call, start, MOST_FORKS, &mut { MOST_STEPS }) != Some(true)
    })
}

/// The word at `offset` in the `struct seccomp_data` of `call`.
fn data(call: Syscall, offset: u32) -> Value {
    const LITTLE_ENDIAN_64: u32 = 0xc000_0000;
    let (number, arguments) = call.pattern();
    match offset {
        0 => Some(number as u32),
        4 => Some(LITTLE_ENDIAN_64 | u32::from(arch::ELF_MACHINE)),
        // The instruction pointer.
        8..16 => None,
        _ => {
            let argument = arguments.get((offset as usize / 8).checked_sub(2)?);
            Some((argument.copied().unwrap_or(Some(0))? >> (offset % 8 * 8)) as u32)
        }
    }
}

/// Whether every way on from `machine` allows `call`. `None` if that cannot be told.
fn allows(
    program: &[Instruction],
    call: Syscall,
    mut machine: Machine,
    forks: u32,
    steps: &mut u32,
) -> Option<bool> {
    const DATA_BYTES: u32 = 64;
    const ALLOW: u32 = 0x7fff;
    const LOG: u32 = 0x7ffc;
    loop {
        *steps = steps.checked_sub(1)?;
        let instruction = *program.get(machine.next)?;
        let Instruction { code, constant, .. } = instruction;
        machine.next += 1;
        let operand = if code & 8 == 0 {
            Some(constant)
        } else {
            machine.x
        };
        let operands = machine.a.zip(operand);
        match code {
            0x00 => machine.a = Some(constant),
            0x01 => machine.x = Some(constant),
            0x20 => machine.a = data(call, constant),
            0x60 => machine.a = *machine.memory.get(constant as usize)?,
            0x61 => machine.x = *machine.memory.get(constant as usize)?,
            0x80 => machine.a = Some(DATA_BYTES),
            0x81 => machine.x = Some(DATA_BYTES),
            0x02 => *machine.memory.get_mut(constant as usize)? = machine.a,
            0x03 => *machine.memory.get_mut(constant as usize)? = machine.x,
            0x07 => machine.x = machine.a,
            0x87 => machine.a = machine.x,
            0x05 => machine.next += constant as usize,
            0x06 => return Some(matches!(constant >> 16, ALLOW | LOG)),
            0x16 => return Some(matches!(machine.a? >> 16, ALLOW | LOG)),
            // A division by zero kills.
            0x34 | 0x3c if operand? == 0 => return Some(false),
            // libseccomp masks the half of an argument that it does not care about.
            0x54 if constant == 0 => machine.a = Some(0),
            _ if code & 7 == 4 => machine.a = operands.and_then(|(a, b)| calculate(code, a, b)),
            _ if code & 7 == 5 => {
                let holds = match operands {
                    Some((a, b)) => compare(code, a, b)?,
                    None => {
                        let next = machine.next + usize::from(instruction.if_true);
                        let other = Machine { next, ..machine };
                        if !allows(program, call, other, forks.checked_sub(1)?, steps)? {
                            return Some(false);
                        }
                        false
                    }
                };
                machine.next += usize::from(match holds {
                    true => instruction.if_true,
                    false => instruction.if_false,
                });
            }
            _ => return None,
        }
    }
}

fn calculate(code: u16, a: u32, b: u32) -> Value {
    match code & 0xf0 {
        0x00 => Some(a.wrapping_add(b)),
        0x10 => Some(a.wrapping_sub(b)),
        0x20 => Some(a.wrapping_mul(b)),
        0x30 => a.checked_div(b),
        0x40 => Some(a | b),
        0x50 => Some(a & b),
        0x60 => a.checked_shl(b),
        0x70 => a.checked_shr(b),
        0x80 => Some(a.wrapping_neg()),
        0xa0 => Some(a ^ b),
        _ => None,
    }
}

fn compare(code: u16, a: u32, b: u32) -> Option<bool> {
    match code & 0xf0 {
        0x10 => Some(a == b),
        0x20 => Some(a > b),
        0x30 => Some(a >= b),
        0x40 => Some(a & b != 0),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::call;

    const ALLOW: (u16, u8, u8, u32) = (0x06, 0, 0, 0x7fff_0000);
    const KILL: (u16, u8, u8, u32) = (0x06, 0, 0, 0x8000_0000);

    fn forbidden(program: &[(u16, u8, u8, u32)]) -> Syscalls {
        let instruction = |&(code, if_true, if_false, constant)| Instruction {
            code,
            if_true,
            if_false,
            constant,
        };
        forbidden_by(&program.iter().map(instruction).collect::<Vec<_>>())
    }

    /// Kills `number` if the word at `offset` is `value`.
    fn killing(number: usize, offset: u32, value: u32) -> Syscalls {
        let (load, equals) = (|at| (0x20, 0, 0, at), |word, skip| (0x15, 0, skip, word));
        let number = equals(number as u32, 3);
        forbidden(&[load(0), number, load(offset), equals(value, 1), KILL, ALLOW])
    }

    #[test]
    fn fixed_arguments_are_told_apart_and_others_may_be_anything() {
        use Syscall::{AvoidHugePages, Discard, ThreadName, WipeOnFork};
        assert_eq!(killing(call::PRCTL, 16, 16), Syscalls::of(&[ThreadName]));
        assert_eq!(killing(call::MADVISE, 32, 8), Syscalls::default());
        let advice = Syscalls::of(&[AvoidHugePages, Discard, WipeOnFork]);
        assert_eq!(killing(call::MADVISE, 24, 4096), advice);
        assert_eq!(killing(call::MADVISE, 8, 0), advice);
    }

    #[test]
    fn an_error_a_trap_or_a_broken_program_forbids_all() {
        let all = Syscalls::such_that(|_| true);
        for last in [
            (0x06, 0, 0, 0x5_0001),
            (0x06, 0, 0, 0x3_0000),
            (0x05, 0, 0, 9),
        ] {
            assert_eq!(forbidden(&[last]), all);
        }
    }

    #[test]
    fn fuzz_filters() {
        ptally_fuzz::run(200, |random| {
            const CODES: [u16; 12] = [0, 2, 5, 7, 0x15, 0x20, 0x20, 0x3c, 0x4d, 0x60, 0x6c, 0x16];
            let mut instruction = || {
                let (code, jump) = (*random.pick(&CODES), random.below(3) as u8);
                (code, jump, 0, random.edge() as u32 >> random.below(32))
            };
            forbidden(&[(); 60].map(|()| instruction()));
        });
    }
}
