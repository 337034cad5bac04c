//! The modules as a placed agent finds them, with no help from the loader and without its lock.

use super::{Link, Loaded, Rendezvous};
use crate::placed::orders;
use crate::sys;
use core::ffi::c_int;
use core::{iter, ptr};

/// `r_debug`, as far as the state of its list.
#[repr(C)]
struct Progress {
    rendezvous: Rendezvous,
    breakpoint: usize,
    state: c_int,
}

/// The start of the loader's list, and how many modules from there are never unloaded.
pub fn lasting_links() -> (Option<&'static Link>, usize) {
    // SAFETY: ptally has found the loader's structure there, or else it is null.
    let rendezvous = unsafe { (orders().rendezvous as *const Rendezvous).as_ref() };
    let first = rendezvous.and_then(|rendezvous| rendezvous.first);
    (first, orders().lasting_modules as usize)
}

/// The executable and the agent, which ptally has told of.
pub fn given() -> impl Iterator<Item = Loaded> {
    let orders = orders();
    let modules = [
        (orders.executable, orders.executable_bias, ptr::null()),
        (orders.image, orders.image, c"/memfd:ptally-agent".as_ptr()),
    ];
    // SAFETY: both stay mapped.
    let at = |(start, bias, name)| unsafe { Loaded::at(start as usize, bias as usize, name) };
    modules.into_iter().filter_map(at)
}

/// The modules that are never unloaded, the executable first.
pub fn lasting() -> impl Iterator<Item = Loaded> {
    let libraries = super::links().skip(1);
    given().chain(libraries.filter_map(library))
}

/// A library that stays loaded meanwhile. Its header is at its bias, unless it was prelinked.
fn library(link: &Link) -> Option<Loaded> {
    let bias = link.bias;
    (sys::probe_address(bias) == Some(true)).then_some(())?;
    // SAFETY: the page is readable.
    unsafe { Loaded::at(bias, bias, link.name) }
}

/// The index that ptally made for `module`, if that is the executable.
pub fn given_unwind_index(module: &Loaded) -> Option<&'static [u8]> {
    let [address, bytes] = orders().unwind_index;
    // SAFETY: ptally has had it mapped there for good.
    (module.name.is_null() && address != 0)
        .then(|| unsafe { core::slice::from_raw_parts(address as *const u8, bytes as usize) })
}

/// The library with code at `address`, which this thread will return to, where the C library has no
/// `_dl_find_object`.
///
/// A library's code lies between its start and its dynamic section, so no other library's memory is
/// read, but for the loader's own: the kernel leaves a hole between its segments, in which a library
/// may lie. glibc may free an entry of the list meanwhile, so the walk ends when it says that it is
/// doing that, and each entry is probed first.
pub fn search(address: usize) -> Option<Loaded> {
    const DELETING: c_int = 2;
    const MOST_MODULES: usize = 1 << 14;
    let progress = orders().rendezvous as *const Progress;
    let (first, lasting) = lasting_links();
    let read = |index: usize, link: &'static Link| {
        // SAFETY: there is a list, so `progress` is not null, and the entry is found readable.
        unsafe {
            let is_there = index < lasting
                || sys::probe_address(ptr::from_ref(link).addr()) == Some(true)
                    && (&raw const (*progress).state).read_volatile() != DELETING;
            is_there.then(|| (index, ptr::read_volatile(link)))
        }
    };
    let mut links = iter::successors(read(0, first?), |(index, link)| read(index + 1, link.next?))
        .take(MOST_MODULES)
        .skip(1);
    links.find_map(|(_, link)| {
        (link.bias..link.dynamic.addr())
            .contains(&address)
            .then_some(())?;
        library(&link).filter(|module| module.code().contains(&address))
    })
}
