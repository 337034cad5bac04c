//! Thread-local storage without the loader: a table of areas, found by the thread pointer.
//!
//! A new thread often has an ended one's thread pointer, so an area is marked with the thread id
//! that the C library keeps beside it. The mark also holds the count of recordings, so that each
//! thread notices a new one.

use super::orders;
use crate::stacks::Stacks;
use crate::thread::Local;
use crate::{arch, lifecycle, sys, tls};
use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};
use ptally_wire::pair;

const PLACES: usize = 1 << 13;
/// A thread's area is at most this far from its first choice.
const CHOICES: usize = 32;
/// The thread id of an area that is being cleared.
const CLEARING: u32 = u32::MAX;

#[repr(C, align(64))]
struct Place {
    area: UnsafeCell<[u64; tls::END / 8]>,
    mark: AtomicU64,
}
// SAFETY: only the thread that the mark names uses the area.
unsafe impl Sync for Place {}

// SAFETY: all zeroes is a free place.
static TABLE: [Place; PLACES + CHOICES] = unsafe { core::mem::zeroed() };
// SAFETY: as above. Hooks pass the calls of a thread without a place on, so this is never used.
static NOWHERE: Place = unsafe { core::mem::zeroed() };
/// The count of recordings, in the high half.
static ROUND: AtomicU64 = AtomicU64::new(0);
/// From the thread pointer to the thread's id; 0 until known.
static TID_OFFSET: AtomicUsize = AtomicUsize::new(0);

pub fn next_round() {
    ROUND.fetch_add(1 << 32, Release);
}

#[inline(always)]
fn first_choice() -> usize {
    arch::thread_pointer().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - PLACES.ilog2())
}

/// The thread's id as the C library remembers it.
#[inline(always)]
pub fn libc_tid() -> u32 {
    let address = arch::thread_pointer().wrapping_add(TID_OFFSET.load(Relaxed));
    // SAFETY: the thread's descriptor, or else its first TLS, is there.
    unsafe { (address as *const u32).read() }
}

#[inline(always)]
fn own_mark() -> u64 {
    u64::from(libc_tid()) | ROUND.load(Relaxed)
}

/// The thread's area, if it is its first choice and up to date.
#[inline(always)]
pub fn at_hand() -> Option<usize> {
    let place = &TABLE[first_choice()];
    (place.mark.load(Relaxed) == own_mark()).then(|| place.area.get() as usize)
}

/// The thread's area.
#[inline(always)]
pub fn get() -> usize {
    at_hand().unwrap_or_else(search)
}

/// Whether the thread has an area, or can have one.
#[inline(always)]
pub fn is_available() -> bool {
    get() != NOWHERE.area.get() as usize
}

#[cold]
#[inline(never)]
fn search() -> usize {
    let (mark, choices) = (own_mark(), &TABLE[first_choice()..][..CHOICES]);
    let known = (choices.iter()).find(|place| place.mark.load(Relaxed) == mark);
    known
        .or_else(|| claim(choices))
        .unwrap_or(&NOWHERE)
        .area
        .get() as usize
}

