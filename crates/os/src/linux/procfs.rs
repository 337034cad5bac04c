//! The small text files under `/proc/PID`.

use super::blocked::Blocked;
use crate::ProcessEntry;
use ptally_process::{Address, Pid, Region, Thread, Tid, smaps};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

/// Reads a procfs file. Names in it may be any bytes.
pub(super) fn text(path: impl AsRef<Path>) -> io::Result<String> {
    // These files report no size; start with room for the usual ones.
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Parses a file of one short line, in one read.
pub(super) fn short_file<T>(tid: Tid, name: &str, parse: impl FnOnce(&str) -> T) -> io::Result<T> {
    let mut line = [0; 256];
    let length = File::open(format!("/proc/{tid}/{name}"))?.read(&mut line)?;
    Ok(parse(&String::from_utf8_lossy(&line[..length])))
}

/// The value of `key` in the text of a `status` file.
pub(super) fn status_field<'a>(status: &'a str, key: &str) -> Option<&'a str> {
    status
        .lines()
        .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

/// A size in a `status` file, in bytes.
pub(super) fn status_size(status: &str, key: &str) -> Option<u64> {
    let kib = status_field(status, key)?.strip_suffix(" kB")?;
    kib.parse::<u64>().ok()?.checked_mul(1024)
}

/// The contents of a `stat` file.
pub(super) struct Stat(String);

impl Stat {
    pub const PARENT: usize = 4;
    pub const FLAGS: usize = 9;
    pub const THREADS: usize = 20;
    pub const RESIDENT_PAGES: usize = 24;
    pub const START_OF_STACK: usize = 28;
    pub const START_OF_BRK: usize = 47;

    /// Of a process, or of any of its threads.
    pub fn read(id: impl Display) -> io::Result<Self> {
        text(format!("/proc/{id}/stat")).map(Self)
    }

    pub fn name(&self) -> &str {
        let inside = || Some(self.0.split_once('(')?.1.rsplit_once(')')?.0);
        inside().unwrap_or_default()
    }

    #[cfg(target_os = "linux")]
    pub fn state(&self) -> Option<char> {
        self.0.rsplit_once(") ")?.1.chars().next()
    }

    /// A field by its number in proc_pid_stat(5).
    pub fn number(&self, field: usize) -> Option<u64> {
        const FIRST_AFTER_NAME: usize = 3;
        let (_, after_name) = self.0.rsplit_once(')')?;
        after_name
            .split_ascii_whitespace()
            .nth(field - FIRST_AFTER_NAME)?
            .parse()
            .ok()
    }
}

