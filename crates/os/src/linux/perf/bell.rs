//! Wakes a reader when one of some threads leaves its CPU, but only when it has asked to be.
//!
//! A buffer that wakes its reader costs the program an interrupt each time, whether or not anyone
//! listens. A full one takes no records, so these are kept full until the reader wants one.
//!
//! A reader that woke as a thread gets a CPU would take that CPU from it, again and again. On each
//! CPU threads come and go in turn, so every second record wakes. A buffer that is out of step is
//! closed for a moment: the records that it drops, and the kernel's note of them, shift it.

use super::ring::Ring;
use super::{online_cpus, open_event, sys};
use crate::linux::procfs::page_size;
use ptally_process::{Pid, Tid};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

/// A record is only its header. The kernel wakes the reader at the third, the fifth and so on.
const RECORD_BYTES: usize = 8;
const WAKE_BYTES: usize = 2 * RECORD_BYTES;
const ROOM_BYTES: usize = 24 * RECORD_BYTES;

/// One CPU's. Its event is our own thread's, and so outlasts those of the program.
struct Buffer {
    cpu: i32,
    owner: File,
    ring: Ring,
    is_closed: bool,
}

impl Buffer {
    fn is_in_step(&self) -> bool {
        self.ring.last_header().is_none_or(|(end, misc)| {
            let has_left = u32::from(misc) & sys::PERF_RECORD_MISC_SWITCH_OUT != 0;
            has_left == (end % WAKE_BYTES as u64 != 0)
        })
    }
}

/// Follows some threads and everything that those start.
pub struct SwitchBell {
    buffers: Vec<Buffer>,
    _events: Vec<File>,
}

fn attributes() -> sys::perf_event_attr {
    let mut attr = sys::perf_event_attr {
        size: sys::PERF_ATTR_SIZE_VER5,
        type_: sys::PERF_TYPE_SOFTWARE,
        config: sys::PERF_COUNT_SW_DUMMY.into(),
        ..Default::default()
    };
    attr.wakeup_watermark = WAKE_BYTES as u32;
    attr.set_watermark(1);
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr
}

impl SwitchBell {
    /// For those of `threads` that still exist.
    pub fn open(threads: impl IntoIterator<Item = Tid>) -> io::Result<Self> {
        let buffer = |cpu| {
            let owner = open_event(attributes(), Pid::own().main_thread(), cpu)?;
            let ring = Ring::map(&owner, page_size() as usize)?;
            Ok(Buffer {
                cpu,
                owner,
                ring,
                is_closed: false,
            })
        };
        let buffers: Vec<_> =
            (online_cpus()?.into_iter().map(buffer)).collect::<io::Result<_>>()?;
        let (mut attr, mut events) = (attributes(), Vec::new());
        attr.set_inherit(1);
        attr.set_context_switch(1);
        for tid in threads {
            for Buffer { cpu, owner, .. } in &buffers {
                let event = match open_event(attr, tid, *cpu) {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => continue,
                    event => event?,
                };
                super::redirect(&event, owner)?;
                events.push(event);
            }
        }
        Ok(Self {
            buffers,
            _events: events,
        })
    }

    /// As a rule, a thread that leaves its CPU from now on ends the next [`Self::wait`].
    pub fn arm(&mut self) {
        for buffer in &mut self.buffers {
            buffer.is_closed = !buffer.is_closed && !buffer.is_in_step();
            let room = if buffer.is_closed { 1 } else { ROOM_BYTES };
            buffer.ring.leave_room(room);
        }
    }

    /// Sleeps until then, or for `longest`.
    pub fn wait(&self, longest: Duration) {
        let readable = |buffer: &Buffer| libc::pollfd {
            fd: if buffer.is_closed {
                -1
            } else {
                buffer.owner.as_raw_fd()
            },
            events: libc::POLLIN,
            revents: 0,
        };
        let mut polled: Vec<_> = self.buffers.iter().map(readable).collect();
        let timeout = libc::timespec {
            tv_sec: longest.as_secs() as _,
            tv_nsec: longest.subsec_nanos().into(),
        };
        // SAFETY: the pointer and length describe `polled`, and `timeout` outlives the call.
        unsafe {
            libc::ppoll(
                polled.as_mut_ptr(),
                polled.len() as _,
                &timeout,
                std::ptr::null(),
            )
        };
    }
}
