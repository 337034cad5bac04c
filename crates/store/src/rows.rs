//! The rows of a recording, as they are written and read. Times are nanoseconds since boot.

use crate::{CallsiteId, FrameId, MappingId, Upid, Utid};
use ptally_ledger::{Explanation, SiteId};
use ptally_process::{Pid, Tid};
use std::sync::Arc;

/// Names in the `metadata` table.
pub mod key {
    /// The version of ptally that wrote the file.
    pub const VERSION: &str = "ptally_version";
    /// 1 once the recorder has finished.
    pub const COMPLETE: &str = "complete";
    /// What was recorded, as it could be typed.
    pub const COMMAND: &str = "command";
    /// The events asked for, separated by commas.
    pub const EVENTS: &str = "events";
    /// When the recording started.
    pub const START: &str = "start_ts";
    /// The same moment in nanoseconds since 1970.
    pub const START_UNIX: &str = "start_unix_ns";
    /// The time of the last snapshot.
    pub const END: &str = "end_ts";
    /// How the command ended, in words.
    pub const OUTCOME: &str = "outcome";
    /// Mean bytes between heap samples; 0 if every block was recorded.
    pub const INTERVAL: &str = "heap_interval";
    /// When ptally attached to a running process. Its stacks are of what it allocated since.
    pub const ATTACHED: &str = "heap_attached_ts";
    /// The pid of the running process that the user asked to record.
    pub const NAMED_PID: &str = "named_pid";
    /// 1 if the events that were named are not about memory, so that any ledgers are a by-product.
    pub const TIME_ONLY: &str = "time_only";
    /// When the heaps of all processes together were largest.
    pub const HEAP_PEAK: &str = "heap_peak_ts";
    /// How many page faults each sampled one stands for.
    pub const FAULT_PERIOD: &str = "fault_period";
    /// How many heap events arrived.
    pub const HEAP_EVENTS: &str = "heap_events";
    /// How many were lost.
    pub const HEAP_DROPPED: &str = "heap_dropped";
    /// What took the CPU samples: `perf`, `timers`, `ptrace` or `mach`.
    pub const CPU_ENGINE: &str = "cpu_engine";
    /// The nanoseconds of CPU time that one sample stands for.
    pub const CPU_PERIOD: &str = "cpu_period_ns";
    /// All the CPU time used, sampled or not. Timers cannot tell it.
    pub const CPU_TIME: &str = "cpu_time_ns";
    /// The part of it spent in the kernel, if that could not be sampled.
    pub const CPU_KERNEL_UNSAMPLED: &str = "cpu_kernel_unsampled_ns";
    /// How many samples were lost.
    pub const CPU_LOST: &str = "cpu_lost";
    /// What saw the system calls: `tracepoints`, `ptrace`, or `tracepoints and ptrace`.
    pub const SYSCALL_ENGINE: &str = "syscall_engine";
    /// How many calls have their outer frames from another call with the same inner ones.
    pub const SYSCALLS_COMPLETED: &str = "syscall_stacks_completed";
    /// How many lack frames that the tracepoints did not copy.
    pub const SYSCALLS_CUT: &str = "syscall_stacks_cut";
    /// How many of the tracepoints' records were lost.
    pub const SYSCALLS_LOST: &str = "syscall_records_lost";
    /// What timed the waits: `switches` or `procfs`.
    pub const WAIT_ENGINE: &str = "wait_engine";
    /// The nanoseconds of waits that were too short to be seen, and got the stacks of similar ones.
    pub const WAIT_INFERRED: &str = "wait_inferred_ns";
    /// The kernel's highest RSS of the command, or of a descendant that was waited for.
    pub const PEAK_RSS: &str = "peak_rss";
    /// The memory limit of the command's cgroup, or of the ancestor that binds it.
    pub const MEMORY_LIMIT: &str = "memory_limit";
    /// What that cgroup was charged at the last snapshot.
    pub const MEMORY_USED: &str = "memory_used";
    /// How many of its processes the kernel killed for lack of memory during the recording.
    pub const OOM_KILLS: &str = "oom_kills";
}

/// A value in the `metadata` table.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Goes to `int_value`.
    Number(u64),
    /// Goes to `str_value`.
    Text(String),
}

/// Something that limits the recording, in a sentence.
#[derive(Clone, Debug, PartialEq)]
pub struct Note {
    /// When it was noticed.
    pub ts: u64,
    /// The process that it is about.
    pub upid: Option<Upid>,
    /// The sentence.
    pub text: String,
}

