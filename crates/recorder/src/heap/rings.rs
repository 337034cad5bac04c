//! The rings of placed agents. Each such process has its own, which its forked children share.

use super::image::Image;
use super::lanes::Lanes;
use super::reader::Reader;
use super::{Heap, Link};
use crate::model::Model;
use crate::modules::names_agent;
use crate::processes::{ImageStart, Origin, SeenBy};
use crate::unwind::note_mapping;
use ptally_os::CodeMapping;
use ptally_os::linux::injection::{self, Injectee};
use ptally_os::linux::{tasks, vitals};
use ptally_process::{Pid, Tid};
use ptally_store::Upid;
use ptally_wire::NewImage;
use std::mem::swap;

/// A ring that is not being read. It changes places with the first for that.
pub(super) struct Ring {
    link: Link,
    reader: Reader,
    lanes: Lanes,
    placed: Option<Placed>,
}

/// The process in which a ring's agent was placed.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Placed {
    /// Tells the ring from the others.
    number: usize,
    pid: Pid,
    /// The agent's address.
    agent: u64,
    /// It ran before.
    pub is_attached: bool,
    /// Its pid namespace is not ours.
    is_contained: bool,
}

impl Heap {
    pub(super) fn add_ring(&mut self, link: Link, pid: Pid, agent: u64, is_attached: bool) {
        self.rings.push(Ring {
            reader: Reader::new(link.header(), link.slots()),
            lanes: Lanes::new(link.header(), link.cells()),
            link,
            placed: Some(Placed {
                number: self.rings.len(),
                pid,
                agent,
                is_attached,
                is_contained: tasks::inner_pid(pid).is_some_and(|inner| inner != pid),
            }),
        });
    }

    /// Calls `work` with each ring in turn as the one at hand.
    pub(super) fn each_ring(&mut self, mut work: impl FnMut(&mut Self)) {
        work(self);
        for index in 0..self.rings.len() {
            self.change_places(index);
            work(self);
            self.change_places(index);
        }
    }

    fn change_places(&mut self, index: usize) {
        let ring = &mut self.rings[index];
        swap(&mut self.link, &mut ring.link);
        swap(&mut self.reader, &mut ring.reader);
        swap(&mut self.lanes, &mut ring.lanes);
        swap(&mut self.placed, &mut ring.placed);
    }

    /// The reading ends of all rings, in no order.
    pub(super) fn readers(&self) -> impl Iterator<Item = (&Link, &Reader, &Lanes)> {
        let others = (self.rings.iter()).map(|ring| (&ring.link, &ring.reader, &ring.lanes));
        others.chain([(&self.link, &self.reader, &self.lanes)])
    }

    /// `new` with the pids that we know its processes by; 0 for one that has ended already.
    pub(super) fn with_our_pids<'a>(&self, mut new: NewImage<'a>, model: &Model) -> NewImage<'a> {
        let Some(placed) = self.placed.filter(|placed| placed.is_contained) else {
            return new;
        };
        let parent = self.images.get(&new.forked_from);
        let parent = parent.map(|parent| model.processes.get(parent.upid).row.pid);
        let mut family = injection::children(parent.unwrap_or(placed.pid));
        family.push(placed.pid);
        let found = (family.into_iter()).find(|&pid| tasks::inner_pid(pid) == Some(Pid(new.pid)));
        (new.pid, new.parent_pid) = (found.unwrap_or_default().0, parent.unwrap_or_default().0);
        new
    }

    /// The id that we know a thread of `pid` by, which calls itself `tid`.
    pub(super) fn our_tid(&self, pid: Pid, tid: Tid) -> Tid {
        let is_it = |&thread: &Tid| tasks::inner_tid(thread) == Some(tid);
        let contained = self.placed.filter(|placed| placed.is_contained);
        // The newest thread is the likeliest.
        (contained.and_then(|_| tasks::threads(pid).into_iter().rfind(is_it))).unwrap_or(tid)
    }

    /// Whether `new` is the image that the agent was placed in, which is followed already.
    pub(super) fn was_placed_in(&self, new: &NewImage) -> bool {
        new.forked_from == 0 && self.placed.is_some_and(|placed| placed.pid == Pid(new.pid))
    }

    /// Ends the images of placed agents that have made an exec, which takes the agent away.
    pub(super) fn notice_execs(&mut self, model: &mut Model, now: u64) {
        for image in self.images.values_mut() {
            let agent = image.placed.map_or(0, |placed| placed.agent);
            if (image.memory.as_ref()).is_none_or(|memory| memory.word(agent).is_ok()) {
                continue;
            }
            let pid = model.processes.get(image.upid).row.pid;
            let arguments = vitals::command_line(pid);
            // There are none after an exit, nor until an exec is through.
            if model.processes.running().contains(&image.upid) && !arguments.is_empty() {
                let upid = model.processes.begin(ImageStart {
                    pid,
                    parent_pid: Pid::default(),
                    origin: Origin::Exec,
                    seen_by: SeenBy::Agent,
                    ts: now,
                });
                model.processes.name(upid, &arguments);
                let why = "an agent that ptally has placed does not pass through an exec";
                model.processes.row_mut(upid).heap_unseen = Some(why.to_owned());
                image.memory = None;
            }
        }
    }
}

/// Opens all that `upid` has loaded. A placed agent tells of a library that can be unloaded only
/// when it walks through one, and its file may be gone by then.
pub(super) fn open_modules(upid: Upid, model: &mut Model) {
    let row = &model.processes.get(upid).row;
    let (thread, time) = (row.pid.main_thread(), row.start_ts);
    let mappings = tasks::code_mappings(thread).unwrap_or_default();
    let is_module = |it: &&CodeMapping| it.executable && it.inode != 0 && !names_agent(&it.path);
    for mapping in mappings.iter().filter(is_module) {
        let space = model.processes.space_mut(upid);
        note_mapping(space, &mut model.modules, thread, mapping, None, time);
    }
}

impl Image {
    /// Notes the ring that this image of `pid` writes to.
    pub(super) fn write_to(&mut self, placed: Option<Placed>, pid: Pid) {
        self.placed = placed;
        self.memory = placed.and_then(|_| Injectee::open(pid).ok());
    }
}
