//! The reading end of the ring. Every position and length in it is distrusted.

use ptally_os::linux::channel;
use ptally_wire::{self as wire, Header, Kind, Message, Slot, Word};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// A writer needs nanoseconds to fill the place it took. After this many, it is taken to have
/// been killed or stopped in between, and its message is given up.
const HOLE_TIMEOUT: u64 = 1_000_000_000;

/// Writers give up on a recorder whose heartbeat stands still. One that is short of CPU time may
/// need seconds for a whole lane or stride, so it also beats after this many events.
pub(super) const EVENTS_PER_BEAT: u64 = 2048;

pub(super) struct Reader {
    header: &'static Header,
    slots: &'static [Slot],
    tail: u64,
    /// The place that is taken but not filled, and since when.
    hole: Option<(u64, u64)>,
    /// The words that follow the last message.
    pub payload: Vec<Word>,
    pub received: u64,
    pub lost: u64,
}

impl Reader {
    pub fn new(header: &'static Header, slots: &'static [Slot]) -> Self {
        Self {
            header,
            slots,
            tail: 0,
            hole: None,
            payload: Vec::new(),
            received: 0,
            lost: 0,
        }
    }

    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// The end of what writers have begun, at most one lap ahead.
    pub fn head(&self) -> u64 {
        self.header
            .head
            .0
            .load(SeqCst)
            .clamp(self.tail, self.tail + self.slots.len() as u64)
    }

    /// How far to read before [`Self::release`], so that writers get room early.
    pub fn stride(&self) -> u64 {
        self.slots.len() as u64 / 4
    }

    #[inline(always)]
    fn at(&self, position: u64) -> Option<Message> {
        self.slots[position as usize & (self.slots.len() - 1)].read(position)
    }

    /// An address that a message soon to come is likely to be about.
    #[inline(always)]
    pub fn coming_address(&self) -> u64 {
        const AHEAD: usize = 16;
        self.slots[(self.tail as usize + AHEAD) & (self.slots.len() - 1)].peek()
    }

    /// The next complete message that starts before `end`.
    #[inline(always)]
    pub fn next(&mut self, end: u64) -> Option<Message> {
        if self.tail >= end {
            return None;
        }
        let message = self.at(self.tail)?;
        if let Some(words) = message.payload_words() {
            self.read_payload(words)?;
        }
        self.tail += 1;
        self.received += 1;
        Some(message)
    }

    fn read_payload(&mut self, words: usize) -> Option<()> {
        let slots = (words <= wire::MAX_PAYLOAD_WORDS).then_some(words.div_ceil(3) as u64)?;
        self.payload.clear();
        for position in self.tail + 1..=self.tail + slots {
            let (_, _, more) = self.at(position)?.into_raw();
            self.payload.extend(more.map(u64::to_le_bytes));
        }
        self.payload.truncate(words);
        self.tail += slots;
        Some(())
    }

    /// Called when the place at the tail is not filled. Passes over it, and over others like it
    /// before `end`, if it has been so for too long, if a writer gave it up, or if `final_pass`.
    /// Returns whether it did.
    pub fn give_up_hole(&mut self, end: u64, now: u64, final_pass: bool) -> bool {
        let since = match self.hole {
            Some((position, since)) if position == self.tail => since,
            _ => self.hole.insert((self.tail, now)).1,
        };
        let is_abandoned = self.tail < self.header.abandoned.load(SeqCst);
        if now - since < HOLE_TIMEOUT && !final_pass && !is_abandoned {
            return false;
        }
        let starts_message = |&position: &u64| {
            self.at(position)
                .is_some_and(|message| message.kind() != Kind::More)
        };
        let next = (self.tail + 1..end).find(starts_message).unwrap_or(end);
        let holes = (self.tail..next)
            .filter(|&position| self.at(position).is_none())
            .count();
        self.lost += holes.max(1) as u64;
        self.tail = next;
        self.header.resync.fetch_add(1, Relaxed);
        true
    }

    /// Ends the lanes' `turn`, if nothing has yet, by taking the next place and leaving it empty.
    pub fn end_turn(&mut self, turn: u64) {
        let head = &self.header.head.0;
        if self.tail == turn && (head.compare_exchange(turn, turn + 1, SeqCst, SeqCst)).is_ok() {
            self.tail += 1;
        }
    }

    /// Shows that we are alive, and wakes no one.
    pub fn beat(&self) {
        self.header.heartbeat.fetch_add(1, SeqCst);
    }

    /// Gives the places that were read back to the writers, and shows that we are alive.
    pub fn release(&self) {
        let has_read = self.header.tail.0.swap(self.tail, SeqCst) != self.tail;
        if self.header.stalled.load(SeqCst) != 0 && (has_read || self.head() == self.tail) {
            self.header.stalled.store(0, SeqCst);
        }
        self.beat();
        if self.header.waiting.swap(0, SeqCst) != 0 {
            channel::futex_wake(&self.header.heartbeat);
        }
    }
}
