//! The names of flags and constants in system calls, with this architecture's values.

use std::fmt::Write;

type Table = &'static [(u64, &'static str)];

/// Names for a 32-bit argument: one field that holds a choice, and flags around it.
#[derive(Debug)]
pub(super) struct Names {
    field: u32,
    choices: Table,
    flags: Table,
}

impl Names {
    const fn choice(choices: Table) -> Self {
        Self::mixed(u32::MAX, choices, &[])
    }

    const fn flags(flags: Table) -> Self {
        Self::mixed(0, &[], flags)
    }

    const fn mixed(field: u32, choices: Table, flags: Table) -> Self {
        Self {
            field,
            choices,
            flags,
        }
    }

    /// The name of a choice, if `value` is one.
    pub fn name(&self, value: u64) -> Option<&'static str> {
        let found = self
            .choices
            .iter()
            .find(|(choice, _)| *choice as u32 == value as u32);
        found.map(|(_, name)| *name)
    }

    /// Writes `value` as `A|B|0x40`, keeping the bits that have no name.
    pub fn describe(&self, value: u64) -> String {
        let mut rest = value as u32;
        let mut parts = Vec::new();
        // Without a field, the only choice is the name for no flags at all.
        if (self.field != 0 || rest == 0)
            && let Some(name) = self.name((rest & self.field).into())
        {
            parts.push(name);
            rest &= !self.field;
        }
        for &(flag, name) in self.flags {
            if flag != 0 && rest & flag as u32 == flag as u32 {
                parts.push(name);
                rest &= !(flag as u32);
            }
        }
        let mut text = parts.join("|");
        let _ = match (rest, parts.is_empty()) {
            (0, false) => Ok(()),
            (0..10, true) => write!(text, "{rest}"),
            (_, true) => write!(text, "{rest:#x}"),
            (_, false) => write!(text, "|{rest:#x}"),
        };
        text
    }
}

/// Pairs each name with libc's value for it, or with the value that follows it.
macro_rules! table {
    (@value $name:ident) => { libc::$name as u64 };
    (@value $name:ident $value:literal) => { $value };
    ($($name:ident $(= $value:literal)?)*) => {
        &[$((table!(@value $name $($value)?), stringify!($name))),*]
    };
}

pub(super) const OPEN: Names = Names::mixed(
    libc::O_ACCMODE as u32,
    table! { O_RDONLY O_WRONLY O_RDWR },
    table! {
        O_CREAT O_EXCL O_NOCTTY O_TRUNC O_APPEND O_NONBLOCK O_SYNC O_DSYNC O_DIRECT O_NOFOLLOW
        O_NOATIME O_CLOEXEC O_PATH O_TMPFILE O_DIRECTORY O_ASYNC
    },
);
pub(super) const DESCRIPTOR: Names = Names::flags(table! { O_NONBLOCK O_DIRECT O_CLOEXEC });
pub(super) const AT: Names = Names::flags(table! {
    AT_SYMLINK_NOFOLLOW AT_REMOVEDIR AT_SYMLINK_FOLLOW AT_NO_AUTOMOUNT AT_EMPTY_PATH
    AT_STATX_FORCE_SYNC = 0x2000 AT_STATX_DONT_SYNC = 0x4000
});
pub(super) const ACCESS: Names = Names::mixed(0, table! { F_OK }, table! { R_OK W_OK X_OK });
pub(super) const ACCESS_AT: Names =
    Names::flags(table! { AT_SYMLINK_NOFOLLOW AT_EACCESS AT_EMPTY_PATH });
pub(super) const RENAME: Names =
    Names::flags(table! { RENAME_NOREPLACE RENAME_EXCHANGE RENAME_WHITEOUT });
pub(super) const SEEK: Names =
    Names::choice(table! { SEEK_SET SEEK_CUR SEEK_END SEEK_DATA SEEK_HOLE });
