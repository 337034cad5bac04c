//! The code cache: the program's compiled methods, apart from the JVM's interpreter and stubs.

use super::structs::Vm;
use crate::Sink;
use ptally_process::{Address, How, WORD};
use rustc_hash::FxHashMap;

const LABEL: &str = "JVM code cache";
pub(super) const MOST_HEAPS: u32 = 16;
pub(super) const LARGEST_SEGMENT_SHIFT: u32 = 16;

pub(super) fn claim(vm: &Vm, sink: &mut dyn Sink) -> Option<()> {
    let process = vm.process;
    let owner = sink.owner("runtime/jvm/code-cache/unsplit", LABEL, How::Counted);
    for heap in heaps(vm)? {
        let memory = vm.virtual_space(vm.field(heap, "CodeHeap", "_memory")?)?;
        sink.claim(memory.clone(), owner);
        let map = vm.virtual_space(vm.field(heap, "CodeHeap", "_segmap")?)?;
        sink.counted(map, "runtime/jvm/code-cache/segment-maps", LABEL);
        if process.wants_blocks()
            && let Some([methods, stubs]) = walk(vm, heap, &memory)
        {
            let free = process.resident_bytes(memory) - methods - stubs;
            for (row, bytes) in [("methods", methods), ("stubs", stubs), ("free", free)] {
                let path = format!("runtime/jvm/code-cache/{row}");
                sink.carve(owner, &path, bytes, How::Counted);
            }
        }
    }
    Some(())
}

fn heaps(vm: &Vm) -> Option<Vec<Address>> {
    let Some(array) = vm.static_pointer("CodeCache", "_heaps") else {
        // Before JDK 9 there is only one.
        return Some(vec![vm.static_pointer("CodeCache", "_heap")?]);
    };
    let length = vm.field(array, "GrowableArrayBase|GenericGrowableArray", "_len")?;
    let length = vm.process.u32(length)?.min(MOST_HEAPS);
    let items = vm.pointer(array, "GrowableArray<int>", "_data")?;
    (0..length.into())
        .map(|index: u64| vm.process.pointer(items + index * WORD))
        .collect()
}

/// The resident bytes of compiled methods and of all other code.
fn walk(vm: &Vm, heap: Address, memory: &std::ops::Range<Address>) -> Option<[u64; 2]> {
    let process = vm.process;
    let shift = process.u32(vm.field(heap, "CodeHeap", "_log2_segment_size")?)?;
    (shift <= LARGEST_SEGMENT_SHIFT).then_some(())?;
    let length = vm.offset("HeapBlock::Header", "_length")?;
    let is_used = vm.offset("HeapBlock::Header", "_used")?;
    let name = vm.size_of("HeapBlock")? + vm.offset("CodeBlob", "_name")?;
    let mut names: FxHashMap<u64, bool> = FxHashMap::default();
    let [mut methods, mut stubs] = [0; 2];
    let mut block = memory.start;
    while block < memory.end {
        let end = block + (u64::from(process.u32(block + length)?) << shift);
        if end == block {
            break;
        }
        (end <= memory.end).then_some(())?;
        if process.u8(block + is_used)? != 0 {
            let is_method = || {
                vm.text(block + name)
                    .is_some_and(|name| name.ends_with("nmethod"))
            };
            let is_method = *names
                .entry(process.u64(block + name)?)
                .or_insert_with(is_method);
            *(if is_method { &mut methods } else { &mut stubs }) +=
                process.resident_bytes(block..end);
        }
        block = end;
    }
    Some([methods, stubs])
}
