//! What a blocked thread waits for.
//!
//! Its system call and that call's descriptors mostly tell. A futex, or a descriptor by which
//! another thread or process will wake it, can stand for anything. There, the names of the nearest
//! functions decide.

use super::sampler::MILLISECOND;
use super::sockets::Sockets;
use crate::modules::Modules;
use crate::stacks::Frame;
use crate::syscalls::Call;
use ptally_base::{Language, Origin};
use ptally_binary::Detail;
use ptally_os::linux::waits::{self, Descriptor, Status};
use ptally_process::Tid;
use ptally_store::WaitReason::{
    self, Child, Condition, Disk, Listening, Lock, Other, Pipe, Sleep, Socket, Traced,
};
use rustc_hash::FxHashMap;
use std::cell::OnceCell;

/// So many named functions above a wait may say what it is.
const NEAR: usize = 6;
/// A larger set is judged by its first descriptors.
const MOST_DESCRIPTORS: usize = 256;

/// What the kernel shows of a wait.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Clue {
    Certain(WaitReason),
    /// A futex, with what its arguments suggest.
    Futex(WaitReason),
    /// A wait to be woken through a descriptor, with what it is unless it is part of a lock.
    WakeUp(WaitReason),
}

/// What the names in one stack say, worked out when first needed.
#[derive(Default)]
pub(super) struct Hints(OnceCell<Option<WaitReason>>);

impl Clue {
    /// `frames` are root first.
    pub fn reason(self, hints: &Hints, frames: &[Frame], modules: &Modules) -> WaitReason {
        let by_native_names = || {
            *hints.0.get_or_init(|| {
                let name = |frame: &Frame| match frame {
                    Frame::Native { module, address } => {
                        let named = modules
                            .get(*module)
                            .name_frame(*address, Detail::SymbolTables);
                        named.function_name().map(str::to_owned)
                    }
                    _ => None,
                };
                by_native_names(frames.iter().rev().take(2 * NEAR).filter_map(name))
            })
        };
        match self {
            Self::Certain(reason) => reason,
            Self::Futex(usual) => {
                (by_source_names(frames).or_else(by_native_names)).unwrap_or(usual)
            }
            Self::WakeUp(_) if by_native_names() == Some(Lock) => Lock,
            Self::WakeUp(usual) => usual,
        }
    }
}

/// The words of a function's own name, in lower case: `lock acquire` of `db::LockAcquire<T>`.
fn words(function: &str) -> Vec<String> {
    let (mut words, mut depth, mut last) = (Vec::<String>::new(), 0_usize, '_');
    for c in function.chars() {
        match c {
            '<' => depth += 1,
            '>' => depth = depth.saturating_sub(1),
            _ if depth > 0 => {}
            ':' | '.' => words.clear(),
            _ if c.is_alphabetic() => {
                let goes_on = last.is_alphabetic() && !(c.is_uppercase() && last.is_lowercase());
                match words.last_mut().filter(|_| goes_on) {
                    Some(word) => word.push(c.to_ascii_lowercase()),
                    None => words.push(c.to_ascii_lowercase().into()),
                }
            }
            _ => {}
        }
        last = c;
    }
    words
}

/// `names` are leaf first.
fn by_native_names(names: impl Iterator<Item = String>) -> Option<WaitReason> {
    let near = names.filter(|name| !name.contains("syscall")).take(NEAR);
    let mut near: Vec<_> = near.map(|name| words(&name)).collect();
    // A thread that looks after locks is not waiting for one.
    let is_service = |word: &String| ["thread", "main", "loop", "worker"].contains(&&**word);
    near.retain(|words| !words.last().is_some_and(is_service));
    let has = |any: &[&str]| near.iter().flatten().any(|word| any.contains(&&**word));
    let kinds: [(&[&str], _); 3] = [
        (&["lock", "lwlock", "mutex", "rwlock"], Lock),
        (&["join", "clockjoin", "timedjoin"], Child),
        (&["cond"], Condition),
    ];
    let (_, reason) = kinds.into_iter().find(|(words, _)| has(words))?;
    Some(reason)
}

/// A runtime builds all its waits on one primitive, so only the function that the program called
/// tells. Python's locks and Java's monitors have none. `frames` are root first.
fn by_source_names(frames: &[Frame]) -> Option<WaitReason> {
    let source = frames.iter().rev().filter_map(|frame| match frame {
        Frame::Runtime(frame) => Some(frame),
        _ => None,
    });
    // JavaScript has no locks.
    (source.clone().next()).filter(|frame| frame.provenance.language != Language::JavaScript)?;
    let inside = (source.clone()).take_while(|frame| frame.provenance.origin != Origin::Client);
    let verbs: Vec<_> = (inside.map(|frame| words(&frame.function)))
        .filter_map(|words| words.into_iter().next())
        .collect();
    let has = |any: &[&str]| {
        verbs
            .iter()
            .take(2 * NEAR)
            .any(|verb| any.contains(&&**verb))
    };
    let is_called = source
        .clone()
        .any(|frame| frame.provenance.origin == Origin::Client);
    Some(match () {
        () if has(&["sleep"]) => Sleep,
        () if has(&["join"]) => Child,
        () if has(&["wait", "await", "take", "poll", "waiting"]) => Condition,
        () if is_called || has(&["lock"]) => Lock,
        () => Condition,
    })
}

