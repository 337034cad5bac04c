//! What a thread knows of the stacks that it runs on.

use crate::tls;
use core::cell::Cell;

/// The part of a thread's stack that guard pages may take.
const GUARD_BYTES: usize = 8 << 10;

/// All zeroes is nothing.
pub struct Stacks {
    /// The stack that the thread was born with.
    pub low: Cell<usize>,
    high: Cell<usize>,
    /// The end of the stack that the agent has mapped for the thread, or 0.
    pub own_top: Cell<usize>,
    /// The thread will get no such stack, and takes turns with a shared one.
    pub is_guest: Cell<bool>,
    /// The thread is on a stack of the agent's.
    pub switched: Cell<bool>,
}

impl Stacks {
    #[inline(always)]
    pub fn get() -> &'static Self {
        // SAFETY: the area is this type's, which is made of cells of numbers and flags.
        unsafe { tls::area::<Self, { tls::STACKS }>() }
    }

    /// Notes that the thread's stack has `bytes` below `high`.
    pub fn set_native(&self, high: usize, bytes: usize) {
        self.low.set(high.saturating_sub(bytes) + GUARD_BYTES);
        self.high.set(high);
    }

    pub fn is_native(&self, address: usize) -> bool {
        (self.low.get()..self.high.get()).contains(&address)
    }

    /// The end of the stack that the thread was born with, if that is known to hold `address`.
    pub fn native_end(&self, address: usize) -> Option<usize> {
        self.is_native(address).then(|| self.high.get())
    }

    pub fn is_switched(&self) -> bool {
        self.switched.get()
    }
}
