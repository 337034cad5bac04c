//! Records from the background, while the command takes over the process that the caller started.

use super::plan::Plan;
use crate::failure::{self, OWN_FAILURE};
use crate::program::NotRun;
use anyhow::{Context, Result, anyhow};
use ptally_os::linux::ptrace::{Exec, send_signal};
use ptally_os::linux::wrapper::{self, Relay, Role};
use ptally_process::Pid;
use std::ffi::{OsStr, OsString};
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

pub fn record(plan: &Plan) -> Result<ExitCode> {
    match wrapper::detach()
        .context("cannot start a process")
        .map_err(|error| plan.abandon(error))?
    {
        Role::Command(go_ahead) => become_command(plan, go_ahead),
        Role::Recorder(pid, go_ahead) => become_recorder(plan, pid, go_ahead),
    }
}

/// Sent in place of the go-ahead by a recorder that says why it cannot do what was asked.
const REFUSAL: &[u8] = &[0];

/// The go-ahead is the recorder's pid and the length of the rest: the command's variables if they
/// differ from ours, each ended by a NUL.
fn become_recorder(plan: &Plan, pid: Pid, mut go_ahead: PipeWriter) -> Result<ExitCode> {
    wrapper::step_aside();
    let relay = Relay::start(false);
    let started = plan
        .inject()
        .and_then(|injection| Ok((plan.start_for_command(&injection, pid)?.0, injection)));
    let (session, injection) = match started {
        Ok(started) => started,
        Err(error) => {
            // The command's end may be ours too, so the reason comes first.
            let code = failure::report(&plan.abandon(error), OWN_FAILURE);
            let _ = go_ahead.write_all(REFUSAL);
            return Ok(code);
        }
    };
    plan.link.get().inspect(|link| link.ask_for_access());
    let mut variables = Vec::new();
    for variable in injection.into_iter().flatten().flatten() {
        variables.extend(variable.as_bytes().iter().chain(&[0]));
    }
    let heading = [std::process::id(), variables.len() as u32].map(u32::to_le_bytes);
    // If the command is gone already, the recording ends at once.
    let _ = go_ahead.write_all(&[heading.as_flattened(), &variables].concat());
    drop(go_ahead);
    super::attach::follow(plan, session, relay, pid)
}

/// The recorder's pid and the variables, if the go-ahead is whole.
fn parse_go_ahead(message: &[u8]) -> Option<(u32, &[u8])> {
    let (recorder, rest) = message.split_first_chunk()?;
    let (length, variables) = rest.split_first_chunk()?;
    (u32::from_le_bytes(*length) as usize == variables.len())
        .then_some((u32::from_le_bytes(*recorder), variables))
}

fn become_command(plan: &Plan, mut go_ahead: PipeReader) -> Result<ExitCode> {
    const NO_RECORDER: u32 = 0;
    let mut message = Vec::new();
    go_ahead.read_to_end(&mut message)?;
    if message == REFUSAL {
        return Ok(ExitCode::from(OWN_FAILURE));
    }
    let (recorder, variables) = parse_go_ahead(&message).unwrap_or_else(|| {
        let cause = anyhow!("the recorder died as it started, so the command runs unrecorded");
        let _ = writeln!(std::io::stderr(), "warning: {}", plan.abandon(cause));
        (NO_RECORDER, &[])
    });
    let split = |variables: &[u8]| {
        variables
            .split(|&byte| byte == 0)
            .map(|text| OsStr::from_bytes(text).to_owned())
            .collect()
    };
    let environment: Option<Vec<OsString>> = variables.strip_suffix(&[0]).map(split);
    let exec = Exec::new(&plan.program, &plan.args.command, environment.as_deref())?;
    let error = NotRun::new(&plan.program, wrapper::exec_in_place(&exec, Pid(recorder))).into();
    if recorder == NO_RECORDER {
        return Err(error);
    }
    // It would keep its recording of nothing alive.
    send_signal(Pid(recorder), libc::SIGKILL);
    Err(plan.abandon(error))
}
