//! Sends a thread's blocks: through its lane while it has or shares the turn, or else through the ring.

use crate::ring::DROPPED;
use crate::session::{self, Session};
use crate::{arch, own_stack};
use core::cell::Cell;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::compiler_fence;
use ptally_wire::lane::{self, Ends, Entry, Packed};
use ptally_wire::{BlockEvent, Message, Sender};

/// A thread sends this many events through the ring before it tries a lane, and again after it
/// was crowded out: polling a head that others keep changing costs more than it saves.
const WAIT: u32 = 256;
/// Its turns are shared once others have ended this many of them in a row, each this early.
const SHARING_FROM: u32 = 3;
const SHORT_TURN: u64 = 8;
/// It is crowded out then if turns cannot be shared, or after this many: some thread has no lane.
const CROWDED_OUT_FROM: u32 = 12;
/// After a shared turn of this many cells, it tries whether it is alone again.
const LONG_TURN: u64 = 2048;
const PREFETCH_AHEAD: usize = 32;

#[derive(Clone, Copy)]
struct Lane {
    ends: &'static Ends,
    cells: &'static [lane::Cell],
}

/// All zeroes is a thread with no lane.
pub struct Writer {
    /// An event is being sent. A signal handler that allocates must leave the lane alone.
    busy: Cell<bool>,
    /// The ring's head for as long as the turn lasts, or 0 while the lane is not in use.
    turn: Cell<u64>,
    is_shared: Cell<bool>,
    position: Cell<u64>,
    /// Where [`Self::make_room`] is next needed; 0 at the start of a turn.
    limit: Cell<u64>,
    lane: Cell<Option<Lane>>,
    /// The image and thread that `lane` is for. A forked child must find its own.
    image: Cell<u32>,
    thread: Cell<u32>,
    turn_start: Cell<u64>,
    short_turns: Cell<u32>,
    waited: Cell<u32>,
}

impl Writer {
    /// Writes `entry` to the lane, if nothing else needs doing. Returns whether it did.
    #[inline(always)]
    pub fn try_lane(&self, session: Session, entry: Packed) -> bool {
        if self.busy.get() {
            return false;
        }
        self.busy.set(true);
        compiler_fence(SeqCst);
        let can = self.has_turn(session) && self.position.get() < self.limit.get();
        if can {
            self.append_event(entry);
        }
        compiler_fence(SeqCst);
        self.busy.set(false);
        can
    }

    #[inline(always)]
    fn has_turn(&self, session: Session) -> bool {
        self.turn.get() != 0 && self.turn.get() == session.ring.header.head.0.load(Acquire)
    }

    /// Sends an event about a block. Returns false if it was dropped.
    #[inline(always)]
    pub fn send(&self, session: Session, sender: Sender, event: BlockEvent) -> bool {
        if self.busy.replace(true) {
            return send_plainly(session, event.encode(sender));
        }
        compiler_fence(SeqCst);
        let has_turn = self.has_turn(session) || self.join_turn(session);
        let entry = Entry::Block(event).encode().filter(|_| has_turn);
        let is_sent = if let Some(entry) = entry
            && (self.position.get() < self.limit.get() || self.make_room(session))
        {
            self.append_event(entry);
            true
        } else {
            let end = session.send_message(event.encode(sender));
            if entry.is_some() && self.turn.get() != 0 {
                // Its lane is full. To go on in the ring would end the others' turns.
                own_stack::run(move || session.ring.wait_until_read(end));
            }
            if self.waited.get() < WAIT && !self.has_ended_sharing(session, end) {
                self.waited.set(self.waited.get() + 1);
            } else {
                let thread = match sender {
                    Sender::Thread(thread) => Some(thread),
                    Sender::Image(_) => None,
                };
                self.take_turn(session, end, thread);
            }
            end != DROPPED
        };
        compiler_fence(SeqCst);
        self.busy.set(false);
        is_sent
    }

    /// Keeps the turn after another message of this thread, which ends at `end`.
    pub fn follow(&self, session: Session, end: u64) {
        if !self.busy.get() && self.turn.get() != 0 && self.image.get() == session.image {
            self.busy.set(true);
            compiler_fence(SeqCst);
            self.open_turn(session, end);
            compiler_fence(SeqCst);
            self.busy.set(false);
        }
    }

    #[inline(always)]
    fn append_event(&self, entry: Packed) {
        if self.is_shared.get()
            && let Some(stamp) = Entry::Stamp(arch::clock()).encode()
        {
            self.append(stamp);
        }
        self.append(entry);
    }

    #[inline(always)]
    fn append(&self, entry: Packed) {
        let Some(Lane { ends, cells }) = self.lane.get() else {
            return;
        };
        let position = self.position.get();
        let Some(cell) = cells.get(position as usize & cells.len().wrapping_sub(1)) else {
            return;
        };
        cell.write(position, entry);
        ends.head.0.store(position + 1, Release);
        self.position.set(position + 1);
        arch::prefetch_for_write(
            core::ptr::from_ref(cell)
                .wrapping_add(PREFETCH_AHEAD)
                .addr(),
        );
    }

