//! The start of the shared memory: settings, positions and futexes.

use crate::{HEADER_BYTES, Slot, lane};
use core::sync::atomic::{AtomicU32, AtomicU64};

/// Keeps a much-written value on a cache line of its own.
#[repr(C, align(128))]
pub struct Line<T>(pub T);

/// Values of [`Header::state`].
pub mod state {
    /// Agents record.
    pub const RECORDING: u32 = 1;
    /// The recorder has finished; agents switch off.
    pub const CLOSED: u32 = 2;
}

/// Settings and positions. All of it is atomic, since any process may write at any time.
#[repr(C)]
pub struct Header {
    /// [`crate::MAGIC`].
    pub magic: AtomicU64,
    /// Mean bytes between samples; 0 records every block.
    pub interval: AtomicU64,
    /// Makes the sampling of each run differ.
    pub seed: AtomicU64,
    /// One of [`state`].
    pub state: AtomicU32,
    /// Changes when the recorder lost a message, so that threads send their stacks afresh.
    pub resync: AtomicU32,
    /// Non-zero if the allocator is to release its free pages as a process ends.
    pub purge_at_end: AtomicU32,
    /// Raised by the recorder to ask every process for such a release now.
    pub purge_requests: AtomicU32,
    /// Non-zero if the recorder can read only the processes that name it to Yama.
    pub wants_access: AtomicU32,
    /// The recorder's descriptors for the images, by flavour.
    pub images: [AtomicU32; 4],
    /// The recorder's capability bounding set. Root with less cannot open its descriptors.
    pub capabilities: AtomicU64,
    /// The pid of the first process to load the agent.
    pub first_pid: AtomicU32,
    /// Nanoseconds of a thread's CPU time between [`crate::Event::Tick`]s; 0 for none.
    pub cpu_period: AtomicU64,
    /// Periods whose ticks were not sent because the ring was crowded.
    pub lost_ticks: AtomicU32,
    /// Raised by the recorder to ask every process for reports at its next safe point.
    pub report_requests: AtomicU32,
    /// How long a thread waits for the recorder. When every block is recorded, and for a ledger,
    /// only the time for which it shows no sign of life counts.
    pub max_wait_millis: AtomicU32,
    /// How often a thread that may not sleep polls a word in a millisecond.
    pub spins_per_milli: AtomicU32,
    /// Set by a thread that waited in vain, until the recorder has read on. Meanwhile none waits,
    /// and what does not fit is dropped.
    pub stalled: AtomicU32,
    /// Non-zero if threads may read a clock that all processors agree on, and so share turns.
    pub has_clock: AtomicU32,
    /// The last turn of the [`lane`]s that any thread may join, while it lasts.
    pub shared_turn: Line<AtomicU64>,
    /// The next position to write.
    pub head: Line<AtomicU64>,
    /// The next position to read.
    pub tail: Line<AtomicU64>,
    /// A futex, 1 while the recorder sleeps.
    pub asleep: Line<AtomicU32>,
    /// A futex that the recorder raises on every turn of its loop.
    pub heartbeat: AtomicU32,
    /// Non-zero while an agent waits on the heartbeat.
    pub waiting: AtomicU32,
    /// The last id given to a process image or a thread.
    pub last_id: AtomicU32,
    /// Images that were started with the agent and have yet to load it.
    pub launching: AtomicU32,
    /// Events that were not sent, for want of memory or of room in the ring.
    pub dropped: AtomicU64,
    /// The end of the last place that a writer took and gave up.
    pub abandoned: AtomicU64,
    /// The heartbeat at which a thread last waited for a ledger in vain, plus one.
    pub silent_beat: AtomicU32,
    /// A robust mutex that the recorder holds; its first word shows [`crate::OWNER_DIED`].
    pub recorder_lock: Line<[AtomicU32; 16]>,
    /// Futexes that answer [`crate::Event::Pause`], indexed by ticket.
    pub answers: [AtomicU32; 1024],
    /// What is known of modules and environments, as the agent's `facts` keeps it.
    pub facts: [AtomicU64; 512],
    /// A futex that tells how far an agent has come that ptally places itself.
    pub placing: AtomicU32,
    /// The lanes' positions.
    pub lanes: [lane::Ends; lane::LANES],
}

const _: () = assert!(size_of::<Header>() <= HEADER_BYTES);

/// The size of the shared memory, if its ring has `slots` and blocks are sampled at `interval`.
pub const fn shared_bytes(slots: usize, interval: u64) -> usize {
    let cells = lane::LANES * lane::cells(slots, interval);
    HEADER_BYTES + slots * size_of::<Slot>() + cells * size_of::<lane::Cell>()
}

impl Header {
    /// Where the recorder writes `ticket` to release the process that waits with it.
    pub fn answer(&self, ticket: u32) -> &AtomicU32 {
        &self.answers[ticket as usize % self.answers.len()]
    }
}
