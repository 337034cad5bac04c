//! Finds code that can install a filter by a system call instruction of its own, past the hooks.
//!
//! Such code loads the number of `seccomp`, or those of `prctl` and `PR_SET_SECCOMP`, and then
//! either traps or calls a function that does. A module is searched once in a recording, and from
//! its file, so that the search makes none of its pages resident. Large modules would delay every
//! start, so they wait until the program gives up new privileges, as most must to install a filter.

use super::Syscalls;
use crate::arch::CURRENT_DIRECTORY;
use crate::arch::{call, instructions};
use crate::elf::{self, Loaded};
use crate::facts::{self, Fact, Facts};

use crate::session::Session;
use crate::sys::File;
use core::ffi::CStr;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use ptally_wire::Limitation;

const PR_SET_SECCOMP: u32 = 22;
const CHUNK: usize = 16 << 10;
/// How far from the number the option may be, and how far the trap or the call after it.
const BEFORE: usize = 96;
const AFTER: usize = 160;
/// How far into a function its trap may be.
const WRAPPER_BYTES: usize = 256;
/// In less code than this, part of a call and a trap anywhere are unlikely to be chance.
const SMALL_BYTES: usize = 64 << 10;
/// This much code takes about half a millisecond.
const LARGE_BYTES: usize = 2 << 20;

static INCLUDES_LARGE: AtomicBool = AtomicBool::new(false);
/// Where the code of each large module that waits starts, or 0.
static WAITING: [AtomicUsize; 32] = [const { AtomicUsize::new(0) }; 32];

/// Inspects the modules that are loaded.
pub fn inspect_all(session: Session) {
    elf::each_loaded(|module| {
        inspect(session, module);
        true
    });
}

/// From now on, large modules are inspected too.
pub fn expect_filter(session: Session) {
    INCLUDES_LARGE.store(true, Relaxed);
    // Not through the loader's list, whose lock a forked child may find held for good.
    let starts = WAITING.iter().map(|start| start.swap(0, Relaxed));
    for module in starts
        .filter(|&start| start != 0)
        .filter_map(elf::find::module_at)
    {
        inspect(session, &module);
    }
}

/// Confines the agent if `module`, which has yet to run, can install a filter unseen.
pub fn inspect(session: Session, module: &Loaded) {
    let code = module.code();
    let takes = |place: &AtomicUsize| {
        place
            .compare_exchange(0, code.start, Relaxed, Relaxed)
            .is_ok()
    };
    let is_due =
        code.len() < LARGE_BYTES || INCLUDES_LARGE.load(Relaxed) || !WAITING.iter().any(takes);
    if is_due
        && super::forbidden() != Syscalls::ALL
        && !is_system(module.name())
        && verdict(session, module)
    {
        session.send_limitation(Limitation::UnseenFilter);
        super::confine::confine(Some(session), Syscalls::ALL, true);
    }
}

/// The C library's calls are behind the hooks, and the others install no filter.
fn is_system(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let starts: [&[u8]; 5] = [
        b"libc.so.",
        b"libc-2.",
        b"ld-linux",
        b"ld-musl",
        b"linux-vdso",
    ];
    starts.iter().any(|start| name.starts_with(start))
}

fn verdict(session: Session, module: &Loaded) -> bool {
    if module.code().contains(&(inspect as *const () as usize)) {
        return false;
    }
    let (header, build_id) = (session.ring.header, module.build_id());
    let known = Facts::of(header, build_id);
    if known.has(Fact::IsSearched) {
        return known.has(Fact::InstallsFilter);
    }
    let is_found = search(module);
    let learned: &[_] = match is_found {
        true => &[Fact::IsSearched, Fact::InstallsFilter],
        false => &[Fact::IsSearched],
    };
    facts::learn(header, build_id, learned);
    is_found
}

