//! Defines the less usual allocation hooks, by what each does to blocks.
//!
//! Unlike [`super::shortcut`]'s, these share one body and take any number of arguments. Their
//! function may be missing, or belong to another allocator than `malloc` does.

use super::{allocators, blocks};
use crate::arch::{Call, Outcome};
use crate::elf;
use crate::next::{self, Next};
use crate::thread::Local;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What a call does. Unless said otherwise, it returns the block, or 0 if it failed.
pub enum Effect {
    /// A new block of this size.
    Allocate(usize),
    /// The same, stored at the first address. It returns an error number.
    AllocateInto(usize, usize),
    /// A new block that a string fills.
    Duplicate,
    /// Moves this block to one of this size.
    Reallocate(usize, usize),
    /// The same for the block stored at the first address. It returns an error number.
    ReallocateAt(usize, usize),
    /// As `Reallocate`, but the old block is freed even if it fails.
    Replace(usize, usize),
    /// Resizes this block in place. The function finds its size, if any, from the call and result.
    Resize(usize, fn(&Call, usize) -> Option<usize>),
    /// Frees this block.
    Release(usize),
}

/// The function behind a hook.
pub struct Target {
    next: Next,
    /// It is glibc's, even if another module hides that one.
    in_glibc: bool,
    /// 0 until known, then [`ABSENT`] or the address.
    address: AtomicUsize,
}

const ABSENT: usize = 1;

/// The `free` that the program's calls reach, which is the executable's if it has one.
fn programs_free() -> usize {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    if ADDRESS.load(Relaxed) == 0 {
        let first = elf::first_links().find_map(|link| link.symbol(c"free"));
        ADDRESS.store(first.unwrap_or(0), Relaxed);
    }
    ADDRESS.load(Relaxed)
}

impl Target {
    pub const fn named(name: &'static str, in_glibc: bool) -> Self {
        Self {
            next: Next::named(name),
            in_glibc,
            address: AtomicUsize::new(0),
        }
    }

    fn address(&self) -> Option<usize> {
        if self.address.load(Relaxed) == 0 {
            let name = self.next.name();
            let found = if self.in_glibc {
                let glibc = elf::first_links().find(|link| link.is_glibc());
                glibc.and_then(|link| link.symbol(name))
            } else {
                next::lasting(name).map(|(_, address)| address)
            };
            self.address.store(found.unwrap_or(ABSENT), Relaxed);
        }
        Some(self.address.load(Relaxed)).filter(|&address| address != ABSENT)
    }

    /// Makes the call, and records its `effect`.
    ///
    /// # Safety
    /// `call` must be the program's call of this function, and `effect` what that does.
    #[inline(never)]
    pub unsafe fn perform(&self, call: &Call, effect: Effect) -> Outcome {
        let Some(address) = self.address() else {
            return Outcome::jump(match effect {
                // Every way to free takes the block first, and glibc's own end in `free`.
                Effect::Release(_) => programs_free(),
                // A plug-in has brought the function, and may take it away again.
                _ => self.next.find().map_or(0, |(_, address)| address),
            });
        };
        let (local, caller) = (Local::get(), call.caller());
        if !matches!(effect, Effect::Release(_)) {
            if blocks::is_nested(local, caller.pc) {
                return Outcome::jump(address);
            }
            allocators::expect_blocks_from(address);
        }
        // SAFETY: the program's own arguments go to the function it meant to call.
        let real =
            || unsafe { next::call::<6>(address, core::array::from_fn(|i| call.arguments[i])) };
        // SAFETY: the program passed that address for a block's to be kept at.
        let stored_at =
            |place: usize| unsafe { (place as *const usize).as_ref().map_or(0, |it| *it) };
        let mut error = 0;
        let mut real_into = |place| {
            error = real() as u32;
            if error == 0 { stored_at(place) } else { 0 }
        };
        Outcome::value(match effect {
            Effect::Allocate(size) => blocks::allocate(size, caller, real),
            Effect::AllocateInto(place, size) => {
                blocks::allocate(size, caller, || real_into(place));
                error as usize
            }
            // SAFETY: such a function returns a string.
            Effect::Duplicate => unsafe { blocks::duplicate(caller, real) },
            Effect::Reallocate(block, size) => blocks::reallocate(block, size, caller, real),
            Effect::ReallocateAt(place, size) => {
                blocks::reallocate(stored_at(place), size, caller, || real_into(place));
                error as usize
            }
            Effect::Replace(block, size) => {
                blocks::release(block, || 0);
                blocks::allocate(size, caller, real)
            }
            Effect::Resize(block, new_size) => {
                // The address stays the program's, so this can be told afterwards.
                let result = local.call_allocator(real);
                if let Some(size) = new_size(call, result) {
                    blocks::reallocate(block, size, caller, || block);
                }
                result
            }
            Effect::Release(block) => {
                blocks::release(block, || 0);
                return Outcome::jump(address);
            }
        })
    }
}

/// Defines a hook for each `"name"(arguments) => effect`. With `in_glibc`, the hook is exported
/// under that prefix and the name, and leads to glibc's function.
macro_rules! effect_hooks {
    ($($name:literal $arguments:tt => $effect:expr;)*) => {
        $(effect_hooks!(@one $name, $name, false, $arguments, $effect);)*
    };
    (in_glibc $prefix:literal: $($name:literal $arguments:tt => $effect:expr;)*) => {
        $(effect_hooks!(@one concat!($prefix, $name), $name, true, $arguments, $effect);)*
    };
    (@one $exported:expr, $name:literal, $in_glibc:literal, ($($argument:pat),*), $effect:expr) => {
        const _: () = {
            extern "C" fn hook(call: &crate::arch::Call) -> crate::arch::Outcome {
                use super::effects::{Effect::*, Target};
                static TARGET: Target = Target::named(concat!($name, "\0"), $in_glibc);
                let [$($argument,)* ..] = call.arguments;
                // SAFETY: this is the hook for that function.
                unsafe { TARGET.perform(call, $effect) }
            }
            crate::arch::spilling_entry!($exported, hook);
        };
    };
}
pub(super) use effect_hooks;
