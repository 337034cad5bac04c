//! The [`Placer`] source: puts the agent into programs that no loader gives it to.
//!
//! A few of the program's first instructions are led to a bootstrap in its padding. The next thread
//! that comes by maps the agent and a ring, and we then lead the allocator's functions to the hooks.
//! All is written through `/proc/PID/mem`, so no thread is stopped or signalled.

mod blueprint;
mod built_in;
mod detour;
mod functions;
mod hooks;
mod image;
mod offers;
mod placement;
mod program;
mod remains;
mod space;
mod tending;

pub(super) use offers::Offer;

use super::{Heap, HeapView, Obstacle};
use crate::Waker;
use crate::model::Model;
use crate::processes::{ImageStart, Origin, SeenBy};
use crate::source::Source;
use placement::{Placement, Progress};
use ptally_base::Diagnostic;
use ptally_binary::Module;
use ptally_os::linux::{ptrace, tasks, vitals};
use ptally_process::Pid;
use ptally_store::{Value, key};
use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use tending::{Report, Tender};

/// Places the agent in a process and its workers, and takes the hooks out again at the end.
pub struct Placer {
    heap: Rc<RefCell<Heap>>,
    tender: Option<Tender>,
    pid: Pid,
    is_attached: bool,
    /// The agent has been placed, or has failed to be, in some process.
    has_news: bool,
}

impl Placer {
    /// Attaches to `pid`, and to its descendants that run the same executable. If that is not
    /// safe, nothing has been changed. A Go program without a C library needs no agent.
    pub fn attach(
        view: &HeapView,
        pid: Pid,
        waker: Waker,
        model: &mut Model,
    ) -> Result<Option<Self>, Diagnostic> {
        let is_pure_go = |object: Module| object.is_go() && !object.has_interpreter();
        if open(format!("/proc/{pid}/exe").as_ref()).is_some_and(is_pure_go) {
            return Ok(None);
        }
        let placer = Self::start(view, Placement::attach(pid)?, true, waker)?;
        let now = Value::Number(ptally_os::now());
        model.batch.metadata.push((key::ATTACHED, now));
        Ok(Some(placer))
    }

    /// Whether `program`, which cannot load the agent because of `obstacle`, can be given it.
    pub fn suits(program: &Path, obstacle: Obstacle) -> bool {
        let object = open(program);
        match obstacle {
            Obstacle::Static => {
                object.is_none_or(|it| !it.is_go() && it.symbol("malloc").is_some())
            }
            other => other == Obstacle::OtherLibc,
        }
    }

    /// Places the agent in the program that our child `pid` execs once `release` has been called,
    /// which it always is. If that fails, the recording says why, and the program runs without.
    pub fn launch(
        view: &HeapView,
        pid: Pid,
        release: impl FnOnce(),
        waker: Waker,
        model: &mut Model,
    ) -> Option<Self> {
        let started = match ptrace::at_exec(pid, release, || Placement::launch(pid)) {
            Ok(placed) => (placed?.map_err(Diagnostic::from))
                .and_then(|placement| Self::start(view, placement, false, waker)),
            Err(error) => Err(tasks::why_untraceable(pid, &error)),
        };
        let placer = started.map_err(|why| note_failure(pid, &why, model)).ok()?;
        let upid = model.processes.latest(pid)?;
        model.processes.row_mut(upid).heap_unseen = None;
        Some(placer)
    }

    fn start(
        view: &HeapView,
        placement: Placement,
        is_attached: bool,
        waker: Waker,
    ) -> Result<Self, Diagnostic> {
        let heap = Rc::clone(view.0.as_ref().expect("the heap is recorded"));
        let (pid, options) = (placement.injectee.pid, view.options().unwrap_or_default());
        let tender = Tender::start(placement, is_attached, options, waker);
        Ok(Self {
            heap,
            tender: Some(tender.map_err(|error| Diagnostic::from(&error))?),
            pid,
            is_attached,
            has_news: false,
        })
    }

    fn handle(&mut self, report: Report, model: &mut Model) {
        let (pid, progress) = match report {
            Report::Found(pid, parent_pid) => {
                let upid = model.processes.begin(ImageStart {
                    pid,
                    parent_pid,
                    origin: Origin::Fork,
                    seen_by: SeenBy::Agent,
                    ts: ptally_os::now(),
                });
                return model.processes.name(upid, &vitals::command_line(pid));
            }
            Report::Progress(pid, progress) => (pid, progress),
        };
        self.has_news = true;
        match progress {
            Progress::Failed(why) => note_failure(pid, &why, model),
            Progress::Hooked {
                link,
                agent,
                unhooked,
            } => {
                let mut heap = self.heap.borrow_mut();
                heap.add_ring(link, pid, agent, self.is_attached);
                heap.drain(model);
                if let Some(text) = hooks::note(&unhooked).filter(|_| pid == self.pid) {
                    model.note(ptally_os::now(), model.processes.latest(pid), text);
                }
            }
        }
    }
}

fn open(program: &Path) -> Option<Module> {
    Module::open(ptally_base::open_ordinary(program, |_| true).ok()?, program).ok()
}

fn note_failure(pid: Pid, why: &Diagnostic, model: &mut Model) {
    if let Some(upid) = model.processes.latest(pid) {
        let text = format!("the agent could not be placed in it: {}", why.one_line());
        model.processes.row_mut(upid).heap_unseen = Some(text);
    }
}

impl Source for Placer {
    fn poll(&mut self, model: &mut Model) {
        while let Some(report) = self.tender.as_ref().and_then(Tender::next_report) {
            self.handle(report, model);
        }
    }

    fn can_wait(&self) -> bool {
        true
    }

    fn finish(&mut self, model: &mut Model) {
        for report in self.tender.take().map(Tender::stop).unwrap_or_default() {
            self.handle(report, model);
        }
        if self.is_attached && !self.has_news {
            let text = "it did not call its allocator while ptally was attached".to_owned();
            model.note(ptally_os::now(), model.processes.latest(self.pid), text);
        }
    }
}
