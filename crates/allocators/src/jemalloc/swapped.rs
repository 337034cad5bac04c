//! Finds jemalloc's records by their shape, for when swap hides the tree that leads to them.
//!
//! A record that is no longer used never looks like one that is: it has no size class and no
//! state of rest.

use super::base::{BaseBlock, HUGE_PAGE};
use super::extent::{Contents, Extent, Layout};
use crate::scan;
use ptally_process::{Address, AddressRange, Process, Runs};
use std::ops::Range;

const RECORD_ALIGNMENT: u64 = 64;
/// So many records of slabs, whose bitmaps agree with their counts, are no accident.
const SLABS_TO_TRUST: usize = 2;

/// The records in `range` that can be read under `layout`.
pub(super) fn records(
    process: &Process,
    layout: Layout,
    range: Range<Address>,
) -> impl Iterator<Item = Extent> {
    let places = scan::present(process, range).flat_map(|run| run.every(RECORD_ALIGNMENT));
    places.filter_map(move |record| {
        let [bits, address] = process.record(record)?;
        (layout.is_at_rest(bits) && process.is_anonymous(Address(address))).then_some(())?;
        let extent = Extent::read(process, layout, record)?;
        let size = extent.pages.size();
        let is_sound = match &extent.contents {
            Contents::Slab {
                block_size,
                free_count,
                bitmap,
            } => {
                let free: u32 = bitmap.iter().map(|word| word.count_ones()).sum();
                u64::from(free) == *free_count && size.is_multiple_of(*block_size)
            }
            Contents::Large { .. } | Contents::Promoted(_) => true,
            _ => extent.pages.start.0 == address,
        };
        (is_sound && process.is_mapped(extent.pages.clone())).then_some(extent)
    })
}

fn slabs(process: &Process, layout: Layout, range: Range<Address>) -> usize {
    let is_slab = |extent: &Extent| matches!(extent.contents, Contents::Slab { .. });
    records(process, layout, range).filter(is_slab).count()
}

/// The layout under which `range` has the most records of slabs, if it has enough.
pub(super) fn vote(process: &Process, range: &Range<Address>) -> Option<Layout> {
    let votes = Layout::all().map(|layout| (slabs(process, layout, range.clone()), layout));
    let (most, layout) = votes.reduce(|best, next| if next.0 > best.0 { next } else { best })?;
    (most >= SLABS_TO_TRUST).then_some(layout)
}

/// The huge pages that hold records, in base blocks whose headers are in swap. `is_taken` says
/// which addresses are known to be something else.
pub(super) fn find_blocks(
    process: &Process,
    known: &[BaseBlock],
    mut layout: Option<Layout>,
    is_taken: impl Fn(Address) -> bool,
) -> Vec<BaseBlock> {
    let known: Runs = known.iter().map(|block| block.range.clone()).collect();
    let mut found = Vec::new();
    for region in (process.regions().iter()).filter(|r| r.is_anonymous() && r.swapped > 0) {
        // A block may begin with a leaf of the tree, which fills its first huge page.
        let mut may_go_on = false;
        let whole = region.start.align_up(HUGE_PAGE)..region.end.align_down(HUGE_PAGE);
        for start in whole.every(HUGE_PAGE) {
            let (range, may_begin) = (start..start + HUGE_PAGE, process.is_swapped(start));
            let is_tried =
                (may_begin || may_go_on) && known.run_at(start).is_none() && !is_taken(start);
            layout = layout.or_else(|| is_tried.then(|| vote(process, &range))?);
            let has_records = is_tried
                && layout.is_some_and(|it| slabs(process, it, range.clone()) >= SLABS_TO_TRUST);
            may_go_on = is_tried && (may_begin || has_records);
            found.extend(has_records.then_some(BaseBlock {
                range,
                is_first: false,
                layout,
            }));
        }
    }
    found
}
