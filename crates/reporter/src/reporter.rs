//! Reporters, and the safe points at which they run.

use crate::agent::{self, address_of};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Where reported bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// In memory that was mapped directly.
    NonHeap = 0,
    /// In blocks of the allocator.
    Heap = 1,
}

/// What a running reporter reports to.
#[derive(Debug)]
pub struct Sink(usize);

impl Sink {
    /// Says that `amount` bytes belong to `path`. Equal paths add up.
    pub fn report(&mut self, path: &str, kind: Kind, amount: usize, description: &str) {
        let (path_at, description_at) = (address_of(path), address_of(description));
        // SAFETY: the texts are given with their lengths.
        unsafe {
            agent::report(
                self.0,
                path_at,
                path.len(),
                kind as usize,
                amount,
                description_at,
                description.len(),
            )
        };
    }

    /// Says that a report that follows counts this heap block as `size` bytes, and returns `size`.
    /// Claims keep a block from counting for a scope as well, and show what no reporter counts.
    pub fn claim<T: ?Sized>(&mut self, block: *const T, size: usize) -> usize {
        // SAFETY: the block is never read.
        unsafe { agent::claim(self.0, block.addr(), size) };
        size
    }
}

type Callback = Box<dyn Fn(&mut Sink) + Send + Sync>;

/// A callback that runs at safe points until this is dropped.
///
/// It runs on a new thread while the one at the safe point waits, for two seconds at most. If it
/// hangs or panics, the recording names it and the program goes on.
#[must_use = "the reporter is removed when this is dropped"]
pub struct Reporter {
    handle: usize,
    /// The address of a leaked [`Callback`], or 0.
    callback: usize,
}

impl Reporter {
    /// Registers `report` under `name`. Without ptally it is dropped at once.
    pub fn add(name: &str, report: impl Fn(&mut Sink) + Send + Sync + 'static) -> Self {
        if !agent::is_present() {
            return Self {
                handle: 0,
                callback: 0,
            };
        }
        let callback = Box::into_raw(Box::new(Box::new(report) as Callback)).expose_provenance();
        let function = run as *const () as usize;
        // SAFETY: the text is given with its length, and `run` takes this context.
        let handle = unsafe { agent::add(address_of(name), name.len(), function, callback, 1) };
        Self { handle, callback }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        // SAFETY: once the agent has let go, nothing else has the box. One that hangs keeps it.
        unsafe {
            if agent::remove(self.handle) != 0 {
                drop(Box::from_raw(self.callback as *mut Callback));
            }
        }
    }
}

extern "C" fn run(sink: usize, callback: &Callback) {
    const FAILED: usize = usize::MAX;
    if catch_unwind(AssertUnwindSafe(|| callback(&mut Sink(sink)))).is_err() {
        // SAFETY: no text is passed.
        unsafe { agent::report(sink, 0, 0, FAILED, 0, 0, 0) };
    }
}

/// Runs the reporters if ptally wants reports now. Cheap enough for every turn of an event loop.
/// Hold no lock that a reporter takes.
#[inline]
pub fn safe_point() {
    // SAFETY: no memory is passed.
    unsafe { agent::safe_point(0) };
}

/// Runs the reporters, and waits while ptally takes a ledger.
pub fn report_now() {
    // SAFETY: no memory is passed.
    unsafe { agent::safe_point(1) };
}
