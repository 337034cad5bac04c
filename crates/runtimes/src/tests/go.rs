use super::*;

const HEAP: u64 = 0xc0_0000_0000;
const OWN_PAGE: u64 = 8192;

/// Four resident pages: one of 100 objects, two of stacks, and an idle one. `state` is the first's.
fn target(state: u64) -> FakeTarget {
    const SUMMARIES: u64 = 1 << 32;
    const ALL_SPANS: u64 = 0x1000_0000;
    const ALLOCATOR: u64 = DATA + PAGE;
    let mut go = Builder::new();
    go.area(HEAP, 4 * MIB, 4 * OWN_PAGE);
    go.area(SUMMARIES, 512 * MIB, 0);
    go.area(ALL_SPANS, 8 * 8192, 0);
    let spans = [
        (HEAP, 1, 100 | state << 24, 64),
        (HEAP + OWN_PAGE, 2, 2 << 24, 2048),
    ];
    let spans = spans.map(|(start, pages, count, size)| {
        go.words(&[0, 0, 0, start, pages, 0, 0, 0, 0, 0, 0, 0, count, size])
    });
    let in_use = go.words(&[HEAP, HEAP + 4 * MIB]);

    let mut target = go.target;
    target.reserve(HEAP + 4 * MIB..HEAP + 256 * MIB);
    target
        .module("/bin/server", DATA..DATA + PAGE, &[])
        .bss(MIB);
    target
        .write(DATA, b"\xff Go buildinf:")
        .write_words(ALL_SPANS, &spans);
    for level in 0..5 {
        target.write_words(
            ALLOCATOR + 24 * level,
            &[SUMMARIES, 0, 1 << (14 + 3 * level)],
        );
    }
    let tail = ALLOCATOR + 5 * 24 + 8 * 8192;
    target.write_words(tail, &[in_use, 1, 1, 4 * MIB, 0, ALL_SPANS, 2, 8192]);
    target
}

#[test]
fn spans_split_the_heap_into_objects_stacks_and_idle_pages() {
    let told = read(&target(1));
    let rows = [
        ("heap/free/fragmented", OWN_PAGE - 6400),
        ("heap/free/idle", OWN_PAGE),
        ("heap/used", 6400),
        ("metadata/records", PAGE),
        ("stacks", 2 * OWN_PAGE),
    ];
    told.check_rows("runtime/go/", &rows);
    assert_eq!(told.objects, [("64 B".to_owned(), 100, 6400)]);
    assert_eq!(told.findings, [], "less is idle than in use");
}

#[test]
fn spans_of_an_unknown_layout_leave_the_heap_whole() {
    let told = read(&target(9));
    told.check_rows("runtime/go/", &[("heap/unsplit", 4 * OWN_PAGE)]);
    assert!(told.notes[0].starts_with("Go's spans could not be read"));
}
