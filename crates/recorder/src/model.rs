//! What all sources share: processes, modules, stacks, and the rows for the next snapshot.

use crate::modules::Modules;
use crate::processes::Processes;
use crate::stacks::Stacks;
use ptally_ledger::SiteId;
use ptally_store::{
    Batch, CallsiteId, EventKind, Metric, MetricChange, Note, Site, Upid, Utid, Value, key,
};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::time::SystemTime;

/// The state of a recording.
#[derive(Default)]
pub struct Model {
    /// Images and threads.
    pub processes: Processes,
    /// Executables and libraries.
    pub modules: Modules,
    /// Frames and call sites.
    pub stacks: Stacks,
    /// Rows that the next snapshot writes. Sources add metadata and CPU samples directly.
    pub batch: Batch,
    events: Vec<EventKind>,
    site_count: u32,
    /// By upid: the sites of figures other than the heap's.
    sites: FxHashMap<Upid, FxHashMap<(Utid, CallsiteId), SiteId>>,
    changes: FxHashMap<(SiteId, Metric), i64>,
    last_snapshot: u64,
}

/// A thread of an image, and its stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The image.
    pub upid: Upid,
    /// The thread.
    pub utid: Utid,
    /// The stack.
    pub callsite: CallsiteId,
}

impl Model {
    /// Adds `value` to a figure of `place`.
    pub fn count(&mut self, place: Place, metric: Metric, value: i64) {
        let site = self.site_of(place);
        let total = self.changes.entry((site, metric)).or_default();
        *total = total.saturating_add(value);
    }

    /// The site that has the figures of `place`, other than the heap's.
    #[inline]
    pub(crate) fn site_of(&mut self, place: Place) -> SiteId {
        let key = (place.utid, place.callsite);
        match self
            .sites
            .get(&place.upid)
            .and_then(|sites| sites.get(&key))
        {
            Some(&site) => site,
            None => {
                let site = self.new_site(place, None, None);
                self.sites.entry(place.upid).or_default().insert(key, site);
                site
            }
        }
    }

    /// Records that the recording of `command` began at `ts`, which is now.
    pub(crate) fn declare_start(&mut self, ts: u64, command: String, events: &[EventKind]) {
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.batch.metadata.extend([
            (key::COMMAND, Value::Text(command)),
            (key::START, Value::Number(ts)),
            (key::START_UNIX, Value::Number(unix_time.as_nanos() as u64)),
        ]);
        self.declare_events(events);
    }

    /// Records which events the recording holds.
    pub fn declare_events(&mut self, events: &[EventKind]) {
        self.events = events.to_vec();
        let names: Vec<_> = events.iter().map(|event| event.name()).collect();
        self.batch
            .metadata
            .push((key::EVENTS, Value::Text(names.join(","))));
    }

    /// Records that it also holds `event`.
    #[cfg(target_os = "linux")]
    pub(crate) fn add_event(&mut self, event: EventKind) {
        if !self.events.contains(&event) {
            self.declare_events(&[&[event], &self.events[..]].concat());
        }
    }

    /// Tells the user of something that limits the recording.
    pub fn note(&mut self, ts: u64, upid: Option<Upid>, text: String) {
        self.batch.notes.push(Note { ts, upid, text });
    }

    pub(crate) fn new_site(
        &mut self,
        place: Place,
        heap_name: Option<Arc<str>>,
        owner: Option<Arc<str>>,
    ) -> SiteId {
        let Place {
            upid,
            utid,
            callsite,
        } = place;
        self.batch.sites.push(Site {
            id: SiteId(self.site_count),
            upid,
            utid,
            heap_name,
            owner,
            callsite,
        });
        self.site_count += 1;
        SiteId(self.site_count - 1)
    }

    /// Starts a snapshot at `ts`, or just after the last one if that is later. Returns its time.
    pub(crate) fn open_snapshot(&mut self, ts: u64) -> u64 {
        self.last_snapshot = ts.max(self.last_snapshot + 1);
        self.batch.snapshots.push(self.last_snapshot);
        self.last_snapshot
    }

    /// Gives the counts so far to the last snapshot opened.
    pub(crate) fn close_snapshot(&mut self) {
        let ts = self.last_snapshot;
        let changes = self.changes.drain().filter(|&(_, value)| value != 0);
        self.batch
            .metric_changes
            .extend(changes.map(|((site, metric), value)| MetricChange {
                ts,
                site,
                metric,
                value,
            }));
    }

    /// Takes all that is to be written.
    pub(crate) fn take_batch(&mut self) -> Batch {
        self.processes.flush(&mut self.batch);
        std::mem::take(&mut self.batch)
    }

    /// Frees what only a running image needs.
    #[cfg(target_os = "linux")]
    pub(crate) fn release(&mut self, upid: Upid) {
        self.sites.remove(&upid);
        self.processes.release(upid);
    }
}
