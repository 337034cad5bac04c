//! The process images and threads of a recording.

use crate::space::AddressSpace;
use crate::unwind::Runtimes;
use ptally_os::secrets::Masker;
use ptally_process::{Pid, Tid};
use ptally_store::{Batch, Process, Thread, Upid, Utid};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;

/// Later threads of an image share one row per name, so that a server which starts a thread for
/// each request does not multiply its stacks for ever.
const THREADS_TOLD_APART: usize = 512;
/// Two sources of one image report it within this many nanoseconds.
const SAME_EVENT: u64 = 5_000_000_000;

/// Who reports a new image. Several may report the same one, in either order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeenBy {
    /// The agent, or ptally itself on its behalf.
    Agent,
    /// The kernel, through a CPU sampler.
    Kernel,
    /// The tracer of system calls.
    Tracer,
    /// The sampler of page faults.
    Faults,
    /// The sampler of first touches.
    Touches,
    /// The sampler of waits.
    Waits,
    /// A search for the descendants of a running process.
    Search,
}

/// How an image came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// As a copy of its parent.
    Fork,
    /// By an exec; so also an image that ran before the recording.
    Exec,
}

/// A new image, as a source reports it.
#[derive(Clone, Copy, Debug)]
pub struct ImageStart {
    /// Its process; 0 if unknown.
    pub pid: Pid,
    /// That process's parent; 0 if unknown.
    pub parent_pid: Pid,
    /// How.
    pub origin: Origin,
    /// Who says so.
    pub seen_by: SeenBy,
    /// When.
    pub ts: u64,
}

/// One process image.
pub struct Image {
    /// What the recording says of it.
    pub row: Process,
    /// Its modules, from every source. Emptied some time after the image ends.
    pub space: AddressSpace,
    /// What reads the frames of its runtimes. Emptied with `space`.
    pub runtimes: Runtimes,
    /// How it came to be.
    pub origin: Origin,
    seen_by: [bool; 7],
    /// Rows by tid; past [`THREADS_TOLD_APART`], by name.
    threads: FxHashMap<Tid, Thread>,
    pooled: FxHashMap<String, Utid>,
}

/// Every image, by upid.
#[derive(Default)]
pub struct Processes {
    /// What every command line passes through.
    pub masker: Masker,
    images: Vec<Image>,
    /// The recent images of each pid, oldest first.
    by_pid: FxHashMap<Pid, Vec<Upid>>,
    running: BTreeSet<Upid>,
    ended: Vec<Upid>,
    changed: FxHashSet<Upid>,
    changed_threads: Vec<Thread>,
    thread_count: u32,
}

impl Processes {
    /// The image `upid`.
    pub fn get(&self, upid: Upid) -> &Image {
        &self.images[upid.index()]
    }

    /// Its address space, to change.
    pub fn space_mut(&mut self, upid: Upid) -> &mut AddressSpace {
        &mut self.images[upid.index()].space
    }

    /// Its row and address space, with its runtimes to read frames through.
    pub fn for_unwinding(&mut self, upid: Upid) -> (&Process, &AddressSpace, &mut Runtimes) {
        let image = &mut self.images[upid.index()];
        (&image.row, &image.space, &mut image.runtimes)
    }

    /// Gives the image `child` the modules that `parent` had when it forked at `time`.
    pub fn inherit_space(&mut self, child: Upid, parent: Upid, time: u64) {
        if let Ok([child, parent]) = self
            .images
            .get_disjoint_mut([child.index(), parent.index()])
        {
            child.space.inherit(&parent.space, time);
        }
    }

    /// Its row, to change. The next snapshot writes it.
    pub fn row_mut(&mut self, upid: Upid) -> &mut Process {
        self.changed.insert(upid);
        &mut self.images[upid.index()].row
    }

    /// The images that have not ended, oldest first.
    pub fn running(&self) -> &BTreeSet<Upid> {
        &self.running
    }

    /// The newest image of `pid`, whether or not it has ended.
    pub fn latest(&self, pid: Pid) -> Option<Upid> {
        self.by_pid.get(&pid)?.last().copied()
    }

    /// The upid for `start`: a new one, unless the other source has reported this image already.
    /// A new image ends the one before it in its process, and is named like its parent.
    pub fn begin(&mut self, start: ImageStart) -> Upid {
        let earlier = self.by_pid.get(&start.pid).map_or(&[][..], Vec::as_slice);
        let unseen = earlier
            .rsplit(|&upid| self.get(upid).seen_by[start.seen_by as usize])
            .next()
            .unwrap_or_default();
        let is_same = |image: &Image| {
            image.origin == start.origin && image.row.start_ts.abs_diff(start.ts) < SAME_EVENT
        };
        let known = unseen.iter().copied().find(|&upid| is_same(self.get(upid)));
        let upid = known.unwrap_or_else(|| self.add(start));
        self.images[upid.index()].seen_by[start.seen_by as usize] = true;
        upid
    }