/// The numbered entries of a procfs folder, ascending.
pub(super) fn numbered(folder: impl AsRef<Path>) -> io::Result<Vec<u32>> {
    let names = fs::read_dir(folder)?
        .flatten()
        .map(|entry| entry.file_name());
    let mut numbers: Vec<u32> = names
        .filter_map(|name| name.to_str()?.parse().ok())
        .collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// A thread of `pid` that still has the address space, and its `status`. The main thread may
/// have ended before the others.
pub(super) fn thread_with_memory(pid: u32) -> io::Result<Option<(u32, String)>> {
    let has_memory = |status: &String| status_field(status, "VmRSS").is_some();
    let status = text(format!("/proc/{pid}/status"))?;
    if has_memory(&status) {
        return Ok(Some((pid, status)));
    }
    let of = |id| {
        Some((
            id,
            text(format!("/proc/{id}/status")).ok().filter(has_memory)?,
        ))
    };
    Ok(numbered(format!("/proc/{pid}/task"))?
        .into_iter()
        .find_map(of))
}

/// The size of a page in bytes.
pub fn page_size() -> u64 {
    // SAFETY: sysconf takes no pointers.
    let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    size.unsigned_abs()
}

pub(super) fn regions(pid: u32) -> io::Result<Vec<Region>> {
    regions_in(&format!("/proc/{pid}/smaps"))
}

/// The rows of a `maps` or `smaps` file.
pub(super) fn regions_in(path: &str) -> io::Result<Vec<Region>> {
    let mut reader = BufReader::with_capacity(1 << 16, File::open(path)?);
    let mut parser = smaps::Parser::default();
    let mut line = Vec::new();
    while reader.read_until(b'\n', &mut line)? > 0 {
        parser.line(line.strip_suffix(b"\n").unwrap_or(&line));
        line.clear();
        let taken = reader.buffer().len() - parser.lines(reader.buffer()).len();
        reader.consume(taken);
    }
    Ok(parser.finish())
}

/// The threads of `pid`, the main one first. One that ends meanwhile is left out.
pub(super) fn threads(pid: u32, in_pid_namespace: bool) -> Vec<Thread> {
    let mut ids = numbered(format!("/proc/{pid}/task")).unwrap_or_default();
    ids.sort_by_key(|&id| id != pid);
    let read = |id: u32| {
        let file = |name: &str| text(format!("/proc/{pid}/task/{id}/{name}")).ok();
        let inner_id = || {
            status_field(&file("status")?, "NSpid")?
                .rsplit('\t')
                .next()?
                .parse()
                .ok()
        };
        let blocked = Blocked::of(Tid(id)).ok().flatten();
        let call = blocked.and_then(|blocked| blocked.call);
        Some(Thread {
            id: Tid(in_pid_namespace.then(inner_id).flatten().unwrap_or(id)),
            name: file("comm")?.strip_suffix('\n')?.to_owned(),
            stack_pointer: blocked.map(|blocked| Address(blocked.sp)),
            registers: call.map_or(Vec::new(), |(_, args)| args.to_vec()),
            has_all_registers: false,
        })
    };
    ids.into_iter().filter_map(read).collect()
}

/// Lists the processes that run now.
pub fn processes() -> io::Result<Vec<ProcessEntry>> {
    let read = |pid: u32| {
        let stat = Stat::read(pid).ok()?;
        let (thread, pages) = match stat.number(Stat::RESIDENT_PAGES)? {
            0 if stat.number(Stat::THREADS)? > 1 => {
                let (thread, _) = thread_with_memory(pid).ok()??;
                (
                    thread,
                    Stat::read(thread).ok()?.number(Stat::RESIDENT_PAGES)?,
                )
            }
            pages => (pid, pages),
        };
        let program = fs::read_link(format!("/proc/{thread}/exe")).unwrap_or_default();
        let program = program.file_name().unwrap_or_default().to_string_lossy();
        Some(ProcessEntry {
            pid: Pid(pid),
            parent: Pid(stat.number(Stat::PARENT)?.try_into().ok()?),
            name: stat.name().to_owned(),
            program: program.trim_end_matches(" (deleted)").to_owned(),
            resident: pages * page_size(),
        })
    };
    Ok(numbered("/proc")?.into_iter().filter_map(read).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_status_and_smaps() {
        let whole = "7 (a) b) S 1 7 7 0 -1 4194304 80 0\nVmHWM:\t    1204 kB\n\
            1000-3000 rw-p 00002000 fe:01 77   /a b\nRss:   8 kB\nPss:   4 kB\nVmFlags: rd mr\n\
            3000-9000 r-xs 00000000 00:00 0\nRss:  12 kB\nSwap:  4 kB\n";
        ptally_fuzz::run(2000, |random| {
            let stat = Stat(random.garble_text(whole));
            let _ = (
                stat.name(),
                stat.number(Stat::FLAGS),
                status_size(&stat.0, "VmHWM"),
            );
            let mut parser = smaps::Parser::default();
            stat.0.lines().for_each(|line| parser.line(line.as_bytes()));
            let regions = parser.finish();
            assert!(
                regions
                    .iter()
                    .flat_map(|region| [region.start, region.end])
                    .is_sorted()
            );
        });
    }
}
