//! The two functions through which a program, or libseccomp for it, installs a seccomp filter.

use crate::arch::{Call, Outcome, call, spilling_entry};
use crate::next::Next;
use crate::seccomp::confine::confine;
use crate::seccomp::filter::{self, Instruction};
use crate::seccomp::{self, Syscalls};
use crate::{lane, lifecycle, own_stack, sys};

const PR_SET_SECCOMP: u32 = 22;
const PR_SET_TSC: u32 = 26;
const PR_SET_NO_NEW_PRIVS: u32 = 38;

/// `struct sock_fprog`.
#[repr(C)]
struct Program {
    length: u16,
    instructions: *const Instruction,
}

/// # Safety
/// `program` must be what the kernel is about to be given.
#[cold]
unsafe fn before_filter(program: usize, all_threads: bool) {
    const MOST_INSTRUCTIONS: u16 = 4096;
    // Programs pass bad addresses to learn what the kernel supports.
    let is_bad = |address: usize| sys::probe_address(address & !7) == Some(false);
    own_stack::run(|| {
        if is_bad(program) {
            return;
        }
        // SAFETY: the address is readable, as far as can be told, and holds such a structure.
        let Program {
            length,
            instructions,
        } = unsafe { (program as *const Program).read_unaligned() };
        if (1..=MOST_INSTRUCTIONS).contains(&length) && !is_bad(instructions.addr()) {
            let forbidden = match instructions.is_aligned() {
                // SAFETY: as above.
                true => filter::forbidden_by(unsafe {
                    core::slice::from_raw_parts(instructions, length.into())
                }),
                false => Syscalls::ALL,
            };
            confine(lifecycle::current(), forbidden, all_threads);
        }
    });
}

#[cold]
fn before_no_new_privileges() {
    own_stack::run(|| lifecycle::current().map(seccomp::scan::expect_filter));
}

#[cold]
fn before_losing_clock() {
    own_stack::run(|| lifecycle::current().map(lane::give_up_clock));
}

#[cold]
fn before_strict_mode() {
    before_losing_clock();
    own_stack::run(|| confine(lifecycle::current(), Syscalls::ALL, false));
}

/// # Safety
/// The arguments must be those of a `prctl` that is about to be made.
#[inline(always)]
unsafe fn before_prctl(option: usize, mode: usize, program: usize) {
    match (option as u32, mode) {
        (PR_SET_NO_NEW_PRIVS, 1) => before_no_new_privileges(),
        (PR_SET_TSC, _) => before_losing_clock(),
        (PR_SET_SECCOMP, 1) => before_strict_mode(),
        // SAFETY: as the caller promises.
        (PR_SET_SECCOMP, 2) => unsafe { before_filter(program, false) },
        _ => {}
    }
}

/// Whether a `prctl` with `option` can be a step toward a filter.
pub fn confines(option: usize) -> bool {
    [PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS].contains(&(option as u32))
}

/// The same for a call of `syscall`.
pub fn may_confine(call: &Call) -> bool {
    [call::PRCTL, call::SECCOMP].contains(&(call.arguments[0] as u32 as usize))
}

/// # Safety
/// `call` must be a `prctl` that is about to be made.
#[inline(always)]
pub unsafe fn before_prctl_call(call: &Call) {
    let [option, mode, program, ..] = call.arguments;
    // SAFETY: as the caller promises.
    unsafe { before_prctl(option, mode, program) };
}

unsafe extern "C" fn prctl(call: &Call) -> Outcome {
    static NEXT: Next = Next::new(c"prctl");
    // SAFETY: the program's own arguments.
    unsafe { before_prctl_call(call) };
    Outcome::jump(NEXT.address())
}
spilling_entry!("prctl", prctl);

/// # Safety
/// `call` must be a `syscall` that is about to be made.
#[inline(always)]
pub unsafe fn before_syscall(call: &Call) {
    const TSYNC: usize = 1;
    let [number, a, b, c, ..] = call.arguments;
    // SAFETY: as the caller promises.
    unsafe {
        match (number as u32 as usize, a as u32) {
            (call::PRCTL, _) => before_prctl(a, b, c),
            // With flags it fails, which is how libseccomp asks whether the call exists.
            (call::SECCOMP, 0) if b as u32 == 0 && c == 0 => before_strict_mode(),
            (call::SECCOMP, 1) => before_filter(c, b & TSYNC != 0),
            _ => {}
        }
    }
}

unsafe extern "C" fn syscall(call: &Call) -> Outcome {
    static NEXT: Next = Next::new(c"syscall");
    // SAFETY: the program's own arguments.
    unsafe { before_syscall(call) };
    Outcome::jump(NEXT.address())
}
spilling_entry!("syscall", syscall);
