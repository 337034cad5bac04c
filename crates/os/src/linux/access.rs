//! Finds the setting at fault when the kernel refuses to show a process.

use super::procfs::{status_field, text};
use ptally_process::Pid;
use std::os::unix::fs::MetadataExt;

/// The cause of a refusal, and the way forward.
pub(super) struct Refusal {
    pub cause: String,
    pub remedy: String,
}

const AS_ROOT: &str = "run ptally as root, or give it CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH";

/// `kernel.yama.ptrace_scope`, which is 0 without Yama. A sandbox may hide the kernel's settings.
pub fn yama_scope() -> Option<u8> {
    match text("/proc/sys/kernel/yama/ptrace_scope") {
        Ok(scope) => scope.trim().parse().ok(),
        Err(_) => std::path::Path::new("/proc/sys/kernel/ostype")
            .exists()
            .then_some(0),
    }
}

/// Explains why the memory or the map of `pid` is closed to us.
pub(super) fn refusal(pid: Pid) -> Refusal {
    let user = |process: &str| -> Option<u32> {
        let status = text(format!("/proc/{process}/status")).ok()?;
        status_field(&status, "Uid")?
            .split('\t')
            .nth(1)?
            .parse()
            .ok()
    };
    let (ours, theirs) = (user("self"), user(&pid.to_string()));
    let yama = yama_scope().unwrap_or(0);
    // The kernel gives a process's files to root once it is no longer dumpable.
    let files_owner = std::fs::metadata(format!("/proc/{pid}/mem"))
        .ok()
        .map(|file| file.uid());
    let (cause, remedy) = match theirs {
        _ if yama == 3 => (
            "kernel.yama.ptrace_scope is 3".to_owned(),
            "that setting holds until the next boot".to_owned(),
        ),
        Some(theirs) if ours != Some(theirs) && ours != Some(0) => (
            format!("it belongs to user {theirs}"),
            format!("{AS_ROOT}, or run it as that user"),
        ),
        _ if ours != Some(0) && files_owner != theirs => (
            "it is not dumpable (it changed its user, or used PR_SET_DUMPABLE)".to_owned(),
            AS_ROOT.to_owned(),
        ),
        _ if yama != 0 && ours != Some(0) => (
            format!("kernel.yama.ptrace_scope is {yama}"),
            format!("{AS_ROOT}, or start the program with `ptally record`"),
        ),
        _ => (
            "ptally lacks CAP_SYS_PTRACE, or a security module forbids it".to_owned(),
            "in a container, start it with --cap-add SYS_PTRACE, or run ptally on the host"
                .to_owned(),
        ),
    };
    Refusal { cause, remedy }
}
