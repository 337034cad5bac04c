//! Finds the module that holds an address, without the loader's lock where glibc allows that.

use super::{Link, Loaded, each_loaded, unlocked};
use crate::next::Next;

/// From glibc 2.35. It takes no lock, unlike `dl_iterate_phdr`.
static FIND_OBJECT: Next = Next::new(c"_dl_find_object");

/// `struct dl_find_object`.
#[repr(C)]
struct Found {
    flags: u64,
    start: usize,
    end: usize,
    link: Option<&'static Link>,
    rest: [usize; 12],
}

/// Looks up what [`module_at`] needs, while that is safe.
pub fn prepare() {
    FIND_OBJECT.address();
}

/// The module whose code is at `address`, which this thread is running or will return to.
pub fn module_at(address: usize) -> Option<Loaded> {
    if cfg!(placed) {
        let known = unlocked::given().find(|module| module.code().contains(&address));
        if known.is_some() || FIND_OBJECT.known_address() == 0 {
            return known.or_else(|| unlocked::search(address));
        }
    }
    if FIND_OBJECT.known_address() != 0 {
        let mut found = Found {
            flags: 0,
            start: 0,
            end: 0,
            link: None,
            rest: [0; 12],
        };
        // SAFETY: `found` is at least as large as glibc's structure.
        if unsafe { FIND_OBJECT.call([address, (&raw mut found).expose_provenance()]) } as i32 != 0
        {
            return None;
        }
        // SAFETY: the module has a frame on this thread's stack, so it stays loaded.
        let module = found
            .link
            .and_then(|link| unsafe { Loaded::at(found.start, link.bias, link.name) });
        if module.is_some_and(|module| module.code().contains(&address)) {
            return module;
        }
    }
    let mut holder = None;
    each_loaded(|module| {
        holder = module.code().contains(&address).then_some(*module);
        holder.is_none()
    });
    holder
}
