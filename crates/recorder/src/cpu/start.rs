//! Starting the engines that Linux has.

use super::{Cpu, EarlyReaders, Engine};
use ptally_os::linux::perf::{Begin, Sampler, Trigger};
use ptally_os::linux::ptrace::Suspender;
use ptally_os::linux::tasks;
use ptally_os::sampling::{Kind, Polling, Record};
use ptally_process::{Pid, Tid};
use rustc_hash::FxHashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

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

    /// Samples the running process `pid` with perf events.
    pub fn attach_with_perf(pid: Pid, period: Duration) -> io::Result<Self> {
        let (sampler, present) = attach(pid, period.into())?;
        let early = Arc::<EarlyReaders>::default();
        present.iter().for_each(|record| early.follow(record));
        let mut cpu = Self::with_perf_and(sampler, period, early)?;
        cpu.pump.insert(present.into_iter());
        Ok(cpu)
    }

    /// Samples the process `pid`, running or yet to exec, with ptrace.
    pub fn with_ptrace(pid: Pid, period: Duration) -> io::Result<Self> {
        let early = Arc::<EarlyReaders>::default();
        let shared = Arc::clone(&early);
        let inspect = move |pid, tid, sample: &mut _| _ = shared.read(pid, tid, None, sample);
        let sampler = Polling::new(Suspender::new(pid, Box::new(inspect))?, period);
        Self::new(Engine::Ptrace, period, sampler, early)
    }
}

/// Opens events for a running process. The records tell of the threads and code that it has.
pub(super) fn attach(pid: Pid, trigger: Trigger) -> io::Result<(Sampler, Vec<Record>)> {
    let time = ptally_os::now();
    let (sampler, threads) = open_for_every_thread(pid, trigger)?;
    // Read only now, so that every later change is among the events' records.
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
    let code = code.ok_or(io::ErrorKind::PermissionDenied)?;
    let present = names.chain(code).map(|(tid, kind)| Record {
        time,
        pid,
        tid,
        kind,
    });
    Ok((sampler, present.collect()))
}

/// Opens events for a running process, and gives its threads.
pub(crate) fn open_for_every_thread(
    pid: Pid,
    trigger: Trigger,
) -> io::Result<(Sampler, FxHashSet<Tid>)> {
    /// A thread is missed only if it starts from one that has no events yet, so few remain after
    /// one more scan. A process that starts threads without pause must not keep us here.
    const SCANS: usize = 3;
    let (mut sampler, mut threads) = (None::<Sampler>, FxHashSet::default());
    for _ in 0..SCANS {
        for tid in tasks::threads(pid)
            .into_iter()
            .filter(|&tid| threads.insert(tid))
        {
            let opened = match &mut sampler {
                Some(sampler) => sampler.add(tid),
                None => Sampler::open(tid, trigger, Begin::Now).map(|first| sampler = Some(first)),
            };
            match opened {
                Err(error) if error.raw_os_error() != Some(libc::ESRCH) => return Err(error),
                _ => {}
            }
        }
    }
    Ok((
        sampler.ok_or(io::Error::from_raw_os_error(libc::ESRCH))?,
        threads,
    ))
}
