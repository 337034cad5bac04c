//! What procfs tells the tracer and the samplers about threads and their code.

use super::access::{Refusal, refusal};
use super::blocked::Blocked;
use super::procfs::{Stat, numbered, status_field, text};
use crate::CodeMapping;
use ptally_base::Diagnostic;
use ptally_process::{Pid, Tid};
use std::ffi::{CStr, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;

/// The threads of the process `pid`; none if it is gone.
pub fn threads(pid: Pid) -> Vec<Tid> {
    let numbers = numbered(format!("/proc/{pid}/task")).unwrap_or_default();
    numbers.into_iter().map(Tid).collect()
}

/// The name of the thread `tid`.
pub fn name(tid: Tid) -> Option<String> {
    Some(
        text(format!("/proc/{tid}/comm"))
            .ok()?
            .strip_suffix('\n')?
            .to_owned(),
    )
}

/// Whether a thread is on a CPU, or waits only for one.
pub fn is_running(pid: Pid, tid: Tid) -> bool {
    let stat = text(format!("/proc/{pid}/task/{tid}/stat")).unwrap_or_default();
    (stat.rsplit_once(") ")).is_some_and(|(_, rest)| rest.starts_with('R'))
}

/// Where a thread stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It runs on a CPU, or waits for it.
    Runnable {
        /// That CPU.
        cpu: i32,
    },
    /// It sleeps in a system call.
    InCall {
        /// The call's number.
        number: u64,
        /// The stack pointer.
        sp: u64,
        /// The address after the call.
        pc: u64,
    },
}

/// Where the thread `tid` stands, unless it sleeps outside any call.
pub fn standing(tid: Tid) -> Option<Standing> {
    const PROCESSOR: usize = 39;
    if let Some(Blocked { call, sp, pc }) = Blocked::of(tid).ok()? {
        return call.map(|(number, _)| Standing::InCall { number, sp, pc });
    }
    let stat = Stat::read(format_args!("{tid}/task/{tid}")).ok()?;
    let cpu = stat.number(PROCESSOR)? as i32;
    Some(Standing::Runnable { cpu })
}

/// The process that the thread `tid` belongs to.
pub fn process_of(tid: Tid) -> Option<Pid> {
    last_status_number(tid, "Tgid").map(Pid)
}

/// The id that the process `pid` has in its own pid namespace.
pub fn inner_pid(pid: Pid) -> Option<Pid> {
    last_status_number(pid.main_thread(), "NStgid").map(Pid)
}

/// The same for a thread.
pub fn inner_tid(tid: Tid) -> Option<Tid> {
    last_status_number(tid, "NSpid").map(Tid)
}

/// The parent of the process `pid`.
pub fn parent(pid: Pid) -> Option<Pid> {
    last_status_number(pid.main_thread(), "PPid").map(Pid)
}

fn last_status_number(tid: Tid, key: &str) -> Option<u32> {
    let status = text(format!("/proc/{tid}/status")).ok()?;
    status_field(&status, key)?
        .rsplit('\t')
        .next()?
        .parse()
        .ok()
}

/// When the process `pid` started, in nanoseconds since boot, rounded down.
pub fn start_time(pid: Pid) -> Option<u64> {
    const START_TIME: usize = 22;
    /// procfs counts in hundredths of a second, whatever the kernel's own tick.
    const NANOS_PER_TICK: u64 = 10_000_000;
    Some(Stat::read(pid).ok()?.number(START_TIME)? * NANOS_PER_TICK)
}

/// Whether a timer on a CPU clock fires only on the way back to the program. Before Linux 5.10, or
/// 5.16 on aarch64, it can fire inside a system call and make that fail with EINTR.
pub fn cpu_timers_spare_calls() -> bool {
    const SINCE: [u32; 2] = [
        5,
        if cfg!(target_arch = "aarch64") {
            16
        } else {
            10
        },
    ];
    // SAFETY: all zeros is a valid `utsname`, in which the call leaves strings that end with a NUL.
    let release = unsafe {
        let mut system: libc::utsname = std::mem::zeroed();
        libc::uname(&mut system);
        CStr::from_ptr(system.release.as_ptr()).to_owned()
    };
    let release = release.to_string_lossy();
    let numbers = release.split(|c: char| !c.is_ascii_digit());
    numbers
        .map_while(|number| number.parse::<u32>().ok())
        .ge(SINCE)
}

