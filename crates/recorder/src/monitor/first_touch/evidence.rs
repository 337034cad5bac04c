//! What a process's files tell of its heap.

use crate::model::Model;
use crate::modules::ModuleId;

use ptally_binary::Module;
use ptally_runtimes::frames::{RUNTIMES, Runtime};
use ptally_runtimes::python;
use ptally_store::Upid;
use std::fs::File;
use std::path::Path;

/// What starts the messages of jemalloc, mimalloc and tcmalloc, which stripping leaves in.
const MESSAGES: [&str; 3] = ["<jemalloc>: ", "mimalloc: ", "tcmalloc: "];

/// Whether `module` has an allocator built in that is not the process's `malloc`.
pub(super) fn has_own_allocator(module: ModuleId, model: &Model) -> bool {
    const MOST_BYTES: u64 = 64 << 20;
    let Some(object) = &model.modules.get(module).object else {
        return false;
    };
    let file = object.file();
    let Some(constants) = file.section(".rodata") else {
        return false;
    };
    !has_collector(object)
        && !object.exports("malloc")
        && file.has_text(constants, MOST_BYTES, &MESSAGES)
}

/// A collector moves objects or reuses their pages, so the first touch says nothing of them.
fn collected_runtimes() -> impl Iterator<Item = &'static Runtime> {
    (RUNTIMES.iter()).filter(|runtime| runtime.symbol != python::RUNTIME.symbol)
}

fn has_collector(module: &Module) -> bool {
    module.is_go() || collected_runtimes().any(|runtime| module.exports(runtime.symbol))
}

/// Whether the image runs Go, Java or JavaScript.
pub(super) fn has_collected_heap(upid: Upid, executable: &Path, model: &Model) -> bool {
    // Libraries go by their names, since reading all their symbols would keep events waiting.
    let is_library = |id| {
        let name = model.modules.get(id).path.file_name().unwrap_or_default();
        let mut libraries = collected_runtimes().flat_map(|runtime| runtime.libraries);
        libraries.any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
    };
    model.processes.get(upid).space.modules().any(is_library)
        || File::open(executable)
            .is_ok_and(|file| Module::open(file, executable).is_ok_and(|it| has_collector(&it)))
}
