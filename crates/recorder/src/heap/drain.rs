//! Reads the ring and the lanes in their one true order. In exact mode the recorder lives here.

use super::Heap;
use super::blocks::Block;
use super::reader::EVENTS_PER_BEAT;
use crate::model::Model;
use ptally_agent::wire::lane::{Event, LANES};
use ptally_agent::wire::{Kind, Message};

impl Heap {
    /// Handles the messages that are there. Returns whether so many more have come that the
    /// caller should not sleep.
    pub fn drain(&mut self, model: &mut Model) -> bool {
        self.drain_to(self.reader.head(), false, model)
            && self.reader.head() - self.reader.tail() >= self.reader.stride()
    }

    /// Returns whether it got to `head`.
    pub(super) fn drain_to(&mut self, head: u64, final_pass: bool, model: &mut Model) -> bool {
        self.now = ptally_os::now();
        self.lanes.look();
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
                self.read_lane(lane, model);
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
            while let Some(message) = self.read_blocks(stop, model) {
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

    /// Handles the blocks of the busy image without looking it up again. Returns the first other
    /// message.
    #[inline(always)]
    fn read_blocks(&mut self, end: u64, model: &mut Model) -> Option<Message> {
        let image = self.images.get_mut(&self.busy_image);
        let Some(image) = image.filter(|_| self.interval == 0) else {
            return self.reader.next(end);
        };
        loop {
            let message = self.reader.next(end)?;
            image.blocks.prefetch(self.reader.coming_address());
            let (address, sender) = (message.a, message.c as u32);
            if message.kind == Kind::Free && sender == self.busy_image {
                image.free(address, 0, &mut self.tree);
            } else if message.kind == Kind::Allocate
                && let Some(thread) = self.threads.get_mut(&sender)
                && thread.image == self.busy_image
            {
                let site = thread.site(message.extra, image, &self.names, model);
                let block = Block::of(message, site);
                image.allocate(address, block, 0, &mut self.tree, self.now);
            } else {
                return Some(message);
            }
        }
    }

    #[inline(never)]
    fn read_lane(&mut self, lane: usize, model: &mut Model) {
        let (lane, now) = (self.lanes.get(lane), self.now);
        let thread = self.threads.get_mut(&lane.thread);
        let found = thread.and_then(|thread| Some((self.images.get_mut(&thread.image)?, thread)));
        let Some((image, thread)) = found else {
            return lane.read_turn(|_, _| {});
        };
        let (image, thread, names, tree) =
            (&mut **image, &mut **thread, &self.names, &mut self.tree);
        lane.read_turn(|event, coming| {
            image.blocks.prefetch(coming);
            match event {
                Event::Allocate {
                    replaces,
                    address,
                    size,
                    handle,
                    added,
                } => {
                    if replaces {
                        thread.drop_detached(image, 0, tree);
                    }
                    let block = Block {
                        size: size.into(),
                        site: thread.site(handle.into(), image, names, model),
                        added: added.into(),
                    };
                    image.allocate(address, block, 0, tree, now);
                }
                Event::Free {
                    detaches: false,
                    address,
                } => image.free(address, 0, tree),
                Event::Free { address, .. } => thread.detach(address, image),
                Event::Turn { .. } => {}
            }
        });
    }
}