    /// Starts a new turn in the lane, or wakes the recorder as each half fills. Returns false if
    /// the lane is full. A thread that is alone then goes on in the ring, which knows how to wait.
    #[cold]
    fn make_room(&self, session: Session) -> bool {
        let Some(Lane { ends, cells }) = self.lane.get() else {
            return false;
        };
        let (position, capacity) = (self.position.get(), cells.len() as u64);
        let backlog = position.wrapping_sub(ends.tail.load(Acquire));
        if backlog >= capacity / 2 {
            session.ring.wake_recorder();
        }
        if backlog >= capacity - 4 {
            // Only a stray write makes it more than full, and no wait would mend that.
            if backlog > capacity || !has_company(session) {
                self.rest();
            }
            return false;
        }
        let turn = Entry::Turn {
            thread: self.thread.get(),
            position: self.turn.get(),
        };
        if let Some(turn) = turn.encode().filter(|_| self.limit.get() == 0) {
            self.append(turn);
        }
        // An event may take two cells.
        let room = (capacity - backlog - 1).min(capacity / 4);
        self.limit.set(position + room);
        true
    }

    /// Sends through the ring for a while.
    pub fn rest(&self) {
        self.turn.set(0);
        self.waited.set(0);
    }

    /// Decides whether the events after a message that ends at `end` go to the lane.
    #[inline(never)]
    fn take_turn(&self, session: Session, end: u64, thread: Option<u32>) {
        if self.image.get() != session.image {
            self.turn.set(0);
            if thread.is_none_or(|thread| !self.claim_lane(session, thread)) {
                return;
            }
        }
        if self.turn.get() != 0 && end != self.turn.get() + 1 {
            self.note_interruption();
            let most = match can_share(session) {
                true => CROWDED_OUT_FROM,
                false => SHARING_FROM,
            };
            if self.short_turns.get() >= most {
                return self.rest();
            }
        }
        self.open_turn(session, end);
    }

    /// Whether the message that ends at `end` has ended a turn that the thread could have joined.
    #[inline(always)]
    fn has_ended_sharing(&self, session: Session, end: u64) -> bool {
        self.image.get() == session.image
            && can_share(session)
            && end.wrapping_sub(1) == session.ring.header.shared_turn.0.load(Relaxed)
    }

    /// Counts a turn that another thread, or the recorder, has ended.
    fn note_interruption(&self) {
        let position = self.position.get();
        let length = position.wrapping_sub(self.turn_start.replace(position));
        self.short_turns.set(match (length, self.is_shared.get()) {
            (..SHORT_TURN, _) => self.short_turns.get().saturating_add(1),
            (_, false) => 0,
            (..LONG_TURN, true) => SHARING_FROM,
            (_, true) => SHARING_FROM - 1,
        });
    }

    /// Begins the turn after the thread's own message, which ends at `end`.
    fn open_turn(&self, session: Session, end: u64) {
        let is_shared = self.short_turns.get() >= SHARING_FROM && can_share(session);
        if is_shared {
            session.ring.header.shared_turn.0.fetch_max(end, Release);
        }
        self.begin_turn(end, is_shared);
    }

    /// Joins the turn that is going on, if that is shared. Returns whether it did.
    #[inline(always)]
    fn join_turn(&self, session: Session) -> bool {
        if self.turn.get() == 0 || self.image.get() != session.image || !can_share(session) {
            return false;
        }
        let header = session.ring.header;
        let turn = header.shared_turn.0.load(Acquire);
        let is_open = turn == header.head.0.load(Acquire);
        if is_open {
            self.note_interruption();
            self.begin_turn(turn, true);
        }
        is_open
    }

    fn begin_turn(&self, turn: u64, is_shared: bool) {
        self.limit.set(0);
        self.is_shared.set(is_shared);
        self.turn.set(turn);
    }

    /// Takes a free lane, or the one of the ended thread whose id this one has.
    fn claim_lane(&self, session: Session, thread: u32) -> bool {
        let take = |ends: &Ends| {
            ends.owner.load(Relaxed) == 0
                && (ends.owner.compare_exchange(0, thread, AcqRel, Relaxed)).is_ok()
        };
        // The recorder cannot tell when a process in another pid namespace is really gone.
        let lanes = || session.lanes().filter(|_| !session::has_foreign_pids());
        let found = lanes()
            .find(|(ends, _)| ends.owner.load(Acquire) == thread)
            .or_else(|| lanes().find(|(ends, _)| take(ends)));
        let Some((ends, cells)) = found else {
            self.rest();
            return false;
        };
        self.lane.set(Some(Lane { ends, cells }));
        self.position.set(ends.head.0.load(Acquire) % (1 << 63));
        self.image.set(session.image);
        self.thread.set(thread);
        true
    }
}

#[inline(always)]
fn can_share(session: Session) -> bool {
    // The recorder speaks for its own processor, and an emulated program may have another.
    cfg!(target_arch = "x86_64") && session.ring.header.has_clock.load(Relaxed) != 0
}

/// Whether other threads are likely to have lanes, which are taken from the first on.
#[inline(always)]
fn has_company(session: Session) -> bool {
    session.ring.header.lanes[1].owner.load(Relaxed) != 0
}

/// For a thread that is about to forbid itself to read the clock. Those that it starts inherit that.
pub fn give_up_clock(session: Session) {
    session.ring.header.has_clock.store(0, SeqCst);
    crate::thread::Local::get().blocks.rest();
}

#[cold]
fn send_plainly(session: Session, message: Message) -> bool {
    session.send_message(message) != DROPPED
}
