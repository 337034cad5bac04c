//! Owners, their scopes and their named ranges.

use crate::agent::{self, address_of};
use std::marker::PhantomData;

/// An owner of memory. Equal paths give equal owners. The default is nobody.
#[derive(Clone, Copy, Debug, Default)]
pub struct Owner(usize);

impl Owner {
    /// Enter this while an allocator fetches its own memory. What it allocates is then not
    /// counted beside the blocks cut from it, and what it maps goes to no caller's scope.
    pub const ALLOCATOR_ITSELF: Self = Self(1);

    /// The owner with a path such as `js/realm(a.example)/self-hosted`; write `\` for a slash
    /// within a name. Keep the result: this call sends the path to ptally, and entering does not.
    pub fn named(path: &str) -> Self {
        // SAFETY: the text is given with its length.
        Self(unsafe { agent::owner(address_of(path), path.len()) })
    }

    /// The same owner, for scopes that take heap blocks and leave mappings to a reporter.
    #[must_use]
    pub fn heap_only(self) -> Self {
        const HEAP_ONLY: usize = 1 << (usize::BITS - 2);
        Self(self.0 | HEAP_ONLY)
    }

    /// What this thread allocates or maps until the scope is dropped belongs to this owner, until
    /// any thread frees it. Scopes nest, and the innermost counts.
    #[inline]
    pub fn enter(self) -> Scope {
        // SAFETY: no memory is passed.
        let outer = unsafe { agent::enter(self.0) };
        Scope {
            outer,
            on_this_thread: PhantomData,
        }
    }

    /// Calls `work` inside a scope of this owner.
    #[inline]
    pub fn scope<T>(self, work: impl FnOnce() -> T) -> T {
        let _scope = self.enter();
        work()
    }

    /// Gives a part of a mapping or block to this owner, in place of any earlier named range
    /// there. Code in it is called `name` in heap stacks, unless that is empty.
    pub fn name_range(self, start: *const u8, size: usize, name: &str) {
        // SAFETY: the text is given with its length, and the range is never read.
        unsafe { agent::range(self.0, start.addr(), size, address_of(name), name.len()) };
    }
}

/// Ends the named ranges there. Unmapping does so too; freeing does not.
pub fn forget_range(start: *const u8, size: usize) {
    Owner::default().name_range(start, size, "");
}

/// Puts the thread's earlier owner back when it is dropped. Do not hold it across an `await`.
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct Scope {
    outer: usize,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Scope {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: no memory is passed.
        unsafe { agent::enter(self.outer) };
    }
}
