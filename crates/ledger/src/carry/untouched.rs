//! Places the growth of RSS that no event accounts for.
//!
//! No hook sees a page being touched. So a place that had untouched pages at the walk gets only
//! the growth that cannot lie anywhere else, and the rest stays unexplained.

use super::sum;
use crate::{Explanation, SiteId, path};
use ptally_process::{AddressRange, Share};

/// Every program has about this much in variables and on its stack that it has not touched.
const SLIGHT: u64 = 1 << 20;
/// One write can bring in a huge page, so only more than that shows that a place is being filled.
const LEAST_FILLED: u64 = 3 << 20;

/// Memory whose making the hooks saw.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Place {
    /// The blocks of one stack.
    Blocks(SiteId),
    /// The mappings of the row with this path.
    Mappings(String),
}

/// The places that were being filled between the walks `before` and `walked`.
pub(super) fn filling(walked: &Explanation, before: &Explanation) -> Vec<Place> {
    let of_stack = |site| {
        let found = before.stacks.iter().find(|one| one.stack == site);
        found.map_or(0, |one| one.resident)
    };
    let stacks = (walked.stacks.iter())
        .filter(|one| one.resident >= LEAST_FILLED)
        .filter(|one| one.resident >= of_stack(one.stack) + LEAST_FILLED);
    let rows = (walked.entries.iter())
        .filter(|row| row.resident >= LEAST_FILLED && path::is_under(&row.path, "mmap"))
        .filter(|row| row.resident >= before.resident_under(&row.path) + LEAST_FILLED);
    (stacks.map(|one| Place::Blocks(one.stack)))
        .chain(rows.map(|row| Place::Mappings(row.path.clone())))
        .collect()
}

/// The untouched bytes of a walk that a program can write to without any call.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spare {
    /// In global variables.
    variables: u64,
    /// In the stacks of other threads than the first.
    pub thread_stacks: u64,
    /// What is resident of the first thread's stack, whose mapping grows as it is used.
    main_stack: u64,
}

impl Spare {
    pub fn of(walked: &Explanation) -> Self {
        let mut spare = Self::default();
        for row in &walked.regions {
            let region = &row.region;
            if region.name == "[stack]" {
                spare.main_stack = region.resident;
            } else if region.protection.write && region.share != Share::Shared {
                let whole = (&row.label, region.size(), region.resident);
                let whole = row.parts.is_empty().then_some(whole);
                let parts = (row.parts.iter())
                    .map(|part| (&part.label, (part.start..part.end).size(), part.resident));
                for (label, size, resident) in parts.chain(whole) {
                    let bytes = size.saturating_sub(resident);
                    match label.split_once(':').map(|(kind, _)| kind) {
                        Some("bss" | "data") => spare.variables += bytes,
                        Some("stack" | "stack?") => spare.thread_stacks += bytes,
                        _ => {}
                    }
                }
            }
        }
        spare
    }

    /// Those in variables and in a first thread's stack of `stack_size`, unless they are slight.
    pub fn in_variables(&self, stack_size: u64) -> u64 {
        let bytes = self.variables + stack_size.saturating_sub(self.main_stack);
        if bytes > SLIGHT { bytes } else { 0 }
    }
}

/// What is sure to be in each of some places, and in all blocks together.
#[derive(Debug, Default)]
pub(super) struct Placed {
    pub each: Vec<(Place, u64)>,
    pub in_blocks: u64,
}

/// Places `growth` among `places`, each with its untouched bytes. So many more lie `elsewhere`.
pub(super) fn place(
    growth: u64,
    mut places: Vec<(Place, u64)>,
    mut elsewhere: u64,
    filling: &[Place],
) -> Placed {
    let total = |places: &[(Place, u64)], is_wanted: &dyn Fn(&Place) -> bool| {
        let wanted = places.iter().filter(|one| is_wanted(&one.0));
        sum(wanted.map(|one| one.1))
    };
    // A walk came in the midst of a fill, and RSS has grown by just what was left of it.
    let left = total(&places, &|place| filling.contains(place));
    if left > 0 && growth.abs_diff(left) <= left / 10 + SLIGHT {
        places.retain(|one| filling.contains(&one.0));
        elsewhere = 0;
    }
    let all = total(&places, &|_| true).saturating_add(elsewhere);
    let sure = |bytes: u64| growth.saturating_sub(all - bytes).min(bytes);
    Placed {
        in_blocks: sure(total(&places, &|place| matches!(place, Place::Blocks(_)))),
        each: (places
            .into_iter()
            .map(|(place, bytes)| (place, sure(bytes))))
        .filter(|one| one.1 > 0)
        .collect(),
    }
}
