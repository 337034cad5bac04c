//! Which calls to show: `open,close`, `%file`, `!futex`.

use super::call::{Call, native_calls};
use super::signatures::{self, Arg, Returns};
use rustc_hash::FxHashSet;
use std::str::FromStr;

/// A set of system calls.
#[derive(Clone, Debug)]
pub struct Selection {
    names: FxHashSet<String>,
    /// Whether `names` are the calls that are left out.
    inverted: bool,
}

/// Classes given by a list of names. `%file` and `%desc` follow from the calls' arguments instead.
const LISTED_CLASSES: [(&str, &str); 7] = [
    (
        "memory",
        "brk mmap mmap2 munmap mremap mprotect pkey_mprotect madvise msync mincore mlock mlock2 \
         munlock mlockall munlockall mbind get_mempolicy set_mempolicy migrate_pages move_pages \
         remap_file_pages shmat shmdt mseal map_shadow_stack io_setup io_destroy",
    ),
    (
        "process",
        "clone clone3 fork vfork execve execveat exit exit_group wait4 waitid waitpid kill tkill \
         tgkill pidfd_send_signal rt_sigqueueinfo rt_tgsigqueueinfo",
    ),
    (
        "network",
        "socket socketpair socketcall bind listen accept accept4 connect shutdown getsockname \
         getpeername getsockopt setsockopt sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg \
         sendfile",
    ),
    (
        "signal",
        "kill tkill tgkill pause pidfd_send_signal rt_sigaction rt_sigprocmask rt_sigreturn \
         rt_sigpending rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo rt_sigsuspend \
         sigaltstack signalfd signalfd4",
    ),
    (
        "ipc",
        "msgget msgsnd msgrcv msgctl semget semop semtimedop semctl shmget shmat shmdt shmctl",
    ),
    (
        "creds",
        "getuid geteuid getgid getegid getresuid getresgid getgroups setuid setgid setreuid \
         setregid setresuid setresgid setfsuid setfsgid setgroups capget capset prctl",
    ),
    (
        "clock",
        "clock_gettime clock_settime clock_getres clock_adjtime adjtimex gettimeofday \
         settimeofday time",
    ),
];

/// The names of the classes, for help texts.
pub const CLASSES: &str = "%file %desc %memory %process %network %signal %ipc %creds %clock";

fn class(name: &str) -> Option<Vec<&'static str>> {
    let by_signature = |test: fn(&signatures::Signature) -> bool| {
        Some(
            signatures::all()
                .filter(|call| test(call))
                .map(|call| call.name)
                .collect(),
        )
    };
    match name {
        "file" => by_signature(|call| call.args.iter().any(|arg| arg.is_path())),
        "desc" => by_signature(|call| {
            call.returns == Returns::Fd || call.args.iter().any(Arg::holds_descriptors)
        }),
        "net" => class("network"),
        _ => {
            let (_, calls) = LISTED_CLASSES.iter().find(|(class, _)| *class == name)?;
            Some(calls.split_whitespace().collect())
        }
    }
}

impl Selection {
    /// Every call.
    pub fn all() -> Self {
        Self {
            names: FxHashSet::default(),
            inverted: true,
        }
    }

    /// Whether `call` is in the set.
    pub fn contains(&self, call: &Call) -> bool {
        call.known_name()
            .is_some_and(|name| self.names.contains(name))
            != self.inverted
    }

    /// The numbers of the native calls that are in the set, or that `also` names.
    pub fn numbers(&self, also: &[&str]) -> Vec<u32> {
        let wanted = |name| self.names.contains(name) != self.inverted || also.contains(&name);
        native_calls()
            .filter(|(_, name)| wanted(*name))
            .map(|(number, _)| number)
            .collect()
    }
}

impl FromStr for Selection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let list = text.strip_prefix("trace=").unwrap_or(text);
        let (mut inverted, list) = list
            .strip_prefix('!')
            .map_or((false, list), |rest| (true, rest));
        let mut names = FxHashSet::default();
        match list {
            "all" => {
                return Ok(Self {
                    names,
                    inverted: !inverted,
                });
            }
            "none" => inverted = false,
            _ => {
                for word in list.split(',') {
                    names.extend(expand(word.trim())?.into_iter().map(str::to_owned));
                }
            }
        }
        Ok(Self { names, inverted })
    }
}

fn expand(word: &str) -> Result<Vec<&str>, String> {
    // A call of another architecture is accepted, so that one command line serves both.
    let is_call = |name| signatures::find(name).is_some() || native_calls().any(|(_, n)| n == name);
    if let Some(optional) = word.strip_prefix('?') {
        Ok(expand(optional).unwrap_or_default())
    } else if is_call(word) {
        Ok(vec![word])
    } else {
        class(word.strip_prefix('%').unwrap_or(word)).ok_or_else(|| {
            format!("`{word}` is not a system call or a class; the classes are {CLASSES}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(selection: &str, selected: &str) {
        let selection: Selection = selection.parse().unwrap();
        let chosen = ["openat", "read", "mmap", "connect", "getpid"]
            .into_iter()
            .filter(|wanted| {
                let (number, _) = native_calls().find(|(_, name)| name == wanted).unwrap();
                selection.contains(&Call::new(number.into(), [0; 6], false))
            });
        assert_eq!(chosen.collect::<Vec<_>>().join(" "), selected);
    }

    #[test]
    fn names_classes_and_negation_select() {
        check("read,getpid", "read getpid");
        check("trace=%file", "openat");
        check("%desc", "openat read mmap connect");
        check("memory,%net,?nonsense", "mmap connect");
        check("!%desc", "getpid");
        check("all", "openat read mmap connect getpid");
        check("none", "");
    }

    #[test]
    fn every_listed_class_exists_and_a_typo_is_named() {
        assert!(
            CLASSES
                .split(' ')
                .all(|class| class.parse::<Selection>().is_ok())
        );
        assert!(
            "read,opne"
                .parse::<Selection>()
                .unwrap_err()
                .contains("`opne`")
        );
    }
}
