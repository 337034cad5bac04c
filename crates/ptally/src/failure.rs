//! How an error reaches the user: the fact, its causes, then the way forward.
//!
//! Any error in any crate offers a way forward by ending its message with a line that starts
//! with `help: `. Those lines are printed last, whichever cause carried them.

use crate::text::printable;
use std::io::{self, Write};
use std::process::ExitCode;

/// The exit code for a failure of ptally itself while it wraps a command, as `env` has it.
pub const OWN_FAILURE: u8 = 125;

/// Prints `error` to stderr and returns `code`. A reader that closed its pipe is no failure.
pub fn report(error: &anyhow::Error, code: u8) -> ExitCode {
    if io_kind(error) == Some(io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    // With stderr gone too, the exit code is all that is left to tell.
    let _ = io::stderr().write_all(describe(error).as_bytes());
    ExitCode::from(code)
}

/// The kind of the failed read or write behind `error`, if that is its cause.
pub fn io_kind(error: &anyhow::Error) -> Option<io::ErrorKind> {
    error.chain().find_map(|cause| {
        let direct = cause.downcast_ref::<io::Error>().map(io::Error::kind);
        direct.or_else(|| cause.downcast_ref::<serde_json::Error>()?.io_error_kind())
    })
}

fn describe(error: &anyhow::Error) -> String {
    let mut facts = Vec::new();
    let mut help = String::new();
    for cause in error.chain() {
        let message = cause.to_string();
        let mut parts = message.split("\nhelp: ");
        facts.extend(parts.next().map(|fact| printable(fact).into_owned()));
        help.extend(parts.map(|advice| format!("help: {}\n", printable(advice))));
    }
    format!("error: {}\n{help}", facts.join(": "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn help_follows_every_cause() {
        let error = anyhow::anyhow!("denied\nhelp: run as root").context("cannot read \x1b[2J");
        assert_eq!(
            describe(&error),
            "error: cannot read \\x1b[2J: denied\nhelp: run as root\n"
        );
    }
}
