//! The heap source's handling of images that start and end, and of their threads and modules.

use super::blocks::LiveBlocks;
use super::image::Image;
use super::{Heap, Pause, Ticket, why_unseen};
use crate::model::Model;
use crate::modules;
use crate::processes::{ImageStart, Origin, SeenBy};
use crate::space::Mapping;
use ptally_agent::facts::{self, Fact};
use ptally_binary::Module;
use ptally_os::linux::tasks;
use ptally_process::{Pid, Tid};
use ptally_store::Reason;
use ptally_wire::{LoadedModule, NewImage, Obstacle, PauseReason};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// An exec that has not reported failure within this many nanoseconds has succeeded.
const EXEC_TIMEOUT: u64 = 50_000_000;
/// A program that says it began this long before the last tick has another clock than ours.
const MOST_LATE: u64 = 1_000_000_000;
const BUILT_IN: &str = "it has an allocator built in, which no preload can come before";
pub(super) const GO: &str = "it is a Go program, whose heap profile was not read before it ended";

/// A program that is being started without the agent.
pub(super) struct Unrecorded {
    pub pid: Pid,
    parent_pid: Pid,
    path: Vec<u8>,
    obstacle: Obstacle,
    ts: u64,
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Whether `name` fits `pattern`, in which `*` stands for any text.
pub(super) fn fits(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == name,
        Some((start, rest)) => name.strip_prefix(start).is_some_and(|name| {
            (0..=name.len()).any(|at| name.get(at..).is_some_and(|end| fits(rest, end)))
        }),
    }
}

impl Heap {
    pub(super) fn begin_image(&mut self, new: NewImage, model: &mut Model) {
        let new = self.with_our_pids(new, model);
        let NewImage {
            pid,
            parent_pid,
            forked_from,
            ..
        } = new;
        let origin = if forked_from == 0 {
            Origin::Exec
        } else {
            Origin::Fork
        };
        let replaced = self
            .images
            .iter()
            .filter(|(_, image)| pid != 0 && model.processes.get(image.upid).row.pid == Pid(pid));
        // An id that is in use comes only from a damaged ring. Its threads' sites must go with it.
        let replaced = replaced.map(|(&id, _)| id).chain([new.image]);
        for id in replaced.collect::<Vec<_>>() {
            self.retire(id, true, model);
        }
        let followed = (model.processes.latest(Pid(pid))).filter(|_| self.was_placed_in(&new));
        let upid = followed.unwrap_or_else(|| {
            let upid = model.processes.begin(ImageStart {
                pid: Pid(pid),
                parent_pid: Pid(parent_pid),
                origin,
                seen_by: SeenBy::Agent,
                ts: match new.time {
                    0 => self.now,
                    time => time
                        .max(self.last_tick.saturating_sub(MOST_LATE))
                        .min(self.now),
                },
            });
            if let Some(variables) = model.processes.name_and_environment(upid, new.arguments) {
                facts::learn_environment(self.header(), variables.split(|&byte| byte == 0));
            }
            upid
        });
        let mut image = Image::new(upid, origin == Origin::Fork);
        image.write_to(self.placed, Pid(pid));
        if followed.is_some() {
            super::rings::open_modules(upid, model);
        }
        if self.interval == 0 {
            image.blocks = LiveBlocks::dense();
        }
        image.partial = new.has_built_in_allocator;
        let mut unseen = image.partial.then(|| BUILT_IN.to_owned());
        let mut is_orphan = false;
        if let Some(parent) = self.images.get_mut(&forked_from) {
            image.inheritance = parent.inheritance_for(forked_from, new.fork);
            is_orphan = parent.tally.has_ended();
            // The parent's pid may be that of init by now, but its image is known.
            let parent_row = model.processes.get(parent.upid).row.clone();
            let row = model.processes.row_mut(upid);
            (row.parent_upid, row.cmdline) = (Some(parent.upid), parent_row.cmdline);
            row.name = ptally_os::title::of_fork(&parent_row.name).to_owned();
            (image.partial, unseen) = (parent.partial, parent_row.heap_unseen);
            image.own_ranges.clone_from(&parent.own_ranges);
            image.declared.ranges.clone_from(&parent.declared.ranges);
        }
        let row = model.processes.row_mut(upid);
        if (self.options.as_ref()).is_none_or(|options| options.names(&row.name)) {
            row.heap_unseen = unseen;
            self.images.insert(new.image, Box::new(image));
            if is_orphan {
                self.pass_on(forked_from, model);
            }
        } else {
            row.heap_unseen =
                Some("the configuration's process_cmdline does not name it".to_owned());
        }
    }

