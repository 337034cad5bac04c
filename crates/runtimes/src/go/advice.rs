//! What gives back the idle part of Go's heap.

use crate::{Overhead, Sink};
use ptally_process::{Process, Remedy};

const MIB: u64 = 1 << 20;

/// `idle` and `in_spans` are the heap's resident bytes.
pub(super) fn advise(process: &Process, sink: &mut dyn Sink, idle: u64, in_spans: u64) {
    // The collector lets the heap double between its cycles, and will soon need that much again.
    if idle <= in_spans {
        return;
    }
    let room = in_spans + 16 * MIB;
    let call = "call `debug.FreeOSMemory()` after a busy phase";
    let limit = (in_spans + room).div_ceil(MIB);
    let remedy = match idle / 5 > room && process.variable("GOMEMLIMIT").is_none() {
        true => Remedy::setting([("GOMEMLIMIT".to_owned(), format!("{limit}MiB"))])
            .then(&format!(
                ", a soft limit that costs CPU time when exceeded; or {call}"
            ))
            .saving(idle - room / 2),
        false => Remedy::new(call).saving(idle),
    };
    let text = "of Go's heap is idle, and waits to be reused or slowly given back";
    sink.finding(
        Overhead::FreeHeap,
        idle,
        &["runtime/go/heap/free/idle"],
        text,
        remedy,
    );
}
