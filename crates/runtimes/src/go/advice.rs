//! What gives back the idle part of Go's heap.

use crate::{Overhead, Sink};
use ptally_process::{Process, Remedy};

/// `idle` and `in_spans` are the heap's resident bytes.
pub(super) fn advise(process: &Process, sink: &mut dyn Sink, idle: u64, in_spans: u64) {
    // The collector lets the heap double between its cycles, and will soon need that much again.
    if idle <= in_spans {
        return;
    }
    let mut remedy = Remedy::new("call `debug.FreeOSMemory()` after a busy phase").saving(idle);
    // No value is given, since a snapshot does not show how much is live in a busy phase.
    if process.variable("GOMEMLIMIT").is_none() {
        remedy = remedy.then(
            "; GOMEMLIMIT bounds it too, but below the live heap's peak it keeps the collector running",
        );
    }
    let text = "of Go's heap is idle, and waits to be reused or slowly given back";
    sink.finding(
        Overhead::FreeHeap,
        idle,
        &["runtime/go/heap/free/idle"],
        text,
        remedy,
    );
}
