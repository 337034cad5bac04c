//! A system call and its outcome, by name.

use super::signatures::{self, Signature};
use std::borrow::Cow;
use std::sync::LazyLock;

/// One use of a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// Its number.
    pub number: u64,
    /// Its six argument registers.
    pub args: [u64; 6],
    /// Whether it came through the 32-bit interface, which has its own numbers and layouts.
    pub compat: bool,
}

/// The names of this architecture's calls, with their numbers.
pub(super) fn native_calls() -> impl Iterator<Item = (u32, &'static str)> {
    syscalls::Sysno::iter().map(|call| (call.id() as u32, kernel_name(call.name())))
}

/// The kernel's own name for a call, where the table we use has another.
fn kernel_name(name: &'static str) -> &'static str {
    if name == "fstatat" {
        "newfstatat"
    } else {
        name
    }
}

#[cfg(target_arch = "aarch64")]
use syscalls::arm::Sysno as CompatSysno;
#[cfg(target_arch = "x86_64")]
use syscalls::x86::Sysno as CompatSysno;

impl Call {
    pub(super) fn new(number: u64, args: [u64; 6], compat: bool) -> Self {
        Self {
            number,
            args,
            compat,
        }
    }

    /// The kernel's name for the call, unless it is newer than we are.
    pub fn known_name(&self) -> Option<&'static str> {
        let number = self.number as usize;
        if self.compat {
            CompatSysno::new(number).map(|call| call.name())
        } else {
            syscalls::Sysno::new(number).map(|call| kernel_name(call.name()))
        }
    }

    /// The kernel's name for the call, or else one made of its number.
    pub fn name(&self) -> Cow<'static, str> {
        let by_number = || format!("syscall_{:#x}", self.number).into();
        self.known_name().map_or_else(by_number, Cow::Borrowed)
    }

    pub(super) fn is_exec(&self) -> bool {
        matches!(self.known_name(), Some("execve" | "execveat"))
    }

    pub(super) fn signature(&self) -> Option<&'static Signature> {
        static BY_NUMBER: LazyLock<Vec<Option<&Signature>>> = LazyLock::new(|| {
            let mut table = vec![None; syscalls::Sysno::last().id() as usize + 1];
            for (number, name) in native_calls() {
                table[number as usize] = signatures::find(name);
            }
            table
        });
        if self.compat {
            signatures::find(self.known_name()?)
        } else {
            *BY_NUMBER.get(self.number as usize)?
        }
    }
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It returned this value.
    Value(i64),
    /// It failed, or was interrupted and may be restarted.
    Error(Errno),
    /// The thread ended first, as it does in `exit`.
    NeverReturned,
    /// Tracing ended first.
    Detached,
}

impl Outcome {
    pub(super) fn new(value: i64, failed: bool) -> Self {
        if failed {
            Self::Error(Errno(value.wrapping_neg() as i32))
        } else {
            Self::Value(value)
        }
    }
}

/// An error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

impl Errno {
    /// Its name, such as `ENOENT`.
    pub fn name(self) -> Cow<'static, str> {
        let by_number = || format!("errno {}", self.0).into();
        syscalls::Errno::new(self.0)
            .name()
            .map_or_else(by_number, Cow::Borrowed)
    }

    /// Whether this is the kernel's note to itself that a signal interrupted the call. The program
    /// never sees it: the call is restarted, or fails with EINTR.
    pub fn is_restart(self) -> bool {
        self.restart_rule().is_some()
    }

    /// What it means.
    pub fn description(self) -> String {
        if let Some(rule) = self.restart_rule() {
            return rule.to_owned();
        }
        let mut text = std::io::Error::from_raw_os_error(self.0).to_string();
        text.truncate(text.find(" (os error").unwrap_or(text.len()));
        text
    }

    fn restart_rule(self) -> Option<&'static str> {
        match syscalls::Errno::new(self.0) {
            syscalls::Errno::ERESTARTSYS => Some("To be restarted if SA_RESTART is set"),
            syscalls::Errno::ERESTARTNOINTR => Some("To be restarted"),
            syscalls::Errno::ERESTARTNOHAND => Some("To be restarted if no handler"),
            syscalls::Errno::ERESTART_RESTARTBLOCK => Some("Interrupted by signal"),
            _ => None,
        }
    }
}
