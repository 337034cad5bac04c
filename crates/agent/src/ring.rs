//! The writing end of the ring.

use crate::sys;
use crate::wire::{self, Header, Kind, Message, Slot, state};
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

const PREFETCH_AHEAD: u64 = 8;
const WAIT_MILLIS: usize = 20;
/// A recorder that misses this many waits in a row counts as dead. Waits are counted, not
/// timed, so that stopping and continuing the whole job does not end the recording.
const PATIENCE: u32 = 150;
/// The most waits for a ledger.
const LEDGER_PATIENCE: u32 = 500;

/// The shared memory, mapped for the life of the process.
#[derive(Clone, Copy)]
pub struct Ring {
    pub header: &'static Header,
    /// Kept apart from the header, where a stray write could make it point outside the mapping.
    pub capacity: u64,
}

impl Ring {
    /// # Safety
    /// `address` must be a mapping that stays, with room for a header and `capacity` slots, a
    /// power of two.
    #[inline(always)]
    pub unsafe fn at(address: usize, capacity: u64) -> Self {
        // SAFETY: the header is all atomics, so any content is valid.
        let header = unsafe { &*(address as *const Header) };
        Self { header, capacity }
    }

    #[inline(always)]
    fn slot(&self, position: u64) -> &Slot {
        let slots = (core::ptr::from_ref(self.header).expose_provenance() + wire::HEADER_BYTES)
            as *const Slot;
        // SAFETY: the index is below the capacity, and slots are all atomics.
        unsafe { &*slots.add((position & (self.capacity - 1)) as usize) }
    }

    /// Whether the recorder is still there to read.
    pub fn is_open(&self) -> bool {
        self.header.state.load(Relaxed) == state::RECORDING
            && self.header.recorder_lock.0[0].load(Relaxed) & wire::OWNER_DIED == 0
    }

    /// Whether a few more messages could make their writer wait.
    pub fn is_crowded(&self) -> bool {
        let tail = self.header.tail.0.load(Acquire);
        self.header.head.0.load(Relaxed).wrapping_sub(tail) >= self.capacity / 2
    }

    /// Writes a one-slot message. Returns its end, or `None` if the recorder is gone.
    #[inline(always)]
    pub fn send(&self, message: Message) -> Option<u64> {
        let position = self.header.head.0.fetch_add(1, SeqCst);
        if self.is_routine(position) {
            self.slot(position).write(position, message);
            // The next atomic addition waits for this store, so its line should be here by then.
            crate::arch::prefetch_for_write(
                core::ptr::from_ref(self.slot(position + PREFETCH_AHEAD)).addr(),
            );
            return Some(position + 1);
        }
        self.send_at(position, message, 0, &|_| 0)
            .then_some(position + 1)
    }

    /// Writes a message and `words` of payload. Returns its end, or `None` if the recorder is gone.
    pub fn send_with(
        &self,
        message: Message,
        words: usize,
        word: &dyn Fn(usize) -> u64,
    ) -> Option<u64> {
        let slots = 1 + words.div_ceil(3) as u64;
        let position = self.header.head.0.fetch_add(slots, SeqCst);
        let message = Message {
            extra: words as u32,
            ..message
        };
        self.send_at(position, message, words, word)
            .then_some(position + slots)
    }

    /// Whether `position` is neither close to the reader nor a point at which to wake it.
    #[inline(always)]
    fn is_routine(&self, position: u64) -> bool {
        let backlog = position.wrapping_sub(self.header.tail.0.load(Acquire));
        backlog < self.comfortable() && position & (self.wake_every() - 1) != 0
    }

    /// Past this backlog a writer waits once its message is written. It then holds no place,
    /// so stopping or killing it there holds nobody up.
    #[inline(always)]
    fn comfortable(&self) -> u64 {
        self.capacity - self.capacity / 4
    }

    #[inline(always)]
    fn wake_every(&self) -> u64 {
        self.capacity / 4
    }

    #[inline(never)]
    fn send_at(
        &self,
        position: u64,
        message: Message,
        words: usize,
        word: &dyn Fn(usize) -> u64,
    ) -> bool {
        let end = position + 1 + words.div_ceil(3) as u64;
        if !self.wait_until_read(end.saturating_sub(self.capacity)) {
            return false;
        }
        let at = |index: usize| if index < words { word(index) } else { 0 };
        for (next, first) in (position + 1..end).zip((0..).step_by(3)) {
            self.slot(next).write(
                next,
                Message::new(Kind::More, at(first), at(first + 1), at(first + 2)),
            );
        }
        self.slot(position).write(position, message);
        if (position.wrapping_sub(1) ^ (end - 1)) >= self.wake_every() {
            self.wake_recorder();
        }
        self.wait_until_read(end.saturating_sub(self.comfortable())) && self.is_open()
    }

    pub fn wake_recorder(&self) {
        let asleep = &self.header.asleep.0;
        if asleep.swap(0, SeqCst) != 0 {
            sys::futex_wake(asleep);
        }
    }

    /// Waits until the recorder has handled all before `position`. Returns false if it is gone.
    pub fn wait_until_read(&self, position: u64) -> bool {
        let header = self.header;
        let mut missed = 0;
        while header.tail.0.load(SeqCst) < position {
            let heartbeat = header.heartbeat.load(SeqCst);
            header.waiting.store(1, SeqCst);
            self.wake_recorder();
            if header.tail.0.load(SeqCst) >= position {
                break;
            }
            let timed_out = sys::futex_wait(&header.heartbeat, heartbeat, WAIT_MILLIS);
            if !self.note_wait(heartbeat, timed_out, &mut missed) {
                return false;
            }
        }
        true
    }

    /// Waits, for a bounded time, until the recorder answers `ticket`.
    pub fn wait_for_answer(&self, ticket: u32) {
        let answer = self.header.answer(ticket);
        let (mut waits, mut missed) = (0, 0);
        self.wake_recorder();
        loop {
            let (seen, heartbeat) = (answer.load(SeqCst), self.header.heartbeat.load(SeqCst));
            if seen == ticket || waits == LEDGER_PATIENCE {
                return;
            }
            let timed_out = sys::futex_wait(answer, seen, WAIT_MILLIS);
            waits += u32::from(timed_out);
            if !self.note_wait(heartbeat, timed_out, &mut missed) {
                return;
            }
        }
    }

    /// Returns whether to go on waiting.
    fn note_wait(&self, heartbeat: u32, timed_out: bool, missed: &mut u32) -> bool {
        let alive = self.header.heartbeat.load(Relaxed) != heartbeat;
        *missed = if alive {
            0
        } else {
            *missed + u32::from(timed_out)
        };
        if *missed == PATIENCE {
            let _ = self.header.state.compare_exchange(
                state::RECORDING,
                state::ABANDONED,
                SeqCst,
                SeqCst,
            );
        }
        self.is_open()
    }
}

/// Word `index` of the bytes that `byte` yields, for a payload.
pub fn packed(index: usize, byte: impl Fn(usize) -> Option<u8>) -> u64 {
    u64::from_le_bytes(core::array::from_fn(|i| byte(index * 8 + i).unwrap_or(0)))
}
