//! Leads to the hooks those who go to libc or the allocator for a function, and so pass the agent
//! by: plug-ins opened with `RTLD_DEEPBIND`, and callers of `dlsym` with a library's handle.
//!
//! The loader is given copies of those modules' symbol tables, in which each function is replaced
//! by the hook that forwards to that very function. So nobody reaches another allocator than
//! before, the hooks are in place before a plug-in's constructors run, and no system call is needed.

use super::malloc::GLIBC_PREFIX;
use crate::elf::{self, Link, Symbol};
use crate::next;
use core::ffi::CStr;
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Relaxed, Ordering::Release};
use core::{iter, ptr};

/// Besides glibc, the modules that define these are rebound. The last two were once not in libc.
const MARKS: [&CStr; 4] = [c"malloc", c"mi_malloc", c"dlopen", c"pthread_create"];

/// All zeroes at first. Only the part that is used becomes resident.
struct Room {
    entries: [[usize; 2]; MARKS.len() + 1],
    /// glibc has about 3,000 symbols, and an allocator some hundreds.
    symbols: [Symbol; 5400],
}

/// Rebinds, unless that has been done. Nobody has a handle before the first `dlopen`.
pub fn ensure() {
    #[unsafe(link_section = ".bss.large")]
    static mut ROOM: MaybeUninit<Room> = MaybeUninit::zeroed();
    static BEGUN: AtomicBool = AtomicBool::new(false);
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Acquire) {
        // The loader's lock holds back other threads' plug-ins until it is done.
        elf::each_loaded(|_| {
            if !BEGUN.swap(true, Relaxed) {
                // SAFETY: all zeroes is a valid room, and this is reached only once.
                rebind_all(unsafe { &mut *(&raw mut ROOM).cast() });
            }
            false
        });
        DONE.store(true, Release);
    }
}

fn rebind_all(room: &'static mut Room) -> Option<()> {
    let agent = elf::first_links().find(|link| link.is_agent())?;
    let glibc = elf::first_links().find(|link| link.is_glibc())?;
    let marked = MARKS.map(|name| next::lasting(name).map(|(link, _)| link));
    let is_marked = |link: &&Link| marked.iter().flatten().any(|&it| ptr::eq(it, *link));
    let others = elf::first_links().filter(|link| is_marked(link) && !ptr::eq(*link, glibc));
    let mut unused = &mut room.symbols[..];
    for (link, entry) in iter::once(glibc).chain(others).zip(&mut room.entries) {
        let Some(symbols) = link.symbols().filter(|all| all.len() <= unused.len()) else {
            continue;
        };
        let copy;
        (copy, unused) = unused.split_at_mut(symbols.len());
        copy.copy_from_slice(symbols);
        let is_next = |name| next::lasting(name).is_some_and(|(next, _)| ptr::eq(next, link));
        for (name, hook) in agent.functions() {
            match without_prefix(name) {
                Some(name) if ptr::eq(link, glibc) && !is_next(name) => {
                    link.redefine(copy, name, hook)
                }
                None if link.symbol(name).is_some() && is_next(name) => {
                    link.redefine(copy, name, hook)
                }
                _ => {}
            }
        }
        link.replace_symbols(copy, entry);
    }
    Some(())
}

/// For a hook that leads to glibc behind another allocator, the name of glibc's function.
fn without_prefix(name: &CStr) -> Option<&CStr> {
    let rest = name.to_bytes_with_nul().strip_prefix(GLIBC_PREFIX)?;
    CStr::from_bytes_with_nul(rest).ok()
}