    /// Notes that a source has found `upid` running, and will report only later images.
    pub fn mark_seen(&mut self, upid: Upid, seen_by: SeenBy) {
        self.images[upid.index()].seen_by[seen_by as usize] = true;
    }

    /// Like [`Processes::begin`], for a source that knows only the kernel's short name for the
    /// program. A new image gets its arguments if it still runs that program, and else that name.
    pub fn begin_named(&mut self, start: ImageStart, short_name: &str) -> Upid {
        let (new, upid) = (Upid(self.images.len() as u32), self.begin(start));
        if upid == new && start.origin == Origin::Exec {
            self.name(upid, short_name.as_bytes());
            #[cfg(target_os = "linux")]
            {
                use ptally_os::linux::{tasks, vitals};
                let arguments = vitals::command_line(start.pid);
                if short_name.is_empty()
                    || tasks::name(start.pid.main_thread()).is_some_and(|now| now == short_name)
                {
                    self.name(upid, &arguments);
                }
            }
        }
        upid
    }

    /// What the recording says of each image.
    pub fn rows(&self) -> impl Iterator<Item = &Process> {
        self.images.iter().map(|image| &image.row)
    }

    fn add(&mut self, start: ImageStart) -> Upid {
        let upid = Upid(self.images.len() as u32);
        let previous = self
            .latest(start.pid)
            .filter(|previous| self.running.contains(previous));
        let parent_upid = previous
            .filter(|_| start.origin == Origin::Exec)
            .or(self.latest(start.parent_pid));
        let mut row = Process {
            upid,
            pid: start.pid,
            start_ts: start.ts,
            parent_upid,
            ..Process::default()
        };
        if let Some(parent) = parent_upid.map(|parent| &self.get(parent).row) {
            (row.name, row.cmdline) = (parent.name.clone(), parent.cmdline.clone());
            if start.origin == Origin::Fork {
                row.name = ptally_os::title::of_fork(&parent.name).to_owned();
            }
        }
        // A late report of the fork before an exec that is known already. A short program has
        // even ended by then.
        let superseded = start.origin == Origin::Fork
            && self.latest(start.pid).is_some_and(|latest| {
                let image = self.get(latest);
                let is_recent = image.row.start_ts.abs_diff(start.ts) < SAME_EVENT;
                !image.seen_by[start.seen_by as usize] && (previous.is_some() || is_recent)
            });
        let (threads, pooled) = Default::default();
        self.images.push(Image {
            row,
            space: AddressSpace::default(),
            runtimes: Runtimes::default(),
            origin: start.origin,
            seen_by: [false; 7],
            threads,
            pooled,
        });
        self.running.insert(upid);
        self.changed.insert(upid);
        if start.pid != Pid::default() {
            let images = self.by_pid.entry(start.pid).or_default();
            images.retain(|&old| {
                start
                    .ts
                    .saturating_sub(self.images[old.index()].row.end_ts.unwrap_or(u64::MAX))
                    < SAME_EVENT
            });
            let is_later = |&&old: &&Upid| {
                superseded && !self.images[old.index()].seen_by[start.seen_by as usize]
            };
            let later = images.iter().rev().take_while(is_later).count();
            images.insert(images.len() - later, upid);
        }
        if let Some(ended) = if superseded { Some(upid) } else { previous } {
            self.end(ended, start.ts);
        }
        upid
    }

    /// Names an image by its arguments, each ended by a NUL. Secrets among them are masked.
    pub fn name(&mut self, upid: Upid, arguments: &[u8]) {
        self.name_and_environment(upid, arguments);
    }

    /// The same. Returns the process's environment, if secrets were learned from that.
    pub(crate) fn name_and_environment(&mut self, upid: Upid, arguments: &[u8]) -> Option<Vec<u8>> {
        /// The agent sends only the start of long arguments, and then no last NUL.
        const MAY_BE_CUT: usize = 512;
        let text = String::from_utf8_lossy(arguments);
        let whole = match text.rfind(['\0', ' ']) {
            // Half a secret would not be recognized.
            Some(end) if text.len() >= MAY_BE_CUT && !text.ends_with('\0') => &text[..end],
            _ => &text,
        };
        let whole = whole.trim_end_matches('\0');
        let pid = whole.contains(['\0', ' ']).then(|| self.get(upid).row.pid);
        let environment = pid.and_then(|pid| self.masker.learn_environment_of(pid));
        let masked = self.masker.mask(whole);
        let name = ptally_os::title::name_in(&masked);
        if !name.is_empty() {
            let row = self.row_mut(upid);
            (row.name, row.cmdline) = (name.to_owned(), masked.replace('\0', " "));
        }
        environment
    }

    /// Notes that an image had ended by `ts`. A source that tells of it later may know better.
    pub fn end(&mut self, upid: Upid, ts: u64) {
        let row = &self.get(upid).row;
        let is_closer = (row.end_ts).is_some_and(|end| (row.start_ts..end).contains(&ts));
        let is_news = self.running.remove(&upid);
        self.ended.extend(is_news.then_some(upid));
        if is_news || is_closer {
            self.row_mut(upid).end_ts = Some(ts);
        }
    }

