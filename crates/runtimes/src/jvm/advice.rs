//! Why a Java heap is larger than its objects, by the flags in force.
//!
//! No remedy lowers `-Xmx`: a snapshot does not show what the program needs at its busiest.

use super::collector::Collector;
use super::structs::Vm;
use crate::{Overhead, Sink};
use ptally_base::units::size;
use ptally_process::{Address, Remedy};

const ROWS: [&str; 2] = ["runtime/jvm/heap/free", "runtime/jvm/heap/used"];
const MIB: u64 = 1 << 20;
const PERIODIC: &str = "-XX:G1PeriodicGCInterval=60000";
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
    let most = number("MaxHeapSize").unwrap_or(0);
    let pid = vm.process.snapshot().pid;
    let is_never_periodic = collector == Collector::G1 && number("G1PeriodicGCInterval") == Some(0);
    let (why, remedy) = if collections == 0 && vm.first_flag_on(&["AlwaysPreTouch"]).is_some() {
        let remedy =
            with_flags(vm, "-XX:-AlwaysPreTouch").then(", until the program fills the heap");
        (
            "-XX:+AlwaysPreTouch made it resident".to_owned(),
            remedy.saving(spare),
        )
    } else if collector == Collector::G1 && after_collection < usage.resident / 2 {
        let mut remedy = Remedy::new(format!("run `jcmd {pid} GC.run` to shrink it"));
        if is_never_periodic {
            remedy = remedy.then(&format!("; {PERIODIC} does so whenever it is idle"));
        }
        let why = "the heap grew, and has not shrunk since".to_owned();
        (why, remedy.saving(usage.resident - after_collection))
    } else if least > enough {
        let mut flags = format!("-Xms{}m", enough / MIB);
        // With no -Xmx the limit may have been raised to -Xms, and would fall with it.
        if most <= least {
            flags += &format!(" -Xmx{}m", most.max(least).div_ceil(MIB));
        }
        if is_never_periodic {
            flags += &format!(" {PERIODIC}");
        } else if collector == Collector::Serial && vm.flag("ShrinkHeapInSteps").is_some() {
            flags += " -XX:-ShrinkHeapInSteps";
        }
        let remedy = with_flags(vm, &flags)
            .then(", so that a collection can shrink it; it may still grow as far as now");
        let remedy = match collector {
            Collector::G1 => remedy.saving(usage.resident - enough),
            // Garbage fills only a third of a heap with fixed generations.
            Collector::Serial if garbage > 0 => remedy.saving(usage.resident - kept - enough / 3),
            _ => remedy,
        };
        (format!("-Xms is {}", size(least)), remedy)
    } else {
        let remedy = format!(
            "`jcmd {pid} GC.run` may shrink it. Lower -Xmx only if -Xlog:gc shows that far less \
             survives at the busiest time, or the program will run out of memory"
        );
        (
            format!("it may grow to {}", size(most)),
            Remedy::new(remedy),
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
