//! The reading end of the lanes. Every position in them is distrusted.

use super::reader::EVENTS_PER_BEAT;
use ptally_wire::lane::{Cell, Ends, Entry, LANES};
use ptally_wire::{BlockEvent, Header};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Blocks this many events ahead are fetched into the cache.
const LOOK_AHEAD: u64 = 24;

pub(super) struct Lane {
    heartbeat: &'static AtomicU32,
    ends: &'static Ends,
    cells: &'static [Cell],
    tail: u64,
    /// The head when it was last loaded.
    head: u64,
    /// The position in the ring that the events at the tail come before, and their thread.
    pub turn: u64,
    pub thread: u32,
    /// When the first of them came, if the turn is shared.
    pub stamp: Option<u64>,
    received: u64,
    lost: u64,
}

impl Lane {
    #[inline(always)]
    fn cell(&self, position: u64) -> &'static Cell {
        &self.cells[position as usize & (self.cells.len() - 1)]
    }

    /// The head that the lane shows, unless a stray write has made it an impossible one.
    fn shown_head(&self) -> Option<u64> {
        let head = self.ends.head.0.load(Acquire);
        (head.wrapping_sub(self.tail) <= self.cells.len() as u64).then_some(head)
    }

    fn load_head(&mut self) {
        self.head = self.shown_head().unwrap_or(self.head);
    }

    /// The turn of the next block, if there is one.
    fn next_turn(&mut self) -> Option<u64> {
        if self.tail == self.head {
            self.load_head();
        }
        while self.tail < self.head {
            match self.cell(self.tail).read(self.tail) {
                Some(Entry::Turn { thread, position }) => {
                    (self.thread, self.turn, self.stamp) = (thread, position, None)
                }
                Some(Entry::Stamp(time)) => self.stamp = Some(time),
                Some(_) => return Some(self.turn),
                None => self.lost += 1,
            }
            self.tail += 1;
        }
        None
    }

    /// Hands over the blocks of this turn that are known to be there, each with an address that
    /// is soon to come. Returns true if it stopped at one that is stamped later than `until`.
    #[inline(always)]
    pub fn read_turn(&mut self, until: u64, mut handle: impl FnMut(BlockEvent, u64)) -> bool {
        let (mut position, head) = (self.tail, self.head);
        let (mut stamps, mut is_early) = (0, false);
        while position < head && !is_early {
            match self.cell(position).read(position) {
                Some(Entry::Block(event)) => handle(event, self.cell(position + LOOK_AHEAD).peek()),
                Some(Entry::Stamp(time)) => {
                    (self.stamp, stamps, is_early) = (Some(time), stamps + 1, time > until);
                }
                // A stray write may have come since `next_turn`, which will count it.
                _ => break,
            }
            position += 1;
            if position.is_multiple_of(EVENTS_PER_BEAT) {
                self.heartbeat.fetch_add(1, Relaxed);
            }
        }
        self.received += position - self.tail - stamps;
        self.tail = position;
        self.ends.tail.store(position, Release);
        is_early
    }
}

/// All lanes; none if blocks are sampled.
pub(super) struct Lanes {
    all: Vec<Lane>,
    /// Those past this many were empty and free when the heads were last loaded.
    used: usize,
}

impl Lanes {
    pub fn new(header: &'static Header, cells: &'static [Cell]) -> Self {
        let lane = |(ends, cells)| Lane {
            heartbeat: &header.heartbeat,
            ends,
            cells,
            tail: 0,
            head: 0,
            turn: 0,
            thread: 0,
            stamp: None,
            received: 0,
            lost: 0,
        };
        let each = cells.chunks((cells.len() / LANES).max(1));
        let all = header.lanes.iter().zip(each).map(lane).collect();
        Self { all, used: 0 }
    }

    /// Notes how far each lane has been written. The ring's head must have been read before, so
    /// that whatever happened before a message is seen with it.
    pub fn load_heads(&mut self) {
        self.all.iter_mut().for_each(Lane::load_head);
        let is_used = |lane: &Lane| lane.tail < lane.head || lane.ends.owner.load(Acquire) != 0;
        self.used = self
            .all
            .iter()
            .rposition(is_used)
            .map_or(0, |last| last + 1);
    }

    /// The lane whose next block comes first.
    ///
    /// A thread may still write one last event in a turn that is over, and then hand the block to
    /// a thread with a later turn. So a lane is chosen only if, after its head was read, no other
    /// has come to have an earlier event.
    pub fn earliest(&mut self) -> Option<usize> {
        let mut pass = || {
            let turns = self.all[..self.used]
                .iter_mut()
                .map(Lane::next_turn)
                .enumerate();
            turns.filter_map(|(index, turn)| Some((turn?, index))).min()
        };
        let mut first = pass()?;
        for _ in 0..LANES {
            if std::mem::replace(&mut first, pass()?) == first {
                break;
            }
        }
        Some(first.1)
    }

    /// The lanes whose next block is of `turn`, each after that block's stamp, the latest first.
    pub fn sharing(&mut self, turn: u64) -> Vec<(u64, usize)> {
        let lanes = self.all[..self.used].iter_mut().zip(0..);
        let stamped = |(lane, index): (&mut Lane, usize)| {
            (lane.next_turn()? == turn).then(|| (lane.stamp.unwrap_or(0), index))
        };
        let mut sharing: Vec<_> = lanes.filter_map(stamped).collect();
        sharing.sort_unstable_by_key(|&lane| std::cmp::Reverse(lane));
        sharing
    }

    pub fn get(&mut self, index: usize) -> &mut Lane {
        &mut self.all[index]
    }

    /// Lets others have the lanes of the threads that are `gone`.
    pub fn release(&self, gone: impl Fn(u32) -> bool) {
        for lane in &self.all {
            if gone(lane.ends.owner.load(Relaxed)) {
                lane.ends.owner.store(0, Release);
            }
        }
    }

    pub fn received(&self) -> u64 {
        self.all.iter().map(|lane| lane.received).sum()
    }

    pub fn lost(&self) -> u64 {
        self.all.iter().map(|lane| lane.lost).sum()
    }

    /// Counts as lost the events of turns that the ring, which ended at `head`, never came to,
    /// and all that may be in a lane whose head was overwritten.
    pub fn give_up(&mut self, head: u64) {
        for lane in &mut self.all {
            if lane.next_turn().is_some_and(|turn| turn > head) {
                lane.lost += lane.head - lane.tail;
            } else if lane.shown_head().is_none() {
                lane.lost += lane.cells.len() as u64;
            }
        }
    }
}
