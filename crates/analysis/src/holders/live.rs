//! The holders of a process that runs now.

use super::Reading;
use anyhow::Result;
use ptally_ledger::Explanation;
use ptally_process::Pid;

/// Fails, since only Linux lets us read a heap.
#[cfg(not(target_os = "linux"))]
pub fn of_process(_pid: Pid, _reading: &Reading) -> Result<Explanation> {
    anyhow::bail!(
        ptally_base::Diagnostic::new("the holders of a running process are found only on Linux")
            .help("`ptally explain` shows where its memory is")
    )
}

#[cfg(target_os = "linux")]
pub use linux::of_process;

#[cfg(target_os = "linux")]
mod linux {
    use super::{Explanation, Pid, Reading, Result};
    use ptally_base::units::{duration, size};
    use ptally_os::LiveProcess;
    use ptally_os::linux::{Rest, spare_memory, with_paused};
    use ptally_process::{Frozen, Module, Target, pages_to_copy};
    use std::time::Instant;

    fn read(
        target: &dyn Target,
        process: &LiveProcess,
        has_run: &dyn Fn() -> bool,
        reading: &Reading,
    ) -> Result<Explanation> {
        let binary = |module: &Module| {
            let mut regions = process.snapshot().regions.iter();
            let first = regions.find(|region| region.start == module.range.start)?;
            ptally_binary::Module::open(process.open_backing(first)?, module.path.as_ref()).ok()
        };
        reading.read(target, &binary, has_run)
    }

    /// Finds the holders of `pid`.
    pub fn of_process(pid: Pid, reading: &Reading) -> Result<Explanation> {
        if reading.pauses {
            return of_paused(pid, reading);
        }
        let before = Rest::of(pid);
        let process = ptally_os::open(pid)?;
        let has_run = || before.is_none() || Rest::of(pid) != before;
        let ledger = read(&process, &process, &has_run, reading);
        anyhow::ensure!(
            !process.has_ended(),
            "pid {pid} ended or called exec while it was read"
        );
        ledger
    }

    enum Taken {
        Copy(Box<Frozen<LiveProcess>>),
        /// There was no room for a copy of this size.
        Whole(Box<Explanation>, u64),
    }

    /// A copy that left too little memory could get the process killed, so without room for one
    /// the process stays stopped for all the work.
    fn of_paused(pid: Pid, reading: &Reading) -> Result<Explanation> {
        let started = Instant::now();
        let taken = with_paused(pid, |process| {
            let process = process?;
            let bytes = pages_to_copy(process.snapshot()).bytes();
            anyhow::Ok(match bytes <= spare_memory() / 2 {
                true => Taken::Copy(Frozen::of(process).into()),
                false => Taken::Whole(read(&process, &process, &|| false, reading)?.into(), bytes),
            })
        })??;
        let stopped = duration(started.elapsed());
        let (mut ledger, why) = match taken {
            Taken::Copy(copy) => (
                read(&*copy, copy.original(), &|| false, reading)?,
                String::new(),
            ),
            Taken::Whole(ledger, bytes) => (
                *ledger,
                format!(", as there was no room to copy {}", size(bytes)),
            ),
        };
        ledger.holders.get_or_insert_default().notes.push(format!(
            "the process was stopped with ptrace for {stopped}{why}; a call such as epoll_wait may have returned EINTR"
        ));
        Ok(ledger)
    }
}
