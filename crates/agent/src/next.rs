//! The definitions that the agent's hooks hide, and to which they forward.

use crate::elf::{self, Link};
use core::ffi::CStr;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A function defined after the agent in the loader's search order, looked up on first use.
pub struct Next {
    name: &'static CStr,
    address: AtomicUsize,
}

/// The type under which forwarded functions are called. None takes more than six integers or
/// pointers, and both processors' conventions let a callee ignore the surplus.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

impl Next {
    pub const fn new(name: &'static CStr) -> Self {
        Self {
            name,
            address: AtomicUsize::new(0),
        }
    }

    /// As [`Next::new`], from text that ends with a NUL.
    pub const fn named(name: &'static str) -> Self {
        match CStr::from_bytes_with_nul(name.as_bytes()) {
            Ok(name) => Self::new(name),
            Err(_) => panic!("the name needs exactly one NUL, at its end"),
        }
    }

    pub fn name(&self) -> &'static CStr {
        self.name
    }

    /// The defining module and the address there.
    pub fn find(&self) -> Option<(&'static Link, usize)> {
        after_agent(elf::links())
            .filter_map(|link| Some((link, link.symbol(self.name)?)))
            .next()
    }

    /// The function's address, or 0 if no module defines it.
    #[inline(always)]
    pub fn address(&self) -> usize {
        match self.address.load(Relaxed) {
            0 => self.resolve(),
            address => address,
        }
    }

    /// The function's address if it has been looked up, or else 0.
    #[inline(always)]
    pub fn known_address(&self) -> usize {
        self.address.load(Relaxed)
    }

    #[cold]
    fn resolve(&self) -> usize {
        let address = self.find().map_or(0, |(_, address)| address);
        self.address.store(address, Relaxed);
        address
    }

    /// # Safety
    /// The function must exist, and the arguments must be valid for it.
    #[inline(always)]
    pub unsafe fn call<const N: usize>(&self, arguments: [usize; N]) -> usize {
        // SAFETY: as the caller promises.
        unsafe { call(self.address(), arguments) }
    }
}

/// The first definition of `name` after the agent, among the modules that are never unloaded.
pub fn lasting(name: &CStr) -> Option<(&'static Link, usize)> {
    after_agent(elf::first_links()).find_map(|link| Some((link, link.symbol(name)?)))
}

/// The loader does not know of a placed agent, which so comes before all.
fn after_agent(links: impl Iterator<Item = &'static Link>) -> impl Iterator<Item = &'static Link> {
    let from_agent = links.skip_while(|link| !cfg!(placed) && !link.is_agent());
    from_agent.skip(usize::from(!cfg!(placed)))
}

/// Calls the C function at `address`.
///
/// A C++ exception or a thread's cancellation may unwind out of it. That passes through the
/// agent's frames, which have unwind tables and hold nothing to drop.
///
/// # Safety
/// `address` must be a function for which the arguments are valid.
#[inline(always)]
pub unsafe fn call<const N: usize>(address: usize, arguments: [usize; N]) -> usize {
    let at = |i: usize| if i < N { arguments[i] } else { 0 };
    // SAFETY: as the caller promises.
    unsafe {
        core::mem::transmute::<usize, Function>(address)(at(0), at(1), at(2), at(3), at(4), at(5))
    }
}
