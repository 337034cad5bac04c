//! The buffer that the kernel writes one CPU's perf records to.

use perf_event_open_sys::bindings::perf_event_mmap_page;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

/// A control page, followed by a power of two of data bytes.
#[derive(Debug)]
pub(super) struct Ring {
    control: NonNull<perf_event_mmap_page>,
    page_bytes: usize,
    data_bytes: usize,
    /// Where a record that wraps around the end is put together.
    joined: Vec<u8>,
}

// SAFETY: the mapping belongs to this value alone, and is not tied to a thread.
unsafe impl Send for Ring {}

impl Ring {
    pub fn map(event: &File, data_bytes: usize) -> io::Result<Self> {
        // SAFETY: `sysconf` takes and returns plain numbers.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (length, access) = (page_bytes + data_bytes, libc::PROT_READ | libc::PROT_WRITE);
        let (anywhere, fd) = (std::ptr::null_mut(), event.as_raw_fd());
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { libc::mmap(anywhere, length, access, libc::MAP_SHARED, fd, 0) };
        match NonNull::new(start.cast()) {
            Some(control) if start != libc::MAP_FAILED => Ok(Self {
                control,
                page_bytes,
                data_bytes,
                joined: Vec::new(),
            }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// How far the kernel has written, and how far we have read.
    fn head_and_tail<'a>(control: NonNull<perf_event_mmap_page>) -> (&'a AtomicU64, &'a AtomicU64) {
        let control = control.as_ptr();
        // SAFETY: both fields are aligned words of the control page, which the kernel and this
        // type only access atomically. Its methods keep them no longer than they run.
        unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*control).data_head),
                AtomicU64::from_ptr(&raw mut (*control).data_tail),
            )
        }
    }

    /// Where the last record ends, and its `misc`, if each record ends with a header.
    pub fn last_header(&self) -> Option<(u64, u16)> {
        let end = Self::head_and_tail(self.control).0.load(Ordering::Acquire);
        let at = self.page_bytes + end.checked_sub(4)? as usize % self.data_bytes;
        // SAFETY: that is an aligned place in the data area, which the kernel has finished.
        let misc = unsafe { self.control.cast::<u8>().add(at).cast().read_volatile() };
        Some((end, misc))
    }

    /// Lets the kernel write only fewer than so many more bytes. Such a buffer must never be drained.
    pub fn leave_room(&mut self, bytes: usize) {
        let (head, tail) = Self::head_and_tail(self.control);
        let taken = (self.data_bytes - bytes) as u64;
        tail.store(
            head.load(Ordering::Acquire).wrapping_sub(taken),
            Ordering::Release,
        );
    }

    /// Passes each waiting record to `each`, and gives its room back to the kernel.
    pub fn drain(&mut self, mut each: impl FnMut(&[u8])) {
        let (control, (head, tail)) = (self.control.as_ptr(), Self::head_and_tail(self.control));
        let data = control.cast::<u8>().wrapping_add(self.page_bytes);
        // SAFETY: it is called only for bytes inside the data area and between the tail and the
        // head, which the kernel has finished and leaves alone until the tail moves.
        let bytes = |at: usize, count| unsafe { std::slice::from_raw_parts(data.add(at), count) };
        let (end, mut position) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
        while position < end {
            // Records are multiples of 8 bytes long, so the 8-byte header never wraps.
            let at = position as usize % self.data_bytes;
            let header = bytes(at, 8);
            let size = usize::from(u16::from_ne_bytes([header[6], header[7]]));
            let before_wrap = self.data_bytes - at;
            if size <= before_wrap {
                each(bytes(at, size));
            } else {
                self.joined.clear();
                self.joined.extend_from_slice(bytes(at, before_wrap));
                self.joined.extend_from_slice(bytes(0, size - before_wrap));
                each(&self.joined);
            }
            position += size as u64;
            tail.store(position, Ordering::Release);
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: `map` made this mapping, and no borrow of it outlives `drain`.
        unsafe {
            libc::munmap(
                self.control.as_ptr().cast(),
                self.page_bytes + self.data_bytes,
            )
        };
    }
}
