//! Samples the page faults of those processes, and only those, whose memory the hooks miss.

mod evidence;
mod pages;

use crate::cpu::TouchSampler;
use crate::heap::HeapView;
use crate::model::Model;
use crate::modules::ModuleId;
use crate::processes::Origin;
use pages::Pages;
use ptally_ledger::Explanation;
use ptally_ledger::carry::Touched;
use ptally_ledger::touched::{self, Touches};
use ptally_os::linux::vitals::Sizes;
use ptally_os::linux::{perf, wrapper};
use ptally_store::Upid;
use rustc_hash::FxHashMap;
use std::path::PathBuf;

/// Without hooks, a process is sampled once it has gained this much anonymous memory.
const LEAST_UNHOOKED: u64 = 2 << 20;
/// Compilers and interpreters keep up to this much beside `malloc` as a matter of course.
const LEAST_BESIDE_HOOKS: u64 = 16 << 20;
/// Each has buffers that are locked in memory.
const MOST_SAMPLERS: usize = 4;

/// An image whose size has been polled.
struct Candidate {
    /// The anonymous bytes that it had by a fork, or before the recording.
    baseline: u64,
    /// A walk has found much that the hooks missed.
    is_suspect: bool,
    /// It is sampled, or never will be.
    is_decided: bool,
}

#[derive(Default)]
pub(super) struct FirstTouch {
    /// Page faults were asked for.
    is_asked: bool,
    /// The processes may have run before the recording.
    is_attached: bool,
    candidates: FxHashMap<Upid, Candidate>,
    has_own_allocator: FxHashMap<ModuleId, bool>,
    samplers: Vec<TouchSampler>,
    pages: FxHashMap<Upid, Pages>,
    has_failed: bool,
}

impl FirstTouch {
    pub fn new(is_asked: bool, is_attached: bool) -> Self {
        Self {
            is_asked,
            is_attached,
            ..Self::default()
        }
    }

    /// Takes in faults for a moment only, since the hooks' events wait meanwhile.
    pub fn poll(&mut self, heap: &HeapView, model: &mut Model) {
        const MOMENT: u64 = 2_000_000;
        if !self.samplers.is_empty() {
            self.take_faults(Some(ptally_os::now() + MOMENT), heap, model);
        }
    }

    /// Takes in all faults up to now.
    pub fn catch_up(&mut self, heap: &HeapView, model: &mut Model) {
        self.take_faults(None, heap, model);
    }

    /// Whether [`Self::poll`] has left some.
    pub fn has_backlog(&self) -> bool {
        self.samplers.iter().any(TouchSampler::has_backlog)
    }

    fn take_faults(&mut self, until: Option<u64>, heap: &HeapView, model: &mut Model) {
        for sampler in &mut self.samplers {
            for touch in sampler.take(until, model) {
                let new = || Pages::new(touch.upid, touch.time, model);
                let pages = self.pages.entry(touch.upid).or_insert_with(new);
                pages.add(&touch, |at| heap.is_past_hooks(touch.upid, at), model);
            }
        }
        (self.samplers).retain(|sampler| sampler.pids().next().is_some());
    }

    /// Starts to sample `upid`, which has `sizes`, if the hooks miss its memory.
    pub fn consider(&mut self, upid: Upid, sizes: Sizes, heap: &HeapView, model: &mut Model) {
        let (image, anonymous) = (model.processes.get(upid), sizes.rss - sizes.files);
        let is_older = self.is_attached || image.origin == Origin::Fork;
        let candidate = self.candidates.entry(upid).or_insert(Candidate {
            baseline: if is_older { anonymous } else { 0 },
            is_suspect: false,
            is_decided: false,
        });
        let is_hooked = heap.records(&image.row.name);
        if candidate.is_decided || self.has_failed || !(self.is_asked || is_hooked) {
            return;
        }
        let gained = anonymous.saturating_sub(candidate.baseline);
        let is_due = if is_hooked && image.row.heap_unseen.is_none() {
            let (blocks, mappers) = heap.peak_and_mappers(upid, model);
            // Stacks and fragmentation grow beside the blocks too. Earlier mappings are not known.
            let mapped: u64 = match self.is_attached {
                true => u64::MAX,
                false => mappers.iter().map(|&(_, bytes)| bytes).sum(),
            };
            let mut has_allocator = |module| {
                let read = || evidence::has_own_allocator(module, model);
                *self.has_own_allocator.entry(module).or_insert_with(read)
            };
            gained.saturating_sub(blocks).min(mapped) >= LEAST_BESIDE_HOOKS.max(blocks / 2)
                || (mappers.iter()).any(|&(module, bytes)| {
                    bytes >= LEAST_UNHOOKED && module.is_some_and(&mut has_allocator)
                })
        } else {
            gained >= LEAST_UNHOOKED
        };
        if is_due || candidate.is_suspect {
            let is_decided = self.start(upid, model);
            (self.candidates.entry(upid)).and_modify(|its| its.is_decided = is_decided);
        }
    }

    /// Returns false if it should be tried again.
    fn start(&mut self, upid: Upid, model: &mut Model) -> bool {
        let pid = model.processes.get(upid).row.pid;
        let executable = PathBuf::from(format!("/proc/{pid}/exe"));
        if (self.samplers.iter()).any(|sampler| sampler.pids().any(|its| its == pid)) {
            return true;
        }
        let is_yet_to_exec = executable.read_link().ok() == std::env::current_exe().ok();
        if is_yet_to_exec || self.samplers.len() == MOST_SAMPLERS {
            return false;
        }
        if evidence::has_collected_heap(upid, &executable, model) {
            return true;
        }
        wrapper::take_all_descriptors();
        let now = ptally_os::now();
        match TouchSampler::start(upid, model) {
            Ok(sampler) => {
                self.samplers.push(sampler);
                self.pages.insert(upid, Pages::new(upid, now, model));
            }
            Err(_) if executable.read_link().is_err() => {}
            Err(error) => {
                self.has_failed = !perf::seems_allowed();
                let why = perf::why_unavailable(&error).one_line();
                let text = format!(
                    "memory that the hooks miss has no stacks, as its page faults cannot be sampled: {why}"
                );
                model.note(now, Some(upid), text);
            }
        }
        true
    }

    /// Learns from a walk of `upid`.
    pub fn walked(&mut self, upid: Upid, ledger: &Explanation) {
        if let Some(candidate) = self.candidates.get_mut(&upid) {
            candidate.is_suspect |=
                touched::past_the_hooks(ledger) >= LEAST_BESIDE_HOOKS.max(ledger.rss / 4);
        }
    }

    /// What a walk of `upid` needs.
    pub fn touches(&self, upid: Upid) -> Option<Touches> {
        self.pages.get(&upid).map(Pages::touches)
    }

    /// What a ledger of `upid` that is carried forward needs.
    pub fn totals(&self, upid: Upid) -> Option<Touched> {
        self.pages.get(&upid).map(Pages::totals)
    }

    /// Frees what is kept of an image that has ended.
    pub fn forget(&mut self, upid: Upid) {
        self.candidates.remove(&upid);
        self.pages.remove(&upid);
    }

    /// Lets go of the processes.
    pub fn stop(&mut self) {
        self.samplers.clear();
    }
}
