//! Starts or attaches to the program, and stands in for it until it ends.

use super::Args;
use super::view::View;
use crate::output;
use crate::program::{self, NotRun, end_like};
use anyhow::{Context, Result};
use ptally_base::Diagnostic;
use ptally_os::linux::ptrace::{self, Caught, Follow, HeldChild, Interruptions};
use ptally_os::linux::{injection, seccomp, tasks};
use ptally_process::{Pid, Tid};
use ptally_recorder::syscalls::{MAPPING_CALLS, Progress, TICK, Tracer};
use ptally_store::Reservation;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

pub fn trace(args: &Args) -> Result<ExitCode> {
    match args.pid {
        Some(pid) => attach(args, tasks::process_of(Tid(pid.0)).unwrap_or(pid)),
        None => launch(args),
    }
}

fn untraceable(pid: Pid, error: &io::Error) -> anyhow::Error {
    tasks::why_untraceable(pid, error)
        .context(format!("cannot trace pid {pid}"))
        .into()
}

fn attach(args: &Args, pid: Pid) -> Result<ExitCode> {
    let interruptions = Interruptions::catch();
    let view = View::new(args, pid, tasks::threads(pid).len() > 1);
    let mut older = injection::children(pid);
    older.retain(|&child| child != Pid::own());
    let mut tracer = Tracer::attach(pid, view).map_err(|error| untraceable(pid, &error))?;
    let file = tracer.observer.open(args)?;
    file.iter().for_each(Reservation::confirm);
    while interruptions.take().next().is_none()
        && tracer.observer.is_writing()
        && step(&mut tracer)?
    {}
    let written = tracer.finish().close();
    written.and(output::close_growing(file, None))?;
    if let Some(child) = older.first() {
        let _ = writeln!(
            io::stderr(),
            "note: the children that pid {pid} had before, such as pid {child}, were not traced; `ptally record -e syscalls -p {pid}` counts their calls too"
        );
    }
    Ok(ExitCode::SUCCESS)
}

fn launch(args: &Args) -> Result<ExitCode> {
    let program = program::find(&args.command[0])?;
    let filter = args.seccomp.then(|| {
        let needed = ["execve"]
            .into_iter()
            .chain(MAPPING_CALLS.into_iter().filter(|_| args.stacks));
        let needed: Vec<_> = needed.collect();
        let numbers = args
            .selections
            .iter()
            .flat_map(|selection| selection.numbers(&needed));
        seccomp::Filter::selecting(numbers.collect::<std::collections::BTreeSet<_>>())
    });
    let follow = if args.seccomp {
        Follow::Filtered
    } else {
        Follow::Descendants
    };
    let mut child =
        HeldChild::fork(&program, &args.command, filter.as_ref()).context("cannot fork")?;
    let (pid, interruptions) = (child.pid, Interruptions::catch());
    let view = View::new(args, pid, false);
    let mut tracer = Tracer::launch(pid, follow, view).map_err(|error| untraceable(pid, &error))?;
    let file = tracer.observer.open(args)?;
    child
        .release()
        .inspect_err(|_| file.iter().for_each(Reservation::undo))
        .context("the child ended before it ran the command")?;

    let mut owed = Vec::new();
    while step(&mut tracer)? {
        file.iter().for_each(Reservation::confirm_when_due);
        let caught = interruptions.take();
        if tracer.observer.status.is_none() {
            let sent_to_us = caught.filter(|caught| caught.sender.is_some());
            owed.extend(sent_to_us.map(|caught| (caught, Instant::now())));
            forward_signals(&mut owed, &tracer.observer, pid);
        } else if caught.count() > 0 {
            // Only descendants are left, and the user has seen enough of them.
            break;
        }
    }
    let status = tracer.observer.status;
    let written = tracer.finish().close();
    if let Some(error) = child.exec_error() {
        file.iter().for_each(Reservation::undo);
        return Err(NotRun::new(&program, error).into());
    }
    written.and(output::close_growing(file, status))?;
    (status.map(end_like)).context("the command's exit status was lost")
}

/// Returns whether any thread is left to trace.
fn step(tracer: &mut Tracer<View>) -> Result<bool> {
    let progress = tracer
        .step()
        .context(Diagnostic::new("cannot go on tracing").help("this needs Linux 5.3 or later"))?;
    tracer.observer.write_ended();
    if progress == Progress::Idle || tracer.observer.is_due_to_flush() {
        tracer.each_open_call(View::still_waiting);
        tracer.observer.flush();
    }
    Ok(progress != Progress::Done)
}

/// Passes on the signals that were sent to us, but not those that the command got as well, as it
/// does when a whole process group is signalled. Telling the two apart takes a moment.
fn forward_signals(owed: &mut Vec<(Caught, Instant)>, view: &View, pid: Pid) {
    for (caught, when) in owed.extract_if(.., |(_, when)| when.elapsed() >= TICK) {
        let delivered = view.last_signals.get(&caught.signal);
        if !delivered
            .is_some_and(|&(sender, at)| Some(sender) == caught.sender && at + TICK >= when)
        {
            ptrace::send_signal(pid, caught.signal);
        }
    }
}
