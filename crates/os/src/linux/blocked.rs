//! `/proc/TID/syscall`: the registers of a thread that is not running.

use super::procfs::short_file;
use ptally_process::Tid;
use std::io;

/// Where a thread is blocked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocked {
    /// Its system call's number and arguments. It has none in a page fault.
    pub call: Option<(u64, [u64; 6])>,
    /// Its stack pointer.
    pub sp: u64,
    /// Its program counter.
    pub pc: u64,
}

impl Blocked {
    /// `None` if the thread runs, could run, or has no stack any more. It takes the right to trace.
    pub fn of(tid: Tid) -> io::Result<Option<Self>> {
        short_file(tid, "syscall", Self::parse)
    }

    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_ascii_whitespace();
        let number = u64::try_from(words.next()?.parse::<i64>().ok()?).ok();
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let registers = words.map(hex).collect::<Option<Vec<_>>>()?;
        let (args, &[sp, pc]) = registers.split_last_chunk()?;
        let call = number.zip(args.try_into().ok());
        (sp != 0).then_some(Self { call, sp, pc })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_is_blocked_in_a_call_or_in_a_fault() {
        let blocked = |call| {
            Some(Blocked {
                call,
                sp: 16,
                pc: 32,
            })
        };
        for (line, expected) in [
            (
                "7 0x1 0x2 0x3 0x4 0x5 0x6 0x10 0x20\n",
                blocked(Some((7, [1, 2, 3, 4, 5, 6]))),
            ),
            ("-1 0x10 0x20\n", blocked(None)),
            ("-1 0x0 0x0\n", None),
            ("running\n", None),
            ("7 0x1", None),
        ] {
            assert_eq!(Blocked::parse(line), expected, "{line}");
        }
    }
}
