//! Follows the tracepoints' records through a process tree.
//!
//! Two kinds of process go to ptrace, with their descendants: those with a runtime, whose frames
//! can be read only while the thread stands, and those whose exec makes the kernel drop their events.

use super::Doubts;
use super::pace::Pace;
use super::thread::{Common, ThreadCalls};
use super::walks::{Layout, Walker};
use crate::processes::Origin;
use crate::syscalls::Thread;
use crate::syscalls::reports::Report;
use crate::syscalls::tracers::{Takeover, Tracers};
use ptally_os::linux::perf::calls::{CallKind, CallRecord, record_time};
use ptally_os::linux::tasks;
use ptally_os::sampling::Kind;
use ptally_process::{Pid, Tid};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

/// Figures are summed for this long before they are reported.
const REPORT_NANOS: u64 = 15_000_000;

#[derive(Default)]
struct Process {
    layout: Layout,
    threads: FxHashMap<Tid, ThreadCalls>,
    /// Whether a tracer has been asked to take it over, or follows its parent.
    is_handed_over: bool,
    /// Whether it has made no call since its exec.
    is_fresh: bool,
}

impl Process {
    fn is_taken(&self, time: u64) -> bool {
        self.is_handed_over && self.threads.values().any(|thread| thread.is_taken(time))
    }
}

/// A thread that a tracer has taken over, and when.
type Taken = (Tid, u64);

pub(super) struct Follower {
    pub common: Common,
    processes: FxHashMap<Pid, Process>,
    tracers: Arc<Tracers>,
    taken: (Sender<Taken>, Receiver<Taken>),
    /// The threads that have had calls in this round or are in one that is yet to be looked at.
    active: FxHashSet<Thread>,
    last_active: Option<Thread>,
    unreported: FxHashSet<Thread>,
    reported: u64,
    /// When all events were on.
    since: u64,
}

/// The recording's time for that of a record.
fn since_boot(time: u64) -> u64 {
    (ptally_os::now() + time).saturating_sub(record_time())
}

impl Follower {
    pub fn new(tracers: Arc<Tracers>) -> Self {
        Self {
            common: Common {
                walker: Walker::default(),
                feed: tracers.feed(),
                pace: Pace::default(),
                doubts: Doubts::default(),
            },
            processes: FxHashMap::default(),
            tracers,
            taken: mpsc::channel(),
            active: FxHashSet::default(),
            last_active: None,
            unreported: FxHashSet::default(),
            reported: 0,
            since: 0,
        }
    }

    /// Whether the running process `pid` has a runtime.
    pub fn has_runtime(&mut self, pid: Pid) -> bool {
        self.read(pid).layout.has_runtime
    }

    /// Begins with `pid`, whose events have just been turned on, and which still runs our code.
    pub fn begin_before_exec(&mut self, pid: Pid) {
        self.since = record_time();
        let tid = pid.main_thread();
        let mut thread = ThreadCalls::new(Thread { pid, tid }, String::new());
        thread.is_ours = true;
        (self.processes.entry(pid).or_default().threads).insert(tid, thread);
    }

    /// Begins with the running processes `pids`, whose events have just been turned on.
    pub fn join(&mut self, pids: impl Iterator<Item = Pid>) {
        self.since = record_time();
        for pid in pids {
            let mut process = self.read(pid);
            for thread in process.threads.values_mut() {
                thread.join(&process.layout, &mut self.common.walker);
            }
            self.processes.insert(pid, process);
            self.hand_over_if_needed(pid);
        }
    }

    /// The process `pid` as it is now.
    fn read(&mut self, pid: Pid) -> Process {
        let (mut process, threads) = (Process::default(), tasks::threads(pid));
        let mut maps =
            (threads.iter()).filter_map(|&tid| Some((tid, tasks::code_mappings(tid).ok()?)));
        if let Some((tid, mappings)) = maps.find(|(_, mappings)| !mappings.is_empty()) {
            for mapping in mappings.iter().filter(|mapping| mapping.executable) {
                self.common.walker.map(&mut process.layout, tid, mapping);
            }
        }
        for tid in threads {
            let name = tasks::name(tid).unwrap_or_default();
            (process.threads).insert(tid, ThreadCalls::new(Thread { pid, tid }, name));
        }
        process
    }

