//! What differs between processors. The two files offer the same names.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

/// Defines the exported function `$name`, which is [`pass_caller`] to `$inner`.
///
/// With a `$shortcut`, that is asked first. If it gives an address for the arguments, the call goes
/// there. Both ways are tail calls in the optimised image; a frame left there would only be one
/// more of the agent's own, which stacks leave out.
macro_rules! entry {
    ($name:literal, $inner:path) => {
        const _: () = {
            #[unsafe(naked)]
            #[cfg_attr(image, unsafe(export_name = $name))]
            extern "C" fn entry() {
                crate::arch::pass_caller!($inner)
            }
            let _ = entry;
        };
    };
    ($name:literal, $inner:path, $shortcut:path) => {
        const _: () = {
            type Hook = unsafe extern "C" fn(usize, usize, usize) -> usize;

            #[unsafe(naked)]
            unsafe extern "C" fn with_caller(a: usize, b: usize, c: usize) -> usize {
                crate::arch::pass_caller!($inner)
            }

            #[cfg_attr(image, unsafe(export_name = $name))]
            unsafe extern "C" fn entry(a: usize, b: usize, c: usize) -> usize {
                // SAFETY: the program's own arguments go to the function it meant to call.
                unsafe {
                    match $shortcut(a, b, c) {
                        Some(address) => core::mem::transmute::<usize, Hook>(address)(a, b, c),
                        None => with_caller(a, b, c),
                    }
                }
            }
            let _ = entry;
        };
    };
}
pub(crate) use entry;

/// Defines the exported function `$name`, which hands a [`Call`] to `$inner` and follows the
/// [`Outcome`]. It serves variadic functions, and those that must see their real caller.
macro_rules! spilling_entry {
    ($name:expr, $inner:path) => {
        const _: () = {
            #[unsafe(naked)]
            #[cfg_attr(image, unsafe(export_name = $name))]
            extern "C" fn entry() {
                crate::arch::spill_and_call!($inner)
            }
            let _ = entry;
        };
    };
}
pub(crate) use spilling_entry;

/// The registers that unwinding starts from and recovers for each frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers {
    /// A return address: the instruction after the frame's call.
    pub pc: usize,
    /// The stack pointer as it is when that call returns.
    pub sp: usize,
    /// The frame pointer register, whether or not the code uses it as one.
    pub fp: usize,
}

impl Registers {
    /// With the return address as the instruction pointer will hold it.
    #[inline(always)]
    pub fn plain(self) -> Self {
        Self {
            pc: plain_address(self.pc),
            ..self
        }
    }
}

/// What a [`spilling_entry`] does next: jump to `target` with the caller's arguments if it is
/// not 0, or else return `value`.
#[repr(C)]
pub struct Outcome {
    pub value: usize,
    pub target: usize,
}

impl Outcome {
    pub fn value(value: usize) -> Self {
        Self { value, target: 0 }
    }

    pub fn jump(target: usize) -> Self {
        Self { value: 0, target }
    }
}

pub const CURRENT_DIRECTORY: usize = -100_isize as usize;

impl Call {
    /// The caller's registers.
    pub fn caller(&self) -> Registers {
        let sp = core::ptr::from_ref(self).expose_provenance() + size_of::<Self>();
        Registers {
            pc: self.pc,
            sp,
            fp: self.fp,
        }
    }

    /// # Safety
    /// The caller must have passed more than `index` integer or pointer arguments.
    pub unsafe fn argument(&self, index: usize) -> usize {
        match index.checked_sub(self.arguments.len()) {
            None => self.arguments[index],
            // SAFETY: further arguments lie in order from the caller's stack pointer.
            Some(on_stack) => unsafe { *(self.caller().sp as *const usize).add(on_stack) },
        }
    }
}