/// A process image: an exec starts a new one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    /// Unique in the recording.
    pub upid: Upid,
    /// The system's id; 0 if unknown.
    pub pid: Pid,
    /// The program's file name.
    pub name: String,
    /// When it was first seen.
    pub start_ts: u64,
    /// When it ended, unless it outlived the recording.
    pub end_ts: Option<u64>,
    /// The image that forked, spawned or exec'd it.
    pub parent_upid: Option<Upid>,
    /// Its arguments.
    pub cmdline: String,
    /// Why the hooks could not see its heap.
    pub heap_unseen: Option<String>,
    /// The most requested bytes that it had live at once.
    pub heap_peak: u64,
    /// When that was.
    pub heap_peak_ts: Option<u64>,
    /// Its highest RSS, as far as it was seen.
    pub peak_rss: u64,
    /// Whether that is the kernel's high-water mark as the image ended, and no mere lower bound.
    pub peak_rss_final: bool,
    /// What its stacks once had mapped beyond what they had at any ledger.
    pub mapped_between_ledgers: MappedBytes,
    /// Its sizes when it was first seen, if it is older than the recording.
    pub found: Option<FoundSizes>,
}

/// The sizes of a process that was found running.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FoundSizes {
    /// Its RSS.
    pub rss: u64,
    /// The kernel's high-water mark.
    pub peak: u64,
}

impl Process {
    /// Whether the kernel's high-water `mark` is from before the recording, and so tells nothing of it.
    pub fn is_earlier_peak(&self, mark: u64) -> bool {
        /// The kernel's counts are approximate.
        const SLACK: u64 = 1 << 20;
        self.found.is_some_and(|found| {
            let slack = SLACK.max(found.rss / 32);
            found.peak.saturating_sub(found.rss) > slack && mark <= found.peak
        })
    }
}

/// Bytes of direct mappings, resident or not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MappedBytes {
    /// Those of no file.
    pub anonymous: u64,
    /// The others.
    pub files: u64,
}

/// A thread of one image.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Thread {
    /// Unique in the recording.
    pub utid: Utid,
    /// The system's id; 0 for a row that stands for many short threads.
    pub tid: Tid,
    /// Its latest known name.
    pub name: String,
    /// When it was first seen.
    pub start_ts: u64,
    /// Its image.
    pub upid: Upid,
    /// Whether its tid is the pid.
    pub is_main_thread: bool,
}

/// An executable or library.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mapping {
    /// Unique in the recording.
    pub id: MappingId,
    /// Its path.
    pub name: String,
    /// In hexadecimal; empty if it has none.
    pub build_id: String,
    /// The lowest of the file's own addresses.
    pub start: u64,
    /// The end of them.
    pub end: u64,
}

impl Mapping {
    /// The last part of its path.
    pub fn file_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }
}

/// What sort of code a frame is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum FrameKind {
    /// Code from a file.
    #[default]
    Native,
    /// Generated code.
    Jit,
    /// A function that an interpreter runs.
    Interpreted,
    /// The kernel.
    Kernel,
    /// No code: it stands for callers that are unknown.
    Truncated,
}

impl FrameKind {
    const NAMES: [(Self, &str); 5] = [
        (Self::Native, "native"),
        (Self::Jit, "jit"),
        (Self::Interpreted, "interpreted"),
        (Self::Kernel, "kernel"),
        (Self::Truncated, "truncated"),
    ];

    /// The value in the `type` column.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    pub(crate) fn named(name: &str) -> Self {
        Self::NAMES
            .iter()
            .find(|(_, known)| *known == name)
            .map_or(Self::Native, |&(kind, _)| kind)
    }
}

/// An address in a call stack.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frame {
    /// Ids count up from 0.
    pub id: FrameId,
    /// The outermost function's name; with no symbol, `module+0xADDRESS`.
    pub name: String,
    /// The module.
    pub mapping: Option<MappingId>,
    /// The file's own address of the instruction; with no module, the address in the process.
    pub rel_pc: u64,
    /// What sort of code it is.
    pub kind: FrameKind,
    /// The functions at the address, innermost first. Empty if there is no symbol.
    pub symbols: Vec<Symbol>,
}

impl Frame {
    /// The names that the frame adds to a stack, outermost first.
    pub fn names(&self) -> impl DoubleEndedIterator<Item = &str> {
        let unnamed = self.symbols.is_empty().then_some(self.name.as_str());
        self.symbols
            .iter()
            .rev()
            .map(|symbol| symbol.name.as_str())
            .chain(unnamed)
    }
}

/// A function at an address. All but a frame's last were inlined.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Symbol {
    /// Demangled, without parameters.
    pub name: String,
    /// The source file.
    pub file: Option<String>,
    /// The line in it.
    pub line: Option<u32>,
    /// Set for Python, Java, JavaScript and Go: the language, and who wrote the function.
    pub provenance: Option<ptally_base::Provenance>,
}

/// A stack: a frame and its callers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Callsite {
    /// Ids count up from 0.
    pub id: CallsiteId,
    /// 0 at the root.
    pub depth: u32,
    /// Always below `id`.
    pub parent: Option<CallsiteId>,
    /// The leaf.
    pub frame: FrameId,
}

