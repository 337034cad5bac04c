//! An exec, prepared so that a forked child can make it without allocating.

use std::ffi::{CString, OsStr, OsString, c_char};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// C strings, and the array of pointers to them that ends with a null.
struct Strings {
    _owners: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Strings {
    fn new(texts: &[OsString]) -> io::Result<Self> {
        let owners = texts
            .iter()
            .map(|text| c_string(text))
            .collect::<io::Result<Vec<_>>>()?;
        let pointers = owners
            .iter()
            .map(|text| text.as_ptr())
            .chain([std::ptr::null()])
            .collect();
        Ok(Self {
            _owners: owners,
            pointers,
        })
    }
}

fn c_string(text: &OsStr) -> io::Result<CString> {
    Ok(CString::new(text.as_bytes())?)
}

/// A program with its arguments and environment.
pub struct Exec {
    program: CString,
    arguments: Strings,
    environment: Option<Strings>,
}

impl Exec {
    /// The first of `arguments` is the program's name. Without `environment` it gets ours.
    pub fn new(
        program: &Path,
        arguments: &[OsString],
        environment: Option<&[OsString]>,
    ) -> io::Result<Self> {
        let environment = environment.map(Strings::new).transpose()?;
        Ok(Self {
            program: c_string(program.as_os_str())?,
            arguments: Strings::new(arguments)?,
            environment,
        })
    }

    /// Undoes what Rust changed before `main`, and execs. Returns only the reason why that failed.
    pub(crate) fn run(&self) -> io::Error {
        super::signals::restore_sigpipe();
        let (program, arguments) = (self.program.as_ptr(), self.arguments.pointers.as_ptr());
        // SAFETY: the strings outlive the calls and the arrays end with a null pointer. The
        // descriptors that are marked are not ours.
        unsafe {
            for (descriptor, was_closed) in (0..).zip(&CLOSED_BY_CALLER) {
                if was_closed.load(Relaxed) {
                    libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
                }
            }
            match &self.environment {
                Some(environment) => {
                    libc::execvpe(program, arguments, environment.pointers.as_ptr())
                }
                None => libc::execvp(program, arguments),
            }
        };
        io::Error::last_os_error()
    }
}

/// Rust opens `/dev/null` in place of a closed standard stream, so that is noted before.
static CLOSED_BY_CALLER: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_CLOSED: extern "C" fn() = {
    extern "C" fn note_closed() {
        for (descriptor, closed) in (0..).zip(&CLOSED_BY_CALLER) {
            // SAFETY: the call only asks about the descriptor.
            closed.store(
                unsafe { libc::fcntl(descriptor, libc::F_GETFD) } < 0,
                Relaxed,
            );
        }
    }
    note_closed
};