    pub(super) fn name_thread(
        &mut self,
        image: u32,
        thread: u32,
        tid: Tid,
        name: &[u8],
        model: &mut Model,
    ) -> Option<()> {
        let upid = self.images.get(&image)?.upid;
        let tid = self.our_tid(model.processes.get(upid).row.pid, tid);
        let utid = model.processes.thread(
            upid,
            tid,
            &String::from_utf8_lossy(until_nul(name)),
            self.now,
        );
        self.threads.entry(thread).or_default().assign(image, utid);
        Some(())
    }

    pub(super) fn add_module(&mut self, loaded: LoadedModule, model: &mut Model) -> Option<()> {
        let LoadedModule { bias, build_id, .. } = loaded;
        let (image, path) = (self.images.get_mut(&loaded.image)?, loaded.path.concat());
        let path = Path::new(OsStr::from_bytes(until_nul(&path)));
        let (range, pid) = (loaded.code.range(), model.processes.get(image.upid).row.pid);
        if self.link.is_image(path) || modules::names_agent(path) {
            image.set_agent(range);
            return Some(());
        }
        let is_vdso = path.as_os_str().as_bytes().starts_with(b"linux-vdso");
        let module = if is_vdso {
            model.modules.without_file(Path::new("[vdso]"), &[], || {
                Module::from_bytes(tasks::vdso()?).ok()
            })
        } else {
            let places = std::iter::once_with(|| modules::places(pid, path, range.start)).flatten();
            model
                .modules
                .open(path, (!build_id.is_empty()).then_some(build_id), places)
        };
        // A placed agent's memory may outlive this recording.
        if self.placed.is_none() && (is_vdso || model.modules.get(module).object.is_some()) {
            facts::learn(self.link.header(), Some(build_id), &[Fact::IsOpen]);
        }
        // The executable is announced first.
        if !image.has_modules()
            && !image.forked
            && model
                .modules
                .get(module)
                .object
                .as_ref()
                .is_some_and(|object| object.is_go())
        {
            model.processes.row_mut(image.upid).heap_unseen = Some(GO.to_owned());
        }
        let ts = match loaded.time {
            0 => ptally_os::now(),
            time => time.min(ptally_os::now()),
        };
        image.add_module(
            Mapping {
                range,
                module,
                bias,
            },
            ts,
            model,
        );
        Some(())
    }

    pub(super) fn pause(&mut self, image: u32, ticket: u32, reason: PauseReason) {
        let reason = match reason {
            PauseReason::BeforePurge => Reason::BeforePurge,
            PauseReason::AfterPurge => Reason::AfterPurge,
            PauseReason::Report => Reason::Report,
            PauseReason::End => Reason::End,
        };
        let ticket = Ticket {
            header: self.header(),
            number: ticket,
        };
        match self.images.get(&image) {
            Some(image) => self.pauses.push(Pause {
                upid: image.upid,
                reason,
                ticket: Some(ticket),
            }),
            None => ticket.answer(),
        }
    }

    pub(super) fn expect_unrecorded(
        &mut self,
        image: u32,
        pid: Pid,
        obstacle: Obstacle,
        path: &[u8],
        model: &Model,
    ) {
        let parent_pid = self.images.get(&image).map_or(Pid::default(), |parent| {
            model.processes.get(parent.upid).row.pid
        });
        self.unrecorded.push(Unrecorded {
            pid,
            parent_pid,
            path: path.to_vec(),
            obstacle,
            ts: self.now,
        });
    }

    fn list_unrecorded(&mut self, before: u64, model: &mut Model) {
        for Unrecorded {
            pid,
            parent_pid,
            path,
            obstacle,
            ts,
        } in self
            .unrecorded
            .extract_if(.., |unrecorded| unrecorded.ts < before)
        {
            let upid = model.processes.begin(ImageStart {
                pid,
                parent_pid,
                origin: Origin::Exec,
                seen_by: SeenBy::Agent,
                ts,
            });
            model.processes.name(upid, &path);
            model.processes.row_mut(upid).heap_unseen = Some(why_unseen(obstacle).to_owned());
            if pid == Pid::default() {
                model.processes.end(upid, ts);
            }
        }
    }

