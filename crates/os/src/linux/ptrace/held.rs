//! A child that waits before its exec, so that it can be seized first.

use crate::linux::seccomp::Filter;
use std::ffi::{CString, OsStr, OsString};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A forked child. If this is dropped before [`HeldChild::release`], it exits and runs nothing.
#[derive(Debug)]
pub struct HeldChild {
    /// Its process id.
    pub pid: u32,
    gate: PipeWriter,
    failure: PipeReader,
}

/// The child's exit code when it could not run the program.
const NOT_RUN: i32 = 127;

impl HeldChild {
    /// Forks a child that will run `program` with `arguments`, the first of which is its name.
    pub fn fork(
        program: &Path,
        arguments: &[OsString],
        filter: Option<&Filter>,
    ) -> io::Result<Self> {
        let c_string = |text: &OsStr| CString::new(text.as_bytes()).map_err(io::Error::from);
        let program = c_string(program.as_os_str())?;
        let arguments = arguments
            .iter()
            .map(|text| c_string(text))
            .collect::<io::Result<Vec<_>>>()?;
        let argv: Vec<_> = arguments
            .iter()
            .map(|text| text.as_ptr())
            .chain([std::ptr::null()])
            .collect();
        let ((mut held, gate), (failure, mut report)) = (io::pipe()?, io::pipe()?);
        // SAFETY: the child below takes no lock and allocates nothing, and never returns.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the strings outlive the calls, `argv` ends with a null pointer, and the
            // closed descriptor is not used or dropped again.
            0 => unsafe {
                libc::close(gate.as_raw_fd());
                if held.read_exact(&mut [0]).is_ok() {
                    super::signals::restore_sigpipe();
                    if filter.is_none_or(Filter::install) {
                        libc::execvp(program.as_ptr(), argv.as_ptr());
                    }
                    let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
                    let _ = report.write_all(&errno.to_ne_bytes());
                }
                libc::_exit(NOT_RUN)
            },
            pid => Ok(Self {
                pid: pid as u32,
                gate,
                failure,
            }),
        }
    }

    /// Lets the child go on to its exec.
    pub fn release(&mut self) -> io::Result<()> {
        self.gate.write_all(&[0])
    }

    /// Why the program could not be run, if it could not. Ask once the child has ended.
    pub fn exec_error(mut self) -> Option<io::Error> {
        let mut errno = [0; 4];
        self.failure.read_exact(&mut errno).ok()?;
        Some(io::Error::from_raw_os_error(i32::from_ne_bytes(errno)))
    }
}
