//! The recorder's side of the memory shared with agents, and the files that agents load.
//!
//! Both are anonymous files that a program opens through `/proc/PID/fd`. Nothing is written to
//! disk, so a `noexec` temporary folder does not matter and nothing is left behind.

use ptally_wire::{self as wire, Header, Slot, lane};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// An anonymous file whose size, and perhaps content, no process can change.
#[derive(Debug)]
pub struct SealedFile(File);

impl SealedFile {
    fn create(
        name: &str,
        seals: i32,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut file = super::seccomp::anonymous_file(name)?;
        fill(&mut file)?;
        // SAFETY: the call takes only numbers.
        unsafe {
            libc::fcntl(
                file.as_raw_fd(),
                libc::F_ADD_SEALS,
                seals | libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL,
            )
        };
        Ok(Self(file))
    }

    /// A read-only file with `pieces` end to end.
    pub fn holding(name: &str, pieces: &[&[u8]]) -> io::Result<Self> {
        Self::create(name, libc::F_SEAL_WRITE, |file| {
            pieces.iter().try_for_each(|piece| file.write_all(piece))
        })
    }

    /// Our descriptor for it.
    pub fn descriptor(&self) -> u32 {
        self.0.as_raw_fd() as u32
    }

    /// The path by which another process of this user opens it.
    pub fn path(&self) -> String {
        // Where /proc belongs to another pid namespace, it knows us by another number.
        let in_proc = std::fs::read_link("/proc/self").ok();
        let pid = in_proc.map_or_else(
            || std::process::id().to_string(),
            |pid| pid.display().to_string(),
        );
        format!("/proc/{pid}/fd/{}", self.descriptor())
    }
}

/// The shared memory. It stays mapped until this process ends, so any thread may refer to it.
#[derive(Debug)]
pub struct Channel {
    file: SealedFile,
    address: usize,
    capacity: usize,
    cells: usize,
}

impl Channel {
    /// Makes a zeroed ring of `capacity` slots, and the lanes that go with the sampling
    /// `interval`. Agents take the recorder for dead once the calling thread has ended.
    pub fn create(capacity: usize, interval: u64) -> io::Result<Self> {
        let bytes = wire::shared_bytes(capacity, interval);
        let file = SealedFile::create(wire::RING_NAME, 0, |file| file.set_len(bytes as u64))?;
        Self::map(file, 0, capacity, interval)
    }

    /// The same at `offset` in a memory file that a program has made, and that is large enough.
    pub fn within(file: File, offset: u64, capacity: usize, interval: u64) -> io::Result<Self> {
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: the call takes only numbers.
        if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) } != 0 {
            return Err(io::Error::last_os_error());
        }
        if file.metadata()?.len() < offset + wire::shared_bytes(capacity, interval) as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Self::map(SealedFile(file), offset, capacity, interval)
    }

    fn map(file: SealedFile, offset: u64, capacity: usize, interval: u64) -> io::Result<Self> {
        let bytes = wire::shared_bytes(capacity, interval);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping overlaps nothing, and the seals keep the file from shrinking under it.
        let address = unsafe {
            libc::mmap(
                ptr::null_mut(),
                bytes,
                access,
                libc::MAP_SHARED,
                file.0.as_raw_fd(),
                offset as libc::off_t,
            )
        };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let channel = Self {
            file,
            address: address.expose_provenance(),
            capacity,
            cells: lane::LANES * lane::cells(capacity, interval),
        };
        channel.hold_lock();
        Ok(channel)
    }

    /// Locks a robust mutex for good, so that the kernel marks it when we die, however we die.
    fn hold_lock(&self) {
        let lock = &self.header().recorder_lock;
        const _: () = assert!(size_of::<libc::pthread_mutex_t>() <= size_of::<[AtomicU32; 16]>());
        let mutex = ptr::from_ref(lock).cast_mut().cast();
        // SAFETY: the memory is large enough, stays mapped, and no agent has it yet. We never
        // unlock, so libc never reads it back.
        unsafe {
            let mut attributes = std::mem::zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(mutex, &attributes);
            libc::pthread_mutex_lock(mutex);
        }
    }

    /// Frees all pages after the header, in every process. They read as zeroes.
    pub fn release(&self) {
        let page = super::procfs::page_size() as usize;
        let start = (self.address + wire::HEADER_BYTES).next_multiple_of(page);
        let end = self.cells().as_ptr_range().end.addr();
        // SAFETY: the range is ours, and holds only atomics.
        unsafe {
            libc::madvise(
                start as *mut _,
                end.saturating_sub(start),
                libc::MADV_REMOVE,
            )
        };
    }

    /// Whether `region`, of any process, is a mapping of it.
    pub fn is_mapped_at(&self, region: &ptally_process::Region) -> bool {
        use std::os::unix::fs::MetadataExt;
        self.file.0.metadata().is_ok_and(|file| {
            let device =
                u64::from(libc::major(file.dev())) << 32 | u64::from(libc::minor(file.dev()));
            (device, file.ino()) == (region.device, region.inode)
        })
    }

    /// The path by which agents open it.
    pub fn path(&self) -> String {
        self.file.path()
    }

    /// The header.
    pub fn header(&self) -> &'static Header {
        // SAFETY: the mapping is never removed, and a header is all atomics.
        unsafe { &*(self.address as *const Header) }
    }

    /// The ring.
    pub fn slots(&self) -> &'static [Slot] {
        // SAFETY: as for the header.
        unsafe {
            std::slice::from_raw_parts(
                (self.address + wire::HEADER_BYTES) as *const Slot,
                self.capacity,
            )
        }
    }

    /// The cells of all lanes, which follow the ring.
    pub fn cells(&self) -> &'static [lane::Cell] {
        let first = self.address + wire::HEADER_BYTES + size_of_val(self.slots());
        // SAFETY: as for the header.
        unsafe { std::slice::from_raw_parts(first as *const lane::Cell, self.cells) }
    }
}

/// Sleeps while `word` holds `expected`, until woken or for at most `timeout`.
pub fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    let timeout = libc::timespec {
        tv_sec: timeout.as_secs() as i64,
        tv_nsec: timeout.subsec_nanos().into(),
    };
    // SAFETY: the kernel only reads the word and the timeout.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            word.as_ptr(),
            libc::FUTEX_WAIT,
            expected,
            &raw const timeout,
        )
    };
}

/// Wakes all who sleep on `word`, in any process.
pub fn futex_wake(word: &AtomicU32) {
    // SAFETY: the word's address only names the futex.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
