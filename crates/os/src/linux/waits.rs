//! What procfs tells of a thread that is not running. Nothing here stops or wakes it.

use super::procfs::{Stat, short_file, text};
use super::ptrace::Tracee;
use ptally_process::{Pid, Tid};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

pub use super::blocked::Blocked;

/// The scheduler's counts for a thread. Its present turn, or its wait for one, may be missing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Nanoseconds on a CPU.
    pub running: u64,
    /// Nanoseconds for which it could have run, and did not.
    pub queued: u64,
    /// How often it got a CPU.
    pub turns: u64,
}

impl Counters {
    /// `None` if the thread is gone, or the kernel lacks CONFIG_SCHED_INFO.
    pub fn of(tid: Tid) -> Option<Self> {
        let parse = |line: &str| {
            let mut numbers = line.split_ascii_whitespace().map(|word| word.parse().ok());
            Some(Self {
                running: numbers.next()??,
                queued: numbers.next()??,
                turns: numbers.next()??,
            })
        };
        short_file(tid, "schedstat", parse).ok()?
    }
}

/// What `stat` tells of one thread.
#[derive(Clone, Debug)]
pub struct Status {
    /// Its name.
    pub name: String,
    /// Its state, as `ps` shows it.
    pub state: char,
    /// When it started, in nanoseconds since boot, to within 5 ms.
    pub start: u64,
    /// Tells one exec from the next, unless the thread is in the midst of one.
    pub image: Option<[u64; 2]>,
}

impl Status {
    /// `None` if the thread is gone.
    pub fn of(tid: Tid) -> Option<Self> {
        const START_TIME: usize = 22;
        const START_OF_CODE: usize = 26;
        const NANOS_PER_TICK: u64 = 10_000_000;
        let stat = Stat::read(format_args!("{tid}/task/{tid}")).ok()?;
        let image = [START_OF_CODE, Stat::START_OF_STACK].map(|field| stat.number(field));
        let image = image.map(Option::unwrap_or_default);
        Some(Self {
            name: stat.name().to_owned(),
            state: stat.state()?,
            start: stat.number(START_TIME)? * NANOS_PER_TICK + NANOS_PER_TICK / 2,
            image: (!image.contains(&0)).then_some(image),
        })
    }
}

/// The function of the kernel in which a thread sleeps, if the kernel tells.
pub fn kernel_function(tid: Tid) -> String {
    short_file(tid, "wchan", str::to_owned).unwrap_or_default()
}

/// The processes that a thread has started and not yet collected.
pub fn children(tid: Tid) -> Vec<Pid> {
    let list = text(format!("/proc/{tid}/task/{tid}/children")).unwrap_or_default();
    list.split(' ').filter_map(|pid| pid.parse().ok()).collect()
}

/// Copies a thread's memory up to the first unreadable page, and returns how much that was.
pub fn read_memory(tid: Tid, address: u64, buffer: &mut [u8]) -> usize {
    Tracee(tid).read(address, buffer)
}

/// The nanoseconds for which the threads of `pid` have run; 0 if it is gone.
pub fn cpu_time(pid: Pid) -> u64 {
    let mut clock = 0;
    // SAFETY: the call only fills in `clock`.
    match unsafe { libc::clock_getcpuclockid(pid.0.cast_signed(), &mut clock) } {
        0 => crate::clock::read(clock),
        _ => 0,
    }
}

/// The same for the calling thread.
pub fn own_cpu_time() -> u64 {
    crate::clock::read(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// How many CPUs the machine has, whatever we may use of them.
pub fn cpu_count() -> u64 {
    // SAFETY: `sysconf` takes and returns plain numbers.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as u64
}

/// What a descriptor refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descriptor {
    /// A socket, with its inode.
    Socket(u64),
    /// A pipe without a name.
    Pipe,
    /// A file, or a pipe with a name.
    Path,
    /// A terminal or another device.
    Device,
    /// An eventfd, a signalfd, a timer or the like; also one that is closed.
    Notifier,
}

impl Descriptor {
    /// Goes by the name alone: `stat` would hang with the thread, on a file server that is down.
    pub fn of(tid: Tid, fd: i32) -> Self {
        let target = fs::read_link(format!("/proc/{tid}/fd/{fd}")).unwrap_or_default();
        match target.as_os_str().as_bytes() {
            name if name.starts_with(b"socket:") => {
                let inode = String::from_utf8_lossy(name);
                let inode = inode.trim_matches(|c: char| !c.is_ascii_digit());
                Self::Socket(inode.parse().unwrap_or(0))
            }
            name if name.starts_with(b"pipe:") => Self::Pipe,
            name if name.starts_with(b"/dev/") && !name.starts_with(b"/dev/shm/") => Self::Device,
            name if name.starts_with(b"/") => Self::Path,
            _ => Self::Notifier,
        }
    }
}

/// The first few hundred descriptors that the epoll instance `fd` watches.
pub fn watched_by(tid: Tid, fd: i32) -> Vec<i32> {
    const MOST_BYTES: u64 = 32 << 10;
    let mut info = String::new();
    let file = File::open(format!("/proc/{tid}/fdinfo/{fd}"));
    let _ = file.and_then(|file| file.take(MOST_BYTES).read_to_string(&mut info));
    let watched = |line: &str| {
        let rest = line.strip_prefix("tfd:")?;
        rest.trim_start().split_once(' ')?.0.parse().ok()
    };
    info.lines().filter_map(watched).collect()
}