#[inline(never)]
fn claim(choices: &'static [Place]) -> Option<&'static Place> {
    if TID_OFFSET.load(Relaxed) == 0 {
        TID_OFFSET.store(find_tid_offset()?, Relaxed);
    }
    let tid = Some(libc_tid()).filter(|&tid| tid as i32 > 0)?;
    let owner = |place: &Place| place.mark.load(Acquire) as u32;
    if let Some(place) = choices.iter().find(|place| owner(place) == tid) {
        place.mark.store(own_mark(), Relaxed);
        Local::get().begin_recording();
        return Some(place);
    }
    // To the child of a vfork, all threads of the memory that it borrows would seem to have ended.
    let pid = sys::pid().filter(|_| sys::tid() == tid);
    let is_free = |owner| match owner {
        0 => true,
        CLEARING => false,
        _ => pid.is_some_and(|pid| sys::thread_has_ended(pid, owner) == Some(true)),
    };
    let place = choices.iter().find(|place| {
        let mark = place.mark.load(Acquire);
        is_free(mark as u32)
            && (place.mark)
                .compare_exchange(mark, pair(CLEARING, 0), AcqRel, Relaxed)
                .is_ok()
    })?;
    // SAFETY: the area's last owner has ended, and no other can take it now.
    unsafe { place.area.get().write_bytes(0, 1) };
    place.mark.store(own_mark(), Release);
    note_stack();
    Some(place)
}

/// Frees the `area` of the thread `tid`, which has ended, lest a later one with that id find it.
pub fn release(area: usize, tid: u32) {
    let index = area.wrapping_sub(TABLE.as_ptr().addr()) / size_of::<Place>();
    if let Some(place) = TABLE.get(index) {
        let _ =
            (place.mark).fetch_update(AcqRel, Acquire, |mark| (mark as u32 == tid).then_some(0));
    }
}

/// The words around the thread pointer that can be its descriptor, nearest first.
fn descriptor() -> impl Iterator<Item = (usize, usize)> {
    const WORDS: usize = 320;
    let pointer = arch::thread_pointer();
    let address = move |index: usize| match cfg!(target_arch = "x86_64") {
        true => pointer + 8 * index,
        false => pointer - 8 * (index + 1),
    };
    let is_there = move |&(index, at): &(usize, usize)| {
        (index != 0 && at / 4096 == address(index - 1) / 4096)
            || sys::probe_address(at) == Some(true)
    };
    let there = (0..WORDS).map(address).enumerate().take_while(is_there);
    // SAFETY: the kernel has found the word's page readable.
    there.map(|(_, at)| (at, unsafe { (at as *const usize).read_volatile() }))
}

fn find_tid_offset() -> Option<usize> {
    let (pointer, is_glibc) = (arch::thread_pointer(), orders().is_glibc != 0);
    if cfg!(target_arch = "x86_64") && is_glibc {
        return Some(0x2d0);
    }
    let tid = sys::tid();
    let found = match (cfg!(target_arch = "x86_64"), is_glibc) {
        // musl 1.2, and before.
        (true, _) => descriptor()
            .skip(6)
            .take(2)
            .find(|&(_, word)| word as u32 == tid)
            .map(|(at, _)| at),
        // It follows the links of a list, in a descriptor that is aligned.
        (false, true) => (descriptor().zip(descriptor().skip(1)))
            .find(|&((at, word), (_, link))| at % 32 == 16 && word as u32 == tid && link > 4096)
            .map(|((at, _), _)| at),
        // It is four words after the descriptor's own address. An empty list holds its own too.
        (false, false) => (descriptor().zip(descriptor().skip(4)))
            .find(|&((_, word), (start, own))| word as u32 == tid && own == start)
            .map(|((at, _), _)| at),
    };
    found.map(|at| at.wrapping_sub(pointer))
}

/// Finds the bounds of the thread's stack. Both C libraries keep a later thread's descriptor at the
/// top of its stack, and in it that mapping's address and size.
fn note_stack() {
    const NEAR_TOP: usize = 1 << 20;
    lifecycle::note_first_stack(orders().first_stack as usize);
    let (stacks, pointer) = (Stacks::get(), arch::thread_pointer());
    if stacks.is_native(arch::stack_pointer()) {
        return;
    }
    let mut pairs = (descriptor().zip(descriptor().skip(1))).map(|((_, near), (_, far))| {
        match cfg!(target_arch = "x86_64") {
            true => (near, far),
            false => (far, near),
        }
    });
    let holds_descriptor = |&(start, bytes): &(usize, usize)| {
        start != 0
            && start.is_multiple_of(4096)
            && start < pointer
            && bytes < start
            && start.wrapping_add(bytes).wrapping_sub(pointer) < NEAR_TOP
    };
    if let Some((start, _)) = pairs.find(holds_descriptor) {
        stacks.set_native(pointer, pointer - start);
    }
}
