//! System calls, made directly so that `errno` stays as it was and no other hook runs.

use crate::arch::{self, call};
use core::ffi::CStr;
use core::ptr;
use core::sync::atomic::AtomicU32;

pub const CURRENT_DIRECTORY: usize = -100_isize as usize;
pub const PATH_MAX: usize = 4096;
const ESRCH: isize = 3;
const EFAULT: isize = 14;
const ETIMEDOUT: isize = 110;

/// # Safety
/// The arguments must be valid for the call.
pub unsafe fn invoke<const N: usize>(number: usize, given: [usize; N]) -> isize {
    // SAFETY: the caller vouches for the arguments.
    unsafe {
        arch::syscall(
            number,
            core::array::from_fn(|i| if i < N { given[i] } else { 0 }),
        )
    }
}

fn query(number: usize) -> u32 {
    // SAFETY: used only for calls without arguments.
    unsafe { invoke(number, []) as u32 }
}

pub fn pid() -> u32 {
    query(call::GETPID)
}

pub fn parent_pid() -> u32 {
    query(call::GETPPID)
}

pub fn tid() -> u32 {
    query(call::GETTID)
}

/// The real user and group, if the effective ones are the same.
pub fn plain_identity() -> Option<(u32, u32)> {
    let real = (query(call::GETUID), query(call::GETGID));
    (real == (query(call::GETEUID), query(call::GETEGID))).then_some(real)
}

pub fn thread_has_ended(pid: u32, tid: u32) -> bool {
    // SAFETY: signal 0 is not delivered, and no memory is passed.
    unsafe { invoke(call::TGKILL, [pid as usize, tid as usize, 0]) == -ESRCH }
}

