//! What Pyroscope takes by default, and how a profile is made to fit with its totals kept.
//!
//! A profile is not sent in parts, since a server may take two profiles of one series and one time
//! for copies of each other.

use crate::pprof::{Profile, Row};
use ptally_store::StackTable;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

/// `distributor.ingestion-burst-size-mb`. It counts a profile's plain size and its labels.
const BURST: usize = 2 << 20;
/// `distributor.ingestion-rate-limit-mb`.
const BYTES_PER_SECOND: f64 = (4 << 20) as f64;
/// `validation.max-profile-stacktrace-samples`.
const MOST_SAMPLES: usize = 16_000;
/// `validation.max-profile-stacktrace-depth`. The server would cut off the leaf's end.
const DEEPEST: usize = 1000;
/// `validation.max-profile-symbol-value-length`. The server may cut a character in two, and then
/// refuse the profile.
pub const LONGEST_SYMBOL: usize = 65_535;
/// `validation.max-length-label-name`.
pub const LONGEST_LABEL_NAME: usize = 1024;
/// `validation.max-length-label-value`.
pub const LONGEST_LABEL_VALUE: usize = 2048;
/// Of the 30 of `validation.max-label-names-per-series`, the server and the samples need the rest.
pub const MOST_LABELS: usize = 20;
/// In nanoseconds. `validation.reject-older-than` is an hour, counted from a profile's start.
pub const LONGEST_INTERVAL: u64 = 30 * 60 * 1_000_000_000;

const ROOM_FOR_LABELS: usize = 64 << 10;
const LARGEST: usize = BURST - ROOM_FOR_LABELS;

/// The encoded `profile`, within every limit.
pub fn fit(profile: &Profile, table: &StackTable) -> Vec<u8> {
    let mut rows = profile.rows();
    rows.iter_mut().for_each(trim);
    let mut room = rows.len().min(MOST_SAMPLES);
    loop {
        let plain = profile.encode(&fold(rows.clone(), room, table));
        if plain.len() <= LARGEST || room <= 1 {
            return plain;
        }
        let in_proportion = room as u64 * LARGEST as u64 / plain.len() as u64;
        room = (in_proportion as usize * 9 / 10).max(1);
    }
}

fn trim(row: &mut Row) {
    row.depth = DEEPEST - 1;
    for [_, value] in &mut row.labels {
        *value = &value[..value.floor_char_boundary(LONGEST_LABEL_VALUE)];
    }
}

/// At most `room` rows with the same totals. The heaviest stay whole. Of the others, ever less is
/// kept, and those that have become alike are added up.
fn fold<'a>(mut rows: Vec<Row<'a>>, mut room: usize, table: &StackTable) -> Vec<Row<'a>> {
    /// The frames that stay, and whether the labels do.
    const STEPS: [(usize, bool); 4] = [(4, true), (1, true), (0, true), (0, false)];
    let mut totals = vec![1.0; rows.first().map_or(0, |row| row.values.len())];
    for row in &rows {
        for (total, value) in totals.iter_mut().zip(&row.values) {
            *total += value.unsigned_abs() as f64;
        }
    }
    // Its shares of all types, so that neither many small blocks nor one large one goes first.
    let weight = |row: &Row| -> f64 {
        let shares = row.values.iter().zip(&totals);
        shares
            .map(|(value, total)| value.unsigned_abs() as f64 / total)
            .sum()
    };
    let mut kept = Vec::new();
    for (depth, has_labels) in STEPS {
        if rows.len() <= room {
            break;
        }
        rows.sort_by(|one, other| weight(other).total_cmp(&weight(one)));
        let mut lighter = rows.split_off(room * 3 / 4);
        room -= rows.len();
        kept.append(&mut rows);
        for row in &mut lighter {
            row.depth = depth;
            row.labels.retain(|_| has_labels);
        }
        rows = merge(lighter, table);
    }
    kept.append(&mut rows);
    kept
}

fn merge<'a>(rows: Vec<Row<'a>>, table: &StackTable) -> Vec<Row<'a>> {
    let (mut merged, mut places) = (Vec::<Row>::new(), FxHashMap::default());
    for row in rows {
        match places.entry((row.frames(table).collect::<Vec<_>>(), row.labels.clone())) {
            Entry::Vacant(place) => {
                place.insert(merged.len());
                merged.push(row);
            }
            Entry::Occupied(place) => {
                for (sum, value) in merged[*place.get()].values.iter_mut().zip(row.values) {
                    *sum = sum.saturating_add(value);
                }
            }
        }
    }
    merged
}

/// Spaces out uploads that together would exceed the burst.
pub struct Rate {
    /// When the server has the whole burst to give again.
    recovered: Instant,
}

fn time_for(bytes: usize) -> Duration {
    Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)
}

impl Rate {
    pub fn new() -> Self {
        Self {
            recovered: Instant::now(),
        }
    }

    /// How long until the server takes a profile of `size`: at most half a second.
    pub fn wait_for(&self, size: usize) -> Duration {
        let owed = self.recovered.saturating_duration_since(Instant::now());
        owed.saturating_sub(time_for(LARGEST.saturating_sub(size)))
    }

    pub fn spend(&mut self, size: usize) {
        self.recovered = self.recovered.max(Instant::now()) + time_for(size);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_store::{Callsite, CallsiteId, Frame, FrameId};

    /// One chain of calls, so that each stack has a leaf of its own.
    fn chain(length: u32) -> StackTable {
        let frame = |id| Frame {
            id: FrameId(id),
            ..Frame::default()
        };
        let callsite = |id: u32| Callsite {
            id: CallsiteId(id),
            depth: id,
            parent: id.checked_sub(1).map(CallsiteId),
            frame: FrameId(id),
        };
        StackTable {
            frames: (0..length).map(frame).collect(),
            callsites: (0..length).map(callsite).collect(),
        }
    }

    #[test]
    fn a_deep_stack_keeps_its_leaf_and_a_long_label_its_start() {
        let (table, owner) = (chain(1500), "€".repeat(1000));
        let mut row = Row {
            callsite: CallsiteId(1499),
            depth: usize::MAX,
            labels: vec![["owner", &owner]],
            values: vec![1],
        };
        trim(&mut row);
        let expected = (501..1500).rev().chain([1500]).map(FrameId);
        assert!(row.frames(&table).eq(expected));
        assert_eq!(row.labels[0][1], "€".repeat(682));
    }

    #[test]
    fn any_room_keeps_the_totals_and_the_heaviest_stack() {
        let table = chain(100);
        let owners: Vec<_> = (0..100).map(|owner| owner.to_string()).collect();
        let row = |id: u32| Row {
            callsite: CallsiteId(id),
            depth: DEEPEST,
            labels: vec![["owner", &owners[id as usize]]],
            values: vec![1, id.into()],
        };
        for room in 1..=100 {
            let rows = fold((0..100).map(row).collect(), room, &table);
            let total = |column: usize| rows.iter().map(|row| row.values[column]).sum::<i64>();
            assert_eq!((total(0), total(1)), (100, 4950));
            assert!(rows.len() <= room);
            let is_heaviest =
                |row: &Row| row.values == [1, 99] && row.frames(&table).count() == 100;
            assert_eq!(rows.iter().any(is_heaviest), room > 1);
        }
    }
}
