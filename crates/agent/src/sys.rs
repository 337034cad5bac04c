//! System calls, made directly so that `errno` stays as it was and no other hook runs.
//!
//! One that a seccomp filter may forbid is not made, and fails.

use crate::arch::CURRENT_DIRECTORY;
use crate::next::Next;
use crate::seccomp::{self, Syscall};
use crate::stacks::Stacks;
use crate::{address_limit, arch, status, tls};
use core::cell::Cell;
use core::ffi::CStr;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
use ptally_wire::Header;

pub const PATH_MAX: usize = 4096;
pub const NANOS_PER_MILLI: u64 = 1_000_000;
const ESRCH: isize = 3;
const EINTR: isize = 4;
const EFAULT: isize = 14;
const EINVAL: isize = 22;
const ENOSYS: isize = 38;
const ETIMEDOUT: isize = 110;

/// Makes `call`, with `given` as those of its arguments that vary.
///
/// # Safety
/// The arguments must be valid for the call.
#[inline(always)]
pub unsafe fn invoke<const N: usize>(call: Syscall, given: [usize; N]) -> isize {
    // SAFETY: the caller vouches for the arguments.
    seccomp::attempt(call, || unsafe { call.make(&given) }).unwrap_or(-ENOSYS)
}

#[inline(always)]
fn query(call: Syscall) -> Option<u32> {
    // SAFETY: used only for calls without arguments.
    u32::try_from(unsafe { invoke(call, []) }).ok()
}

pub fn pid() -> Option<u32> {
    query(Syscall::Pid)
}

pub fn parent_pid() -> Option<u32> {
    query(Syscall::ParentPid)
}

pub fn tid() -> u32 {
    query(Syscall::Tid).unwrap_or_else(libc_tid)
}

/// The address of the thread's descriptor, or in a placed agent one beside it.
pub fn pthread_self() -> usize {
    unsafe extern "C" {
        safe fn pthread_self() -> usize;
    }
    match cfg!(placed) {
        true => arch::thread_pointer(),
        false => pthread_self(),
    }
}

/// The thread's id as glibc remembers it, or 0. A fork that was not glibc's leaves it stale.
#[cold]
pub fn libc_tid() -> u32 {
    static CLOCK_OF: Next = Next::new(c"pthread_getcpuclockid");
    if cfg!(placed) {
        return crate::placed::areas::libc_tid();
    }
    let mut clock = -1_i32;
    if CLOCK_OF.address() != 0 {
        // SAFETY: the function writes one clock id, which it computes from the thread's id.
        unsafe { CLOCK_OF.call([pthread_self(), &raw mut clock as usize]) };
    }
    !(clock >> 3) as u32
}

/// The real user and group, if the effective ones are the same.
pub fn plain_identity() -> Option<(u32, u32)> {
    let ask = |real, effective, label| match (query(real), query(effective)) {
        (Some(real), Some(effective)) => Some([real, effective]),
        _ => Some(status::numbers(label, 10)?.map(|id| id as u32)),
    };
    let [user, effective_user] = ask(Syscall::User, Syscall::EffectiveUser, b"\nUid:")?;
    let [group, effective_group] = ask(Syscall::Group, Syscall::EffectiveGroup, b"\nGid:")?;
    (user == effective_user && group == effective_group).then_some((user, group))
}

/// `None` if it may not be asked.
pub fn thread_has_ended(pid: u32, tid: u32) -> Option<bool> {
    // SAFETY: signal 0 is not delivered, and no memory is passed.
    let result = unsafe { invoke(Syscall::ProbeThread, [pid as usize, tid as usize]) };
    (result != -ENOSYS).then_some(result == -ESRCH)
}