pub fn thread_name() -> [u8; 16] {
    const PR_GET_NAME: usize = 16;
    let mut name = [0; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { invoke(call::PRCTL, [PR_GET_NAME, name.as_mut_ptr() as usize]) };
    name
}

/// The capabilities that root would hold after an exec.
pub fn capabilities_after_exec() -> u64 {
    const PR_CAPBSET_READ: usize = 23;
    const PR_GET_SECUREBITS: usize = 27;
    const SECBIT_NOROOT: isize = 1;
    // SAFETY: these two queries pass no memory.
    let ask = |option, argument| unsafe { invoke(call::PRCTL, [option, argument]) };
    if ask(PR_GET_SECUREBITS, 0) & SECBIT_NOROOT != 0 {
        return 0;
    }
    let bounding_set = (0..64)
        .map(|bit| (bit, ask(PR_CAPBSET_READ, bit)))
        .take_while(|&(_, held)| held >= 0);
    bounding_set.fold(0, |set, (bit, held)| set | (held as u64) << bit)
}

/// Whether the word at `address` can be read, asked without risking a fault.
pub fn is_readable(address: usize) -> bool {
    // SAFETY: the kernel copies the signal set in, then rejects the invalid action unapplied.
    address != 0 && unsafe { invoke(call::SIGPROCMASK, [usize::MAX, address, 0, 8]) != -EFAULT }
}

/// Sleeps while `word` holds `expected`. Returns whether all of `millis` (under 1000) passed.
pub fn futex_wait(word: &AtomicU32, expected: u32, millis: usize) -> bool {
    let timeout = [0, millis * 1_000_000];
    let arguments = [
        word.as_ptr() as usize,
        0,
        expected as usize,
        timeout.as_ptr() as usize,
    ];
    // SAFETY: the kernel only reads the word and the timeout.
    unsafe { invoke(call::FUTEX, arguments) == -ETIMEDOUT }
}

pub fn futex_wake(word: &AtomicU32) {
    // SAFETY: the word's address only names the futex.
    unsafe { invoke(call::FUTEX, [word.as_ptr() as usize, 1, i32::MAX as usize]) };
}

fn map(bytes: usize, flags: usize, descriptor: usize) -> Option<usize> {
    const READ_WRITE: usize = 3;
    // SAFETY: a new mapping, placed by the kernel, overlaps nothing.
    usize::try_from(unsafe { invoke(call::MMAP, [0, bytes, READ_WRITE, flags, descriptor, 0]) })
        .ok()
}

/// Maps zeroed memory that becomes resident one small page at a time.
pub fn map_private(bytes: usize) -> Option<usize> {
    const PRIVATE_ANONYMOUS_NORESERVE: usize = 0x4022;
    let address = map(bytes, PRIVATE_ANONYMOUS_NORESERVE, usize::MAX)?;
    avoid_huge_pages(address, bytes);
    Some(address)
}

/// # Safety
/// Nothing may use the range afterwards.
pub unsafe fn unmap(address: usize, bytes: usize) {
    // SAFETY: the caller gives the range up.
    unsafe { invoke(call::MUNMAP, [address, bytes]) };
}

pub fn avoid_huge_pages(address: usize, bytes: usize) {
    const MADV_NOHUGEPAGE: usize = 15;
    // SAFETY: the advice changes no content.
    unsafe { invoke(call::MADVISE, [address, bytes, MADV_NOHUGEPAGE]) };
}

/// Makes the range read as zeroes in a forked child, from Linux 4.14.
///
/// # Safety
/// All zeroes must be a valid content.
pub unsafe fn wipe_on_fork(address: usize, bytes: usize) {
    const MADV_WIPEONFORK: usize = 18;
    // SAFETY: the caller accepts the wiping.
    unsafe { invoke(call::MADVISE, [address, bytes, MADV_WIPEONFORK]) };
}

/// Whether the real user may read `path`, with the capabilities that an exec would leave.
pub fn may_read(path: &CStr) -> bool {
    access(CURRENT_DIRECTORY, path, 4)
}

pub fn may_execute(directory: usize, path: &CStr) -> bool {
    access(directory, path, 1)
}

fn access(directory: usize, path: &CStr, mode: usize) -> bool {
    // SAFETY: the kernel only reads the path.
    unsafe { invoke(call::FACCESSAT, [directory, path.as_ptr() as usize, mode]) == 0 }
}

/// Returns the length of the link's target, written to `buffer`.
pub fn read_link(path: &CStr, buffer: &mut [u8]) -> Option<usize> {
    let arguments = [
        CURRENT_DIRECTORY,
        path.as_ptr() as usize,
        buffer.as_mut_ptr() as usize,
        buffer.len(),
    ];
    // SAFETY: the kernel writes at most the buffer's length.
    usize::try_from(unsafe { invoke(call::READLINKAT, arguments) }).ok()
}

/// Returns the length of the working directory's path, written to `buffer`.
pub fn working_directory(buffer: &mut [u8]) -> Option<usize> {
    // SAFETY: the kernel writes at most the buffer's length.
    let with_nul = unsafe { invoke(call::GETCWD, [buffer.as_mut_ptr() as usize, buffer.len()]) };
    usize::try_from(with_nul - 1).ok()
}

/// A file's mode and owners.
pub struct Status {
    pub mode: u32,
    pub user: u32,
    pub group: u32,
}

impl Status {
    pub fn of(directory: usize, path: &CStr) -> Option<Self> {
        let mut words = [0_u32; 36];
        // SAFETY: `words` is as large as `struct stat` on both processors.
        let failed = unsafe {
            invoke(
                call::FSTATAT,
                [
                    directory,
                    path.as_ptr() as usize,
                    words.as_mut_ptr() as usize,
                ],
            )
        };
        (failed == 0).then_some(Self {
            mode: words[arch::STAT_MODE],
            user: words[arch::STAT_UID],
            group: words[arch::STAT_UID + 1],
        })
    }

    pub fn is_regular(&self) -> bool {
        self.mode & 0o170000 == 0o100000
    }
}

/// An open file, closed on drop. The agent keeps none beyond one call.
pub struct File(usize);

impl File {
    pub fn open(directory: usize, path: &CStr, writable: bool) -> Option<Self> {
        const CLOEXEC_NONBLOCK: usize = 0o2004000;
        let flags = CLOEXEC_NONBLOCK | if writable { 2 } else { 0 };
        // SAFETY: the kernel only reads the path.
        let descriptor =
            unsafe { invoke(call::OPENAT, [directory, path.as_ptr() as usize, flags]) };
        usize::try_from(descriptor).ok().map(Self)
    }

    /// Returns the part of `buffer` that was filled.
    pub fn read_at<'a>(&self, offset: u64, buffer: &'a mut [u8]) -> &'a mut [u8] {
        // SAFETY: the kernel writes at most the buffer's length.
        let read = unsafe {
            invoke(
                call::PREAD,
                [
                    self.0,
                    buffer.as_mut_ptr() as usize,
                    buffer.len(),
                    offset as usize,
                ],
            )
        };
        &mut buffer[..read.max(0) as usize]
    }

    pub fn has_capabilities(&self) -> bool {
        let arguments = [
            self.0,
            c"security.capability".as_ptr() as usize,
            ptr::null::<u8>() as usize,
            0,
        ];
        // SAFETY: with no buffer the kernel only reports the attribute's size.
        unsafe { invoke(call::FGETXATTR, arguments) > 0 }
    }

    /// Maps the whole file shared, and returns its address and size.
    pub fn map_shared(&self) -> Option<(usize, usize)> {
        const SEEK_END: usize = 2;
        const SHARED: usize = 1;
        // SAFETY: no memory is passed.
        let bytes = usize::try_from(unsafe { invoke(call::LSEEK, [self.0, 0, SEEK_END]) }).ok()?;
        Some((map(bytes, SHARED, self.0)?, bytes))
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { invoke(call::CLOSE, [self.0]) };
    }
}
