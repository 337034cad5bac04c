//! Which collector runs, and which parts of the heap it has filled with objects.

use super::structs::Vm;
use ptally_process::{Address, Runs, WORD};

const MOST_REGIONS: u64 = 1 << 20;
const YOUNG_SPACES: [&str; 3] = ["_eden_space", "_from_space", "_to_space"];
const SERIAL_HEAP: &str = "SerialHeap|GenCollectedHeap";
const G1_REGION: &str = "G1HeapRegion|HeapRegion|ContiguousSpace|Space";
const CONTIGUOUS_SPACE: &str = "ContiguousSpace|Space";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Collector {
    G1,
    Parallel,
    Serial,
    Shenandoah,
    Z,
    Epsilon,
}

impl Collector {
    pub fn in_use(vm: &Vm) -> Option<Self> {
        const BY_FLAG: [(&str, Collector); 6] = [
            ("UseG1GC", Collector::G1),
            ("UseParallelGC", Collector::Parallel),
            ("UseSerialGC", Collector::Serial),
            ("UseShenandoahGC", Collector::Shenandoah),
            ("UseZGC", Collector::Z),
            ("UseEpsilonGC", Collector::Epsilon),
        ];
        Some(BY_FLAG[vm.first_flag_on(&BY_FLAG.map(|(flag, _)| flag))?].1)
    }

    /// Each space or region of `heap`, from its bottom to its top.
    pub fn filled(self, vm: &Vm, heap: Address) -> Option<Runs> {
        let (class, spaces) = self.spaces(vm, heap)?;
        filled_parts(vm, class, spaces)
    }

    /// The same of the spaces that new objects go to.
    pub fn eden(self, vm: &Vm, heap: Address) -> Option<Runs> {
        const EDEN_TAG: u32 = 2;
        let (class, mut spaces) = self.spaces(vm, heap)?;
        let tag = |region| vm.process.u32(vm.field(region, G1_REGION, "_type")?);
        match self {
            Self::G1 => spaces.retain(|&region| tag(region) == Some(EDEN_TAG)),
            Self::Parallel | Self::Serial => spaces.truncate(1),
            _ => return None,
        }
        filled_parts(vm, class, spaces)
    }

    /// The class of the spaces or regions, and each of them.
    fn spaces(self, vm: &Vm, heap: Address) -> Option<(&'static str, Vec<Address>)> {
        Some(match self {
            Self::G1 => (G1_REGION, g1_regions(vm, heap)?),
            Self::Shenandoah => ("ShenandoahHeapRegion", shenandoah_regions(vm, heap)?),
            Self::Parallel => {
                let [young, old] = parallel_generations(vm, heap)?;
                let old = vm.pointer(old, "PSOldGen", "_object_space");
                ("MutableSpace", with_young(vm, young, "PSYoungGen", old)?)
            }
            Self::Serial => {
                let young = vm.pointer(heap, SERIAL_HEAP, "_young_gen")?;
                let old = vm.pointer(serial_old(vm, heap)?, "TenuredGeneration", "_the_space");
                (
                    CONTIGUOUS_SPACE,
                    with_young(vm, young, "DefNewGeneration", old)?,
                )
            }
            Self::Epsilon => (
                CONTIGUOUS_SPACE,
                vec![vm.pointer(heap, "EpsilonHeap", "_space")?],
            ),
            Self::Z => return None,
        })
    }
}

fn filled_parts(vm: &Vm, class: &str, spaces: Vec<Address>) -> Option<Runs> {
    let parts = spaces.into_iter();
    parts
        .map(|space| vm.range(space, class, ["_bottom", "_top"]))
        .collect()
}

fn with_young(vm: &Vm, young: Address, class: &str, old: Option<Address>) -> Option<Vec<Address>> {
    let spaces = YOUNG_SPACES.map(|space| vm.pointer(young, class, space));
    spaces.into_iter().chain([old]).collect()
}

pub(super) fn serial_old(vm: &Vm, heap: Address) -> Option<Address> {
    vm.pointer(heap, SERIAL_HEAP, "_old_gen")
}

/// The young and the old one, whether the version makes them static fields or not.
pub(super) fn parallel_generations(vm: &Vm, heap: Address) -> Option<[Address; 2]> {
    let generation = |name| {
        let place = vm.offset("ParallelScavengeHeap", name)?;
        let is_static = vm.module.range.contains(&Address(place));
        vm.process.pointer(if is_static {
            Address(place)
        } else {
            heap + place
        })
    };
    Some([generation("_young_gen")?, generation("_old_gen")?])
}

fn g1_regions(vm: &Vm, heap: Address) -> Option<Vec<Address>> {
    let manager = vm.field(heap, "G1CollectedHeap", "_hrm")?;
    let table = vm.field(manager, "G1HeapRegionManager|HeapRegionManager", "_regions")?;
    let length = vm.word(table, "G1HeapRegionTable", "_length")?;
    pointers(vm, vm.pointer(table, "G1HeapRegionTable", "_base")?, length)
}

pub(super) fn shenandoah_regions(vm: &Vm, heap: Address) -> Option<Vec<Address>> {
    let length = vm.word(heap, "ShenandoahHeap", "_num_regions")?;
    pointers(vm, vm.pointer(heap, "ShenandoahHeap", "_regions")?, length)
}

/// The entries of an array that are not null.
fn pointers(vm: &Vm, array: Address, length: u64) -> Option<Vec<Address>> {
    let entries = (0..length).filter_map(|index| vm.process.pointer(array + index * WORD));
    (length <= MOST_REGIONS).then(|| entries.collect())
}

/// The letter that ZGC's classes start with. JDK 21 to 23 have both its versions.
pub(super) fn z_prefix(vm: &Vm) -> char {
    let has_both = vm.size_of("XCollectedHeap").is_some();
    if has_both && vm.first_flag_on(&["ZGenerational"]).is_none() {
        'X'
    } else {
        'Z'
    }
}

/// The bytes of ZGC's pages that are in use, resident or not.
pub(super) fn used_by_z(vm: &Vm, heap: Address) -> Option<u64> {
    /// Values kept per NUMA node lie this far apart.
    const NODE_STRIDE: u64 = 4096;
    const MOST_NODES: u32 = 1024;
    let z = z_prefix(vm);
    let heap = vm.field(heap, &format!("{z}CollectedHeap"), "_heap")?;
    let allocator = vm.field(heap, &format!("{z}Heap"), "_page_allocator")?;
    vm.word(allocator, &format!("{z}PageAllocator"), "_used")
        .or_else(|| {
            let partitions = vm.field(allocator, "ZPageAllocator", "_partitions")?;
            let first = vm.pointer(partitions, "ZPerNUMAZPartition", "_addr")?;
            let nodes = vm
                .process
                .u32(vm.field(Address::NULL, "ZNUMA", "_count")?)?
                .min(MOST_NODES);
            (0..nodes.into()).try_fold(0_u64, |sum, node: u64| {
                sum.checked_add(vm.word(first + node * NODE_STRIDE, "ZPartition", "_used")?)
            })
        })
}
