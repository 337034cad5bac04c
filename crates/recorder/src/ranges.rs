//! Cutting a hole in a map of address ranges, as `munmap` does.

use std::collections::BTreeMap;
use std::ops::Range;

/// Something that covers a range of addresses, and is the same all over it.
pub(crate) trait Ranged {
    fn range(&self) -> Range<u64>;

    /// The same, over `range` instead.
    fn over(&self, range: Range<u64>) -> Self;
}

/// Takes `hole` out of `map`, whose keys are the starts of its disjoint values. `cut` gets each
/// piece that lay in the hole.
pub(crate) fn cut_out<T: Ranged>(
    map: &mut BTreeMap<u64, T>,
    hole: Range<u64>,
    mut cut: impl FnMut(T),
) {
    while let Some((&start, last)) = map.range(..hole.end).next_back()
        && let end = last.range().end
        && end > hole.start
        && !hole.is_empty()
        && let Some(hit) = map.remove(&start)
    {
        for rest in [start..hole.start, hole.end..end] {
            if !rest.is_empty() {
                map.insert(rest.start, hit.over(rest));
            }
        }
        cut(hit.over(start.max(hole.start)..end.min(hole.end)));
    }
}