    pub fn begin_round(&mut self) {
        for (tid, time) in self.taken.1.try_iter() {
            let handed_over = self.processes.values_mut().filter(|it| it.is_handed_over);
            for thread in handed_over.filter_map(|process| process.threads.get_mut(&tid)) {
                thread.taken.get_or_insert(time);
            }
        }
    }

    pub fn follow(&mut self, record: CallRecord, cpu: i32, copy: &[u8]) {
        let CallRecord {
            time,
            pid,
            tid,
            kind,
        } = record;
        let id = Thread { pid, tid };
        let kind = match kind {
            CallKind::Other(kind) => return self.follow_change(time, id, *kind),
            _ if time < self.since => return,
            kind => kind,
        };
        let process = match self.processes.get_mut(&pid) {
            Some(process) => process,
            None => return self.adopt(id, time),
        };
        process.is_fresh = false;
        let new = || ThreadCalls::new(id, tasks::name(tid).unwrap_or_default());
        let (thread, common) = (
            process.threads.entry(tid).or_insert_with(new),
            &mut self.common,
        );
        match kind {
            _ if time < thread.joined => return,
            CallKind::Rang if thread.is_taken(time) => return common.pace.count_wake(time),
            _ if thread.is_taken(time) => return thread.close(time, common),
            CallKind::Rang => {
                common.pace.count_wake(time);
                thread.ring(time, cpu, common);
            }
            CallKind::Entered(entry) => {
                thread.enter(time, entry, copy, &mut process.layout, common)
            }
            CallKind::Left {
                number,
                value,
                event,
            } => thread.leave(time, [number, value], (cpu, event), common),
            CallKind::Other(_) => {}
        }
        if self.last_active.replace(id) != Some(id) {
            self.active.insert(id);
        }
    }

    /// Takes up a process that was started while the events were being turned on.
    fn adopt(&mut self, Thread { pid, tid }: Thread, time: u64) {
        let (process, name) = (self.read(pid), tasks::name(tid).unwrap_or_default());
        let parent = tasks::parent(pid).unwrap_or_default();
        (self.common.feed).started(pid, parent, Origin::Fork, since_boot(time), name);
        self.processes.insert(pid, process);
        self.hand_over_if_needed(pid);
    }

    fn follow_change(&mut self, time: u64, id: Thread, kind: Kind) {
        let (common, process) = (&mut self.common, self.processes.get_mut(&id.pid));
        match (kind, process) {
            (Kind::Lost(records), _) => common.doubts.lost += records,
            (
                Kind::Started {
                    parent_pid,
                    parent_tid,
                },
                _,
            ) => {
                self.start(
                    time,
                    id,
                    Thread {
                        pid: parent_pid,
                        tid: parent_tid,
                    },
                );
            }
            (Kind::Mapped(mapping), Some(process)) if !process.is_taken(time) => {
                common.walker.map(&mut process.layout, id.tid, &mapping);
                self.hand_over_if_needed(id.pid);
            }
            (Kind::Named(name), Some(process)) => {
                if let Some(thread) = process.threads.get_mut(&id.tid) {
                    thread.rename(name, common);
                }
            }
            (Kind::Executed(name), Some(process)) if !process.is_fresh => {
                let is_taken = process.is_taken(time);
                // The call ends in the new image, but belongs to the old one.
                (process.threads.drain()).for_each(|(_, mut thread)| thread.close(time, common));
                if !is_taken {
                    let (parent, ts) = (Pid::default(), since_boot(time));
                    (common.feed).started(id.pid, parent, Origin::Exec, ts, name.clone());
                }
                let mut thread = ThreadCalls::new(id, name);
                thread.taken = is_taken.then_some(time);
                process.threads.insert(id.tid, thread);
                (process.layout, process.is_fresh) = (Layout::default(), true);
            }
            (Kind::Ended, Some(_)) => _ = self.end(time, id),
            _ => {}
        }
    }

