use super::*;

const ARENA: u64 = 0x1000_0000;
const POOL: u64 = 16 << 10;

/// CPython 3.13, with one arena. Its first pool has three floats and a freed one; its second is empty.
fn target() -> FakeTarget {
    const FRAMES: u64 = 0x2000_0000;
    const TYPE: u64 = DATA + 1024;
    const FLOAT: u64 = DATA + 2048;
    let mut python = Builder::new();
    python.area(ARENA, MIB, POOL + PAGE);
    python.area(FRAMES, POOL, PAGE);
    let table = python.words(&[ARENA, ARENA + 2 * POOL, 63 | 64 << 32]);
    let state = python.words(&[0, 0, table]);
    let thread = python.words(&[0, 0, state, 0, FRAMES, FRAMES + 64, FRAMES + POOL]);
    let name = python.text("float");

    let mut target = python.target;
    let symbols = [
        ("_PyRuntime", DATA),
        ("Py_Version", DATA + 512),
        ("PyType_Type", TYPE),
    ];
    target.module("/lib/libpython3.13.so", DATA..DATA + PAGE, &symbols);
    target
        .write(DATA, b"xdebugpy")
        .write_words(DATA + 40, &[128, 64, 0, 0, 8]);
    target
        .write_words(DATA + 128, &[state])
        .write_words(state + 8, &[thread]);
    target
        .write_words(DATA + 512, &[0x030d_00f0])
        .write_words(FRAMES, &[0, POOL]);
    target
        .write_words(TYPE, &[1, TYPE])
        .write_words(TYPE + 168, &[1 << 31]);
    target.write_words(FLOAT, &[1, TYPE, 0, name]);
    let block = |index: u64| ARENA + 48 + 32 * index;
    let offsets = (48 + 4 * 32) | (POOL - 32) << 32;
    target.write_words(ARENA, &[3, block(1), 0, 0, 1 << 32, offsets]);
    target.write_words(ARENA + POOL + 32, &[1 << 32, offsets]);
    for index in 0..4 {
        target.write_words(block(index), &[u64::from(index != 1), FLOAT]);
    }
    target
}

#[test]
fn pools_split_an_arena_and_live_objects_are_counted_by_type() {
    let told = read(&target());
    // A pool's last 16 bytes are too few for a block.
    let rows = [
        ("arenas/free/blocks", POOL - 96 - 64),
        ("arenas/free/pools", PAGE),
        ("arenas/headers", 48 + 16),
        ("arenas/used", 96),
        ("frames", PAGE),
    ];
    told.check_rows("runtime/python/", &rows);
    assert_eq!(told.objects, [("float".to_owned(), 3, 96)]);
}

#[test]
fn an_arena_is_believed_only_if_its_first_pool_names_it() {
    let mut target = target();
    target.write_words(ARENA + 32, &[5]);
    let told = read(&target);
    told.check_rows("runtime/python/", &[("frames", PAGE)]);
    assert!(told.notes[0].starts_with("CPython's arenas were not found"));
}
