//! Starting the engines that Linux has.

use super::{Cpu, EarlyReaders, Engine};
use crate::family::{Family, for_every_thread};
use crate::model::Model;
use ptally_os::linux::perf::{Begin, Sampler, Trigger};
use ptally_os::linux::ptrace::Suspender;
use ptally_os::linux::tasks;
use ptally_os::sampling::{Kind, Polling, Record};
use ptally_process::{Pid, Tid};
use rustc_hash::FxHashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

const FIGURES: &str = "CPU samples";

impl Cpu {
    /// Samples through events that [`Sampler::open`] has opened for a program yet to be run.
    pub fn with_perf(sampler: Sampler, period: Duration) -> io::Result<Self> {
        Self::with_perf_and(sampler, period, Arc::default())
    }

    fn with_perf_and(
        sampler: Sampler,
        period: Duration,
        early: Arc<EarlyReaders>,
    ) -> io::Result<Self> {
        let user_only = !sampler.samples_kernel();
        Ok(Self {
            user_only,
            ..Self::new(Engine::Perf, period, sampler, early)?
        })
    }

    /// Samples the running process `pid` and its descendants with perf events.
    pub fn attach_with_perf(pid: Pid, period: Duration, model: &mut Model) -> io::Result<Self> {
        let (sampler, present, family) = attach_to_family(pid, period.into())?;
        family.introduce(FIGURES, model);
        let early = Arc::<EarlyReaders>::default();
        present.iter().for_each(|record| early.follow(record));
        let mut cpu = Self::with_perf_and(sampler, period, early)?;
        cpu.pump.insert(present.into_iter());
        Ok(cpu)
    }

    /// Samples the process `pid` and its descendants with ptrace. It runs already, or is yet to exec.
    pub fn with_ptrace(
        pid: Pid,
        is_running: bool,
        period: Duration,
        model: &mut Model,
    ) -> io::Result<Self> {
        let early = Arc::<EarlyReaders>::default();
        let shared = Arc::clone(&early);
        let inspect = move |pid, tid, sample: &mut _| _ = shared.read(pid, tid, None, sample);
        let mut suspender = Suspender::new(pid, Box::new(inspect))?;
        if is_running {
            Family::of(pid, |child| suspender.add(child).map(|()| true))?.introduce(FIGURES, model);
        }
        let sampler = Polling::new(suspender, period);
        Self::new(Engine::Ptrace, period, sampler, early)
    }
}

/// Opens events for a running process. The records tell of the threads and code that it has.
pub(super) fn attach(pid: Pid, trigger: Trigger) -> io::Result<(Sampler, Vec<Record>)> {
    let time = ptally_os::now();
    let (sampler, threads) = open_for_every_thread(pid, trigger)?;
    let present = records_of(pid, &threads, time).ok_or(io::ErrorKind::PermissionDenied)?;
    Ok((sampler, present))
}

/// The same for the process and its descendants.
pub(super) fn attach_to_family(
    root: Pid,
    trigger: Trigger,
) -> io::Result<(Sampler, Vec<Record>, Family)> {
    let (mut sampler, mut present) = attach(root, trigger)?;
    let family = Family::of(root, |child| {
        sampler.check_room_for(tasks::threads(child).len())?;
        let time = ptally_os::now();
        let threads = for_every_thread(child, |tid| sampler.add(tid))?;
        present.extend(records_of(child, &threads, time).unwrap_or_default());
        Ok(true)
    })?;
    Ok((sampler, present, family))
}

/// Tells of the names and the code of `threads`. They must have their events, so that every later
/// change is among the records of those.
fn records_of(pid: Pid, threads: &FxHashSet<Tid>, time: u64) -> Option<Vec<Record>> {
    let code = threads.iter().find_map(|&tid| {
        let mappings = tasks::code_mappings(tid)
            .ok()
            .filter(|found| !found.is_empty())?;
        let executable = mappings.into_iter().filter(|mapping| mapping.executable);
        Some(executable.map(move |mapping| (tid, Kind::Mapped(mapping))))
    });
    let names = threads
        .iter()
        .filter_map(|&tid| Some((tid, Kind::Named(tasks::name(tid)?))));
    let present = names.chain(code?).map(|(tid, kind)| Record {
        time,
        pid,
        tid,
        kind,
    });
    Some(present.collect())
}

/// Opens events for a running process, and gives its threads.
pub(crate) fn open_for_every_thread(
    pid: Pid,
    trigger: Trigger,
) -> io::Result<(Sampler, FxHashSet<Tid>)> {
    let mut sampler = None::<Sampler>;
    let threads = for_every_thread(pid, |tid| match &mut sampler {
        Some(sampler) => sampler.add(tid),
        None => Sampler::open(tid, trigger, Begin::Now).map(|first| sampler = Some(first)),
    })?;
    let sampler = sampler.ok_or(io::Error::from_raw_os_error(libc::ESRCH))?;
    Ok((sampler, threads))
}
