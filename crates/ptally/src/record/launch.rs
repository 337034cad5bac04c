//! Records a command as its parent, and ends as it did.

use super::plan::Plan;
use crate::program::{self, NotRun};
use anyhow::{Context, Result};
use ptally_os::linux::ptrace::{Exec, HeldChild, send_signal};
use ptally_os::linux::wrapper::{self, Reaped, Relay, Relayed};
use ptally_process::Pid;
use ptally_recorder::heap::{Link, Placer};
use ptally_recorder::{Session, Waker};
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};

pub const SIGUSR2: i32 = 12;
/// SIGHUP, SIGINT, SIGQUIT and SIGTERM.
pub const ENDING_SIGNALS: [i32; 4] = [1, 2, 3, 15];

/// The command's end, as the thread that handles signals sees it.
struct Ending {
    status: Receiver<ExitStatus>,
    /// Set once there is nothing more to wait for.
    over: Arc<AtomicBool>,
}

pub fn record(plan: &Plan) -> Result<ExitCode> {
    let (mut session, child, ending) = start(plan).map_err(|error| plan.abandon(error))?;
    let pusher = super::Pusher::start(plan);
    while session.turn(|| ending.over.load(SeqCst)) {
        plan.output.reservation.confirm_when_due();
    }
    let status = ending.status.try_recv().ok();
    let written = super::finish(plan, session, pusher, status.map(program::outcome));
    if let Some(error) = status.and_then(|_| child.exec_error()) {
        return Err(plan.abandon(NotRun::new(&plan.program, error).into()));
    }
    super::conclude(plan, written, status);
    let status = status
        .map_or_else(|| ending.status.recv(), Ok)
        .context("lost track of the command")?;
    Ok(program::end_like(status))
}

fn start(plan: &Plan) -> Result<(Session, HeldChild, Ending)> {
    let injection = plan.inject()?;
    let environment = injection
        .as_ref()
        .and_then(|injection| injection.as_deref().ok());
    let exec = Exec::new(&plan.program, &plan.args.command, environment)?;
    let mut child = HeldChild::start(&exec, None).context("cannot start a process")?;
    wrapper::step_aside();
    if plan.args.wait {
        wrapper::adopt_orphans();
    }
    let relay = Relay::start(true);
    let (mut session, view) = plan.start_for_command(&injection, child.pid)?;

    let (pid, places_agent) = (child.pid, plan.places_agent(&injection));
    // If the child is gone already, its status says why.
    let mut release = || _ = child.release();
    if places_agent
        && let Some(placer) =
            Placer::launch(&view, pid, &mut release, session.waker(), session.model())
    {
        session.add_source(Box::new(placer));
    }
    // Not before, since it would collect the stop at the exec.
    let ending = stand_between(relay, pid, session.waker(), plan)?;
    if !places_agent {
        release();
    }
    Ok((session, child, ending))
}

/// Starts the thread that passes signals on and collects children. One thread does both, so a
/// signal is never sent to a pid that has been given up.
fn stand_between(mut relay: Relay, pid: Pid, waker: Waker, plan: &Plan) -> Result<Ending> {
    let (tell, status) = mpsc::channel();
    let ending = Ending {
        status,
        over: Arc::default(),
    };
    let (over, wait, purger) = (Arc::clone(&ending.over), plan.args.wait, plan.purger());
    let (reaper, mut running) = (plan.reaper.clone(), true);
    let work = move || {
        loop {
            let alone = loop {
                match reaper.reap() {
                    Reaped::Child(ended, status) if ended == pid && running => {
                        running = tell.send(status).is_err()
                    }
                    Reaped::Child(..) => {}
                    other => break matches!(other, Reaped::NoChildren),
                }
            };
            if alone || (!running && !wait) {
                over.store(true, SeqCst);
            }
            waker.wake();
            match relay.next_signal() {
                Relayed::ToUs(SIGUSR2) if purger.is_some() => {
                    purger.iter().for_each(Link::request_purge)
                }
                Relayed::ToUs(signal) if running => send_signal(pid, signal),
                Relayed::ToUs(signal) | Relayed::ToJob(signal)
                    if !running && ENDING_SIGNALS.contains(&signal) =>
                {
                    over.store(true, SeqCst)
                }
                _ => {}
            }
        }
    };
    std::thread::Builder::new()
        .name("ptally-signals".to_owned())
        .spawn(work)
        .context("cannot start a thread")?;
    Ok(ending)
}
