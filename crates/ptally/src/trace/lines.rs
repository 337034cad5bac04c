//! The trace as text, in strace's notation.

use super::view::Shown;
use ptally_recorder::syscalls::{
    Call, Event, Finished, Outcome, Thread, signal_details, signal_name,
};
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;

/// Where results line up.
const RESULT_COLUMN: usize = 39;

fn prefix(thread: Option<Thread>) -> String {
    thread
        .map(|thread| format!("[pid {:5}] ", thread.tid))
        .unwrap_or_default()
}

/// A call that has yet to end.
pub fn waiting(
    out: &mut Vec<u8>,
    thread: Option<Thread>,
    call: &Call,
    shown: &Shown,
) -> io::Result<()> {
    let arguments = shown.arguments.shown.join(", ");
    writeln!(
        out,
        "{}{}({arguments} <unfinished ...>",
        prefix(thread),
        call.name()
    )
}

/// A call that has ended. It is written whole even if its beginning was, so that a search for
/// an argument finds the result.
pub fn call(
    out: &mut Vec<u8>,
    thread: Option<Thread>,
    call: &Finished<Shown>,
    result: &str,
    stack: Option<&str>,
) -> io::Result<()> {
    let (name, arguments) = (call.call.name(), call.pending.arguments.shown.join(", "));
    let head = match call.pending.announced {
        true => format!("{}<... {name} resumed>{arguments})", prefix(thread)),
        false => format!("{}{name}({arguments})", prefix(thread)),
    };
    write!(out, "{head:RESULT_COLUMN$} = {result}")?;
    if let Outcome::Value(_) | Outcome::Error(_) = call.outcome {
        write!(
            out,
            " <{}.{:06}>",
            call.duration.as_secs(),
            call.duration.subsec_micros()
        )?;
    }
    write!(out, "\n{}", stack.unwrap_or_default())
}

pub fn event(out: &mut Vec<u8>, thread: Option<Thread>, event: Event) -> io::Result<()> {
    let text = match event {
        Event::Spawned { .. } | Event::Executed => return Ok(()),
        Event::Signal(info) => format!(
            "--- {} {} ---",
            signal_name(info.signal),
            signal_details(&info)
        ),
        Event::Stopped(signal) => format!("--- stopped by {} ---", signal_name(signal)),
        Event::Ended(status) => match status.signal() {
            Some(signal) => {
                let core = if status.core_dumped() {
                    " (core dumped)"
                } else {
                    ""
                };
                format!("+++ killed by {}{core} +++", signal_name(signal))
            }
            None => format!("+++ exited with {} +++", status.code().unwrap_or_default()),
        },
    };
    writeln!(out, "{}{text}", prefix(thread))
}