    /// The images that have ended since the last call.
    #[cfg(target_os = "linux")]
    pub(crate) fn take_ended(&mut self) -> Vec<Upid> {
        std::mem::take(&mut self.ended)
    }

    /// The utid of a thread, which gets `name` if that is not empty.
    pub fn thread(&mut self, upid: Upid, tid: Tid, name: &str, ts: u64) -> Utid {
        self.thread_among(THREADS_TOLD_APART, upid, tid, name, ts)
    }

    /// The same, for a source that tells the first `most` threads of an image apart.
    pub fn thread_among(&mut self, most: usize, upid: Upid, tid: Tid, name: &str, ts: u64) -> Utid {
        let image = &mut self.images[upid.index()];
        if let Some(thread) = image.threads.get_mut(&tid) {
            if !name.is_empty() && thread.name != name {
                name.clone_into(&mut thread.name);
                self.changed_threads.push(thread.clone());
            }
            return thread.utid;
        }
        let is_main_thread = tid == image.row.pid.main_thread();
        let mut thread = Thread {
            utid: Utid(self.thread_count),
            tid,
            name: name.to_owned(),
            start_ts: ts,
            upid,
            is_main_thread,
        };
        if image.threads.len() < most || is_main_thread {
            image.threads.insert(tid, thread.clone());
        } else {
            thread.tid = Tid::default();
            thread.name.retain(|c| !c.is_ascii_digit());
            let utid = *image
                .pooled
                .entry(thread.name.clone())
                .or_insert(thread.utid);
            if utid != thread.utid {
                return utid;
            }
        }
        self.thread_count += 1;
        self.changed_threads.push(thread);
        Utid(self.thread_count - 1)
    }

    /// Frees what only a running image needs.
    #[cfg(target_os = "linux")]
    pub(crate) fn release(&mut self, upid: Upid) {
        let image = &mut self.images[upid.index()];
        (image.space, image.runtimes, image.threads, image.pooled) = Default::default();
    }

    /// Moves the rows that changed to `batch`.
    pub(crate) fn flush(&mut self, batch: &mut Batch) {
        batch.processes.extend(
            self.changed
                .drain()
                .map(|upid| self.images[upid.index()].row.clone()),
        );
        batch.threads.append(&mut self.changed_threads);
    }
}

#[cfg(test)]
mod tests {
    use super::Origin::{Exec, Fork};
    use super::SeenBy::{Agent, Kernel};
    use super::*;

    fn upids<const N: usize>(reports: [(SeenBy, Origin); N]) -> ([u32; N], Vec<u32>) {
        let mut processes = Processes::default();
        let upids = reports.map(|(seen_by, origin)| {
            processes.begin(ImageStart {
                pid: Pid(7),
                parent_pid: Pid(0),
                origin,
                seen_by,
                ts: 1,
            })
        });
        (
            upids.map(u32::from),
            processes.running().iter().map(|upid| upid.0).collect(),
        )
    }

    #[test]
    fn an_image_that_has_ended_is_known_to_a_late_source_and_its_pid_may_be_used_again() {
        let mut processes = Processes::default();
        let start = |seen_by, origin, ts| ImageStart {
            pid: Pid(7),
            parent_pid: Pid(0),
            origin,
            seen_by,
            ts,
        };
        let program = processes.begin(start(Agent, Exec, 30));
        processes.end(program, 50);
        processes.begin(start(Kernel, Fork, 10));
        assert_eq!(processes.begin(start(Kernel, Exec, 20)), program);
        assert!(processes.running().is_empty());
        let next = processes.begin(start(Kernel, Fork, 60));
        assert!(processes.running().iter().eq([&next]));
    }

    #[test]
    fn two_sources_agree_in_any_order() {
        assert_eq!(
            upids([(Agent, Fork), (Agent, Exec), (Kernel, Fork), (Kernel, Exec)]),
            ([0, 1, 0, 1], vec![1])
        );
        assert_eq!(
            upids([(Kernel, Exec), (Kernel, Exec), (Agent, Exec), (Agent, Exec)]),
            ([0, 1, 0, 1], vec![1])
        );
        // The agent does not see the child of a vfork.
        assert_eq!(
            upids([
                (Agent, Exec),
                (Agent, Exec),
                (Kernel, Fork),
                (Kernel, Exec),
                (Kernel, Exec)
            ]),
            ([0, 1, 2, 0, 1], vec![1])
        );
        assert_eq!(
            upids([(Kernel, Fork), (Kernel, Exec), (Agent, Exec)]),
            ([0, 1, 1], vec![1])
        );
        assert_eq!(
            upids([(Agent, Exec), (Kernel, Fork), (Kernel, Exec)]),
            ([0, 1, 0], vec![0])
        );
    }
}
