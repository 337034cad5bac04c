//! What every way of sampling CPU time from outside a process reports.

mod polling;

pub(crate) use polling::copy_stack;
pub use polling::{Polling, Suspend, ThreadTime};

use crate::{CodeMapping, Registers};
use ptally_process::{Pid, Tid};
use std::os::fd::BorrowedFd;
use std::time::Duration;

/// Samples this far apart need neither large buffers nor a prompt reader.
pub const SLOW_PERIOD: Duration = Duration::from_millis(10);

/// A way to sample some processes.
pub trait Engine: Send {
    /// Waits until there is reason to drain, or `stop` is readable.
    fn wait(&mut self, stop: BorrowedFd);

    /// Passes on what has happened since the last call, in no particular order.
    fn drain(&mut self, each: &mut dyn FnMut(Record));

    /// The figures for the whole time so far.
    fn totals(&self) -> Totals;

    /// Engines that take over this one's samples for as long as they exist, one for each CPU. Each
    /// needs a thread of its own, which then runs in place of the thread that was just sampled.
    fn prompt_readers(&mut self) -> Vec<Box<dyn Engine>> {
        Vec::new()
    }
}

/// Is shown each sample while its thread is still stopped.
pub type Inspector = Box<dyn FnMut(Pid, Tid, &mut Sample) + Send>;

/// What an [`Engine`] has counted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// All the CPU time that the sampled threads have used, whether sampled or not.
    pub cpu_time: Duration,
    /// The records that were lost, where the system keeps count. [`Kind::Lost`] tells of the same
    /// ones, but only once a later record fits.
    pub lost: u64,
}

/// Something that happened to a thread.
#[derive(Debug)]
pub struct Record {
    /// When, in nanoseconds since boot.
    pub time: u64,
    /// The thread's process.
    pub pid: Pid,
    /// The thread.
    pub tid: Tid,
    /// What happened.
    pub kind: Kind,
}

/// What a [`Record`] tells.
#[derive(Debug)]
pub enum Kind {
    /// The thread used one more period of CPU time.
    Sample(Box<Sample>),
    /// It had a page fault at this address.
    Faulted(u64),
    /// It got a CPU, or left one.
    Switched(Switch),
    /// It mapped code.
    Mapped(CodeMapping),
    /// It runs a new program of this name.
    Executed(String),
    /// It took this name.
    Named(String),
    /// It is new.
    Started {
        /// The process of the thread that started it.
        parent_pid: Pid,
        /// The thread that started it.
        parent_tid: Tid,
    },
    /// It has ended.
    Ended,
    /// This many records did not fit in the buffer.
    Lost(u64),
}

/// A context switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    /// The thread runs.
    In,
    /// It waits for something.
    Blocked,
    /// It could have run on.
    Preempted,
}

/// A thread's state at one tick of its clock.
#[derive(Debug, Default)]
pub struct Sample {
    /// How many periods of CPU time it stands for.
    pub periods: u32,
    /// The CPU that it ran on, if known.
    pub cpu: Option<u32>,
    /// Tells apart two events that sample one thread on one CPU.
    pub event: u64,
    /// The address of the page fault, if it is of one.
    pub address: u64,
    /// Whether it was in the kernel. The registers are then those that it entered with.
    pub in_kernel: bool,
    /// Its registers, unless it is a 32-bit thread or is too close to its end to have any.
    pub registers: Option<Registers>,
    /// Its stack, from the stack pointer up.
    pub stack: Vec<u8>,
    /// What its first reader has found out, for a later one.
    pub attachment: Option<Box<dyn std::any::Any + Send>>,
}