/// Reads clues, and remembers what epoll instances watch.
#[derive(Default)]
pub(super) struct Clues {
    /// By thread, descriptor and stack pointer, each with the time until which it is trusted.
    epolls: FxHashMap<(Tid, i32, u64), (Option<Clue>, u64)>,
    sockets: Sockets,
}

impl Clues {
    pub fn of(&mut self, tid: Tid, call: Option<&Call>, sp: u64) -> Clue {
        let Some((name, args)) = call.and_then(|call| Some((call.known_name()?, call.args))) else {
            return by_state(tid);
        };
        let (fd, is_set) = (args[0] as i32, |millis: u64| millis as i32 >= 0);
        let timed = |has_timeout| Clue::WakeUp(if has_timeout { Sleep } else { Other });
        Clue::Certain(match name {
            "futex" | "futex_time64" => return futex(args[1] as i32, args[2] as u32),
            "futex_wait" | "futex_waitv" | "semop" | "semtimedop" => return Clue::Futex(Condition),
            "nanosleep" | "clock_nanosleep" | "clock_nanosleep_time64" => Sleep,
            "wait4" | "waitid" | "waitpid" | "vfork" | "clone" | "clone3" => Child,
            "flock" => Lock,
            "fcntl" if matches!(args[1] as i32, libc::F_SETLKW | libc::F_OFD_SETLKW) => Lock,
            "accept" | "accept4" => Listening,
            "connect" | "recvfrom" | "recvmsg" | "recvmmsg" | "sendto" | "sendmsg" | "sendmmsg"
            | "socketcall" => Socket,
            "fsync" | "fdatasync" | "sync" | "syncfs" | "msync" | "sync_file_range" | "pread64"
            | "pwrite64" | "preadv" | "pwritev" | "io_getevents" | "io_pgetevents" => Disk,
            "read" | "readv" | "write" | "writev" | "preadv2" | "pwritev2" | "sendfile" => {
                match Descriptor::of(tid, fd) {
                    Descriptor::Socket(_) => Socket,
                    Descriptor::Pipe => Pipe,
                    Descriptor::Path if waits::kernel_function(tid).contains("pipe") => Pipe,
                    Descriptor::Path => Disk,
                    Descriptor::Device => return by_state(tid),
                    Descriptor::Notifier => return Clue::WakeUp(Other),
                }
            }
            "epoll_wait" | "epoll_pwait" => {
                return self.epoll(tid, fd, sp).unwrap_or(timed(is_set(args[3])));
            }
            "epoll_pwait2" => return self.epoll(tid, fd, sp).unwrap_or(timed(args[3] != 0)),
            "poll" => {
                return self
                    .by_set(tid, polled(tid, args))
                    .unwrap_or(timed(is_set(args[2])));
            }
            "ppoll" => {
                return self
                    .by_set(tid, polled(tid, args))
                    .unwrap_or(timed(args[2] != 0));
            }
            "select" | "pselect6" => {
                return self
                    .by_set(tid, selected(tid, args))
                    .unwrap_or(timed(args[4] != 0));
            }
            // The kernel's lock on the address space.
            "mmap" | "munmap" | "mprotect" | "mremap" | "madvise" | "brk" => Other,
            _ => return by_state(tid),
        })
    }

    /// The kernel holds the instance's lock while it lists it, so a large one is seldom read.
    fn epoll(&mut self, tid: Tid, fd: i32, sp: u64) -> Option<Clue> {
        const MOST_REMEMBERED: usize = 4096;
        const TRUSTED_PER_WORK: u64 = 500;
        let (now, key) = (ptally_os::now(), (tid, fd, sp));
        if let Some(&(clue, _)) = self.epolls.get(&key).filter(|(_, until)| now < *until) {
            return clue;
        }
        if self.epolls.len() >= MOST_REMEMBERED {
            self.epolls.clear();
        }
        let clue = self.by_set(tid, waits::watched_by(tid, fd));
        let trusted = ((ptally_os::now() - now) * TRUSTED_PER_WORK).min(5000 * MILLISECOND);
        self.epolls.insert(key, (clue, now + trusted));
        clue
    }