#[inline(never)]
fn search(module: &Loaded) -> bool {
    let path = match module.name() {
        [] => c"/proc/self/exe",
        // SAFETY: the name is a C string of the loader's.
        name => unsafe { CStr::from_ptr(name.as_ptr().cast()) },
    };
    let file = File::open(CURRENT_DIRECTORY, path, false);
    module.code_segments().any(|(span, offset)| {
        let Some(loaded) = module.bytes_from(span.start) else {
            return false;
        };
        let start = &loaded[..loaded.len().min(64)];
        let is_its = |file: &&File| file.read_at(offset, &mut [0; 64]).starts_with(start);
        match file.as_ref().filter(is_its) {
            Some(file) => installs_filter(span.len(), &|at, buffer| {
                file.read_at(offset + at as u64, buffer);
            }),
            None => installs_filter(loaded.len(), &|at, buffer| {
                buffer.copy_from_slice(&loaded[at..at + buffer.len()]);
            }),
        }
    })
}

/// Fills a buffer with the code at an offset.
type Read<'a> = &'a dyn Fn(usize, &mut [u8]);

fn installs_filter(length: usize, read: Read) -> bool {
    const BLOCK: usize = 128;
    let mut buffer = [0; CHUNK + 4];
    let (mut has_part, mut has_trap) = (false, false);
    for start in (0..length).step_by(CHUNK) {
        let code = part(start..start + CHUNK + 4, length, read, &mut buffer);
        has_trap |= length < SMALL_BYTES && traps_in(code);
        for block in (0..CHUNK.min(code.len())).step_by(BLOCK) {
            let bytes = &buffer[block..block + BLOCK + 2];
            let pairs = || bytes[1..].iter().zip(&bytes[2..]);
            let is_marked = |(&first, &second)| {
                let [[a, b], [c, d]] = instructions::MARKS;
                (first == a) & (second == b) | (first == c) & (second == d)
            };
            // With no branch, so that it is vectorised.
            if !pairs().fold(false, |any, pair| any | is_marked(pair)) {
                continue;
            }
            for (at, _) in (start + block..length)
                .zip(pairs())
                .filter(|&(_, pair)| is_marked(pair))
            {
                match judge(at, length, read) {
                    Evidence::Call => return true,
                    Evidence::Part => has_part = true,
                    Evidence::None => {}
                }
            }
        }
    }
    has_part && has_trap
}

fn part<'a>(range: Range<usize>, length: usize, read: Read, buffer: &'a mut [u8]) -> &'a [u8] {
    let buffer = &mut buffer[..range.end.min(length).saturating_sub(range.start)];
    if !buffer.is_empty() {
        read(range.start, buffer);
    }
    buffer
}

fn places(code: &[u8]) -> impl Iterator<Item = usize> {
    (0..code.len()).step_by(instructions::ALIGNMENT)
}

fn traps_in(code: &[u8]) -> bool {
    places(code).any(|at| instructions::is_trap(code, at))
}

enum Evidence {
    None,
    /// The numbers without the trap, or the reverse.
    Part,
    /// Both.
    Call,
}

#[inline(never)]
fn judge(at: usize, length: usize, read: Read) -> Evidence {
    let (start, mut buffer) = (at.saturating_sub(BEFORE), [0; BEFORE + AFTER]);
    let code = part(start..at + AFTER, length, read, &mut buffer);
    let (here, constant) = (at - start, |at| instructions::constant(code, at));
    let Some((number, is_passed)) =
        constant(here).filter(|_| at.is_multiple_of(instructions::ALIGNMENT))
    else {
        return Evidence::None;
    };
    let has_option = || {
        places(code)
            .filter_map(constant)
            .any(|(value, _)| value == PR_SET_SECCOMP)
    };
    if ![call::SECCOMP, call::PRCTL].contains(&(number as usize)) {
        return Evidence::None;
    }
    let rest = &code[here..];
    let mut callees = places(rest).filter_map(|place| {
        (at + place)
            .checked_add_signed(instructions::callee(rest, place)?)
            .filter(|&to| to < length)
    });
    let is_wrapper = |to| {
        traps_in(part(
            to..to + WRAPPER_BYTES,
            length,
            read,
            &mut [0; WRAPPER_BYTES],
        ))
    };
    let is_made = traps_in(rest) || is_passed && callees.next().is_some_and(is_wrapper);
    match (number as usize == call::SECCOMP || has_option(), is_made) {
        (true, true) => Evidence::Call,
        (true, false) => Evidence::Part,
        // A `prctl` of its own, whose option comes from its callers.
        (false, true) if is_passed => Evidence::Part,
        (false, _) => Evidence::None,
    }
}
