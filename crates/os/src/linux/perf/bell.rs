//! Wakes a reader at the next context switch of some threads, but only when it has asked to be.
//!
//! A buffer that wakes its reader costs the program an interrupt for each record, whether or not
//! anyone listens. A full one takes no records, so these are kept full until the reader wants one.

use super::ring::Ring;
use super::{online_cpus, open_event, sys};
use crate::linux::procfs::page_size;
use ptally_process::{Pid, Tid};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

/// For the kernel's note of the records that did not fit, and a few new ones.
const ROOM_BYTES: usize = 48;

/// Follows some threads and everything that those start.
pub struct SwitchBell {
    /// By CPU. Their events are our own thread's, so they outlast those of the program.
    buffers: Vec<(i32, File, Ring)>,
    _events: Vec<File>,
}

fn attributes() -> sys::perf_event_attr {
    let mut attr = sys::perf_event_attr {
        size: sys::PERF_ATTR_SIZE_VER5,
        type_: sys::PERF_TYPE_SOFTWARE,
        config: sys::PERF_COUNT_SW_DUMMY.into(),
        ..Default::default()
    };
    attr.wakeup_watermark = 1;
    attr.set_watermark(1);
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr
}

impl SwitchBell {
    /// For those of `threads` that still exist.
    pub fn open(threads: impl IntoIterator<Item = Tid>) -> io::Result<Self> {
        let buffer = |cpu| {
            let event = open_event(attributes(), Pid::own().main_thread(), cpu)?;
            let ring = Ring::map(&event, page_size() as usize)?;
            Ok((cpu, event, ring))
        };
        let buffers: Vec<_> =
            (online_cpus()?.into_iter().map(buffer)).collect::<io::Result<_>>()?;
        let (mut attr, mut events) = (attributes(), Vec::new());
        attr.set_inherit(1);
        attr.set_context_switch(1);
        for tid in threads {
            for (cpu, owner, _) in &buffers {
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

    /// Any switch from now on ends the next [`Self::wait`].
    pub fn arm(&mut self) {
        for (.., ring) in &mut self.buffers {
            ring.leave_room(ROOM_BYTES);
        }
    }

    /// Sleeps until then, or for `longest`.
    pub fn wait(&self, longest: Duration) {
        let readable = |(_, owner, _): &(i32, File, Ring)| libc::pollfd {
            fd: owner.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        let mut polled: Vec<_> = self.buffers.iter().map(readable).collect();
        let millis = longest.as_millis() as i32;
        // SAFETY: the pointer and length describe `polled`.
        unsafe { libc::poll(polled.as_mut_ptr(), polled.len() as _, millis) };
    }
}