    /// `None` if it has none of the descriptors that carry data.
    fn by_set(&mut self, tid: Tid, mut descriptors: Vec<i32>) -> Option<Clue> {
        /// A server opens its listening sockets early, so they have low numbers.
        const MOST_SOCKETS: usize = 16;
        descriptors.retain(|&fd| fd >= 0);
        descriptors.sort_unstable();
        let mut kinds = Vec::new();
        let socket = |fd| match Descriptor::of(tid, fd) {
            Descriptor::Socket(inode) => Some((fd, inode)),
            kind => {
                kinds.push(kind);
                None
            }
        };
        let descriptors = descriptors.into_iter().take(MOST_DESCRIPTORS);
        let mut sockets = descriptors.filter_map(socket).take(MOST_SOCKETS).peekable();
        if sockets.peek().is_some() {
            let listens = self.sockets.any_listens(tid, sockets);
            return Some(Clue::Certain(if listens { Listening } else { Socket }));
        }
        match () {
            () if kinds.contains(&Descriptor::Device) => Some(Clue::Certain(Other)),
            // Event loops keep a pipe to wake themselves with, beside their eventfd or signalfd.
            () if kinds.is_empty() || kinds.contains(&Descriptor::Notifier) => None,
            () => Some(Clue::WakeUp(Pipe)),
        }
    }
}

/// The C library's mutexes wait for the value 2, or for one with this bit. It waits for the end of
/// a thread on that thread's id, in a futex that is not private.
fn futex(operation: i32, value: u32) -> Clue {
    const WAITERS: u32 = 1 << 31;
    const LOCK_PI2: i32 = 13;
    let is_private = operation & libc::FUTEX_PRIVATE_FLAG != 0;
    match operation & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME) {
        libc::FUTEX_LOCK_PI | LOCK_PI2 => Clue::Certain(Lock),
        libc::FUTEX_WAIT if value == 2 || (value > WAITERS && value != u32::MAX) => {
            Clue::Futex(Lock)
        }
        _ if !is_private && (4..1 << 22).contains(&value) => Clue::Certain(Child),
        _ => Clue::Futex(Condition),
    }
}

/// For a page fault, and for a call that says too little.
fn by_state(tid: Tid) -> Clue {
    let function = waits::kernel_function(tid);
    Clue::Certain(match () {
        // After a stop and a continue, a call goes on as `restart_syscall`.
        () if function.contains("nanosleep") => Sleep,
        () if function.contains("futex") => return Clue::Futex(Condition),
        () if function.contains("pipe") => Pipe,
        () if function.contains("ptrace_stop") => Traced,
        () if function.contains("rwsem") || function.contains("exec") => Other,
        () if Status::of(tid).is_some_and(|status| status.state == 'D') => Disk,
        () => Other,
    })
}

fn read(tid: Tid, address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; if address == 0 { 0 } else { length }];
    let length = waits::read_memory(tid, address, &mut bytes);
    bytes.truncate(length);
    bytes
}

fn polled(tid: Tid, [array, count, ..]: [u64; 6]) -> Vec<i32> {
    let bytes = read(
        tid,
        array,
        (count as u32 as usize).min(MOST_DESCRIPTORS) * 8,
    );
    let fd = |entry: &[u8]| Some(i32::from_ne_bytes(*entry.first_chunk()?));
    bytes.chunks(8).filter_map(fd).collect()
}

fn selected(tid: Tid, [count, reading, writing, ..]: [u64; 6]) -> Vec<i32> {
    let count = (count as u32 as usize).min(libc::FD_SETSIZE);
    let sets = [reading, writing].map(|set| read(tid, set, count.div_ceil(8)));
    let has = |set: &Vec<u8>, fd: usize| {
        set.get(fd / 8)
            .is_some_and(|bits| bits >> (fd % 8) & 1 != 0)
    };
    let members = (0..count).filter(|&fd| sets.iter().any(|set| has(set, fd)));
    members.map(|fd| fd as i32).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_words_of_the_nearest_names_tell_a_lock() {
        for (names, expected) in [
            (
                "epoll_wait WaitEventSetWait WaitLatch ProcSleep LockAcquireExtended",
                Some(Lock),
            ),
            ("epoll_wait WaitEventSetWait WaitLatch pg_sleep", None),
            (
                "syscall std::sys::sync::mutex::futex::Mutex::lock_contended",
                Some(Lock),
            ),
            (
                "pthread_cond_wait Mutex::wait<std::unique_lock<m>> read_block clock_tick",
                Some(Condition),
            ),
            ("pthread_cond_wait lock_timeout_thread", Some(Condition)),
            ("__pthread_clockjoin_ex main", Some(Child)),
            ("a b c d e f lock", None),
        ] {
            assert_eq!(
                by_native_names(names.split(' ').map(str::to_owned)),
                expected,
                "{names}"
            );
        }
    }
}
