//! The threads that empty the kernel's buffers, and put their records in order.
//!
//! A reader moves its CPU's records to a queue. Then one reader at a time follows those of all
//! queues. That one may have to wait for a disk, so each CPU has a second.

use super::follower::Follower;
use super::{Doubts, no_priority};
use ptally_os::linux::perf::calls::{
    CallBuffer, CallEvents, CallKind, CallRecord, record_time, run_ahead_on,
};
use std::io::{self, PipeWriter, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const READERS_PER_CPU: usize = 2;
/// Records that wake no one are read this often.
const TICK: Duration = Duration::from_millis(20);
/// With this many bytes in its queue, a reader keeps the program off its CPU.
const LONG_QUEUE: usize = 8 << 20;
/// With this many, calls lose their stacks, and with twice as many they are lost.
const FULL_QUEUE: usize = 32 << 20;
/// How long a reader keeps its CPU while it waits: for a long queue, and for a single call's sake.
/// What it waits for may need that CPU.
const LONGEST_HOLD: Duration = Duration::from_millis(50);
const SHORT_HOLD: Duration = Duration::from_millis(1);

/// A record, its CPU, and where its stack lies in its batch.
type Queued = (CallRecord, i32, Range<usize>);

#[derive(Default)]
struct Batch {
    records: Vec<Queued>,
    stacks: Vec<u8>,
}

impl Batch {
    fn push(&mut self, record: CallRecord, cpu: i32, stack: &[u8]) {
        let start = self.stacks.len();
        self.stacks.extend_from_slice(stack);
        self.records.push((record, cpu, start..self.stacks.len()));
    }

    fn bytes(&self) -> usize {
        self.stacks.len() + size_of_val(&self.records[..])
    }
}

struct Cpu {
    id: i32,
    queue: Mutex<(CallBuffer, Batch)>,
    readers_awake: AtomicUsize,
}

/// What only one reader has at a time.
struct Turn {
    follower: Follower,
    /// One for each CPU, and last the records that came too late for the previous round.
    batches: Vec<Batch>,
    later: Batch,
    order: Vec<(usize, Queued)>,
}

struct Shared {
    events: CallEvents,
    cpus: Vec<Cpu>,
    turn: Mutex<Turn>,
    /// A reader has left its records to the one that has the turn.
    is_wanted: AtomicBool,
    is_idle: AtomicBool,
    dropped: AtomicU64,
    /// Events are turned off one by one, so later records may be partial.
    end: AtomicU64,
}

/// Takes `lock` if that can be done within `patience`, without giving up the CPU to the program.
fn hold_for<T>(lock: &Mutex<T>, patience: Duration) -> Option<MutexGuard<'_, T>> {
    let mut since = None;
    loop {
        match lock.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(_) if since.get_or_insert_with(Instant::now).elapsed() >= patience => return None,
            Err(_) => thread::yield_now(),
        }
    }
}

fn hold<T>(lock: &Mutex<T>) -> MutexGuard<'_, T> {
    (hold_for(lock, LONGEST_HOLD))
        .unwrap_or_else(|| lock.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Shared {
    /// Empties the buffer of `cpu` into its queue. Returns that, and whether a record was one for
    /// which its thread should be held.
    fn gather<'a>(&self, cpu: &'a Cpu) -> (MutexGuard<'a, (CallBuffer, Batch)>, bool) {
        let (mut queue, mut is_urgent) = (hold(&cpu.queue), false);
        let (buffer, batch) = &mut *queue;
        buffer.drain(|record, stack| {
            is_urgent |= matches!(record.kind, CallKind::Rang | CallKind::Other(_));
            match batch.bytes() / FULL_QUEUE {
                0 => batch.push(record, cpu.id, stack),
                1 => batch.push(record, cpu.id, &[]),
                _ => _ = self.dropped.fetch_add(1, SeqCst),
            }
        });
        (queue, is_urgent)
    }

    fn read(&self, index: usize, stop: BorrowedFd, tick: Option<Duration>) {
        /// Then the CPU's other work gets a chance.
        const MOST_ROUNDS: usize = 4;
        let (cpu, mut set) = (&self.cpus[index], index);
        while self.events.wait(&mut set, stop, tick) {
            cpu.readers_awake.fetch_add(1, SeqCst);
            let (queue, is_urgent) = self.gather(cpu);
            let patience = match queue.1.bytes() {
                LONG_QUEUE..FULL_QUEUE => LONGEST_HOLD,
                _ if is_urgent => SHORT_HOLD,
                _ => Duration::ZERO,
            };
            drop(queue);
            self.is_wanted.store(true, SeqCst);
            if let Some(mut turn) = hold_for(&self.turn, patience) {
                for _ in (0..MOST_ROUNDS).take_while(|_| self.is_wanted.swap(false, SeqCst)) {
                    self.round(&mut turn);
                }
            }
            cpu.readers_awake.fetch_sub(1, SeqCst);
        }
    }

    /// Follows the records up to this moment. All that those depend on has been written by now.
    fn round(&self, turn: &mut Turn) {
        let (now, end) = (record_time(), self.end.load(SeqCst));
        let settled = now.min(end);
        let Turn {
            follower,
            batches,
            later,
            order,
        } = turn;
        for (cpu, batch) in self.cpus.iter().zip(&mut *batches) {
            std::mem::swap(&mut self.gather(cpu).0.1, batch);
        }
        std::mem::swap(later, &mut batches[self.cpus.len()]);
        for (index, batch) in batches.iter_mut().enumerate() {
            order.extend(batch.records.drain(..).map(|queued| (index, queued)));
        }
        order.sort_by_key(|(_, (record, ..))| record.time);
        follower.begin_round();
        for (index, (record, cpu, stack)) in order.drain(..) {
            let stack = &batches[index].stacks[stack];
            match record.time <= settled {
                true => follower.follow(record, cpu, stack),
                false => later.push(record, cpu, stack),
            }
        }
        batches.iter_mut().for_each(|batch| batch.stacks.clear());
        let is_held =
            |id| (self.cpus.iter()).any(|cpu| cpu.id == id && cpu.readers_awake.load(SeqCst) > 0);
        let has_moved_on = |tid| {
            let mut own = later
                .records
                .iter()
                .filter(|(record, ..)| record.tid == tid);
            own.any(|(record, ..)| matches!(record.kind, CallKind::Entered(_)))
        };
        follower.end_round(settled, |tid, cpu| is_held(cpu) && !has_moved_on(tid));
        if now < end {
            follower.common.pace.steer(&self.events);
        }
        self.is_idle.store(follower.is_idle(settled), SeqCst);
    }
}