/// Whether a thread of ours traces the thread `tid`.
pub fn is_our_tracee(tid: Tid) -> bool {
    let tracer = last_status_number(tid, "TracerPid").filter(|&tracer| tracer != 0);
    tracer.is_some_and(|tracer| process_of(Tid(tracer)) == Some(Pid::own()))
}

/// Explains why seizing `pid` failed with `error`.
pub fn why_untraceable(pid: Pid, error: &io::Error) -> Diagnostic {
    const VIRTUAL_SIZE: usize = 23;
    let Ok(stat) = Stat::read(pid) else {
        return Diagnostic::new("there is no such process").help("`ps -e` lists those that run");
    };
    match last_status_number(pid.main_thread(), "TracerPid") {
        Some(tracer @ 1..) => Diagnostic::new(format!("pid {tracer} traces it already"))
            .help("a process can have one tracer; detach the other"),
        _ if pid == Pid::own() => Diagnostic::new("it is ptally itself"),
        _ if stat.number(VIRTUAL_SIZE) == Some(0) => {
            Diagnostic::new("it is a zombie or a kernel thread")
        }
        _ if error.kind() == io::ErrorKind::PermissionDenied => {
            let Refusal { cause, remedy } = refusal(pid);
            Diagnostic::new(cause).help(remedy)
        }
        _ => error.into(),
    }
}

/// The mappings of the thread `tid` that are executable or come from a file.
pub fn code_mappings(tid: Tid) -> io::Result<Vec<CodeMapping>> {
    let maps = std::fs::read(format!("/proc/{tid}/maps"))?;
    let mappings = maps.split(|&byte| byte == b'\n').filter_map(parse_mapping);
    Ok(mappings
        .filter(|mapping| mapping.executable || mapping.inode != 0)
        .collect())
}

fn parse_mapping(line: &[u8]) -> Option<CodeMapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut next = || str::from_utf8(fields.next()?).ok();
    let (range, access, offset, device, inode) = (next()?, next()?, next()?, next()?, next()?);
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let ((start, end), (major, minor)) = (range.split_once('-')?, device.split_once(':')?);
    Some(CodeMapping {
        range: Some(hex(start)?..hex(end)?).filter(|range| !range.is_empty())?,
        offset: hex(offset)?,
        device: libc::makedev(hex(major)? as u32, hex(minor)? as u32),
        inode: inode.parse().ok()?,
        path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
        executable: access.contains('x'),
    })
}

/// A copy of our vdso, which is that of every 64-bit process.
pub fn vdso() -> Option<Vec<u8>> {
    // SAFETY: `getauxval` takes and returns plain numbers.
    let start = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) } as *const libc::Elf64_Ehdr;
    // SAFETY: unless it is null, this is the header of an ELF image that stays mapped.
    let header = unsafe { start.as_ref() }?;
    let length = header.e_shoff as usize + usize::from(header.e_shnum * header.e_shentsize);
    // SAFETY: the kernel maps the whole image, which ends with its section headers.
    Some(unsafe { std::slice::from_raw_parts(start.cast::<u8>(), length) }.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_spaces() {
        let mapping = parse_mapping(b"1000-3000 r-xp 00002000 fe:01 77      /a b/c.so").unwrap();
        assert_eq!(
            (mapping.range, mapping.offset, mapping.inode),
            (0x1000..0x3000, 0x2000, 77)
        );
        assert_eq!(
            (mapping.path.to_str(), mapping.executable),
            (Some("/a b/c.so"), true)
        );
    }

    #[test]
    fn fuzz_code_mappings() {
        ptally_fuzz::run(2000, |random| {
            let line = random.garble_text("1000-3000 r-xp 00002000 fe:01 77      /a b/c.so");
            assert!(parse_mapping(line.as_bytes()).is_none_or(|found| !found.range.is_empty()));
        });
    }
}
