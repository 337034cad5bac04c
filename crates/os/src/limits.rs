//! What happens when ptally itself meets a limit on memory or on the size of files.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

static EXIT_CODE: AtomicU8 = AtomicU8::new(0);

/// From now on, running out of memory prints an error and exits with `code`, with no core dump.
///
/// Rust aborts when an allocation fails, and has no stable hook for that. The handler tells this
/// abort from others by the `errno` that `malloc` left. An exec resets it, so no command inherits it.
pub fn exit_when_out_of_memory(code: u8) {
    extern "C" fn on_abort(signal: i32) {
        const MESSAGE: &str = "error: ptally ran out of memory\n\
            help: raise its limit (`ulimit -v`), or give it a smaller input\n";
        let is_out = std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM);
        // SAFETY: all four calls are allowed in a signal handler, and the text outlives them.
        unsafe {
            if is_out {
                libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
                libc::_exit(EXIT_CODE.load(Relaxed).into());
            }
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    EXIT_CODE.store(code, Relaxed);
    handle_unless_ignored(libc::SIGABRT, on_abort);
}

/// From now on, a write beyond `ulimit -f` fails rather than kills. Ignoring the signal would do
/// the same, but a command would inherit that.
pub fn survive_file_size_limit() {
    extern "C" fn carry_on(_: i32) {}
    handle_unless_ignored(libc::SIGXFSZ, carry_on);
}

pub(crate) fn handle_unless_ignored(signal: i32, handler: extern "C" fn(i32)) {
    // SAFETY: the handlers of this crate do only what a signal handler may.
    unsafe {
        if libc::signal(signal, handler as *const () as usize) == libc::SIG_IGN {
            libc::signal(signal, libc::SIG_IGN);
        }
    }
}