/// Reads until it is stopped or dropped.
pub(super) struct Readers {
    shared: Arc<Shared>,
    stop: PipeWriter,
    threads: Vec<JoinHandle<()>>,
}

impl Readers {
    /// Turns `events` on, and calls `begin` before any of their records is followed.
    pub fn start(
        events: CallEvents,
        buffers: Vec<CallBuffer>,
        follower: Follower,
        begin: impl FnOnce(&mut Follower),
    ) -> io::Result<Self> {
        let cpu = |(&id, buffer)| Cpu {
            id,
            queue: Mutex::new((buffer, Batch::default())),
            readers_awake: AtomicUsize::new(0),
        };
        let cpus: Vec<_> = events.cpus().iter().zip(buffers).map(cpu).collect();
        let turn = Turn {
            follower,
            batches: (0..=cpus.len()).map(|_| Batch::default()).collect(),
            later: Batch::default(),
            order: Vec::new(),
        };
        let shared = Arc::new(Shared {
            events,
            cpus,
            turn: Mutex::new(turn),
            is_wanted: AtomicBool::new(false),
            is_idle: AtomicBool::new(false),
            dropped: AtomicU64::new(0),
            end: AtomicU64::new(u64::MAX),
        });
        let ((stopped, stop), (ready, answers)) = (ptally_os::pipe()?, mpsc::channel());
        let mut readers = Self {
            shared: Arc::clone(&shared),
            stop,
            threads: Vec::new(),
        };
        let (stopped, mut turn) = (Arc::new(stopped), hold(&shared.turn));
        for reader in 0..READERS_PER_CPU * shared.cpus.len() {
            let (own, stopped, ready) = (Arc::clone(&shared), Arc::clone(&stopped), ready.clone());
            let read = move || {
                let index = reader / READERS_PER_CPU;
                let _ = ready.send(run_ahead_on(own.cpus[index].id));
                own.read(index, stopped.as_fd(), (reader == 0).then_some(TICK));
            };
            let builder = thread::Builder::new().name("ptally-calls".to_owned());
            readers.threads.push(builder.spawn(read)?);
        }
        if !(answers.iter().take(readers.threads.len())).all(|has_priority| has_priority) {
            return Err(no_priority());
        }
        shared.events.start();
        begin(&mut turn.follower);
        Ok(readers)
    }

    pub fn is_idle(&self) -> bool {
        self.shared.is_idle.load(SeqCst)
    }

    pub fn stop(mut self) -> Doubts {
        let end = record_time();
        self.shared.end.store(end, SeqCst);
        let lost = self.shared.events.stop();
        self.join();
        let mut turn = hold(&self.shared.turn);
        self.shared.round(&mut turn);
        let mut doubts = turn.follower.finish(end);
        doubts.lost = doubts.lost.max(lost) + self.shared.dropped.load(SeqCst);
        doubts
    }

    fn join(&mut self) {
        if !self.threads.is_empty() && self.stop.write_all(&[0]).is_ok() {
            self.threads.drain(..).for_each(|thread| _ = thread.join());
        }
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.join();
    }
}
