//! The stacks that first touched the pages which no hook explains.

use super::{LargeRow, Profile};
use crate::stacks::{Ranking, Reader};
use ptally_base::units::size;
use ptally_ledger::{StackBytes, path};
use ptally_store::{Error, Metric, UNSEEN_TOUCH_HEAP};

/// Less than this is not worth a table.
const LEAST_SHOWN: u64 = 4 << 20;

/// The rows in which such pages may lie.
pub(super) const ROWS: [&str; 4] = ["mmap", path::UNEXPLAINED, path::UNSPLIT, path::LIVE];

/// What page faults tell of one ledger.
pub(super) struct Touched {
    ranking: Ranking,
    /// The bytes whose first touch was not seen.
    unseen: u64,
}

impl Touched {
    pub fn of(reader: &mut Reader, stacks: &[StackBytes]) -> Result<Self, Error> {
        let sites = reader.recording.sites()?;
        let (unseen, seen): (Vec<&StackBytes>, Vec<_>) = stacks.iter().partition(|one| {
            let heap = (sites.get(one.stack)).and_then(|site| site.heap_name.as_deref());
            heap == Some(UNSEEN_TOUCH_HEAP)
        });
        let seen = seen.iter().map(|one| (one.stack, one.resident));
        Ok(Self {
            ranking: Ranking::of_bytes(reader, Metric::Resident, seen)?,
            unseen: (unseen.iter().map(|one| one.resident)).fold(0, u64::saturating_add),
        })
    }

    fn seen(&self) -> u64 {
        self.ranking.total.value.unsigned_abs()
    }

    /// Says how the stacks are known, and what they leave out.
    pub fn note(&self) -> Option<String> {
        let all = self.seen().saturating_add(self.unseen);
        (all >= LEAST_SHOWN).then(|| {
            format!(
                "of {} that no hook explains, {} is in the metric `resident` under the stacks that first touched its pages, \
                 by an estimate from page faults; {} has no stack, as its first touch was not seen",
                size(all),
                size(self.seen()),
                size(self.unseen)
            )
        })
    }

    /// Whether the stacks say more of `row` than those of `other`.
    pub fn says_more(&self, other: Option<&Profile>, row: Option<&LargeRow>) -> bool {
        let leads = |ranking: &Ranking| {
            let functions = ranking.functions().into_iter();
            let large = functions.filter(|one| one.own.value >= ranking.total.value / 10);
            large.map(|one| one.line).collect::<Vec<_>>()
        };
        self.seen() >= LEAST_SHOWN
            && match other.map(|other| &other.ranking) {
                // Where those who map are those who touch, the exact figures are the better ones.
                Some(mapped) if mapped.metric == Metric::Mapped => {
                    let mappers = leads(mapped);
                    let touchers = leads(&self.ranking);
                    self.seen() >= row.map_or(0, |row| row.bytes / 2)
                        && (touchers.is_empty()
                            || (touchers.iter()).any(|toucher| {
                                (mappers.iter()).all(|its| its.function() != toucher.function())
                            }))
                }
                other => other.is_none_or(|other| other.total.value < self.ranking.total.value),
            }
    }

    pub fn into_profile(self) -> Profile {
        Profile {
            small_part_of: None,
            title: "First touch of resident pages that no hook explains",
            is_sampled: true,
            is_estimated: true,
            is_partial: false,
            is_from_faults: true,
            ranking: self.ranking.into(),
        }
    }
}
