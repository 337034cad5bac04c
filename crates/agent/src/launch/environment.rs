//! The agent's two variables: read at start, then taken out of the program's sight.
//!
//! The program then has exactly the environment it was given. It also cannot pass the agent on
//! to a child behind our back, or after the recorder is gone.

use crate::seccomp::{self, Syscalls};
use crate::{address_limit, elf};
use core::cell::UnsafeCell;
use core::ffi::{CStr, c_char};

pub const PRELOAD: &[u8] = b"LD_PRELOAD=";
pub const SESSION: &[u8] = b"PTALLY_SESSION=";
const SEPARATOR: u8 = b',';

unsafe extern "C" {
    static mut environ: *mut *const c_char;
    /// Where the kernel put the count of arguments. They follow it, and then the environment.
    static __libc_stack_end: *const usize;
}

/// An array of C strings that ends with a null pointer, or itself null.
#[derive(Clone, Copy)]
pub struct Strings(*mut *const c_char);

impl Strings {
    /// # Safety
    /// `address` must be such an array, for as long as the value is used.
    pub unsafe fn at(address: usize) -> Self {
        Self(address as *mut *const c_char)
    }

    pub fn address(self) -> usize {
        self.0 as usize
    }

    pub fn iter(self) -> impl Iterator<Item = &'static CStr> {
        // SAFETY: the array is valid up to its null pointer, as `at` was promised.
        (0..).map_while(move |index| unsafe {
            let string = *self.0.wrapping_add(index).as_ref()?;
            (!string.is_null()).then(|| CStr::from_ptr(string))
        })
    }

    /// As much of them as fits in `buffer`, each ended by a NUL.
    pub fn copy_into(self, buffer: &mut [u8]) -> &[u8] {
        let bytes = self.iter().flat_map(CStr::to_bytes_with_nul);
        let mut length = 0;
        for (place, &byte) in buffer.iter_mut().zip(bytes) {
            (*place, length) = (byte, length + 1);
        }
        &buffer[..length]
    }

    /// The value of the last variable that starts with `prefix`, which is the one the loader uses.
    pub fn value(self, prefix: &[u8]) -> Option<&'static [u8]> {
        self.iter()
            .filter_map(|entry| entry.to_bytes().strip_prefix(prefix))
            .last()
    }
}

/// The process's environment.
pub fn current() -> Strings {
    // SAFETY: libc keeps `environ` such an array.
    Strings(unsafe { environ })
}

/// The program's arguments, if they and the environment still lie as the kernel put them. Opening
/// the first file of a process in `/proc` costs more than all the rest of the agent's start.
pub fn initial_arguments() -> Option<Strings> {
    // SAFETY: the loader has set it to a word of the first stack, before any other code ran.
    let (first, count) = unsafe { (__libc_stack_end.wrapping_add(1), *__libc_stack_end) };
    let is_intact = first.wrapping_add(count).wrapping_add(1).addr() == current().address();
    is_intact.then_some(Strings(first.cast_mut().cast()))
}

/// False for the loader's first allocations, which come before libc knows the environment.
pub fn is_ready() -> bool {
    current().address() != 0
}

struct SessionPath(UnsafeCell<[u8; 48]>);
// SAFETY: it is written once, by the thread that starts the session, before any other use.
unsafe impl Sync for SessionPath {}
static SESSION_PATH: SessionPath = SessionPath(UnsafeCell::new([0; 48]));

/// What follows the path in the session's variable: the calls that are forbidden, then the real
/// and the shown limits on address space, each after a separator. Nothing, if there are none.
pub struct InheritedState([u8; 5 * 17], usize);

impl InheritedState {
    /// What this process has to pass on.
    pub fn of_this_process() -> Self {
        let (forbidden, [real, shown]) = (
            seccomp::forbidden().0 as usize,
            address_limit::inherited_state(),
        );
        let numbers = [forbidden, real[0], real[1], shown[0], shown[1]];
        let count = if real == shown {
            usize::from(forbidden != 0)
        } else {
            numbers.len()
        };
        let byte = |at: usize| match at % 17 {
            0 => SEPARATOR,
            digit => b"0123456789abcdef"[numbers[at / 17] >> (64 - 4 * digit) & 15],
        };
        Self(core::array::from_fn(byte), count * 17)
    }

    /// The text.
    pub fn bytes(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

/// Whether a value of the session's variable names another recorder than ours.
pub fn is_foreign(session: &[u8]) -> bool {
    session.split(|&byte| byte == SEPARATOR).next() != Some(session_path().to_bytes())
}

/// Takes over the [`InheritedState`], and copies the shared memory's path out of the environment, which
/// the program may overwrite.
/// Must be called at most once.
pub fn adopt() -> Option<&'static CStr> {
    let mut fields = current().value(SESSION)?.split(|&byte| byte == SEPARATOR);
    let path = fields
        .next()
        .filter(|path| path.len() < size_of::<SessionPath>())?;
    let mut number = || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
    seccomp::forbid(Syscalls(number().unwrap_or(0)));
    let mut limit = || number().map_or(usize::MAX, |limit| limit as usize);
    address_limit::inherit([[limit(), limit()], [limit(), limit()]]);
    // SAFETY: this is the one write, and nothing reads before the session has started.
    let copy = unsafe { &mut *SESSION_PATH.0.get() };
    copy[..path.len()].copy_from_slice(path);
    Some(session_path())
}

/// `/proc/PID/fd/N`, where PID is the recorder.
pub fn session_path() -> &'static CStr {
    // SAFETY: the one write is over.
    CStr::from_bytes_until_nul(unsafe { &*SESSION_PATH.0.get() }).unwrap_or_default()
}

/// A value of `LD_PRELOAD` without the agent: `None` if the variable was not set before.
pub fn without_agent(preload: &[u8]) -> Option<&[u8]> {
    let agent = elf::links()
        .find(|link| link.is_agent())
        .map(|link| link.name().to_bytes());
    match agent.and_then(|agent| preload.strip_prefix(agent)) {
        Some([]) => None,
        Some([b':', rest @ ..]) => Some(rest),
        _ => Some(preload),
    }
}

/// Removes the agent's variables. `initial` is where the kernel put the environment.
pub fn hide(initial: *mut *const c_char) {
    let variables = current();
    if variables.value(SESSION).is_none() {
        return;
    }
    let (mut kept, mut count) = (0, 0);
    // SAFETY: no other thread runs yet. Entries are only moved within the array, and a string
    // is rewritten only within its own bytes, which the kernel or `setenv` made writable.
    unsafe {
        for entry in variables.iter() {
            count += 1;
            let text = entry.to_bytes();
            let mut start = entry.as_ptr().cast_mut();
            match text.strip_prefix(PRELOAD).map(without_agent) {
                None if text.starts_with(SESSION) => continue,
                None => {}
                Some(None) => continue,
                Some(Some(original)) => {
                    start = start.add(text.len() - original.len() - PRELOAD.len());
                    start.copy_from(PRELOAD.as_ptr().cast(), PRELOAD.len());
                }
            }
            *variables.0.add(kept) = start;
            kept += 1;
        }
        if variables.0 == initial && kept > 0 {
            // Some runtimes find the auxiliary vector after the array's first null pointer, and
            // the variables after `argv`. So the array keeps its end, and its start stays valid.
            variables.0.add(count - kept).copy_from(variables.0, kept);
            environ = variables.0.add(count - kept);
            (0..count - kept).for_each(|index| *variables.0.add(index) = *environ);
        } else {
            *variables.0.add(kept) = core::ptr::null();
        }
    }
}
