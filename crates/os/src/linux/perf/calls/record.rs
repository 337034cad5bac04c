//! The records of the calls' events.

use super::SHORT_COPY_BYTES;
use crate::Registers;
use crate::linux::perf::record::{self, Fields};
use crate::sampling::Kind;
use perf_event_open_sys::bindings as sys;
use ptally_process::{Pid, Tid};

pub(super) const BARE_FIELDS: u64 =
    (sys::PERF_SAMPLE_TID | sys::PERF_SAMPLE_TIME | sys::PERF_SAMPLE_ID) as u64;
pub(super) const EXIT_FIELDS: u64 = BARE_FIELDS | sys::PERF_SAMPLE_RAW as u64;
pub(super) const ENTRY_FIELDS: u64 =
    EXIT_FIELDS | (sys::PERF_SAMPLE_REGS_USER | sys::PERF_SAMPLE_STACK_USER) as u64;

/// rbx, rdi (where `vfork` keeps its return address), rbp, rsp and rip.
#[cfg(target_arch = "x86_64")]
mod layout {
    pub const REGISTER_MASK: u64 = 0x1e2;
    pub const DWARF_NUMBERS: [u16; 5] = [3, 5, 6, 7, 16];
}

/// x19, x29, x30, sp and pc.
#[cfg(target_arch = "aarch64")]
mod layout {
    pub const REGISTER_MASK: u64 = 1 << 19 | 0xf << 29;
    pub const DWARF_NUMBERS: [u16; 5] = [19, 29, 30, 31, 32];
}

pub(super) use layout::REGISTER_MASK;

/// The registers that a walk from a system call can depend on. Each more would cost 30 ns a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FewRegisters(pub [u64; 5]);

impl FewRegisters {
    /// With nothing else known.
    pub fn at(sp: u64, pc: u64) -> Self {
        Self([0, 0, 0, sp, pc])
    }

    /// The stack pointer.
    pub fn sp(&self) -> u64 {
        self.0[3]
    }

    /// The program counter.
    pub fn pc(&self) -> u64 {
        self.0[4]
    }

    /// With zeros for the others.
    pub fn all(&self) -> Registers {
        let mut all = Registers::default();
        (layout::DWARF_NUMBERS.into_iter().zip(self.0)).for_each(|(at, value)| all.set(at, value));
        all
    }
}

/// Something that happened to a thread.
#[derive(Debug)]
pub struct CallRecord {
    /// When, by [`super::record_time`].
    pub time: u64,
    /// The thread's process.
    pub pid: Pid,
    /// The thread.
    pub tid: Tid,
    /// What happened.
    pub kind: CallKind,
}

/// What a [`CallRecord`] tells.
#[derive(Debug)]
pub enum CallKind {
    /// A call begins. Several events may tell of it, in any order.
    Entered(Entry),
    /// A call begins, and has woken a reader.
    Rang,
    /// A call has ended, or the thread has returned from one that another made.
    Left {
        /// The call's number, or -1 after a return from a signal handler.
        number: i64,
        /// What it returned.
        value: i64,
        /// Tells apart two events that watch one thread on one CPU.
        event: u64,
    },
    /// Anything else.
    Other(Box<Kind>),
}

/// The beginning of a call.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// The call's number.
    pub number: u64,
    /// Whether it came through the 32-bit interface.
    pub compat: bool,
    /// The thread's registers, unless it is a 32-bit one.
    pub registers: Option<FewRegisters>,
    /// Whether it has a long copy of the stack.
    pub is_long: bool,
}

/// Reads one record, and its copy of the stack.
pub(super) fn parse(bytes: &[u8], number_at: usize) -> Option<(CallRecord, &[u8])> {
    let mut fields = Fields(bytes);
    if fields.u32()? != sys::PERF_RECORD_SAMPLE {
        let other = record::parse(bytes, 0)?;
        let record = CallRecord {
            time: other.time,
            pid: other.pid,
            tid: other.tid,
            kind: CallKind::Other(Box::new(other.kind)),
        };
        return Some((record, &[]));
    }
    let (_misc_and_size, pid, tid) = (fields.u32()?, Pid(fields.u32()?), Tid(fields.u32()?));
    let (time, event) = (fields.u64()?, fields.u64()?);
    let record = |kind| CallRecord {
        time,
        pid,
        tid,
        kind,
    };
    let Some(length) = fields.u32() else {
        return Some((record(CallKind::Rang), &[]));
    };
    let mut data = Fields(fields.bytes(length as usize)?.get(number_at..)?);
    let (number, first) = (data.u64()?, data.u64()?);
    let Some(abi) = fields.u64() else {
        let (number, value) = (number as i64, first as i64);
        return Some((
            record(CallKind::Left {
                number,
                value,
                event,
            }),
            &[],
        ));
    };
    let mut registers = FewRegisters([0; _]);
    if abi != u64::from(sys::PERF_SAMPLE_REGS_ABI_NONE) {
        for register in &mut registers.0 {
            *register = fields.u64()?;
        }
    }
    let allowance = fields.u64()? as usize;
    let room = fields.bytes(allowance)?;
    let stack = room.get(..fields.u64().unwrap_or(0) as usize)?;
    // A 64-bit program's `int 0x80` has its first argument in another register than rdi.
    let is_int_80 = cfg!(target_arch = "x86_64") && first != registers.0[1];
    let is_native = abi == u64::from(sys::PERF_SAMPLE_REGS_ABI_64);
    let entry = Entry {
        number,
        compat: !is_native || is_int_80,
        registers: is_native.then_some(registers),
        is_long: allowance > SHORT_COPY_BYTES,
    };
    Some((record(CallKind::Entered(entry)), stack))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_call_records() {
        ptally_fuzz::run(2000, |random| {
            let words = (0..random.below(30)).map(|_| random.edge());
            let words = [sys::PERF_RECORD_SAMPLE.into()].into_iter().chain(words);
            let bytes: Vec<_> = words.flat_map(u64::to_ne_bytes).collect();
            assert!(parse(&bytes, 8).is_none_or(|(_, stack)| stack.len() < bytes.len()));
        });
    }
}
