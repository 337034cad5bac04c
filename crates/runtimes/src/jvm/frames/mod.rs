//! Java frames: interpreted, compiled and inlined methods with their lines.
//!
//! A walk takes from the thread only its registers and its stack, so it can be made later. All else
//! is read from the process, where it stays as long as the code does, and is remembered by address.

mod blobs;
mod bytes;
mod instructions;
mod layout;
mod methods;
mod names;
mod route;
mod scopes;
mod walk;

use super::structs::Vm;
use crate::frames::{FrameReader, MachineFrame, Named, Runtime, Step, Thread, Unreadable};
use layout::Layout;
use ptally_process::Process;
use rustc_hash::FxHashMap;
use std::sync::Arc;

pub(crate) const RUNTIME: Runtime = Runtime {
    libraries: &[super::LIBRARY],
    symbol: "gHotSpotVMStructs",
    open,
};

/// Code that ran just now is not collected, replaced and run again within this many nanoseconds.
const GRACE: u64 = 10_000_000;
/// Beyond about this many bytes, what is remembered of compiled methods is dropped.
const MOST_BYTES: usize = 32 << 20;

/// Whether what the process held at the time `checked` can be believed for this stack.
fn is_fresh(checked: u64, thread: &Thread) -> bool {
    thread.time <= checked.saturating_add(GRACE)
}

struct Reader {
    layout: Layout,
    blobs: blobs::Blobs,
    methods: methods::Methods,
    /// By compilation.
    scopes: FxHashMap<u64, scopes::Scopes>,
    /// By compilation or else the start of the stub, and address.
    routes: FxHashMap<(u64, u64), route::Route>,
    remembered_bytes: usize,
    /// The names of the stub through which C++ calls Java, and of a virtual thread's outer frames.
    call_stub: Arc<str>,
    frozen: Arc<str>,
}

fn open(process: &Process) -> Result<Box<dyn FrameReader>, Unreadable> {
    let module = process.module(super::LIBRARY).ok_or(Unreadable::NotYet)?;
    let tables = || Vm::read(process, module).ok_or(Unreadable::NotYet);
    let vm = tables()?;
    // The loader may have been filling the tables in. They are whole once the JVM has a heap.
    let layout = Layout::read(&vm).or_else(|_| {
        (vm.static_pointer("Universe", "_collectedHeap")).ok_or(Unreadable::NotYet)?;
        process.refresh();
        Layout::read(&tables()?)
    })?;
    Ok(Box::new(Reader {
        layout,
        blobs: Default::default(),
        methods: Default::default(),
        scopes: FxHashMap::default(),
        routes: FxHashMap::default(),
        remembered_bytes: 0,
        call_stub: "[call stub]".into(),
        frozen: "[frames in the Java heap]".into(),
    }))
}

impl FrameReader for Reader {
    fn step(
        &mut self,
        frame: &MachineFrame,
        registers: &[u64],
        thread: &mut Thread,
        names: &mut Vec<Named>,
    ) -> Step {
        self.blobs.look(&self.layout.cache, thread);
        if !self.blobs.holds(frame.pc) {
            return Step::Native;
        }
        if self.remembered_bytes > MOST_BYTES {
            (self.scopes, self.routes, self.remembered_bytes) = Default::default();
        }
        let walk = walk::Walk {
            reader: self,
            frame,
            registers,
            thread,
            names,
        };
        walk.step().unwrap_or_else(|end| end)
    }
}
