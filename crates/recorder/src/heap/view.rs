//! What the agents know of each image, for the monitor that takes ledgers.

use super::image::Image;
use super::{Heap, Holdings, LiveHeap, Options, Pause, When, owners};
use crate::model::Model;
use crate::modules::ModuleId;
use crate::stacks::Frame;
use ptally_os::linux::vitals::Sizes;
use ptally_store::{Reason, Upid};
use std::cell::RefCell;
use std::rc::Rc;

/// A view of an [`super::Agent`]. The default is for a recording without one, and knows nothing.
#[derive(Clone, Default)]
pub struct HeapView(pub(super) Option<Rc<RefCell<Heap>>>);

impl HeapView {
    fn ask<T: Default>(&self, question: impl FnOnce(&mut Heap) -> T) -> T {
        (self.0.as_ref()).map_or_else(T::default, |heap| question(&mut heap.borrow_mut()))
    }

    fn ask_image<T: Default>(&self, upid: Upid, question: impl FnOnce(&mut Image) -> T) -> T {
        self.ask(|heap| {
            let image = heap.images.values_mut().find(|image| image.upid == upid);
            image.map_or_else(T::default, |image| question(image))
        })
    }

    /// How the heap is recorded, if it is.
    pub(crate) fn options(&self) -> Option<Options> {
        self.ask(|heap| heap.options.clone())
    }

    /// Whether the heap of the program called `name` is wanted.
    pub(crate) fn records(&self, name: &str) -> bool {
        self.ask(|heap| (heap.options.as_ref()).is_some_and(|options| options.names(name)))
    }

    /// The most that the hooks saw live in an image, and the modules and bytes of its direct
    /// anonymous mappings.
    pub(crate) fn peak_and_mappers(
        &self,
        upid: Upid,
        model: &Model,
    ) -> (u64, Vec<(Option<ModuleId>, u64)>) {
        let module_of = |callsite| match model.stacks.leaf_first(callsite).next() {
            Some(&Frame::Native { module, .. }) => Some(module),
            _ => None,
        };
        self.ask_image(upid, |image| {
            let mappers = image.mappings.anonymous();
            let mappers = mappers.map(|(callsite, bytes)| (module_of(callsite), bytes));
            (image.tally.peak.size.max(0) as u64, mappers.collect())
        })
    }

    /// Whether `address` is sure to be in no block that the hooks saw.
    pub(crate) fn is_past_hooks(&self, upid: Upid, address: u64) -> bool {
        !self.ask_image(upid, |image| {
            !image.partial && !image.mappings.is_anonymous_at(address)
        })
    }

    /// Reads the events that have come since the agent was last polled.
    pub(crate) fn catch_up(&self, model: &mut Model) {
        self.ask(|heap| heap.drain(model));
    }

    pub(crate) fn next_pause(&self) -> Option<Pause> {
        self.ask(|heap| (!heap.pauses.is_empty()).then(|| heap.pauses.remove(0)))
    }

    /// Whether the events of an image's heap are at hand.
    pub(crate) fn follows(&self, upid: Upid) -> bool {
        self.ask(|heap| heap.options.is_some()) && self.ask_image(upid, |_| true)
    }

    /// Whether the image has said that it is exiting.
    pub(crate) fn is_leaving(&self, upid: Upid) -> bool {
        self.ask_image(upid, |image| image.tally.has_ended())
    }

    /// Whether the image got its hooks while it, or its parent, ran.
    pub(crate) fn is_attached(&self, upid: Upid) -> bool {
        self.ask_image(upid, |image| {
            image.placed.is_some_and(|placed| placed.is_attached)
        })
    }

    /// Whether most of an image's anonymous RSS came to it by a fork.
    pub(crate) fn is_mostly_inherited(&self, upid: Upid, sizes: Sizes) -> bool {
        self.ask_image(upid, |image| {
            let own = image.tally.peak.live.max(0) as u64 + image.mappings.total();
            image.forked && own < sizes.rss.saturating_sub(sizes.files) / 2
        })
    }

    pub(crate) fn holdings(&self, upid: Upid, when: When, model: &Model) -> Holdings {
        self.ask_image(upid, |image| Holdings::of(image, when, model))
    }

    /// How much less an image holds now than at [`When::WindowHigh`].
    pub(crate) fn fall(&self, upid: Upid) -> u64 {
        self.ask_image(upid, |image| image.tally.fall() + image.mappings.fall())
    }

    /// Starts the span of time that [`When::WindowHigh`] is about.
    pub(crate) fn start_window(&self, upid: Upid, now: u64) {
        self.ask_image(upid, |image| {
            image.tally.mark_window(now);
            image.mappings.mark_window();
        });
    }

    pub(crate) fn live_heap(&self, upid: Upid, reason: Reason, model: &Model) -> Option<LiveHeap> {
        self.ask(|heap| {
            heap.options.as_ref()?;
            let image = heap.images.values_mut().find(|image| image.upid == upid)?;
            let declared = owners::declared(image, &heap.names, heap.interval, reason);
            Some(LiveHeap::of(image, declared, heap.interval, model))
        })
    }
}
