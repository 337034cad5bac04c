//! The source frames of managed runtimes, which go into the stacks among the native frames.
//!
//! A process without a runtime never gets here. In one with a runtime, each thread has a
//! [`Merger`]. A runtime's module finds the frames and names them on the spot, since the recorder
//! may read the stack when the code, or the whole process, is gone.

pub mod copier;
mod found;
mod memory;
mod merger;
pub mod python;
mod v8;

pub use memory::{note_unmapping, unmappings};
pub use merger::Merger;

use crate::elf::{self, Link, Loaded};
use crate::session::Session;
use crate::{generation, own_stack};
use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A module that exports one of these holds a runtime.
const MARKS: [&CStr; 2] = [
    ptally_frames::python::Python::MARK,
    ptally_frames::v8::MAJOR_VERSION,
];

/// Such a module is being loaded.
static IS_EXPECTED: AtomicBool = AtomicBool::new(false);

/// Whether the frames of any runtime are read.
pub fn any() -> bool {
    python::is_present() || v8::is_present()
}

/// Finds the runtimes among the loaded modules. No other thread may be loading or unloading one.
pub fn look(session: Session) {
    let had_any = any();
    let is_settled = python::look(session);
    v8::look(session);
    IS_EXPECTED.store(!is_settled, Relaxed);
    if any() != had_any {
        generation::advance();
    }
}

/// Is shown each new module under the loader's lock, when it may not be relocated yet.
pub fn notice(module: &Loaded) {
    let is_marked = |link: &Link| MARKS.iter().any(|mark| link.symbol(mark).is_some());
    if elf::links().any(|link| link.is(module) && is_marked(link)) {
        IS_EXPECTED.store(true, Relaxed);
    }
}

/// Takes up a runtime that `dlopen` has just loaded.
pub fn after_loading(session: Session) {
    if IS_EXPECTED.load(Relaxed) {
        look_under_lock(session);
    }
}

/// Runs `unload`, which may take a runtime away. Meanwhile no thread starts to read one.
pub fn while_unloading<T>(session: Option<Session>, unload: impl FnOnce() -> T) -> T {
    let Some(session) = session.filter(|_| python::may_be_unloaded()) else {
        return unload();
    };
    python::suspend(1);
    let result = unload();
    look_under_lock(session);
    python::suspend(-1);
    result
}

#[cold]
fn look_under_lock(session: Session) {
    own_stack::run(|| {
        elf::each_loaded(|_| {
            look(session);
            false
        })
    });
}
