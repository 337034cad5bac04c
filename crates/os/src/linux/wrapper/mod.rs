//! What it takes to stand between a caller and its command without either noticing.

mod detach;
mod own_code;
mod relay;

pub use detach::{Role, detach, exec_in_place};
pub use own_code::shed_start_up;
pub use relay::{Relay, Relayed};

use super::seccomp::{self, Call};
use ptally_process::Pid;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

/// What [`reap`] found.
#[derive(Debug)]
pub enum Reaped {
    /// This child ended.
    Child(Pid, ExitStatus),
    /// All children still run.
    Nothing,
    /// We have no child left.
    NoChildren,
}

/// Collects one ended child without waiting. As pid 1 or a subreaper, that includes orphans.
pub fn reap() -> Reaped {
    loop {
        let (mut status, look) = (0, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        // SAFETY: all zeros is a valid `siginfo_t`. The calls only fill in `info` and `status`.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            if libc::waitid(libc::P_ALL, 0, &mut info, look) != 0 {
                return Reaped::NoChildren;
            }
            match (info.si_pid(), info.si_code) {
                (0, _) => return Reaped::Nothing,
                // The ptrace sampler's stops show here too. It will have let go in a moment.
                (_, libc::CLD_TRAPPED) => std::thread::sleep(std::time::Duration::from_millis(1)),
                (pid, _)
                    if libc::waitpid(pid, &mut status, libc::WNOHANG | libc::__WALL) == pid =>
                {
                    return Reaped::Child(Pid(pid as u32), ExitStatus::from_raw(status));
                }
                _ => {}
            }
        }
    }
}

/// Makes orphaned descendants our children, so that we can wait for them.
pub fn adopt_orphans() {
    // SAFETY: the call takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1_usize) };
}

/// glibc grows a thread's heap a page at a time, with a system call each, and maps and unmaps
/// every large buffer. Together that would be a tenth of the cost of a short recording. The largest
/// are still mapped, since few of their pages may be touched, and they leave no holes as they grow.
fn grow_heap_in_strides() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [
        (libc::M_TOP_PAD, 1 << 20),
        (libc::M_MMAP_THRESHOLD, 640 << 10),
    ] {
        // SAFETY: the call takes only numbers.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// Changes what the command must not inherit, so call it after the fork.
///
/// We let go of the caller's descriptors, all but stderr, so that a pipe closes when the command
/// closes it. We also take all the descriptors we may, for the libraries that we hold open.
pub fn step_aside() {
    let names = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let open: Vec<i32> = names
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    take_all_descriptors();
    grow_heap_in_strides();
    // SAFETY: all of our own descriptors are close-on-exec, so none that Rust owns is closed.
    // The other calls take numbers.
    unsafe {
        for descriptor in open
            .into_iter()
            .filter(|&descriptor| descriptor > libc::STDERR_FILENO)
        {
            if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                libc::close(descriptor);
            }
        }
        if let Ok(nothing) = File::options().read(true).write(true).open("/dev/null") {
            libc::dup2(nothing.as_raw_fd(), libc::STDIN_FILENO);
            libc::dup2(nothing.as_raw_fd(), libc::STDOUT_FILENO);
        }
        // A child's status is then kept for us.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
    }
}

/// Raises our limit on descriptors as far as we may.
pub fn take_all_descriptors() {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the limit outlives both calls.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 && seccomp::allows(Call::SetLimit)
        {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
