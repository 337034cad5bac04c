//! The agents of a recording, as one of its sources.

use super::{Heap, HeapView, Link, Options};
use crate::model::Model;
use crate::source::Source;
use ptally_store::{Value, key};
use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

/// The source of all that agents send: blocks, mappings, declarations and their timers' samples.
pub struct Agent {
    heap: Rc<RefCell<Heap>>,
    has_backlog: bool,
    /// The snapshot of the heap's peak that was opened before the one at hand.
    peak_ts: Option<u64>,
}

impl Agent {
    /// Reads the ring of `link`. With no `options`, agents are there for their CPU timers alone.
    pub fn new(link: Link, options: Option<Options>, model: &mut Model) -> Self {
        let interval = options.as_ref().map(|heap| Value::Number(heap.interval));
        model
            .batch
            .metadata
            .extend(interval.map(|interval| (key::INTERVAL, interval)));
        Self {
            heap: Rc::new(RefCell::new(Heap::new(link, options))),
            has_backlog: false,
            peak_ts: None,
        }
    }

    /// What it knows, for ledgers.
    pub fn view(&self) -> HeapView {
        HeapView(Some(Rc::clone(&self.heap)))
    }
}

impl Source for Agent {
    fn poll(&mut self, model: &mut Model) {
        self.has_backlog = self.heap.borrow_mut().drain(model);
    }

    fn tick(&mut self, model: &mut Model, now: u64) {
        self.heap.borrow_mut().tick(model, now);
    }

    /// Agents wake the session as the ring fills.
    fn can_wait(&self) -> bool {
        self.heap.borrow().go.is_calm()
    }

    fn longest_sleep(&mut self, _: u64) -> Duration {
        match self.has_backlog {
            true => Duration::ZERO,
            false => self.heap.borrow_mut().longest_sleep(),
        }
    }

    fn before_snapshot(&mut self, model: &mut Model) {
        self.peak_ts = self.heap.borrow_mut().open_peak_snapshot(model);
    }

    fn snapshot(&mut self, model: &mut Model, ts: u64) {
        self.heap
            .borrow_mut()
            .write_snapshot(model, self.peak_ts.take(), ts);
    }

    fn finish(&mut self, model: &mut Model) {
        self.heap.borrow_mut().close(model);
    }
}