pub fn thread_name() -> [u8; 16] {
    let mut name = [0; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { invoke(Syscall::ThreadName, [name.as_mut_ptr() as usize]) };
    name
}

/// The capabilities that root would hold after an exec.
pub fn capabilities_after_exec() -> u64 {
    capabilities_among(u64::MAX)
}

/// Those of them that are `wanted`, at a system call each.
pub fn capabilities_among(wanted: u64) -> u64 {
    const SECBIT_NOROOT: isize = 1;
    // SAFETY: these two queries pass no memory.
    let (bits, ask) = unsafe {
        (invoke(Syscall::SecureBits, []), |bit| {
            invoke(Syscall::BoundingSet, [bit])
        })
    };
    if bits > 0 && bits & SECBIT_NOROOT != 0 {
        return 0;
    }
    if ask(0) < 0 {
        return status::numbers(b"\nCapBnd:", 16).map_or(0, |[set]| set & wanted);
    }
    let bounding_set = (0..64)
        .filter(|bit| wanted >> bit & 1 != 0)
        .map(|bit| (bit, ask(bit)))
        .take_while(|&(_, held)| held >= 0);
    bounding_set.fold(0, |set, (bit, held)| set | (held as u64) << bit)
}

/// Whether the word at `address` can be read, or `None` if the kernel may not be asked.
pub fn probe_address(address: usize) -> Option<bool> {
    if address == 0 {
        return Some(false);
    }
    // SAFETY: the kernel copies the signal set in, then rejects the invalid action unapplied.
    match -unsafe { invoke(Syscall::ProbeAddress, [address]) } {
        EINVAL => Some(true),
        EFAULT => Some(false),
        _ => None,
    }
}

/// Whether the word at `address` is known to be readable.
pub fn is_readable(address: usize) -> bool {
    probe_address(address).unwrap_or_else(|| Stacks::get().is_native(address))
}

#[derive(Clone, Copy)]
pub enum Clock {
    Monotonic = 1,
    SinceBoot = 7,
}

/// In nanoseconds. The vdso would need no call, but strict seccomp makes its instruction fault.
pub fn now(clock: Clock) -> Option<u64> {
    let mut time = [0_u64; 2];
    // SAFETY: the array has the layout of `timespec`.
    let failed = unsafe { invoke(Syscall::Clock, [clock as usize, time.as_mut_ptr() as usize]) };
    (failed == 0).then_some(time[0] * 1000 * NANOS_PER_MILLI + time[1])
}

/// Whether the thread waits without sleeping.
pub fn is_spinning() -> &'static Cell<bool> {
    // SAFETY: the area is this flag's.
    unsafe { tls::area::<_, { tls::SPINNING }>() }
}

/// Sleeps while `word` holds `expected`, or spins if it may not. Returns whether all of `millis`
/// (under 1000) passed.
pub fn wait(word: &AtomicU32, expected: u32, millis: u64, header: &Header) -> bool {
    let timeout = [0, millis * NANOS_PER_MILLI];
    let arguments = [
        word.as_ptr() as usize,
        expected as usize,
        timeout.as_ptr() as usize,
    ];
    // SAFETY: the kernel only reads the word and the timeout.
    let sleep = || -unsafe { invoke(Syscall::FutexWait, arguments) };
    match seccomp::allows(&Syscall::TO_SLEEP).then(sleep) {
        Some(ETIMEDOUT) => true,
        Some(0 | EINTR) => false,
        _ => {
            let spins = millis * u64::from(header.spins_per_milli.load(Relaxed));
            is_spinning().set(true);
            spin(word, expected, spins);
            is_spinning().set(false);
            word.load(Relaxed) == expected
        }
    }
}

/// Polls `word` for as long as it holds `expected`, at most `spins` times.
#[inline(never)]
pub fn spin(word: &AtomicU32, expected: u32, spins: u64) {
    for _ in (0..spins).take_while(|_| word.load(Relaxed) == expected) {
        core::hint::spin_loop();
    }
}

/// Lets a millisecond pass.
pub fn nap(header: &Header) {
    wait(&AtomicU32::new(0), 0, 1, header);
}

pub fn futex_wake(word: &AtomicU32) {
    // SAFETY: the word's address only names the futex.
    unsafe { invoke(Syscall::FutexWake, [word.as_ptr() as usize]) };
}

/// Roughly the most that this process has had resident, in this image or an earlier one.
pub fn rough_peak_bytes() -> Option<u64> {
    const RU_MAXRSS: usize = 4;
    let mut usage = [0_u64; 18];
    // SAFETY: the array is as large as `struct rusage`.
    let failed = unsafe { invoke(Syscall::Usage, [usage.as_mut_ptr() as usize]) };
    (failed == 0).then_some(usage[RU_MAXRSS].saturating_mul(1024))
}

/// The soft and the hard limit on `resource`.
pub fn limits(resource: usize) -> Option<[usize; 2]> {
    let mut limits = [0; 2];
    // SAFETY: the kernel writes the two limits.
    let failed = unsafe { invoke(Syscall::GetLimit, [resource, limits.as_mut_ptr() as usize]) };
    (failed == 0).then_some(limits)
}

/// Returns whether it worked. A `pid` of 0 is this process.
pub fn set_address_limits(pid: u32, limits: [usize; 2]) -> bool {
    // SAFETY: the kernel reads the two limits.
    unsafe {
        invoke(
            Syscall::SetAddressLimit,
            [pid as usize, limits.as_ptr() as usize],
        ) == 0
    }
}

/// The size of a page, which on Arm is chosen when the kernel is built.
pub fn page_size() -> usize {
    const SMALLEST: usize = 4096;
    const AT_PAGESZ: usize = 6;
    unsafe extern "C" {
        safe fn getauxval(kind: usize) -> usize;
    }
    match (cfg!(target_arch = "x86_64"), cfg!(placed)) {
        (true, _) => SMALLEST,
        (_, true) => (crate::placed::orders().page_size as usize).max(SMALLEST),
        // The kernel always gives it, so `errno` stays.
        _ => getauxval(AT_PAGESZ).max(SMALLEST),
    }
}

