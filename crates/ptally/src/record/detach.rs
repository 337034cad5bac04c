//! Records from the background, while the command takes over the process that the caller started.

use super::plan::Plan;
use crate::failure::OWN_FAILURE;
use crate::program::NotRun;
use anyhow::{Context, Result};
use ptally_os::linux::ptrace::Exec;
use ptally_os::linux::wrapper::{self, Relay, Role};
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

/// The go-ahead is the recorder's pid, then the command's variables if they differ from ours,
/// each ended by a NUL.
fn become_recorder(plan: &Plan, pid: u32, mut go_ahead: PipeWriter) -> Result<ExitCode> {
    wrapper::step_aside();
    let relay = Relay::start(false);
    let (link, injection) = plan.link().map_err(|error| plan.abandon(error))?;
    let session = plan
        .start_for_command(link, &injection, pid)
        .map_err(|error| plan.abandon(error))?;
    let mut message = std::process::id().to_le_bytes().to_vec();
    for variable in injection.into_iter().flatten().flatten() {
        message.extend(variable.as_bytes().iter().chain(&[0]));
    }
    // If the command is gone already, the recording ends at once.
    let _ = go_ahead.write_all(&message);
    drop(go_ahead);
    super::attach::follow(plan, session, relay, pid)
}

fn become_command(plan: &Plan, mut go_ahead: PipeReader) -> Result<ExitCode> {
    let mut message = Vec::new();
    go_ahead.read_to_end(&mut message)?;
    let Some((recorder, variables)) = message.split_first_chunk() else {
        // The recorder has said why it failed.
        return Ok(ExitCode::from(OWN_FAILURE));
    };
    let split = |variables: &[u8]| {
        variables
            .split(|&byte| byte == 0)
            .map(|text| OsStr::from_bytes(text).to_owned())
            .collect()
    };
    let environment: Option<Vec<OsString>> = variables.strip_suffix(&[0]).map(split);
    let exec = Exec::new(&plan.program, &plan.args.command, environment.as_deref())?;
    Err(NotRun::new(
        &plan.program,
        wrapper::exec_in_place(&exec, u32::from_le_bytes(*recorder)),
    )
    .into())
}
