//! A command and all that descend from it: started, measured and ended as one.

use super::procfs::{Stat, numbered, status_size, text};
use super::vitals::Vitals;
use ptally_process::Pid;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long a job has to end by itself once it is asked to, and again once it is killed.
const GRACE: Duration = Duration::from_secs(5);

static INTERRUPTION: AtomicI32 = AtomicI32::new(0);

/// From now on, a request to end only sets [`interruption`], and orphans become our children.
pub fn supervise() {
    extern "C" fn note(signal: i32) {
        INTERRUPTION.store(signal, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        crate::limits::handle_unless_ignored(signal, note);
    }
    super::wrapper::adopt_orphans();
    // SAFETY: the call takes only numbers. Ignoring the signal would lose children's statuses.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// The signal that asked us to end, if one did.
pub fn interruption() -> Option<i32> {
    Some(INTERRUPTION.load(Relaxed)).filter(|&signal| signal != 0)
}

/// A running command. Only one may run at a time, after [`supervise`].
pub struct Job {
    root: Pid,
    members: BTreeMap<Pid, Vitals>,
    /// Processes that are known not to be members.
    strangers: BTreeSet<u32>,
    /// How the command itself ended, once it has.
    pub status: Option<ExitStatus>,
    /// The CPU time of the members that have ended.
    pub cpu: Duration,
    /// The highest RSS that any one member is known to have had.
    pub peak_rss: u64,
}

/// A job's memory at one moment.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    /// The PSS of all members, or the RSS of the largest if that is more.
    pub bytes: u64,
    /// The member with the most anonymous memory.
    pub largest: Option<Pid>,
}

impl Job {
    /// Starts `command`. The child is returned for its pipes, and must not be waited for.
    pub fn start(command: &mut Command) -> io::Result<(Self, Child)> {
        let strangers = numbered("/proc")?.into_iter().collect();
        // SAFETY: the call takes only numbers, and may be made between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM as usize);
                Ok(())
            })
        };
        let child = command.spawn()?;
        let root = Pid(child.id());
        let job = Self {
            root,
            members: BTreeMap::from([(root, Vitals::of(root))]),
            strangers,
            status: None,
            cpu: Duration::ZERO,
            peak_rss: 0,
        };
        Ok((job, child))
    }

    /// Collects the members that have ended, and finds the new ones. Returns how many there are.
    pub fn refresh(&mut self) -> usize {
        while self.reap() {}
        let Ok(all) = numbered("/proc") else {
            return self.members.len();
        };
        let runs = |pid: &u32| all.binary_search(pid).is_ok();
        self.strangers.retain(runs);
        self.members.retain(|pid, _| runs(&pid.0));
        let is_new =
            |pid: &&u32| !self.strangers.contains(pid) && !self.members.contains_key(&Pid(**pid));
        let with_parent = |&pid: &u32| {
            let parent = Stat::read(pid).ok()?.number(Stat::PARENT)?;
            Some((Pid(pid), Pid(parent.try_into().ok()?)))
        };
        let mut new: Vec<_> = all.iter().filter(is_new).filter_map(with_parent).collect();
        // Ids wrap around, so a child may be listed before its parent.
        while let Some(index) = (new.iter())
            .position(|(_, parent)| *parent == Pid::own() || self.members.contains_key(parent))
        {
            let (pid, _) = new.swap_remove(index);
            self.members.insert(pid, Vitals::of(pid));
        }
        // One whose parent ended just now may be ours next time.
        new.retain(|(_, parent)| parent.0 == 0 || self.strangers.contains(&parent.0));
        self.strangers.extend(new.iter().map(|(pid, _)| pid.0));
        self.members.len()
    }

    fn reap(&mut self) -> bool {
        let mut status = 0;
        // SAFETY: the structure holds only numbers, and the call writes no more than it and `status`.
        let (pid, usage) = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            (
                libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage),
                usage,
            )
        };
        let Ok(pid @ 1..) = u32::try_from(pid) else {
            return false;
        };
        if !self.strangers.remove(&pid) {
            self.members.remove(&Pid(pid));
            if Pid(pid) == self.root {
                self.status.get_or_insert(ExitStatus::from_raw(status));
            }
            for time in [usage.ru_utime, usage.ru_stime] {
                self.cpu += Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
            }
            // The kernel's figure includes the copy of ourselves that the command began as.
            let peak = usage.ru_maxrss.unsigned_abs() * 1024;
            if Vitals::of(Pid::own())
                .sizes()
                .is_some_and(|own| peak > own.peak)
            {
                self.peak_rss = self.peak_rss.max(peak);
            }
        }
        true
    }

    /// Measures the members. PSS walks their page tables, so it is read only if there are several.
    pub fn footprint(&mut self) -> Footprint {
        let sizes = (self.members.iter()).filter_map(|(&pid, vitals)| Some((pid, vitals.sizes()?)));
        let sizes: Vec<_> = sizes.collect();
        self.peak_rss = sizes
            .iter()
            .map(|(_, own)| own.peak)
            .fold(self.peak_rss, u64::max);
        let mut bytes = sizes.iter().map(|(_, own)| own.rss).max().unwrap_or(0);
        if sizes.len() > 1 {
            let pss =
                sizes.iter().map(
                    |(pid, own)| match text(format!("/proc/{pid}/smaps_rollup")) {
                        Ok(totals) => status_size(&totals, "Pss").unwrap_or(0),
                        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => own.rss,
                        Err(_) => 0,
                    },
                );
            bytes = bytes.max(pss.sum());
        }
        let largest = sizes.iter().max_by_key(|(_, own)| own.rss - own.files);
        Footprint {
            bytes,
            largest: largest.map(|&(pid, _)| pid),
        }
    }

    /// Ends the members that are left, by SIGTERM and then by SIGKILL. Returns whether all are gone.
    pub fn end(&mut self) -> bool {
        [libc::SIGTERM, libc::SIGKILL].into_iter().any(|signal| {
            let (since, mut told) = (Instant::now(), BTreeSet::new());
            while self.refresh() > 0 && since.elapsed() < GRACE {
                for pid in self.members.keys().filter(|&&pid| told.insert(pid)) {
                    // SAFETY: the call takes only numbers.
                    unsafe { libc::kill(pid.0 as libc::pid_t, signal) };
                }
                std::thread::sleep(Duration::from_millis(5));
            }
            self.members.is_empty()
        })
    }
}

/// The variables that `pid` started with, unless it may not be read or has written a title there.
pub fn environment(pid: Pid) -> Option<BTreeMap<String, String>> {
    let all = text(format!("/proc/{pid}/environ")).ok()?;
    let variable = |entry: &str| {
        let (name, value) = entry.split_once('=')?;
        Some((name.to_owned(), value.to_owned()))
    };
    all.split_terminator('\0').map(variable).collect()
}
