//! Who may wait for our children.
//!
//! A wait in any thread of a process takes the stops of every thread that the process traces. So
//! while there is a tracer, only the command is waited for: by its tracer if it has one, which
//! passes its exit status on.

use ptally_os::linux::ptrace::{collect, send_signal};
use ptally_os::linux::wrapper::{self, Reaped};
use ptally_process::Pid;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, PoisonError};

/// Collects children, in the tracers' stead or by way of them. Clones share their state.
#[derive(Clone, Default)]
pub struct Reaper(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Until it is collected.
    command: Option<Pid>,
    /// The first process of each tracer.
    traced: Vec<Pid>,
    collected: Option<(Pid, ExitStatus)>,
}

/// Lasts as long as a tracer.
pub(super) struct TracersTurn(Reaper, Pid);

impl Reaper {
    /// Like [`wrapper::reap`]. Whenever the answer may have changed, this process gets a SIGCHLD.
    pub fn reap(&self) -> Reaped {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let reaped = match state.collected.take() {
            Some((pid, status)) => Reaped::Child(pid, status),
            None if state.traced.is_empty() => wrapper::reap(),
            None => (state.command.filter(|pid| !state.traced.contains(pid)))
                .and_then(|pid| Some(Reaped::Child(pid, collect(pid)?)))
                .unwrap_or(Reaped::Nothing),
        };
        if let Reaped::Child(ended, _) = reaped {
            state.command.take_if(|pid| *pid == ended);
        }
        reaped
    }

    pub(super) fn expect(&self, command: Pid) {
        self.change(|state| state.command = Some(command));
    }

    pub(super) fn give_way_for(&self, pid: Pid) -> TracersTurn {
        self.change(|state| state.traced.push(pid));
        TracersTurn(self.clone(), pid)
    }

    /// A tracer has seen `pid` end.
    pub(super) fn pass_on(&self, pid: Pid, status: ExitStatus) {
        self.change(|state| {
            if state.command == Some(pid) {
                state.collected = Some((pid, status));
            }
        });
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner));
        send_signal(Pid::own(), libc::SIGCHLD);
    }
}

impl Drop for TracersTurn {
    fn drop(&mut self) {
        self.0.change(|state| {
            if let Some(index) = state.traced.iter().position(|&pid| pid == self.1) {
                state.traced.swap_remove(index);
            }
        });
    }
}
