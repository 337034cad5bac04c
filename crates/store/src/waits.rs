//! Why a thread was off the CPU. The reason is the last frame of each stack of the metric `wait`.

/// What a thread waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum WaitReason {
    /// A mutex, a file lock or a lock of the program's own making.
    Lock,
    /// A condition variable, a semaphore or a queue.
    Condition,
    /// A socket, or a set of descriptors that has one.
    Socket,
    /// A socket that listens for connections, or a set of descriptors that has one.
    Listening,
    /// A pipe.
    Pipe,
    /// A file, or a page of one.
    Disk,
    /// Time to pass.
    Sleep,
    /// The end of a child process or of a thread.
    Child,
    /// A CPU, which other threads had.
    Cpu,
    /// The next period of its cgroup's CPU quota.
    Throttled,
    /// A tracer, which has stopped it. That is ptally, where it records system calls with ptrace.
    Traced,
    /// Something else, which its system call tells.
    Other,
    /// The wait was not seen.
    Unknown,
}

impl WaitReason {
    /// Every reason, each at the index of its number.
    pub const ALL: [Self; 13] = [
        Self::Lock,
        Self::Condition,
        Self::Socket,
        Self::Listening,
        Self::Pipe,
        Self::Disk,
        Self::Sleep,
        Self::Child,
        Self::Cpu,
        Self::Throttled,
        Self::Traced,
        Self::Other,
        Self::Unknown,
    ];

    /// The name of its frame.
    pub fn frame(self) -> &'static str {
        match self {
            Self::Lock => "[lock]",
            Self::Condition => "[condition]",
            Self::Socket => "[socket]",
            Self::Listening => "[listening]",
            Self::Pipe => "[pipe]",
            Self::Disk => "[disk]",
            Self::Sleep => "[sleep]",
            Self::Child => "[child]",
            Self::Cpu => "[waiting for a CPU]",
            Self::Throttled => "[throttled]",
            Self::Traced => "[traced]",
            Self::Other => "[other]",
            Self::Unknown => "[unknown]",
        }
    }

    /// That name without its brackets.
    pub fn name(self) -> &'static str {
        self.frame().trim_matches(['[', ']'])
    }

    /// The reason whose frame is called `name`.
    pub fn of_frame(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|reason| reason.frame() == name)
    }
}