pub(super) const LOCK: Names = Names::flags(table! { LOCK_SH LOCK_EX LOCK_NB LOCK_UN });
pub(super) const FILE_TYPE: Names = Names::choice(table! {
    S_IFREG S_IFDIR S_IFLNK S_IFCHR S_IFBLK S_IFIFO S_IFSOCK
});
pub(super) const FILE_ADVICE: Names = Names::choice(table! {
    POSIX_FADV_NORMAL POSIX_FADV_RANDOM POSIX_FADV_SEQUENTIAL POSIX_FADV_WILLNEED
    POSIX_FADV_DONTNEED POSIX_FADV_NOREUSE
});
pub(super) const FCNTL: Names = Names::choice(table! {
    F_DUPFD F_GETFD F_SETFD F_GETFL F_SETFL F_GETLK F_SETLK F_SETLKW F_SETOWN F_GETOWN
    F_OFD_GETLK F_OFD_SETLK F_OFD_SETLKW F_SETLEASE F_GETLEASE F_NOTIFY F_DUPFD_CLOEXEC
    F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS F_GET_SEALS
});
pub(super) const IOCTL: Names = Names::choice(table! {
    TCGETS TCSETS TCSETSW TCSETSF TCFLSH TCGETS2 TIOCSCTTY TIOCGPGRP TIOCSPGRP TIOCGWINSZ
    TIOCSWINSZ TIOCGPTN TIOCSPTLCK FIONREAD FIONBIO FIOCLEX FIONCLEX FICLONE SIOCGIFCONF
    SIOCGIFFLAGS SIOCGIFADDR SIOCGIFINDEX
});
pub(super) const MEMFD: Names =
    Names::flags(table! { MFD_CLOEXEC MFD_ALLOW_SEALING MFD_HUGETLB MFD_NOEXEC_SEAL MFD_EXEC });
pub(super) const POLL: Names =
    Names::flags(table! { POLLIN POLLPRI POLLOUT POLLERR POLLHUP POLLNVAL POLLRDHUP });
pub(super) const EPOLL_CTL: Names =
    Names::choice(table! { EPOLL_CTL_ADD EPOLL_CTL_DEL EPOLL_CTL_MOD });
pub(super) const EPOLL: Names = Names::flags(table! {
    EPOLLIN EPOLLPRI EPOLLOUT EPOLLERR EPOLLHUP EPOLLRDHUP EPOLLEXCLUSIVE EPOLLONESHOT EPOLLET
});

pub(super) const PROTECTION: Names = Names::mixed(
    0,
    table! { PROT_NONE },
    table! { PROT_READ PROT_WRITE PROT_EXEC PROT_GROWSDOWN },
);
pub(super) const MAP: Names = Names::mixed(
    libc::MAP_TYPE as u32,
    table! { MAP_SHARED MAP_PRIVATE MAP_SHARED_VALIDATE MAP_DROPPABLE = 8 },
    table! {
        MAP_FIXED MAP_ANONYMOUS MAP_NORESERVE MAP_POPULATE MAP_NONBLOCK MAP_GROWSDOWN
        MAP_DENYWRITE MAP_EXECUTABLE MAP_LOCKED MAP_STACK MAP_HUGETLB MAP_FIXED_NOREPLACE
    },
);
pub(super) const REMAP: Names =
    Names::flags(table! { MREMAP_MAYMOVE MREMAP_FIXED MREMAP_DONTUNMAP = 4 });
pub(super) const SYNC: Names = Names::flags(table! { MS_ASYNC MS_INVALIDATE MS_SYNC });
pub(super) const MEMORY_ADVICE: Names = Names::choice(table! {
    MADV_NORMAL MADV_RANDOM MADV_SEQUENTIAL MADV_WILLNEED MADV_DONTNEED MADV_FREE MADV_REMOVE
    MADV_DONTFORK MADV_DOFORK MADV_MERGEABLE MADV_UNMERGEABLE MADV_HUGEPAGE MADV_NOHUGEPAGE
    MADV_DONTDUMP MADV_DODUMP MADV_WIPEONFORK MADV_KEEPONFORK MADV_COLD MADV_PAGEOUT
    MADV_POPULATE_READ MADV_POPULATE_WRITE MADV_COLLAPSE = 25 MADV_GUARD_INSTALL = 102
});