/// The `heap_name` of figures from the profile that Go's runtime keeps.
pub const GO_HEAP: &str = "go";
/// The [`Site::heap_name`] of CPython's objects of up to 512 bytes.
pub const PYTHON_HEAP: &str = "python.pymalloc";
/// That of pages which no hook explains, under the stack that first touched them.
pub const TOUCHED_HEAP: &str = "pages.touched";
/// That of such pages whose first touch was not seen.
pub const UNSEEN_TOUCH_HEAP: &str = "pages.unseen";

/// What figures are keyed by.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Site {
    /// Unique in the recording.
    pub id: SiteId,
    /// The image.
    pub upid: Upid,
    /// The thread.
    pub utid: Utid,
    /// The heap, for heap figures.
    pub heap_name: Option<Arc<str>>,
    /// The owner that the program declared.
    pub owner: Option<Arc<str>>,
    /// The stack.
    pub callsite: CallsiteId,
}

/// Blocks, with sampled ones scaled up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Blocks {
    /// Their requested bytes.
    pub size: i64,
    /// How many there are.
    pub count: i64,
    /// The variance of `size`; 0 if it is exact.
    pub variance: f64,
}

/// What a site did since the snapshot before.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HeapChange {
    /// The snapshot.
    pub ts: u64,
    /// The site.
    pub site: SiteId,
    /// What it allocated.
    pub allocated: Blocks,
    /// What of its blocks was freed.
    pub freed: Blocks,
    /// What of them went because the image ended.
    pub ended: Blocks,
    /// How many allocations were actually seen.
    pub samples: u64,
}

/// A change in a site's figure other than the heap's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MetricChange {
    /// The snapshot.
    pub ts: u64,
    /// The site.
    pub site: SiteId,
    /// Which figure.
    pub metric: crate::Metric,
    /// By how much it changed.
    pub value: i64,
}

/// One CPU sample. Long recordings keep only the latest; the counts per stack keep all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PerfSample {
    /// When it was taken.
    pub ts: u64,
    /// The thread that ran.
    pub utid: Utid,
    /// The processor that it ran on.
    pub cpu: Option<u32>,
    /// Whether it was in the kernel.
    pub in_kernel: bool,
    /// Its stack.
    pub callsite: CallsiteId,
    /// Why the stack does not reach the root.
    pub unwind_error: Option<String>,
}

/// Why a ledger was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// Its time had come, or the user asked.
    Periodic,
    /// RSS had passed its last high, or neared a limit.
    Growth,
    /// The image was about to exit or exec.
    End,
    /// The allocator was about to be purged.
    BeforePurge,
    /// The allocator had been purged.
    AfterPurge,
    /// The program's reporters had just run.
    Report,
    /// RSS was at its highest. No walk was made then, so an earlier one is carried forward.
    Peak,
    /// The image ended without a word, as a killed one does. A walk is carried forward to its end,
    /// if the kernel tells its RSS then, and otherwise to its last poll.
    Death,
}

impl Reason {
    const NAMES: [(Self, &str); 8] = [
        (Self::Periodic, "periodic"),
        (Self::Growth, "growth"),
        (Self::End, "end"),
        (Self::BeforePurge, "before-purge"),
        (Self::AfterPurge, "after-purge"),
        (Self::Report, "report"),
        (Self::Peak, "peak"),
        (Self::Death, "death"),
    ];

    /// The value in the `reason` column.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    pub(crate) fn named(name: &str) -> Self {
        Self::NAMES
            .iter()
            .find(|(_, known)| *known == name)
            .map_or(Self::Periodic, |&(reason, _)| reason)
    }
}

/// A ledger to be written.
#[derive(Clone, Debug)]
pub struct Ledger {
    /// The image.
    pub upid: Upid,
    /// When it was taken.
    pub ts: u64,
    /// Why.
    pub reason: Reason,
    /// Its content.
    pub explanation: Explanation,
}

/// What one transaction adds. A process, thread, frame or metadata row replaces its earlier self.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// By [`key`].
    pub metadata: Vec<(&'static str, Value)>,
    /// New notes.
    pub notes: Vec<Note>,
    /// New and changed images.
    pub processes: Vec<Process>,
    /// New and renamed threads.
    pub threads: Vec<Thread>,
    /// New modules.
    pub mappings: Vec<Mapping>,
    /// New frames.
    pub frames: Vec<Frame>,
    /// New stacks.
    pub callsites: Vec<Callsite>,
    /// New sites.
    pub sites: Vec<Site>,
    /// The times of the changes below.
    pub snapshots: Vec<u64>,
    /// Changes in the heap.
    pub heap_changes: Vec<HeapChange>,
    /// For images that ended: what each site had live at the image's own peak.
    pub process_peaks: Vec<(SiteId, Blocks)>,
    /// Changes in other figures.
    pub metric_changes: Vec<MetricChange>,
    /// CPU samples.
    pub perf_samples: Vec<PerfSample>,
    /// Ledgers.
    pub ledgers: Vec<Ledger>,
}
