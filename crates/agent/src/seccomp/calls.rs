//! Every system call that the agent makes, with the arguments that never vary.
//!
//! Calls are made from this table and filters are asked about it, so the two cannot differ.

use crate::arch::CURRENT_DIRECTORY;
use crate::arch::{self, call};

/// An argument that the caller gives.
const ANY: Option<usize> = None;
const fn is(value: usize) -> Option<usize> {
    Some(value)
}

const HERE: Option<usize> = is(CURRENT_DIRECTORY);
const READ_WRITE: Option<usize> = is(3);
const CLOEXEC_NONBLOCK: usize = 0o2004000;
const PRIVATE_ANONYMOUS_NORESERVE: usize = 0x4022;
const PRIVATE: usize = 2;
const FIXED: usize = 0x10;
const FIXED_NOREPLACE: usize = 0x10_0000;
const RLIMIT_AS: usize = 9;

macro_rules! syscalls {
    ($($name:ident = $number:ident($($argument:expr),*);)*) => {
        /// One use of a system call.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "the table says it all")]
        pub enum Syscall { $($name,)* }

        impl Syscall {
            /// All of them.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The call's number and its arguments, `None` for those that vary.
            #[inline(always)]
            pub(crate) fn pattern(self) -> (usize, &'static [Option<usize>]) {
                match self {
                    $(Self::$name => (call::$number, const { &[$($argument),*] }),)*
                }
            }
        }
    };
}

syscalls! {
    Pid = GETPID();
    ParentPid = GETPPID();
    Tid = GETTID();
    User = GETUID();
    Group = GETGID();
    EffectiveUser = GETEUID();
    EffectiveGroup = GETEGID();
    ProbeThread = TGKILL(ANY, ANY, is(0));
    ThreadName = PRCTL(is(16), ANY);
    BoundingSet = PRCTL(is(23), ANY);
    SecureBits = PRCTL(is(27));
    NameTracer = PRCTL(is(0x5961_6d61), ANY);
    ProbeAddress = SIGPROCMASK(is(usize::MAX), ANY, is(0), is(8));
    SetSignalMask = SIGPROCMASK(is(2), ANY, ANY, is(8));
    FutexWait = FUTEX(ANY, is(0), ANY, ANY);
    FutexWake = FUTEX(ANY, is(1), is(i32::MAX as usize));
    // The kernel makes it for a thread that was stopped in a wait with a timeout.
    Restart = RESTART_SYSCALL();
    Clock = CLOCK_GETTIME(ANY, ANY);
    MapPrivate = MMAP(is(0), ANY, READ_WRITE, is(PRIVATE_ANONYMOUS_NORESERVE), is(usize::MAX));
    MapShared = MMAP(is(0), ANY, READ_WRITE, is(1), ANY);
    MemoryFile = MEMFD_CREATE(ANY, is(3));
    MapCode = MMAP(ANY, ANY, is(5), is(PRIVATE | FIXED_NOREPLACE), ANY, ANY);
    MapData = MMAP(ANY, ANY, READ_WRITE, is(PRIVATE | FIXED), ANY, ANY);
    MapZeroes = MMAP(ANY, ANY, READ_WRITE, is(PRIVATE_ANONYMOUS_NORESERVE | FIXED), is(usize::MAX));
    MapRing = MMAP(ANY, ANY, READ_WRITE, is(1 | FIXED), ANY, ANY);
    MapIsland = MMAP(ANY, ANY, is(5), is(PRIVATE_ANONYMOUS_NORESERVE), is(usize::MAX));
    Protect = MPROTECT(ANY, ANY, ANY);
    Discard = MADVISE(ANY, ANY, is(4));
    Unmap = MUNMAP(ANY, ANY);
    AvoidHugePages = MADVISE(ANY, ANY, is(15));
    WipeOnFork = MADVISE(ANY, ANY, is(18));
    Lock = MLOCK(ANY, ANY);
    LockOnFault = MLOCK2(ANY, ANY, is(1));
    Unlock = MUNLOCK(ANY, ANY);
    Access = FACCESSAT(ANY, ANY, ANY);
    ReadLink = READLINKAT(HERE, ANY, ANY, ANY);
    WorkingDirectory = GETCWD(ANY, ANY);
    Status = FSTATAT(ANY, ANY, ANY);
    Open = OPENAT(ANY, ANY, is(CLOEXEC_NONBLOCK));
    OpenToWrite = OPENAT(ANY, ANY, is(CLOEXEC_NONBLOCK | 2));
    Read = PREAD(ANY, ANY, ANY, ANY);
    SeekEnd = LSEEK(ANY, is(0), is(2));
    AttributeSize = FGETXATTR(ANY, ANY);
    Close = CLOSE(ANY);
    GetLimit = PRLIMIT(is(0), ANY, is(0), ANY);
    Usage = GETRUSAGE(is(0), ANY);
    SetAddressLimit = PRLIMIT(ANY, is(RLIMIT_AS), ANY);
    CreateTimer = TIMER_CREATE(is(3), ANY, ANY);
    SetTimer = TIMER_SETTIME(ANY, is(0), ANY);
    DeleteTimer = TIMER_DELETE(ANY);
    SignalAction = SIGACTION(is(33), ANY, ANY, is(8));
    SignalStack = SIGALTSTACK(ANY, ANY);
    SignalReturn = SIGRETURN(ANY, ANY, ANY, ANY, ANY, ANY);
    // The program's, never the agent's: they tell whether another filter can follow.
    FilterByPrctl = PRCTL(is(22), is(2), ANY);
    FilterBySeccomp = SECCOMP(is(1), ANY, ANY);
}

const _: () = assert!(Syscall::ALL.len() <= u64::BITS as usize);

impl Syscall {
    pub(crate) const TO_SLEEP: [Self; 2] = [Self::FutexWait, Self::Restart];
    /// What an image needs to connect to the recorder.
    pub(crate) const TO_START: [Self; 5] = [
        Self::OpenToWrite,
        Self::Read,
        Self::Close,
        Self::MapShared,
        Self::MapPrivate,
    ];

    /// Makes the call, whether or not it is allowed. `given` fills the arguments that vary.
    ///
    /// # Safety
    /// The arguments must be valid for the call.
    #[inline(always)]
    pub(crate) unsafe fn make(self, given: &[usize]) -> isize {
        let (number, pattern) = self.pattern();
        let (mut arguments, mut given) = ([0; 6], given.iter().copied());
        for (argument, fixed) in arguments.iter_mut().zip(pattern) {
            *argument = fixed.or_else(|| given.next()).unwrap_or(0);
        }
        // SAFETY: the caller vouches for the arguments.
        unsafe { arch::syscall(number, arguments) }
    }
}

/// A set of [`Syscall`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Syscalls(pub u64);

impl Syscalls {
    pub(crate) const ALL: Self = Self(u64::MAX);

    /// The set of `calls`.
    #[inline(always)]
    pub fn of(calls: &[Syscall]) -> Self {
        Self(calls.iter().fold(0, |set, &call| set | 1 << call as u32))
    }

    /// Those for which `test` holds.
    pub(crate) fn such_that(mut test: impl FnMut(Syscall) -> bool) -> Self {
        let chosen = Syscall::ALL.iter().filter(|&&call| test(call));
        Self(chosen.fold(0, |set, &call| set | Self::of(&[call]).0))
    }

    /// Whether one of `calls` is in the set.
    #[inline(always)]
    pub fn has_any(self, calls: &[Syscall]) -> bool {
        self.0 & Self::of(calls).0 != 0
    }
}