pub(super) const CLONE: Names = Names::mixed(
    libc::CSIGNAL as u32,
    table! { SIGCHLD },
    table! {
        CLONE_VM CLONE_FS CLONE_FILES CLONE_SIGHAND CLONE_PIDFD CLONE_PTRACE CLONE_VFORK
        CLONE_PARENT CLONE_THREAD CLONE_NEWNS CLONE_SYSVSEM CLONE_SETTLS CLONE_PARENT_SETTID
        CLONE_CHILD_CLEARTID CLONE_UNTRACED CLONE_CHILD_SETTID CLONE_NEWCGROUP CLONE_NEWUTS
        CLONE_NEWIPC CLONE_NEWUSER CLONE_NEWPID CLONE_NEWNET CLONE_IO
    },
);
pub(super) const WAIT: Names = Names::flags(table! {
    WNOHANG WSTOPPED WEXITED WCONTINUED WNOWAIT __WNOTHREAD __WALL __WCLONE
});
pub(super) const WAIT_FOR: Names = Names::choice(table! { P_ALL P_PID P_PGID P_PIDFD });
pub(super) const PRCTL: Names = Names::choice(table! {
    PR_SET_PDEATHSIG PR_GET_PDEATHSIG PR_GET_DUMPABLE PR_SET_DUMPABLE PR_SET_KEEPCAPS PR_SET_NAME
    PR_GET_NAME PR_GET_SECCOMP PR_SET_SECCOMP PR_CAPBSET_READ PR_CAPBSET_DROP PR_SET_TIMERSLACK
    PR_SET_CHILD_SUBREAPER PR_SET_NO_NEW_PRIVS PR_GET_NO_NEW_PRIVS PR_SET_THP_DISABLE
    PR_CAP_AMBIENT PR_SET_VMA PR_SET_PTRACER
});
pub(super) const ARCH_PRCTL: Names = Names::choice(table! {
    ARCH_SET_GS = 0x1001 ARCH_SET_FS = 0x1002 ARCH_GET_FS = 0x1003 ARCH_GET_GS = 0x1004
});
pub(super) const RESOURCE: Names = Names::choice(table! {
    RLIMIT_CPU RLIMIT_FSIZE RLIMIT_DATA RLIMIT_STACK RLIMIT_CORE RLIMIT_RSS RLIMIT_NPROC
    RLIMIT_NOFILE RLIMIT_MEMLOCK RLIMIT_AS RLIMIT_LOCKS RLIMIT_SIGPENDING RLIMIT_MSGQUEUE
    RLIMIT_NICE RLIMIT_RTPRIO RLIMIT_RTTIME
});
pub(super) const RANDOM: Names = Names::flags(table! { GRND_NONBLOCK GRND_RANDOM GRND_INSECURE });
pub(super) const FUTEX: Names = Names::mixed(
    !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME) as u32,
    table! {
        FUTEX_WAIT FUTEX_WAKE FUTEX_REQUEUE FUTEX_CMP_REQUEUE FUTEX_WAKE_OP FUTEX_LOCK_PI
        FUTEX_UNLOCK_PI FUTEX_TRYLOCK_PI FUTEX_WAIT_BITSET FUTEX_WAKE_BITSET
    },
    table! { FUTEX_PRIVATE_FLAG FUTEX_CLOCK_REALTIME },
);

const SIGNALS: Names = Names::choice(table! {
    SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2
    SIGPIPE SIGALRM SIGTERM SIGSTKFLT SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGURG
    SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO SIGPWR SIGSYS SIGRTMIN = 32
});
pub(super) const SIGNAL_ORIGIN: Names = Names::choice(table! {
    SI_USER SI_KERNEL SI_QUEUE SI_TIMER SI_MESGQ SI_ASYNCIO SI_SIGIO SI_TKILL
});
pub(super) const CHILD_CHANGE: Names = Names::choice(table! {
    CLD_EXITED CLD_KILLED CLD_DUMPED CLD_TRAPPED CLD_STOPPED CLD_CONTINUED
});
pub(super) const SEGV_CAUSE: Names = Names::choice(table! { SEGV_MAPERR = 1 SEGV_ACCERR = 2 });
pub(super) const SIGNAL_ACTION: Names = Names::flags(table! {
    SA_RESTORER = 0x0400_0000 SA_ONSTACK SA_RESTART SA_NODEFER SA_RESETHAND SA_SIGINFO
    SA_NOCLDSTOP SA_NOCLDWAIT
});
pub(super) const MASK_CHANGE: Names = Names::choice(table! { SIG_BLOCK SIG_UNBLOCK SIG_SETMASK });
pub(super) const CLOCK: Names = Names::choice(table! {
    CLOCK_REALTIME CLOCK_MONOTONIC CLOCK_PROCESS_CPUTIME_ID CLOCK_THREAD_CPUTIME_ID
    CLOCK_MONOTONIC_RAW CLOCK_REALTIME_COARSE CLOCK_MONOTONIC_COARSE CLOCK_BOOTTIME CLOCK_TAI
});
pub(super) const TIMER: Names = Names::flags(table! { TIMER_ABSTIME });

