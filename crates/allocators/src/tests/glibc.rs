use super::*;

const HEAP: u64 = 0x20_0000;
const HEAP_SIZE: u64 = 33 * PAGE;
/// The chunks, each of which ends where the next begins.
const TABLE: u64 = HEAP;
const SMALL: u64 = TABLE + 0x290;
const MEDIUM: u64 = SMALL + 0x20;
const IN_TCACHE: u64 = MEDIUM + 0x30;
const IN_FASTBIN: u64 = IN_TCACHE + 0x30;
const FREE: u64 = IN_FASTBIN + 0x20;
const LARGE: u64 = FREE + 0x100;
const TOP: u64 = LARGE + 0x2000;
const MAPPED: Range<u64> = 0x100_0000..0x100_0000 + 40 * PAGE;

/// glibc 2.36: one arena, one thread, and one block with a mapping of its own.
fn target() -> FakeTarget {
    let mut target = FakeTarget::default();
    target.module("/lib/libc.so.6", DATA..DATA + 2 * PAGE, &[]);
    add_thread(&mut target);
    let (bins, last_bin) = (DATA + 112, DATA + 112 + 126 * 16);
    target.write_words(DATA + 16, &[IN_FASTBIN]);
    target.write_words(bins - 16, &[TOP]);
    target.write_words(last_bin, &[last_bin - 16; 2]);
    target.write_words(bins + 2048, &[DATA, 0, 1, HEAP_SIZE, HEAP_SIZE]);
    let counts = [1, 65536, 1, 0].map(u32::to_le_bytes);
    target.write(DATA + PAGE + 4, counts.as_flattened());
    target.write_words(DATA + PAGE + 24, &[40 * PAGE, 40 * PAGE, HEAP]);

    target
        .map(HEAP..HEAP + HEAP_SIZE, "[heap]")
        .touch(HEAP..HEAP + 8 * PAGE);
    let starts = [
        TABLE,
        SMALL,
        MEDIUM,
        IN_TCACHE,
        IN_FASTBIN,
        FREE,
        LARGE,
        TOP,
        HEAP + HEAP_SIZE,
    ];
    for chunk in starts.windows(2) {
        target.write_words(chunk[0] + 8, &[(chunk[1] - chunk[0]) | 1]);
    }
    target.write_words(LARGE, &[LARGE - FREE, TOP - LARGE]);
    // Each ends its list, with a null link that is masked by its own page number.
    for chunk in [IN_TCACHE, IN_FASTBIN] {
        target.write_words(chunk + 16, &[(chunk + 16) >> 12]);
    }
    target.write(TABLE + 16 + 2, &[1]);
    target.write_words(TABLE + 16 + 128 + 8, &[IN_TCACHE + 16]);
    target.write_words(TLS, &[TABLE + 16]);
    target
        .map(MAPPED, "")
        .write_words(MAPPED.start, &[0, (40 * PAGE) | 2]);
    target
}

const BLOCKS: [(u64, u64); 4] = [
    (SMALL + 16, 0x18),
    (MEDIUM + 16, 0x28),
    (LARGE + 16, 0x1ff8),
    (MAPPED.start + 16, 40 * PAGE - 16),
];

#[test]
fn chunks_in_caches_look_used_but_are_not_live() {
    let heap = walk(&target(), "glibc malloc");
    assert_eq!(heap.blocks(), BLOCKS);
    assert_eq!([bytes(&heap.cached), heap.unsplit()], [0x28 + 0x18, 0]);
    // This fastbin chunk keeps no page from the kernel.
    let mut findings = heap.report.findings.iter();
    assert!(findings.all(|finding| finding.kind != Overhead::Fastbins));
    // mallinfo2 counts all but the free chunk, the fastbin's and the top.
    assert_eq!(heap.counter(), TOP - HEAP - 0x100 - 0x20 + 40 * PAGE);
    // The top begins in the third of eight resident pages.
    assert_eq!(heap.report.predicted_release, Some(5 * PAGE));
}

#[test]
fn fastbin_chunks_before_the_top_are_a_finding_of_their_whole_pages() {
    let (mut target, top, mut next) = (target(), TOP + 5 * PAGE, 0);
    for chunk in (TOP..top).step_by(0x80) {
        target.write_words(chunk + 8, &[0x81, next ^ ((chunk + 16) >> 12)]);
        next = chunk;
    }
    target.write_words(top + 8, &[(HEAP + HEAP_SIZE - top) | 1]);
    target.write_words(DATA + 16 + 6 * 8, &[next]);
    target.write_words(DATA + 96, &[top]);
    let heap = walk(&target, "glibc malloc");
    assert_eq!(heap.blocks(), BLOCKS);
    assert_eq!(heap.finding(Overhead::Fastbins), 4 * PAGE);
}

#[test]
fn the_chain_is_found_again_after_a_damaged_header() {
    let mut target = target();
    target.write_words(SMALL + 8, &[u64::MAX]);
    let heap = walk(&target, "glibc malloc");
    assert_eq!(heap.blocks(), BLOCKS[1..]);
    assert_eq!((heap.unsplit(), heap.report.has_gaps), (0x20, true));
}

/// The size of the chunks of [`with_many_chunks`], so that pages begin at all places in them.
const STRIDE: u64 = 0x70;
const MANY: Range<u64> = TOP..TOP + 1000 * STRIDE;

/// Adds a thousand chunks before the top, of which every fifth is in one fastbin.
fn with_many_chunks() -> FakeTarget {
    let (mut target, mut next) = (target(), 0);
    for (index, chunk) in MANY.step_by(STRIDE as usize).enumerate() {
        target.write_words(chunk + 8, &[STRIDE | 1, 0x5a5a]);
        if index.is_multiple_of(5) {
            target.write_words(chunk + 16, &[next ^ ((chunk + 16) >> 12)]);
            next = chunk;
        }
    }
    target.write_words(MANY.end + 8, &[(HEAP + HEAP_SIZE - MANY.end) | 1]);
    target.write_words(DATA + 16 + 5 * 8, &[next]);
    target.write_words(DATA + 96, &[MANY.end]);
    target
}

#[test]
fn a_page_in_swap_costs_only_the_blocks_on_it() {
    let whole = walk(&with_many_chunks(), "glibc malloc").blocks();
    assert_eq!(whole.len(), BLOCKS.len() + 800);
    let nth = |index: u64| HEAP + index * PAGE..HEAP + (index + 1) * PAGE;
    let every_other: Vec<_> = (4..28).step_by(2).map(nth).collect();
    // The first has the arena, and so the head of the fastbin. The second has the totals.
    let tables = vec![DATA..DATA + PAGE, DATA + PAGE..DATA + 2 * PAGE];
    for swapped in [vec![nth(9)], every_other, tables] {
        let mut target = with_many_chunks();
        for pages in &swapped {
            target.swap_out(pages.clone());
        }
        let is_clear = |&&(start, size): &&(u64, u64)| {
            (swapped.iter()).all(|pages| start + size < pages.start || start - 16 >= pages.end)
        };
        let heap = walk(&target, "glibc malloc");
        let found = heap.blocks();
        assert!(found.iter().all(|block| whole.contains(block)));
        assert!(
            whole
                .iter()
                .filter(is_clear)
                .all(|block| found.contains(block))
        );
        assert!(heap.unsplit() <= swapped.len() as u64 * (PAGE + 2 * STRIDE));
    }
}
