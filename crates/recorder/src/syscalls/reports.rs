//! What the threads that follow calls tell the session.

use super::{Outcome, Thread};
use crate::modules::{ModuleFile, Modules};
use crate::processes::{ImageStart, Origin, SeenBy};
use crate::stacks::{Frame, Stacks};
use ptally_process::Pid;
use ptally_store::CallsiteId;
use rustc_hash::FxHashSet;
use std::borrow::Cow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::Sender;

/// Modules and stacks have their feed's own ids, and come before their use.
pub(super) enum Report {
    Module(ModuleFile),
    /// Root first.
    Stack(CallsiteId, Vec<Frame>),
    Started(ImageStart, String),
    Named(Thread, String),
    Note(String),
    Calls(Thread, CallsiteId, Cow<'static, str>, Tally),
    Ended(Thread, u64),
    /// ptrace has taken a process over from the tracepoints.
    TakenOver,
    /// The feed's last.
    Closed,
}

/// The figures of some calls.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Tally {
    pub calls: u64,
    pub nanos: u64,
    pub errors: u64,
}

impl Tally {
    pub fn add(&mut self, outcome: Outcome, nanos: u64) {
        self.calls += 1;
        self.nanos += nanos;
        self.errors += u64::from(matches!(outcome, Outcome::Error(_)));
    }
}

/// The reports of one follower. All feeds share a channel, which keeps their order.
pub(super) struct Feed {
    id: usize,
    reports: Sender<(usize, Report)>,
    modules_sent: usize,
    stacks_sent: FxHashSet<CallsiteId>,
}

impl Feed {
    pub fn new(reports: Sender<(usize, Report)>) -> Self {
        static FEEDS: AtomicUsize = AtomicUsize::new(0);
        Self {
            id: FEEDS.fetch_add(1, Relaxed),
            reports,
            modules_sent: 0,
            stacks_sent: FxHashSet::default(),
        }
    }

    pub fn send(&self, report: Report) {
        // The session stops listening only after it has stopped the followers.
        let _ = self.reports.send((self.id, report));
    }

    pub fn started(&self, pid: Pid, parent_pid: Pid, origin: Origin, ts: u64, name: String) {
        let start = ImageStart {
            pid,
            parent_pid,
            origin,
            seen_by: SeenBy::Tracer,
            ts,
        };
        self.send(Report::Started(start, name));
    }

    /// Makes the stack `leaf` known.
    pub fn introduce(&mut self, leaf: CallsiteId, stacks: &Stacks, modules: &Modules) {
        if self.stacks_sent.insert(leaf) {
            let modules = modules.all();
            for module in &modules[std::mem::replace(&mut self.modules_sent, modules.len())..] {
                self.send(Report::Module(module.clone()));
            }
            let mut frames: Vec<_> = stacks.leaf_first(leaf).cloned().collect();
            frames.reverse();
            self.send(Report::Stack(leaf, frames));
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.send(Report::Closed);
    }
}