pub(super) const FAMILY: Names = Names::choice(table! {
    AF_UNSPEC AF_UNIX AF_INET AF_INET6 AF_NETLINK AF_PACKET AF_BLUETOOTH AF_ALG AF_VSOCK
});
pub(super) const SOCKET_FLAGS: Names = Names::flags(table! { SOCK_CLOEXEC SOCK_NONBLOCK });
pub(super) const SOCKET: Names = Names::mixed(
    0xf,
    table! { SOCK_STREAM SOCK_DGRAM SOCK_RAW SOCK_RDM SOCK_SEQPACKET },
    SOCKET_FLAGS.flags,
);
pub(super) const SHUTDOWN: Names = Names::choice(table! { SHUT_RD SHUT_WR SHUT_RDWR });
pub(super) const MESSAGE: Names = Names::flags(table! {
    MSG_OOB MSG_PEEK MSG_DONTROUTE MSG_CTRUNC MSG_TRUNC MSG_DONTWAIT MSG_EOR MSG_WAITALL
    MSG_ERRQUEUE MSG_NOSIGNAL MSG_MORE MSG_WAITFORONE MSG_FASTOPEN MSG_CMSG_CLOEXEC
});
pub(super) const SOCKET_LEVEL: Names =
    Names::choice(table! { SOL_IP SOL_SOCKET SOL_TCP SOL_UDP SOL_IPV6 SOL_NETLINK });

/// The names of the options at a level of `setsockopt`.
pub(super) fn socket_options(level: i32) -> Names {
    Names::choice(match level {
        libc::SOL_SOCKET => table! {
            SO_REUSEADDR SO_TYPE SO_ERROR SO_BROADCAST SO_SNDBUF SO_RCVBUF SO_KEEPALIVE SO_LINGER
            SO_REUSEPORT SO_PASSCRED SO_PEERCRED SO_RCVTIMEO SO_SNDTIMEO SO_BINDTODEVICE
        },
        libc::SOL_TCP => table! {
            TCP_NODELAY TCP_MAXSEG TCP_CORK TCP_KEEPIDLE TCP_KEEPINTVL TCP_KEEPCNT
            TCP_DEFER_ACCEPT TCP_INFO TCP_QUICKACK TCP_CONGESTION TCP_USER_TIMEOUT TCP_FASTOPEN
        },
        libc::SOL_IP => table! { IP_TOS IP_TTL IP_PKTINFO IP_MTU_DISCOVER IP_RECVERR },
        libc::SOL_IPV6 => table! { IPV6_V6ONLY IPV6_RECVERR IPV6_RECVPKTINFO },
        _ => &[],
    })
}

/// The name of a signal, such as `SIGTERM`.
pub fn signal_name(signal: i32) -> String {
    const FIRST_REALTIME: i32 = 32;
    const LAST_REALTIME: i32 = 64;
    match SIGNALS.name(signal as u64) {
        Some(name) => name.to_owned(),
        None if (FIRST_REALTIME..=LAST_REALTIME).contains(&signal) => {
            format!("SIGRT_{}", signal - FIRST_REALTIME)
        }
        None => signal.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_is_named_or_kept() {
        let temporary = libc::O_RDWR | libc::O_TMPFILE | 0x4000_0000;
        assert_eq!(
            OPEN.describe(temporary as u64),
            "O_RDWR|O_TMPFILE|0x40000000"
        );
        assert_eq!(OPEN.describe(0), "O_RDONLY");
        assert_eq!(PROTECTION.describe(0), "PROT_NONE");
        assert_eq!(PROTECTION.describe(5), "PROT_READ|PROT_EXEC");
        assert_eq!(AT.describe(0), "0");
        assert_eq!(SEEK.describe(77), "0x4d");
    }
}
