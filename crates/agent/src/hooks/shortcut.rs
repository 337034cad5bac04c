//! Defines allocation hooks, each with a shortcut for the calls that are not sampled.
//!
//! The shortcut is a handful of instructions and a jump to the allocator, with no frame of its
//! own. Everything else goes the full way, through [`super::blocks`].

use super::CALLS_NO_HOOK;
use crate::next::Next;
use crate::sampled;
use crate::session::{self, Mode};
use crate::thread::Local;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The address to jump to, or 0 while calls must go the full way.
pub struct Shortcut(AtomicUsize);

impl Shortcut {
    pub const fn closed() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// Opens the shortcut if that is safe. Some allocators call one hook from within another,
    /// which only the full way keeps from being `counted` twice.
    #[inline(always)]
    pub fn consider(&self, next: &Next, counted: bool) {
        if matches!(session::mode(), Mode::Sampled | Mode::Off)
            && self.0.load(Relaxed) == 0
            && (!counted || CALLS_NO_HOOK.load(Relaxed))
        {
            self.0.store(next.address(), Relaxed);
        }
    }

    /// Where to jump, if neither `old` is a sample nor `size` new bytes hold the next one.
    #[inline(always)]
    pub fn take(&self, old: Option<usize>, size: Option<usize>) -> Option<usize> {
        let address = self.0.load(Relaxed);
        if address == 0 || old.is_some_and(sampled::may_contain) {
            return None;
        }
        if let Some(size) = size {
            let gap = &Local::get().gap;
            if size >= gap.get() {
                return None;
            }
            gap.set(gap.get() - size);
        }
        Some(address)
    }
}

/// Defines a hook for each `"name"(a, b, c) => action`, where the action is one of
/// `allocate(size)`, `allocate_into(place, size)`, `reallocate(block, size)` and `release(block)`.
macro_rules! block_hooks {
    ($($name:literal $arguments:tt => $action:ident $operands:tt;)*) => {$(
        const _: () = {
            use super::shortcut::{Shortcut, block_hooks};
            static NEXT: crate::next::Next = crate::next::Next::named(concat!($name, "\0"));
            static SHORTCUT: Shortcut = Shortcut::closed();

            /// The block that the call frees, and the size that it allocates.
            #[inline(always)]
            fn effects($arguments: (usize, usize, usize)) -> (Option<usize>, Option<usize>) {
                block_hooks!(@effects $action $operands)
            }

            #[inline(always)]
            fn shortcut(a: usize, b: usize, c: usize) -> Option<usize> {
                let (old, size) = effects((a, b, c));
                SHORTCUT.take(old, size)
            }

            unsafe extern "C" fn full_way(a: usize, b: usize, c: usize, pc: usize, sp: usize, fp: usize) -> usize {
                SHORTCUT.consider(&NEXT, effects((a, b, c)).1.is_some());
                let caller = crate::arch::Registers { pc, sp, fp };
                // SAFETY: the program's own arguments go to the function it meant to call.
                let real = move || unsafe { NEXT.call([a, b, c]) };
                let $arguments = (a, b, c);
                block_hooks!(@$action $operands caller real)
            }
            crate::arch::entry!($name, full_way, shortcut);
        };
    )*};
    (@effects allocate($size:expr)) => { (None, Some($size)) };
    (@effects allocate_into($place:expr, $size:expr)) => {{ let _ = $place; (None, Some($size)) }};
    (@effects reallocate($block:expr, $size:expr)) => { (Some($block), Some($size)) };
    (@effects release($block:expr)) => { (Some($block), None) };
    (@allocate($size:expr) $caller:ident $real:ident) => {
        super::blocks::allocate($size, $caller, $real)
    };
    (@allocate_into($place:expr, $size:expr) $caller:ident $real:ident) => {{
        let mut error = 0;
        super::blocks::allocate($size, $caller, || {
            error = $real() as u32;
            // SAFETY: on success the allocator has stored the block's address there.
            if error == 0 { unsafe { *($place as *const usize) } } else { 0 }
        });
        error as usize
    }};
    (@reallocate($block:expr, $size:expr) $caller:ident $real:ident) => {
        super::blocks::reallocate($block, $size, $caller, $real)
    };
    (@release($block:expr) $caller:ident $real:ident) => {{
        let _ = $caller;
        super::blocks::release($block, $real)
    }};
}
pub(super) use block_hooks;
