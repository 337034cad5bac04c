//! Records a process that is no child of ours, until it ends or we are told to stop.

use super::Event;
use super::launch::ENDING_SIGNALS;
use super::plan::Plan;
use super::sources::Subject;
use crate::failure::OWN_FAILURE;
use anyhow::{Context, Result};
use ptally_base::Diagnostic;
use ptally_os::linux::tasks;
use ptally_os::linux::vitals::{self, Vitals};
use ptally_os::linux::wrapper::{self, Relay, Relayed};
use ptally_process::{Pid, Tid};
use ptally_recorder::Session;
use ptally_recorder::heap::{Link, Placer};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// The name of `pid`, if its map may be read.
pub fn name_of(pid: Pid) -> Result<String> {
    ptally_os::open(pid)?;
    Ok(tasks::name(pid.main_thread()).unwrap_or_else(|| pid.to_string()))
}

pub fn record(plan: &Plan, pid: Pid) -> Result<ExitCode> {
    let pid = tasks::process_of(Tid(pid.0)).unwrap_or(pid);
    let relay = Relay::start(false);
    let start = || {
        let (mut session, mut monitor, view) = plan.start(pid)?;
        let upid = session.follow(pid, &vitals::command_line(pid), None);
        wrapper::take_all_descriptors();
        plan.add_sources(&mut session, pid, Subject::Running)?;
        monitor.begin_with(session.model(), upid);
        session.add_source(Box::new(monitor));
        if plan.records(Event::Heap) {
            let placer = Placer::attach(&view, pid, session.waker(), session.model());
            let explain = |why: Diagnostic| {
                why.context(format!("cannot attach to pid {pid}"))
                    .help(format!(
                        "`ptally record -p {pid}` follows its ledger from outside, without stacks; with `-e faults` it estimates who touches new pages"
                    ))
            };
            if let Some(placer) = placer.map_err(explain)? {
                session.add_source(Box::new(placer));
            }
        }
        Ok(session)
    };
    let session = start().map_err(|error| plan.abandon(error))?;
    plan.output.reservation.confirm();
    if !plan.args.quiet && plan.options.duration.is_none() {
        eprintln!("Recording pid {pid} until it ends or Ctrl-C.");
    }
    follow(plan, session, relay, pid)
}

/// Runs `session` to its end. Signals are for us here, and end the recording.
pub fn follow(plan: &Plan, mut session: Session, mut relay: Relay, pid: Pid) -> Result<ExitCode> {
    let (interrupted, waker) = (Arc::new(AtomicBool::new(false)), session.waker());
    let (flag, purger) = (Arc::clone(&interrupted), plan.purger());
    let listen = move || {
        loop {
            match relay.next_signal() {
                Relayed::ToUs(super::launch::SIGUSR2) if purger.is_some() => {
                    purger.iter().for_each(Link::request_purge)
                }
                Relayed::ToUs(signal) if ENDING_SIGNALS.contains(&signal) => {
                    flag.store(true, SeqCst)
                }
                _ => {}
            }
            waker.wake();
        }
    };
    std::thread::Builder::new()
        .name("ptally-signals".to_owned())
        .spawn(listen)
        .context("cannot start a thread")?;
    let vitals = Vitals::of(pid);
    // A service manager signals the recorder along with the service, which then needs a moment.
    let grace = std::time::Duration::from_secs(if plan.args.detach { 2 } else { 0 });
    let mut since = None;
    let pusher = super::Pusher::start(plan);
    loop {
        // The session watches the images that it knows, but across an exec it may know none.
        let processes = &session.model().processes;
        let is_watched =
            (processes.latest(pid)).is_some_and(|upid| processes.running().contains(&upid));
        let is_over = || {
            (!is_watched && vitals.resident().is_none())
                || (interrupted.load(SeqCst)
                    && since.get_or_insert_with(std::time::Instant::now).elapsed() >= grace)
        };
        if !session.turn(is_over) {
            break;
        }
        plan.output.reservation.confirm_when_due();
    }
    let ended = vitals.resident().is_none();
    if ended {
        // Only its parent learns a status of 126 or 127.
        plan.output.reservation.keep_old();
    }
    let written = super::finish(plan, session, pusher, ended.then(|| "ended".to_owned()));
    Ok(ExitCode::from(if super::conclude(plan, written, None) {
        0
    } else {
        OWN_FAILURE
    }))
}
