//! Spares ptally the wait for the kernel to take a tracepoint down.
//!
//! Whoever closes a tracepoint's last event waits out a grace period, about a tenth of a second.

use crate::linux::seccomp;
use std::os::fd::{AsRawFd, RawFd};

/// Calls `close` while a child holds `events` open, and nothing else. The child then ends.
pub(super) fn outlast(events: [RawFd; 2], close: impl FnOnce()) {
    let pipe = crate::pipe().ok().filter(|_| !seccomp::is_confined());
    if let Some((closed, _)) = &pipe {
        let mut kept = [events[0], events[1], closed.as_raw_fd()].map(|fd| fd as usize);
        kept.sort_unstable();
        // SAFETY: this forks with no exit signal, so no wait of ours collects the child. It makes
        // only system calls, reads into a byte of its own, and never returns.
        unsafe {
            if libc::syscall(libc::SYS_clone, 0_usize, 0_usize, 0_usize, 0_usize, 0_usize) == 0 {
                let mut first = 0;
                for end in kept.into_iter().chain([u32::MAX as usize]) {
                    if first < end
                        && libc::syscall(libc::SYS_close_range, first, end - 1, 0_usize) != 0
                    {
                        libc::_exit(0);
                    }
                    first = end + 1;
                }
                libc::read(closed.as_raw_fd(), [0_u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
        }
    }
    close();
}
