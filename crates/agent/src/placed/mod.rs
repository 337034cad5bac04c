//! The agent as ptally places it, in a program that runs already or has no glibc to preload it.
//!
//! This is a second build of the crate, with `--cfg placed`, which needs no loader and no C library.
//! A [`bootstrap`] maps it, and ptally then patches the allocator's own code to lead to its hooks.
//! It is never unmapped, since a thread may still be inside it. The next recording uses it again.

pub(crate) mod areas;
#[cfg(not(placed))]
pub mod bootstrap;
pub mod layout;
#[cfg(placed)]
mod runtime;

use crate::arch;
use crate::ring::Ring;
use crate::seccomp::{self, Syscall, Syscalls};
use crate::{generation, sampled, session, sys, thread};
use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};
use layout::{MOST_PATCHES, Orders, Patch, stage};

/// The calls without which the agent cannot be placed.
pub const NEEDED: [Syscall; 12] = [
    Syscall::Pid,
    Syscall::Tid,
    Syscall::MemoryFile,
    Syscall::Read,
    Syscall::FutexWait,
    Syscall::Restart,
    Syscall::Close,
    Syscall::MapCode,
    Syscall::MapData,
    Syscall::MapZeroes,
    Syscall::MapRing,
    Syscall::MapPrivate,
];

struct Given(UnsafeCell<MaybeUninit<Orders>>);
// SAFETY: it is written while no hook is in place, and then stays as it is for the recording.
unsafe impl Sync for Given {}
static ORDERS: Given = Given(UnsafeCell::new(MaybeUninit::zeroed()));

/// What ptally has patched. It writes this first, so that the agent can undo them without it.
#[repr(C)]
pub(crate) struct Journal {
    count: AtomicUsize,
    patches: UnsafeCell<MaybeUninit<[Patch; MOST_PATCHES]>>,
}
// SAFETY: only ptally writes the patches, before the count.
unsafe impl Sync for Journal {}
pub(crate) static JOURNAL: Journal = Journal {
    count: AtomicUsize::new(0),
    patches: UnsafeCell::new(MaybeUninit::zeroed()),
};

static HAS_LEFT: AtomicBool = AtomicBool::new(false);
static HAS_UNDONE: AtomicBool = AtomicBool::new(false);

/// The image, which ptally relocates.
#[cfg(not(any(image, placed)))]
pub fn image() -> &'static [u8] {
    include_bytes!(concat!(env!("OUT_DIR"), "/placed.so"))
}

pub(crate) fn orders() -> &'static Orders {
    // SAFETY: all zeroes are valid orders.
    unsafe { (*ORDERS.0.get()).assume_init_ref() }
}

/// What the bootstrap calls with its file. Returns 0 or a negated error number.
///
/// The thread may have no thread pointer yet. The first time, nothing is writable either.
pub(crate) unsafe extern "C" fn start(file: usize) -> isize {
    const EINVAL: isize = 22;
    let mut given = Orders::default();
    let place = &raw mut given as usize;
    // SAFETY: the kernel writes plain numbers, and the ranges are those that ptally has laid out.
    let error = unsafe {
        Syscall::Read.make(&[file, place, size_of::<Orders>(), 0]);
        map(&given, file)
    };
    if error != 0 {
        return error;
    }
    // SAFETY: see `Given`.
    unsafe { ORDERS.0.get().write(MaybeUninit::new(given)) };
    seccomp::forbid(Syscalls(given.forbidden));
    let (address, bytes) = (given.ring as usize, given.ring_bytes as usize);
    // SAFETY: the ring has just been mapped there, and its place is never given up.
    let Some(ring) = (unsafe { session::join(address, bytes, given.capacity) }) else {
        return -EINVAL;
    };
    if session::interval() != 0 {
        sampled::prepare();
    }
    sampled::clear();
    generation::advance();
    HAS_LEFT.store(false, Relaxed);
    HAS_UNDONE.store(false, Relaxed);
    session::expect_start();
    areas::next_round();
    wait_for_patches(ring, given.is_new != 0);
    0
}

