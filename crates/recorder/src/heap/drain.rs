//! Reads the ring and the lanes in their one true order. In exact mode the recorder lives here.

use super::Heap;

use super::image::Context;
use super::reader::EVENTS_PER_BEAT;
use crate::model::Model;
use ptally_wire::lane::LANES;
use ptally_wire::{BlockEvent, Message, Sender};

impl Heap {
    /// Handles the messages that are there. Returns whether so many more have come that the
    /// caller should not sleep.
    pub fn drain(&mut self, model: &mut Model) -> bool {
        let mut has_backlog = false;
        self.each_ring(|heap| {
            has_backlog |= heap.drain_to(heap.reader.head(), false, model)
                && heap.reader.head() - heap.reader.tail() >= heap.reader.stride();
        });
        has_backlog
    }

    /// Returns whether it got to `head`.
    pub(super) fn drain_to(&mut self, head: u64, final_pass: bool, model: &mut Model) -> bool {
        self.now = ptally_os::now();
        self.lanes.load_heads();
        // Each message starts at most one turn, which may be read in two parts. A program that
        // forges more must not keep us here.
        let mut turns_left = 2 * (head.saturating_sub(self.reader.tail()) + 2 * LANES as u64);
        let is_through = loop {
            let lane = self.lanes.earliest();
            let turn = lane.map_or(u64::MAX, |lane| self.lanes.get(lane).turn);
            if !self.read_ring(turn.min(head), final_pass, model) {
                break false;
            }
            if let Some(lane) = lane.filter(|_| turn <= head) {
                match self.lanes.get(lane).stamp {
                    Some(_) => self.read_shared_turn(turn, model),
                    None => _ = self.read_lane(lane, u64::MAX, model),
                }
            }
            turns_left -= 1;
            // The last turn may go on for ever.
            if turn >= head || turns_left == 0 {
                break turn >= head;
            }
        };
        self.reader.release();
        is_through
    }

    /// Returns whether it got to `end`.
    fn read_ring(&mut self, end: u64, final_pass: bool, model: &mut Model) -> bool {
        while self.reader.tail() < end {
            let pause = (self.reader.tail() + 1).next_multiple_of(self.reader.stride());
            let beat = (self.reader.tail() + 1).next_multiple_of(EVENTS_PER_BEAT);
            let stop = end.min(pause).min(beat);
            // With a constant interval, the exact recorder's loop has no weights in it.
            while let Some(message) = match self.interval {
                0 => self.read_blocks(stop, 0, model),
                interval => self.read_blocks(stop, interval, model),
            } {
                self.handle(message, model);
            }
            if self.reader.tail() < stop && !self.reader.give_up_hole(end, self.now, final_pass) {
                return false;
            }
            if self.reader.tail() >= pause {
                self.reader.release();
                self.now = ptally_os::now();
            } else if self.reader.tail() >= beat {
                self.reader.beat();
            }
        }
        true
    }

    /// Applies the events about blocks, and returns the first other message.
    #[inline(always)]
    fn read_blocks(&mut self, end: u64, interval: u64, model: &mut Model) -> Option<Message> {
        let mut image = self.images.get_mut(&self.busy_image);
        // No thread has the id 0.
        let (mut last_thread, mut thread) = (0, None);
        loop {
            let message = self.reader.next(end)?;
            let mut context = Context {
                interval,
                now: self.now,
                names: &self.names,
                tree: &mut self.tree,
                model,
            };
            let coming = self.reader.coming_address();
            // An arm for each sender keeps the compiler from testing the event's kind a second time.
            match BlockEvent::decode(message) {
                Some((Sender::Image(id), event)) => {
                    if id != self.busy_image {
                        (self.busy_image, image) = (id, self.images.get_mut(&id));
                    }
                    if let Some(image) = &mut image {
                        image.apply(event, None, coming, &mut context);
                    }
                }
                Some((Sender::Thread(id), event)) => {
                    if id != last_thread {
                        (last_thread, thread) = (id, self.threads.get_mut(&id));
                    }
                    let Some(thread) = &mut thread else { continue };
                    if thread.image != self.busy_image {
                        (self.busy_image, image) =
                            (thread.image, self.images.get_mut(&thread.image));
                    }
                    if let Some(image) = &mut image {
                        image.apply(event, Some(thread), coming, &mut context);
                    }
                }
                None => return Some(message),
            }
        }
    }

    /// Ends a turn that threads share, and applies its events in the order of their stamps.
    fn read_shared_turn(&mut self, turn: u64, model: &mut Model) {
        self.reader.end_turn(turn);
        self.lanes.load_heads();
        // Each thread may have finished one event of an earlier turn, and then joined this one.
        for _ in 0..LANES {
            match self.lanes.earliest() {
                Some(lane) if self.lanes.get(lane).turn < turn => {
                    self.read_lane(lane, u64::MAX, model)
                }
                _ => break,
            };
        }
        let mut waiting = self.lanes.sharing(turn);
        while let Some((_, lane)) = waiting.pop() {
            let until = waiting.last().map_or(u64::MAX, |&(stamp, _)| stamp);
            if self.read_lane(lane, until, model)
                && let Some(stamp) = self.lanes.get(lane).stamp
            {
                let later = waiting.partition_point(|&(other, _)| other > stamp);
                waiting.insert(later, (stamp, lane));
            }
        }
    }

    /// Returns what [`super::lanes::Lane::read_turn`] does.
    #[inline(never)]
    fn read_lane(&mut self, lane: usize, until: u64, model: &mut Model) -> bool {
        let lane = self.lanes.get(lane);
        let thread = self.threads.get_mut(&lane.thread);
        let found = thread.and_then(|thread| Some((self.images.get_mut(&thread.image)?, thread)));
        let Some((image, thread)) = found else {
            return lane.read_turn(until, |_, _| {});
        };
        let (image, thread) = (&mut **image, &mut **thread);
        let mut context = Context {
            interval: 0,
            now: self.now,
            names: &self.names,
            tree: &mut self.tree,
            model,
        };
        lane.read_turn(until, |event, coming| {
            image.apply(event, Some(thread), coming, &mut context)
        })
    }
}
