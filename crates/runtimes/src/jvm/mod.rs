//! HotSpot, through the tables that it exports for debuggers. They need no start-up flag.
//!
//! What the JVM takes from malloc (compiler arenas, symbols, direct buffers) names no owner, and
//! stays in the `heap` rows. Its threads are in `stacks`.

mod advice;
mod code_cache;
mod collector;
pub(crate) mod frames;
mod gc_tables;
mod heap;
mod metaspace;
mod structs;

use crate::Sink;
use ptally_process::Process;
use structs::Vm;

const LIBRARY: &str = "libjvm.so";

pub(crate) fn claim(process: &Process, sink: &mut dyn Sink) {
    let Some(module) = process.module(LIBRARY) else {
        return;
    };
    let Some(vm) = Vm::read(process, module) else {
        let cause = process.obstacle("it exports none that are filled in");
        return sink.note_if_unexplained(&format!(
            "this JVM's areas are not named, since HotSpot's tables were not found: {cause}"
        ));
    };
    let areas = [
        ("Java heap", heap::claim(&vm, sink)),
        ("metaspace", metaspace::claim(&vm, sink)),
        ("code cache", code_cache::claim(&vm, sink)),
    ];
    for (area, _) in areas.iter().filter(|(_, found)| found.is_none()) {
        let cause = process.obstacle("HotSpot's tables do not lead to it");
        sink.note_if_unexplained(&format!("the {area} of this JVM was not found: {cause}"));
    }
    let between = |class, low, high| {
        let start = vm.static_pointer(class, low)?;
        process.mapped(start, vm.static_pointer(class, high)?.offset_from(start)?)
    };
    if let Some(archive) = between(
        "MetaspaceObj",
        "_shared_metaspace_base",
        "_shared_metaspace_top",
    ) {
        sink.counted(archive, "runtime/jvm/cds", "JVM class data sharing");
    }
    if let Some(counters) = between("PerfMemory", "_start", "_end") {
        sink.counted(counters, "runtime/jvm/counters", "JVM performance counters");
    }
}
