//! Why a Java heap is larger than its objects, by the flags in force.

use super::collector::Collector;
use super::structs::Vm;
use crate::{Overhead, Sink};
use ptally_base::units::size;
use ptally_process::{Address, Remedy};

const ROWS: [&str; 2] = ["runtime/jvm/heap/free", "runtime/jvm/heap/used"];
const MIB: u64 = 1 << 20;
/// After so many collections, a program is taken to be past loading, and its eden for garbage.
const STEADY_AFTER: u32 = 8;

/// Resident bytes of the heap.
pub(super) struct Usage {
    pub resident: u64,
    pub used: u64,
    /// The part of `used` that no collection has looked at yet.
    pub eden: u64,
}

pub(super) fn advise(
    vm: &Vm,
    sink: &mut dyn Sink,
    collector: Collector,
    heap: Address,
    usage: &Usage,
) {
    let collections = (vm.field(heap, "CollectedHeap", "_total_collections"))
        .and_then(|at| vm.process.u32(at))
        .unwrap_or(0);
    let garbage = if collections >= STEADY_AFTER {
        usage.eden
    } else {
        0
    };
    let kept = usage.used.saturating_sub(garbage);
    let spare = usage.resident.saturating_sub(kept);
    // Every collector needs room to work in.
    let enough = (kept.saturating_mul(2).saturating_add(32 * MIB)).next_multiple_of(16 * MIB);
    if usage.resident < enough.saturating_add(enough / 2) {
        return;
    }
    let number = |name| vm.flag(name).and_then(|at| vm.process.u64(at));
    let least = number("MinHeapSize")
        .or(number("InitialHeapSize"))
        .unwrap_or(0);
    let most_free = number("MaxHeapFreeRatio").unwrap_or(100).min(100);
    let after_collection = (kept.saturating_mul(100) / (100 - most_free).max(1)).max(least);
    let limit = format!("{}m", enough / MIB);
    let (why, remedy) = if collections == 0 && vm.first_flag_on(&["AlwaysPreTouch"]).is_some() {
        let remedy =
            with_flags(vm, "-XX:-AlwaysPreTouch").then(", until the program fills the heap");
        (
            "-XX:+AlwaysPreTouch made it resident".to_owned(),
            remedy.saving(spare),
        )
    } else if collector == Collector::G1 && after_collection < usage.resident / 2 {
        let pid = vm.process.snapshot().pid;
        let mut remedy = Remedy::new(format!("run `jcmd {pid} GC.run` to shrink it"));
        if number("G1PeriodicGCInterval") == Some(0) {
            remedy = remedy.then("; -XX:G1PeriodicGCInterval=60000 does so whenever it is idle");
        }
        remedy = remedy.then("; only a lower -Xmx keeps it from growing again");
        let why = "the heap grew, and has not shrunk since".to_owned();
        (why, remedy.saving(usage.resident - after_collection))
    } else {
        let why = match least > enough {
            true => format!("-Xms is {}", size(least)),
            false => format!(
                "it may grow to {}",
                size(number("MaxHeapSize").unwrap_or(0))
            ),
        };
        let flags = format!("-Xms{limit} -Xmx{limit}");
        // Garbage fills only a third of a heap with fixed generations.
        let filled = match collector {
            Collector::Serial | Collector::Parallel if garbage > 0 => kept + enough / 3,
            _ => enough,
        };
        let caution = format!(
            ", if the program never keeps much more than its present {}",
            size(kept)
        );
        (
            why,
            with_flags(vm, &flags)
                .then(&caution)
                .saving(usage.resident - filled),
        )
    };
    let text = format!("of the Java heap holds no objects that have survived: {why}");
    sink.finding(Overhead::FreeHeap, spare, &ROWS, &text, remedy);
}

/// Only `_JAVA_OPTIONS` overrides the command line. If it is set it may hold a password, and so is
/// not repeated.
fn with_flags(vm: &Vm, flags: &str) -> Remedy {
    const VARIABLE: &str = "_JAVA_OPTIONS";
    match vm.process.variable(VARIABLE) {
        Some(_) => Remedy::new(format!("add `{flags}` at the end of {VARIABLE}")),
        None => Remedy::setting([(VARIABLE.to_owned(), flags.to_owned())]),
    }
}
