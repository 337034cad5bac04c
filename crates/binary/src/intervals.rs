//! Finds the address ranges that hold an address, when ranges may overlap or nest.

use std::ops::Range;

pub(crate) struct Intervals<T> {
    entries: Vec<Entry<T>>,
}

struct Entry<T> {
    range: Range<u64>,
    /// The highest end up to this entry, which tells a backward search when to stop.
    reach: u64,
    value: T,
}

impl<T> Intervals<T> {
    /// Ranges that start together are later found in the order given here.
    pub fn new(ranges: Vec<(Range<u64>, T)>) -> Self {
        let entry = |(range, value)| Entry {
            range,
            reach: 0,
            value,
        };
        let mut entries: Vec<_> = ranges.into_iter().rev().map(entry).collect();
        entries.sort_by_key(|entry| entry.range.start);
        let mut reach = 0;
        for entry in &mut entries {
            reach = entry.range.end.max(reach);
            entry.reach = reach;
        }
        Self { entries }
    }

    /// The values whose range holds `address`, those that start nearest to it first.
    pub fn holding(&self, address: u64) -> impl Iterator<Item = &T> {
        let after = self
            .entries
            .partition_point(|entry| entry.range.start <= address);
        let reaching = self.entries[..after].iter().rev();
        reaching
            .take_while(move |entry| entry.reach > address)
            .filter(move |entry| entry.range.end > address)
            .map(|entry| &entry.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outer_range_is_found_past_the_ranges_inside_it() {
        let ranges = Intervals::new(vec![(0..100, 'a'), (10..20, 'b'), (10..15, 'c')]);
        let at = |address| ranges.holding(address).collect::<String>();
        assert_eq!([at(12), at(15), at(50), at(100)], ["bca", "ba", "a", ""]);
    }
}
