//! The Java heap. "Used" is what has been allocated and not yet collected, garbage included.

use super::advice::{self, Usage};
use super::collector::{Collector, used_by_z};
use super::gc_tables;
use super::structs::Vm;
use crate::Sink;
use ptally_process::{Address, AddressRange, How, Region, Runs, WORD};
use std::ops::Range;

const LABEL: &str = "Java heap";
const USED: &str = "runtime/jvm/heap/used";
const FREE: &str = "runtime/jvm/heap/free";
const COUNTED_AGAIN: &str = "runtime/jvm/heap/counted-again";
const UNSPLIT: &str = "runtime/jvm/heap/unsplit";

/// The heap's addresses and what is known of their use.
struct JavaHeap {
    ranges: Vec<Range<Address>>,
    /// Resident bytes, each counted once.
    resident: u64,
    /// Resident bytes that RSS counts more than once.
    counted_again: u64,
    used: Option<u64>,
    how: How,
}

pub(super) fn claim(vm: &Vm, sink: &mut dyn Sink) -> Option<()> {
    let object = vm.static_pointer("Universe", "_collectedHeap")?;
    let collector = Collector::in_use(vm);
    let heap = match collector {
        Some(Collector::Z) => JavaHeap::in_file(vm, object)?,
        _ => JavaHeap::reserved(vm, collector, object)?,
    };
    let size = heap.ranges.iter().map(|range| range.size()).sum();
    for table in gc_tables::find(vm, collector, object, size) {
        sink.counted(table, "runtime/jvm/gc", "JVM GC structures");
    }
    let rest = if heap.used.is_some() { FREE } else { UNSPLIT };
    let owner = sink.owner(rest, LABEL, heap.how);
    for range in heap.ranges {
        sink.claim(range, owner);
    }
    sink.carve(owner, COUNTED_AGAIN, heap.counted_again, How::Counted);
    if heap.counted_again > 0 {
        sink.note(
            "ZGC maps its heap three times, and RSS counts each mapping: size limits by PSS or the \
             cgroup's charge",
        );
    }
    if let (Some(used), Some(collector)) = (heap.used, collector) {
        sink.carve(owner, USED, used, heap.how);
        let eden = collector.eden(vm, object).unwrap_or_default();
        let usage = Usage {
            resident: heap.resident,
            used,
            eden: eden.iter().map(|run| vm.process.resident_bytes(run)).sum(),
        };
        advice::advise(vm, sink, collector, object, &usage);
    } else if vm.process.wants_blocks() {
        let cause = vm.process.obstacle(match collector {
            Some(_) => "its collector's records of what is used were not found",
            None => "its collector is not known",
        });
        sink.note(&format!(
            "the Java heap is not split into used and free: {cause}"
        ));
    }
    Some(())
}

impl JavaHeap {
    fn reserved(vm: &Vm, collector: Option<Collector>, object: Address) -> Option<Self> {
        let process = vm.process;
        let region = vm.field(object, "CollectedHeap", "_reserved")?;
        let size = vm
            .word(region, "MemRegion", "_word_size")?
            .checked_mul(WORD)?;
        let range = process.mapped(vm.pointer(region, "MemRegion", "_start")?, size)?;
        let collector = collector.filter(|_| process.wants_blocks());
        let used = collector.and_then(|c| c.filled(vm, object)).map(|filled| {
            filled
                .within(range.clone())
                .map(|run| process.resident_bytes(run))
                .sum()
        });
        Some(Self {
            resident: process.resident_bytes(range.clone()),
            ranges: vec![range],
            counted_again: 0,
            used,
            how: How::Counted,
        })
    }

    /// ZGC's heap. It counts whole pages as used, resident or not, so the split is an estimate.
    fn in_file(vm: &Vm, object: Address) -> Option<Self> {
        let process = vm.process;
        let views: Vec<&Region> = process.regions().iter().filter(|r| is_z_heap(r)).collect();
        let all: u64 = views
            .iter()
            .map(|view| process.resident_bytes(view.range()))
            .sum();
        let resident = distinct_bytes(vm, &views);
        (!views.is_empty()).then(|| Self {
            ranges: views.iter().map(|view| view.range()).collect(),
            resident,
            counted_again: all.saturating_sub(resident),
            used: used_by_z(vm, object),
            how: How::Estimated,
        })
    }
}

/// ZGC keeps its heap in a file: a memfd, or one on tmpfs or hugetlbfs.
fn is_z_heap(region: &Region) -> bool {
    let name = region.file_name();
    name.strip_prefix("memfd:")
        .unwrap_or(name)
        .starts_with("java_heap")
}

/// The resident bytes of the heap's file, each counted once however many views have it.
fn distinct_bytes(vm: &Vm, views: &[&Region]) -> u64 {
    let offsets = views.iter().flat_map(|view| {
        // Where it would be if the whole file were mapped at address 0.
        let offset_of =
            |address: Address| Address(view.offset).saturating_add(address - view.start);
        let runs = vm.process.resident().within(view.range());
        runs.map(move |run| offset_of(run.start)..offset_of(run.end))
    });
    offsets.collect::<Runs>().bytes()
}