    fn start(&mut self, time: u64, id: Thread, parent: Thread) -> Option<()> {
        let known = self.processes.get(&id.pid);
        (!known.is_some_and(|process| process.threads.contains_key(&id.tid))).then_some(())?;
        let process = self.processes.get(&parent.pid)?;
        let starter = process.threads.get(&parent.tid);
        let mut thread =
            ThreadCalls::new(id, starter.map(|it| it.name.clone()).unwrap_or_default());
        thread.taken = starter.and_then(|it| it.is_taken(time).then_some(time));
        if id.pid != parent.pid {
            let child = Process {
                layout: process.layout.forked(),
                is_handed_over: thread.taken.is_some(),
                ..Process::default()
            };
            if !child.is_handed_over {
                let (ts, name) = (since_boot(time), thread.name.clone());
                (self.common.feed).started(id.pid, parent.pid, Origin::Fork, ts, name);
            }
            self.processes.insert(id.pid, child);
        }
        self.processes
            .get_mut(&id.pid)?
            .threads
            .insert(id.tid, thread);
        self.hand_over_if_needed(id.pid);
        Some(())
    }

    fn end(&mut self, time: u64, id: Thread) -> Option<()> {
        let process = self.processes.get_mut(&id.pid)?;
        let is_taken = process.is_taken(time);
        let mut thread = process.threads.remove(&id.tid)?;
        // An exec that changes the user or the group ends the events, and not the thread. Kernels
        // differ in whether they tell of that exec first.
        let is_new_image = thread.is_in_exec();
        let lives_on = (is_new_image || process.is_fresh) && process.threads.is_empty();
        thread.close(time, &mut self.common);
        let (ts, is_last) = (since_boot(time), process.threads.is_empty());
        let needs_tracer = lives_on && !process.is_handed_over;
        if !is_taken && id.tid != id.pid.main_thread() {
            self.common.feed.send(Report::Ended(id, ts));
        }
        is_last.then(|| self.processes.remove(&id.pid))?;
        if needs_tracer {
            self.hand_over(id.pid, is_new_image);
        } else if !is_taken {
            let main = Thread {
                tid: id.pid.main_thread(),
                ..id
            };
            self.common.feed.send(Report::Ended(main, ts));
        }
        Some(())
    }

    fn hand_over_if_needed(&mut self, pid: Pid) {
        if let Some(process) = self.processes.get_mut(&pid)
            && process.layout.has_runtime
            && !std::mem::replace(&mut process.is_handed_over, true)
        {
            self.hand_over(pid, false);
        }
    }

    fn hand_over(&self, pid: Pid, is_new_image: bool) {
        let taken = self.taken.0.clone();
        self.tracers.take_over(
            pid,
            Takeover {
                taken,
                is_new_image,
            },
        );
    }

    /// `is_held` tells whether a thread is still kept from the CPU on which it woke a reader.
    pub fn end_round(&mut self, time: u64, is_held: impl Fn(Tid, i32) -> bool) {
        let common = &mut self.common;
        self.last_active = None;
        self.active.retain(|id| {
            let Some(Process {
                layout, threads, ..
            }) = self.processes.get_mut(&id.pid)
            else {
                return false;
            };
            threads.get_mut(&id.tid).is_some_and(|thread| {
                thread.look_in_place(layout, &mut common.walker, |cpu| is_held(id.tid, cpu));
                thread.settle(time, common);
                self.unreported.insert(*id);
                thread.awaits_look()
            })
        });
        if time >= self.reported + REPORT_NANOS {
            self.reported = time;
            self.unreported.retain(|id| {
                let process = self.processes.get_mut(&id.pid);
                process
                    .and_then(|it| it.threads.get_mut(&id.tid))
                    .is_some_and(|thread| {
                        thread.report(common, false);
                        thread.has_figures()
                    })
            });
        }
    }

    /// Whether every thread that is left at `time` is a tracer's.
    pub fn is_idle(&self, time: u64) -> bool {
        let mut threads = self.processes.values().flat_map(|it| it.threads.values());
        threads.all(|thread| thread.is_taken(time))
    }

    pub fn finish(&mut self, time: u64) -> Doubts {
        for (_, process) in self.processes.drain() {
            for mut thread in process.threads.into_values() {
                thread.close(time, &mut self.common);
            }
        }
        self.common.doubts
    }
}