/// # Safety
/// The orders must be ptally's, for `file`.
unsafe fn map(orders: &Orders, file: usize) -> isize {
    const EEXIST: isize = 17;
    let [address, length, data, zeroes, ring, ring_bytes] = [
        orders.address,
        orders.length,
        orders.data,
        orders.zeroes,
        orders.ring,
        orders.ring_bytes,
    ]
    .map(|number| number as usize);
    let islands = (orders.islands.iter()).map(|island| island.map(|number| number as usize));
    let islands = islands.filter(|island| length != 0 && island[1] != 0);
    let (mut error, mut mapped) = (0, 0);
    let mut put = |call: Syscall, given: [usize; 4]| {
        // SAFETY: each call replaces nothing, or a part of the agent's own mapping.
        let result = unsafe { call.make(&given) };
        if result != given[0] as isize {
            error = if result < 0 { result } else { -EEXIST };
        }
        error == 0
    };
    let is_whole = islands.clone().all(|[at, bytes, offset]| {
        let is_mapped = put(Syscall::MapCode, [at, bytes, file, offset]);
        mapped += usize::from(is_mapped);
        is_mapped
    }) && (length == 0
        || put(
            Syscall::MapData,
            [data, zeroes - data, file, data - address],
        ) && put(Syscall::MapZeroes, [zeroes, ring - zeroes, 0, 0]))
        && put(Syscall::MapRing, [ring, ring_bytes, file, ring - address]);
    let may = |call| !Syscalls(orders.forbidden).has_any(&[call]);
    // SAFETY: nothing leads to these islands yet. Advice changes no content.
    unsafe {
        if !is_whole && may(Syscall::Unmap) {
            (islands.take(mapped)).for_each(|[at, bytes, _]| _ = Syscall::Unmap.make(&[at, bytes]));
        } else if is_whole && may(Syscall::AvoidHugePages) {
            Syscall::AvoidHugePages.make(&[zeroes, ring - zeroes]);
        }
    }
    error
}

/// Holds the thread for a moment, so that the call that it was about to make is recorded. A new
/// program waits for longer: ptally then changes code that no running thread may be in.
fn wait_for_patches(ring: Ring, is_new: bool) {
    let placing = &ring.header.placing;
    placing.store(stage::MAPPED, SeqCst);
    sys::futex_wake(placing);
    let timeout = [0, sys::NANOS_PER_MILLI];
    let arguments = [
        placing.as_ptr() as usize,
        stage::MAPPED as usize,
        timeout.as_ptr() as usize,
    ];
    let mut naps = 0;
    while placing.load(SeqCst) == stage::MAPPED && ring.is_open() && (is_new || naps < 2) {
        // SAFETY: the kernel only reads the word and the timeout.
        unsafe { sys::invoke(Syscall::FutexWait, arguments) };
        naps += 1;
    }
}

/// If the recording is over, gives memory back, and takes the hooks out unless ptally still can.
#[cold]
#[inline(never)]
pub(crate) fn leave_if_over() {
    let Some(ring) = Ring::mapped().filter(|ring| !ring.is_open()) else {
        return;
    };
    session::switch_off();
    if !HAS_LEFT.swap(true, SeqCst) {
        sampled::clear();
        thread::discard_memos();
        crate::hooks::pymalloc::leave();
        ring.header.placing.store(stage::LEFT, SeqCst);
    }
    if ring.has_recorder_died() && !HAS_UNDONE.load(Relaxed) && !HAS_UNDONE.swap(true, SeqCst) {
        let count = JOURNAL.count.load(SeqCst);
        // SAFETY: all zeroes are valid patches, and so are ptally's.
        let patches = unsafe { (*JOURNAL.patches.get()).assume_init_ref() };
        let entries = (patches.iter().take(count)).filter(|patch| patch.is_padding == 0);
        entries.for_each(|patch| _ = undo(patch));
        // SAFETY: the ring is shared memory, which keeps its content.
        unsafe { sys::discard(orders().ring as usize, orders().ring_bytes as usize) };
    }
}

/// Where code may not be made writable, the hooks stay, and pass every call on.
fn undo(patch: &Patch) -> Option<()> {
    const READ_EXECUTE: usize = 5;
    const WRITE: usize = 2;
    let word = patch.word()? as usize;
    (sys::probe_address(word & !7) != Some(false)).then_some(())?;
    // SAFETY: the word is code of a module that is still loaded.
    let now = unsafe { (word as *const [u8; 8]).read_volatile() };
    let old = patch.merge(now, &patch.old);
    let page = orders().page_size as usize;
    // SAFETY: the page stays executable throughout.
    let protect =
        |access| unsafe { sys::invoke(Syscall::Protect, [word & !(page - 1), page, access]) };
    if now == patch.merge(now, &patch.new) && protect(READ_EXECUTE | WRITE) == 0 {
        // SAFETY: a thread finds either the jump or the one instruction that it replaced.
        unsafe { arch::store_code(word, u64::from_le_bytes(old)) };
        protect(READ_EXECUTE);
    }
    Some(())
}