/// What a mapping of `bytes` takes.
pub fn in_whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(page_size())
}

/// Maps zeroed memory that becomes resident one small page at a time.
pub fn map_private(bytes: usize) -> Option<usize> {
    if !seccomp::allows(&[Syscall::MapPrivate]) {
        return None;
    }
    address_limit::cover(in_whole_pages(bytes));
    // SAFETY: a new mapping, placed by the kernel, overlaps nothing. The advice changes no content.
    unsafe {
        let address = usize::try_from(invoke(Syscall::MapPrivate, [bytes])).ok()?;
        if bytes > 4096 {
            invoke(Syscall::AvoidHugePages, [address, bytes]);
        }
        Some(address)
    }
}

/// # Safety
/// Nothing may use the range afterwards.
pub unsafe fn unmap(address: usize, bytes: usize) {
    // SAFETY: the caller gives the range up.
    unsafe { invoke(Syscall::Unmap, [address, bytes]) };
}

/// Gives back the whole pages of a range. Private ones then read as zeroes.
///
/// # Safety
/// Any part of the range must be allowed to become zeroes at any time.
pub unsafe fn discard(address: usize, bytes: usize) {
    let page = page_size();
    let (start, end) = (
        address.next_multiple_of(page),
        (address + bytes) / page * page,
    );
    // SAFETY: the caller accepts the wiping.
    unsafe { invoke(Syscall::Discard, [start, end.saturating_sub(start)]) };
}

/// Makes the range read as zeroes in a forked child, from Linux 4.14.
///
/// # Safety
/// All zeroes must be a valid content.
pub unsafe fn wipe_on_fork(address: usize, bytes: usize) {
    // SAFETY: the caller accepts the wiping.
    unsafe { invoke(Syscall::WipeOnFork, [address, bytes]) };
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
    unsafe { invoke(Syscall::Access, [directory, path.as_ptr() as usize, mode]) == 0 }
}

/// Returns the length of the link's target, written to `buffer`.
pub fn read_link(path: &CStr, buffer: &mut [u8]) -> Option<usize> {
    let arguments = [
        path.as_ptr() as usize,
        buffer.as_mut_ptr() as usize,
        buffer.len(),
    ];
    // SAFETY: the kernel writes at most the buffer's length.
    usize::try_from(unsafe { invoke(Syscall::ReadLink, arguments) }).ok()
}

/// Returns the length of the working directory's path, written to `buffer`.
pub fn working_directory(buffer: &mut [u8]) -> Option<usize> {
    // SAFETY: the kernel writes at most the buffer's length.
    let with_nul = unsafe {
        invoke(
            Syscall::WorkingDirectory,
            [buffer.as_mut_ptr() as usize, buffer.len()],
        )
    };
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
                Syscall::Status,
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
        if !seccomp::allows(&[Syscall::Read, Syscall::Close]) {
            return None;
        }
        let call = if writable {
            Syscall::OpenToWrite
        } else {
            Syscall::Open
        };
        // SAFETY: the kernel only reads the path.
        let descriptor = unsafe { invoke(call, [directory, path.as_ptr() as usize]) };
        usize::try_from(descriptor).ok().map(Self)
    }

    /// Returns the part of `buffer` that was filled.
    pub fn read_at<'a>(&self, offset: u64, buffer: &'a mut [u8]) -> &'a mut [u8] {
        // SAFETY: the kernel writes at most the buffer's length.
        let read = unsafe {
            invoke(
                Syscall::Read,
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
        let arguments = [self.0, c"security.capability".as_ptr() as usize];
        // SAFETY: with no buffer the kernel only reports the attribute's size.
        unsafe { invoke(Syscall::AttributeSize, arguments) > 0 }
    }

    /// Whether the file has exactly `bytes`, which is not 0.
    pub fn has_size(&self, bytes: usize) -> bool {
        self.read_at(bytes as u64 - 1, &mut [0; 2]).len() == 1
    }

    pub fn size(&self) -> Option<usize> {
        // SAFETY: no memory is passed.
        usize::try_from(unsafe { invoke(Syscall::SeekEnd, [self.0]) }).ok()
    }

    /// Maps the file's first `bytes` shared.
    pub fn map_shared(&self, bytes: usize) -> Option<usize> {
        address_limit::cover(in_whole_pages(bytes));
        // SAFETY: a new mapping, placed by the kernel, overlaps nothing.
        usize::try_from(unsafe { invoke(Syscall::MapShared, [bytes, self.0]) }).ok()
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { invoke(Syscall::Close, [self.0]) };
    }
}
