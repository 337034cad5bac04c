//! The records in a perf buffer, laid out as `perf_event_open(2)` describes.

use crate::sampling::{Kind, Record, Sample, Switch};
use crate::{CodeMapping, Registers};
use perf_event_open_sys::bindings as sys;
use ptally_process::{Pid, Tid};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

pub(super) const ADDRESS_FIELDS: u64 =
    (sys::PERF_SAMPLE_TID | sys::PERF_SAMPLE_TIME | sys::PERF_SAMPLE_ADDR | sys::PERF_SAMPLE_ID)
        as u64;
pub(super) const SAMPLE_FIELDS: u64 =
    ADDRESS_FIELDS | (sys::PERF_SAMPLE_REGS_USER | sys::PERF_SAMPLE_STACK_USER) as u64;

/// The size of a sample that has only [`ADDRESS_FIELDS`].
pub(super) const ADDRESS_SAMPLE_BYTES: usize = 40;

/// Other records end with three of the sample's fields: thread, time and event.
const TRAILER_BYTES: usize = 24;

/// rax to rip, then r8 to r15.
#[cfg(target_arch = "x86_64")]
pub(super) const REGISTER_MASK: u64 = 0x00ff_01ff;
/// x0 to x30, sp and pc.
#[cfg(target_arch = "aarch64")]
pub(super) const REGISTER_MASK: u64 = (1 << Registers::COUNT) - 1;

/// The DWARF number of the register that a sample gives at `position`.
fn dwarf_number(position: usize) -> u16 {
    const X86_64: [u16; 17] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15];
    if cfg!(target_arch = "x86_64") {
        X86_64[position]
    } else {
        position as u16
    }
}

pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn u16(&mut self) -> Option<u16> {
        Some(u16::from_ne_bytes(self.bytes(2)?.try_into().ok()?))
    }

    pub fn u32(&mut self) -> Option<u32> {
        Some(u32::from_ne_bytes(self.bytes(4)?.try_into().ok()?))
    }

    pub fn u64(&mut self) -> Option<u64> {
        Some(u64::from_ne_bytes(self.bytes(8)?.try_into().ok()?))
    }

    fn text(self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

/// Reads one record, unless it is of a kind that we have no use for.
pub(super) fn parse(bytes: &[u8], cpu: u32) -> Option<Record> {
    let mut fields = Fields(bytes);
    let (kind, misc, _size) = (fields.u32()?, u32::from(fields.u16()?), fields.u16()?);
    let (mut pid, mut tid, time);
    if kind == sys::PERF_RECORD_SAMPLE {
        (pid, tid, time) = (fields.u32()?, fields.u32()?, fields.u64()?);
    } else {
        let mut trailer = Fields(bytes.last_chunk::<TRAILER_BYTES>()?);
        (pid, tid, time) = (trailer.u32()?, trailer.u32()?, trailer.u64()?);
    }
    let kind = match kind {
        sys::PERF_RECORD_SAMPLE if bytes.len() == ADDRESS_SAMPLE_BYTES => {
            Kind::Faulted(fields.u64()?)
        }
        sys::PERF_RECORD_SAMPLE => Kind::Sample(Box::new(sample(fields, misc, cpu)?)),
        sys::PERF_RECORD_MMAP2 => Kind::Mapped(mapping(fields)?),
        sys::PERF_RECORD_COMM => {
            // One thread can name another, so the trailer's is not the one that is meant.
            (pid, tid) = (fields.u32()?, fields.u32()?);
            let name = String::from_utf8_lossy(fields.text()).into_owned();
            match misc & sys::PERF_RECORD_MISC_COMM_EXEC {
                0 => Kind::Named(name),
                _ => Kind::Executed(name),
            }
        }
        sys::PERF_RECORD_FORK => {
            let (parent_pid, parent_tid);
            (pid, parent_pid) = (fields.u32()?, fields.u32()?);
            (tid, parent_tid) = (fields.u32()?, fields.u32()?);
            Kind::Started {
                parent_pid: Pid(parent_pid),
                parent_tid: Tid(parent_tid),
            }
        }
        sys::PERF_RECORD_SWITCH => Kind::Switched(match misc {
            _ if misc & sys::PERF_RECORD_MISC_SWITCH_OUT == 0 => Switch::In,
            _ if misc & sys::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT == 0 => Switch::Blocked,
            _ => Switch::Preempted,
        }),
        sys::PERF_RECORD_EXIT => Kind::Ended,
        sys::PERF_RECORD_LOST => {
            let _event = fields.u64()?;
            Kind::Lost(fields.u64()?)
        }
        _ => return None,
    };
    Some(Record {
        time,
        pid: Pid(pid),
        tid: Tid(tid),
        kind,
    })
}

fn sample(mut fields: Fields, misc: u32, cpu: u32) -> Option<Sample> {
    let (address, event, abi) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let mut registers = Registers::default();
    if abi != u64::from(sys::PERF_SAMPLE_REGS_ABI_NONE) {
        for position in 0..Registers::COUNT {
            registers.set(dwarf_number(position), fields.u64()?);
        }
    }
    let allowance = fields.u64()? as usize;
    let room = fields.bytes(allowance)?;
    let used = if allowance == 0 {
        0
    } else {
        fields.u64()? as usize
    };
    Some(Sample {
        attachment: None,
        periods: 1,
        cpu: Some(cpu),
        event,
        address,
        in_kernel: misc & sys::PERF_RECORD_MISC_CPUMODE_MASK == sys::PERF_RECORD_MISC_KERNEL,
        registers: (abi == u64::from(sys::PERF_SAMPLE_REGS_ABI_64)).then_some(registers),
        stack: room.get(..used)?.to_vec(),
    })
}

fn mapping(mut fields: Fields) -> Option<CodeMapping> {
    let _thread = fields.u64()?;
    let (start, length, offset) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let (device, inode) = (libc::makedev(fields.u32()?, fields.u32()?), fields.u64()?);
    let (_generation, _protection_and_flags) = (fields.u64()?, fields.u64()?);
    Some(CodeMapping {
        range: start..start.checked_add(length)?,
        offset,
        device,
        inode,
        path: OsStr::from_bytes(fields.text()).into(),
        executable: true,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_perf_records() {
        ptally_fuzz::run(2000, |random| {
            let kind = random.below(u64::from(sys::PERF_RECORD_SWITCH) + 2);
            let words = (0..random.below(50)).map(|_| random.edge());
            let bytes: Vec<_> = [kind]
                .into_iter()
                .chain(words)
                .flat_map(u64::to_ne_bytes)
                .collect();
            if let Some(Kind::Sample(sample)) = parse(&bytes, 0).map(|record| record.kind) {
                assert!(sample.stack.len() < bytes.len());
            }
        });
    }
}
