use super::*;
use crate::frames::Unreadable;

const HEAP: u64 = 0x1000_0000;
const CODE: u64 = 0x2000_0000;
const SEGMENT_MAP: u64 = 0x2800_0000;
const METASPACE: u64 = 0x3000_0000;

/// The fields of each class, in order and a word apart.
const CLASSES: [(&str, &[&str]); 10] = [
    ("CollectedHeap", &["_reserved"]),
    ("MemRegion", &["_start", "_word_size"]),
    ("EpsilonHeap", &["", "", "_space"]),
    ("ContiguousSpace", &["_bottom", "_top"]),
    ("JVMFlag", &["_name", "_addr"]),
    (
        "CodeHeap",
        &["_memory", "", "_segmap", "", "_log2_segment_size"],
    ),
    ("VirtualSpace", &["_low_boundary", "_high_boundary"]),
    ("HeapBlock::Header", &["_length", "_used"]),
    ("CodeBlob", &["_name"]),
    ("ClassLoaderData", &["", "_next"]),
];

/// Writes HotSpot's tables for debuggers, with these static fields and their values.
fn export(jvm: &mut Builder, statics: &[(&str, &str, u64)]) {
    let mut structs = Vec::new();
    for (class, fields) in CLASSES {
        for (offset, field) in (0..).step_by(8).zip(fields) {
            structs.extend([jvm.text(class), jvm.text(field), 0, offset]);
        }
    }
    for &(class, field, value) in statics {
        structs.extend([jvm.text(class), jvm.text(field), 1, jvm.words(&[value])]);
    }
    let types = [jvm.text("JVMFlag"), 16, jvm.text("HeapBlock"), 16];
    let exports = [
        ("Structs", jvm.words(&structs)),
        ("StructEntryArrayStride", 32),
        ("StructEntryTypeNameOffset", 0),
        ("StructEntryFieldNameOffset", 8),
        ("StructEntryIsStaticOffset", 16),
        ("StructEntryOffsetOffset", 24),
        ("StructEntryAddressOffset", 24),
        ("Types", jvm.words(&types)),
        ("TypeEntryArrayStride", 16),
        ("TypeEntryTypeNameOffset", 0),
        ("TypeEntrySizeOffset", 8),
    ];
    let names = exports.map(|(name, _)| format!("gHotSpotVM{name}"));
    let symbols: Vec<_> = names
        .iter()
        .map(String::as_str)
        .zip((DATA..).step_by(8))
        .collect();
    jvm.target
        .module("/lib/libjvm.so", DATA..DATA + PAGE, &symbols);
    jvm.target
        .write_words(DATA, &exports.map(|(_, value)| value));
}

/// A JVM in which the flag `collector` is on.
fn target(collector: &str) -> FakeTarget {
    let mut jvm = Builder::new();
    for (start, pages) in [(HEAP, 10), (CODE, 2), (SEGMENT_MAP, 1), (METASPACE, 3)] {
        jvm.area(start, MIB, pages * PAGE);
    }
    let space = jvm.words(&[HEAP, HEAP + 30_000]);
    let heap = jvm.words(&[HEAP, MIB / 8, space]);
    let flag = [jvm.text(collector), jvm.words(&[1])];

    // Blocks of 128-byte segments: a method of 8, a free one of 4, and a stub of 2.
    let code = jvm.words(&[CODE, CODE + MIB, SEGMENT_MAP, SEGMENT_MAP + MIB, 7]);
    for (segment, length, name) in [(0, 8, "nmethod"), (8, 4, ""), (12, 2, "StubRoutines")] {
        let block = [length, u64::from(!name.is_empty()), jvm.text(name)];
        jvm.target.write_words(CODE + 128 * segment, &block);
    }

    let node = jvm.words(&[0, METASPACE, MIB, METASPACE, MIB / 8]);
    let list = [0, jvm.text("non-class-space"), node];
    let list = jvm.words(&list);
    let loader = (0..4).fold(list, |inner, _| jvm.words(&[inner]));

    let statics = [
        ("Universe", "_collectedHeap", heap),
        ("JVMFlag", "flags", jvm.words(&flag)),
        ("JVMFlag", "numFlags", 1),
        ("CodeCache", "_heap", code),
        ("ClassLoaderDataGraph", "_head", loader),
    ];
    export(&mut jvm, &statics);
    jvm.target
}

#[test]
fn the_exported_tables_lead_to_each_area() {
    let told = read(&target("UseEpsilonGC"));
    let rows = [
        ("code-cache/free", 2 * PAGE - 1280),
        ("code-cache/methods", 1024),
        ("code-cache/segment-maps", PAGE),
        ("code-cache/stubs", 256),
        ("heap/free", 10 * PAGE - 30_000),
        ("heap/used", 30_000),
        ("metaspace", 3 * PAGE),
    ];
    told.check_rows("runtime/jvm/", &rows);
    assert_eq!(told.notes, [""; 0]);
}

#[test]
fn the_heap_of_an_unknown_collector_is_named_but_not_split() {
    let told = read(&target("UseFutureGC"));
    assert_eq!(told.rows["runtime/jvm/heap/unsplit"], 10 * PAGE);
    assert!(told.notes[0].ends_with("its collector is not known"));
}

#[test]
fn the_frames_of_an_unknown_layout_get_a_note_once_the_jvm_has_started() {
    let refusal = |release, heap| {
        let mut jvm = Builder::new();
        let version = ("Abstract_VM_Version", "_vm_major_version", release);
        export(&mut jvm, &[version, ("Universe", "_collectedHeap", heap)]);
        (crate::jvm::frames::RUNTIME.open)(&Process::new(&jvm.target, false)).err()
    };
    for (release, why) in [(11, "not of release 11"), (21, "lack a field")] {
        let started = refusal(release, HEAP);
        assert!(matches!(started, Some(Unreadable::Unknown(note)) if note.ends_with(why)));
        assert_eq!(refusal(release, 0), Some(Unreadable::NotYet));
    }
}
