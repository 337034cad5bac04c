//! Reads the tracepoints' ids from tracefs.
//!
//! Where that is not mounted, a detached mount serves, which no other process can see.

use super::run_as_usual;
use crate::linux::seccomp::{self, Call};
use ptally_base::Diagnostic;
use std::fs;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// The tracepoints of `raw_syscalls`.
#[derive(Debug, PartialEq)]
pub(super) struct Tracepoints {
    pub enter: u64,
    pub exit: u64,
    /// Where the call's number lies in the data of both. Its arguments or its result follow.
    pub number_at: usize,
}

impl Tracepoints {
    pub fn find() -> io::Result<Self> {
        seccomp::check(Call::PerfEventOpen)?;
        let trial = || {
            drop(mount_detached());
            run_as_usual();
        };
        // SAFETY: the trial makes only system calls.
        if seccomp::is_confined() && !unsafe { seccomp::survives(trial) } {
            let why = Diagnostic::new("a seccomp filter forbids fsopen or sched_setscheduler")
                .help("add SystemCallFilter=@mount @resources to the systemd unit");
            return Err(io::Error::other(why));
        }
        let detached = |_| {
            let mount = mount_detached()?;
            Self::read(&format!("/proc/self/fd/{}", mount.as_raw_fd()))
        };
        (Self::read("/sys/kernel/tracing").or_else(detached)).map_err(|error| {
            let help = match error.kind() {
                io::ErrorKind::PermissionDenied => "run ptally as root",
                _ => {
                    "use a kernel built with CONFIG_FTRACE_SYSCALLS, and mount /sys/kernel/tracing"
                }
            };
            let why = Diagnostic::new(format!("their ids cannot be read from tracefs: {error}"));
            io::Error::other(why.help(help))
        })
    }

    fn read(root: &str) -> io::Result<Self> {
        let format = |name| fs::read_to_string(format!("{root}/events/raw_syscalls/{name}/format"));
        Self::parse(&format("sys_enter")?, &format("sys_exit")?)
            .ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn parse(enter: &str, exit: &str) -> Option<Self> {
        let number = |text: &str, before: &str| -> Option<u64> {
            let rest = text.split_once(before)?.1;
            rest.split(['\n', ';']).next()?.parse().ok()
        };
        let number_at = number(enter, "long id;\toffset:")?;
        (number(exit, "long ret;\toffset:")?.checked_sub(8)? == number_at).then_some(Self {
            enter: number(enter, "\nID: ")?,
            exit: number(exit, "\nID: ")?,
            number_at: number_at as usize,
        })
    }
}

fn mount_detached() -> io::Result<OwnedFd> {
    const CLOSE_ON_EXEC: usize = 1;
    const CREATE: usize = 6;
    const READ_ONLY: usize = 1;
    let owned = |result: libc::c_long| match result {
        // SAFETY: it is given only the results of calls that make a new descriptor.
        0.. => Ok(unsafe { OwnedFd::from_raw_fd(result as i32) }),
        _ => Err(io::Error::last_os_error()),
    };
    // SAFETY: the calls take a string that ends with a NUL, an open descriptor and plain numbers.
    unsafe {
        let name = c"tracefs".as_ptr();
        let context = owned(libc::syscall(libc::SYS_fsopen, name, CLOSE_ON_EXEC))?;
        let fd = context.as_raw_fd() as usize;
        if libc::syscall(libc::SYS_fsconfig, fd, CREATE, 0_usize, 0_usize, 0_usize) != 0 {
            return Err(io::Error::last_os_error());
        }
        owned(libc::syscall(
            libc::SYS_fsmount,
            fd,
            CLOSE_ON_EXEC,
            READ_ONLY,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_may_lie_anywhere_but_must_agree() {
        let format =
            |id, field, at| format!("name: n\nID: {id}\n\tfield:long {field};\toffset:{at};");
        let parse = |id_at, ret_at| {
            Tracepoints::parse(&format(21, "id", id_at), &format(20, "ret", ret_at))
        };
        let (enter, exit, number_at) = (21, 20, 16);
        assert_eq!(
            parse(16, 24),
            Some(Tracepoints {
                enter,
                exit,
                number_at
            })
        );
        assert_eq!(parse(8, 24), None);
    }
}