    /// Takes an image's heap out of the total.
    pub(super) fn end_image(&mut self, id: u32, model: &mut Model) {
        let mut living = self
            .images
            .iter()
            .filter(|(_, image)| !image.tally.has_ended());
        if living.next().is_some_and(|(&only, _)| only == id) && living.next().is_none() {
            // Otherwise no snapshot would show the heap as it was at the end.
            let peak_ts = self.open_peak_snapshot(model);
            let ts = model.open_snapshot(self.now);
            self.write_snapshot(model, peak_ts, ts);
        }
        if let Some(image) = self.images.get_mut(&id) {
            image.tally.end(&mut self.tree, self.now);
            if model.processes.get(image.upid).row.pid == Pid::default() {
                model.processes.end(image.upid, self.now);
            }
            self.pass_on(id, model);
        }
    }

    /// Stops following an image, which has `ended` or else outlives the recording.
    fn retire(&mut self, id: u32, ended: bool, model: &mut Model) {
        if ended {
            self.end_image(id, model);
        }
        let Some(mut image) = self.images.remove(&id) else {
            return;
        };
        let is_its = |thread| {
            self.threads
                .get(&thread)
                .is_some_and(|thread| thread.image == id)
        };
        if ended {
            (self.readers()).for_each(|(_, _, lanes)| lanes.release(is_its));
        }
        self.threads.retain(|_, thread| thread.image != id);
        if image.missed_frees > 0 && self.dropped() == 0 {
            let text = format!(
                "{} blocks were freed through functions that ptally does not hook, so live and peak may be too high",
                image.missed_frees
            );
            model.note(self.now, Some(image.upid), text);
        }
        image.write_mapped(model);
        let mut rest = Image::new(image.upid, image.forked);
        std::mem::swap(&mut rest.tally, &mut image.tally);
        self.retired.push(rest);
    }

    /// Does what depends on time passing.
    pub fn tick(&mut self, model: &mut Model, now: u64) {
        self.last_tick = now;
        self.list_unrecorded(now.saturating_sub(EXEC_TIMEOUT), model);
        self.tick_reporters(now);
        self.tick_go(model, now);
        for image in self.images.values_mut() {
            image.inheritance.expire_forks(now);
        }
        self.notice_execs(model, now);
        self.each_ring(|heap| heap.retire_ended(model));
    }

    /// Retires the images of the ring at hand that have ended, once all of theirs has been read.
    fn retire_ended(&mut self, model: &mut Model) {
        let (head, tail) = (self.reader.head(), self.reader.tail());
        let ended = self
            .images
            .iter_mut()
            .filter(|(_, image)| image.placed == self.placed)
            .filter(|(_, image)| !model.processes.running().contains(&image.upid));
        let all_read = ended.filter_map(|(&id, image)| {
            // Not at once: its last blocks may lie in a lane, until the next drain.
            let was_seen = image.last_position.is_some();
            (*image.last_position.get_or_insert(head) < tail + u64::from(was_seen)).then_some(id)
        });
        for id in all_read.collect::<Vec<_>>() {
            match self.images[&id].inheritance.expects_child() {
                true => self.end_image(id, model),
                false => self.retire(id, true, model),
            }
        }
    }

    pub(super) fn retire_all(&mut self, model: &mut Model) {
        self.list_unrecorded(u64::MAX, model);
        let mut images: Vec<_> = self
            .images
            .iter()
            .map(|(&id, image)| (model.processes.running().contains(&image.upid), id))
            .collect();
        images.sort_unstable();
        for (runs_on, id) in images {
            self.retire(id, !runs_on, model);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::fits;

    #[test]
    fn a_star_stands_for_any_text() {
        assert!(fits("cc1*", "cc1plus") && fits("*é*", "aéb") && fits("ld", "ld"));
        assert!(!fits("cc1", "cc1plus") && !fits("*x", "xy"));
    }
}
