//! What is counted by stack, and how well.

use crate::Blocks;
use ptally_base::units::Unit;

/// What can be attributed to a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Metric {
    /// Requested bytes not freed when the process image ended.
    Live,
    /// All requested bytes.
    Allocated,
    /// Requested bytes live at the heap's maximum.
    Peak,
    /// The resident part of live blocks.
    Resident,
    /// Free bytes kept resident because a live block shares their page.
    Pinned,
    /// Bytes of direct `mmap` still mapped.
    Mapped,
    /// CPU samples.
    Cpu,
    /// Nanoseconds off the CPU. Each stack ends in a [`crate::WaitReason`].
    Wait,
    /// Nanoseconds on the CPU, by thread alone.
    Running,
    /// System calls.
    Syscalls,
    /// Nanoseconds spent in system calls.
    SyscallTime,
    /// System calls that failed.
    SyscallErrors,
    /// Page faults.
    Faults,
}

impl Metric {
    /// Every metric.
    pub const ALL: [Self; 13] = [
        Self::Live,
        Self::Allocated,
        Self::Peak,
        Self::Resident,
        Self::Pinned,
        Self::Mapped,
        Self::Cpu,
        Self::Wait,
        Self::Running,
        Self::Syscalls,
        Self::SyscallTime,
        Self::SyscallErrors,
        Self::Faults,
    ];

    /// Its name on the command line and in SQL.
    pub fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::Allocated => "allocated",
            Self::Peak => "peak",
            Self::Resident => "resident",
            Self::Pinned => "pinned",
            Self::Mapped => "mapped",
            Self::Cpu => "cpu",
            Self::Wait => "wait",
            Self::Running => "running",
            Self::Syscalls => "syscalls",
            Self::SyscallTime => "syscall-time",
            Self::SyscallErrors => "syscall-errors",
            Self::Faults => "faults",
        }
    }

    /// The events that must be recorded for it.
    pub fn event(self) -> EventKind {
        match self {
            Self::Live
            | Self::Allocated
            | Self::Peak
            | Self::Resident
            | Self::Pinned
            | Self::Mapped => EventKind::Heap,
            Self::Cpu => EventKind::Cpu,
            Self::Wait | Self::Running => EventKind::Wall,
            Self::Syscalls | Self::SyscallTime | Self::SyscallErrors => EventKind::Syscalls,
            Self::Faults => EventKind::Faults,
        }
    }

    /// What its figures count.
    pub fn unit(self) -> Unit {
        match self {
            Self::Live
            | Self::Allocated
            | Self::Peak
            | Self::Resident
            | Self::Pinned
            | Self::Mapped => Unit::Bytes,
            Self::Wait | Self::Running | Self::SyscallTime => Unit::Nanoseconds,
            Self::Cpu | Self::Syscalls | Self::SyscallErrors | Self::Faults => Unit::Count,
        }
    }
}

/// A kind of event that a recording may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// Allocations, frees and mappings.
    Heap,
    /// CPU samples.
    Cpu,
    /// Each thread's time on and off the CPU.
    Wall,
    /// System calls.
    Syscalls,
    /// Page faults.
    Faults,
}

impl EventKind {
    /// Its name on the command line and in the recording's metadata.
    pub fn name(self) -> &'static str {
        match self {
            Self::Heap => "heap",
            Self::Cpu => "cpu",
            Self::Wall => "wall",
            Self::Syscalls => "syscalls",
            Self::Faults => "faults",
        }
    }
}

/// A figure, and how well it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Amount {
    /// Bytes, or whatever the metric counts.
    pub value: i64,
    /// How many blocks, for `live`, `allocated` and `peak`.
    pub count: i64,
    /// The variance of `value` that sampling causes.
    pub variance: f64,
}

impl Amount {
    /// The standard error of `value`; 0 if it is exact.
    pub fn standard_error(&self) -> u64 {
        self.variance.max(0.0).sqrt().round() as u64
    }
}

impl std::ops::AddAssign for Amount {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.value = self.value.saturating_add(other.value);
        self.count = self.count.saturating_add(other.count);
        self.variance += other.variance;
    }
}

impl std::ops::Sub for Amount {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self {
            value: self.value.saturating_sub(other.value),
            count: self.count.saturating_sub(other.count),
            variance: self.variance - other.variance,
        }
    }
}

impl From<Blocks> for Amount {
    #[inline]
    fn from(blocks: Blocks) -> Self {
        Self {
            value: blocks.size,
            count: blocks.count,
            variance: blocks.variance,
        }
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), |mut total, amount| {
            total += amount;
            total
        })
    }
}
