//! Shared memory, counted whole and once.
//!
//! PSS has only the pages that a living process has touched. A database's buffers outlast the
//! connections that filled them, and stay resident with no page table pointing at them.

use ptally_ledger::{Explanation, Finding, FindingKind, regions};
use ptally_process::{Pid, Region, Share};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Shared memory is a finding from this size, if it is also this share of the group's.
const LEAST_FINDING: u64 = 32 << 20;
const LEAST_FINDING_PERCENT: u64 = 20;

/// One segment of shared memory. Its fields are keys of `explain --json`.
#[derive(Clone, Default, Serialize)]
pub struct Segment {
    /// Its row, such as `shared/posix/NAME`. Segments without names have the same.
    pub path: String,
    /// Its pages in memory, whether or not a process has them mapped in.
    pub resident: u64,
    /// The most of it that one process maps, resident or not.
    pub size: u64,
    /// Whether the kernel told of all its pages. If not, `resident` is a lower bound, or an
    /// estimate from the cgroup's charge.
    pub is_whole: bool,
    /// The part of `resident` that is in the group's PSS.
    pub pss: u64,
    /// Its bytes in swap.
    pub swapped: u64,
    /// How many of the group's processes map it.
    pub processes: u64,
    /// The part of `pss` that the ledgers have under `shared`, and not under a runtime or a heap.
    #[serde(skip)]
    pub(super) pss_as_shared: u64,
    /// Resident or in swap, as the kernel has it.
    #[serde(skip)]
    allocated: Option<u64>,
}

/// The segments of some processes, by device, inode and name. System V ids are not inodes.
#[derive(Default)]
pub(super) struct Segments(BTreeMap<(u64, u64, String), Segment>);

impl Segments {
    /// Adds those of one process.
    pub fn add(&mut self, ledger: &Explanation) {
        let mut own = BTreeMap::<_, [u64; 3]>::new();
        for mapped in &ledger.regions {
            let region = &mapped.region;
            let is_segment = region.share == Share::Shared && region.inode != 0;
            let Some((path, label)) = regions::shared_memory(region).filter(|_| is_segment) else {
                continue;
            };
            if regions::is_profilers(&region.name) {
                continue;
            }
            let key = (region.device, region.inode, region.name.clone());
            let segment = self.0.entry(key.clone()).or_insert_with(|| Segment {
                path,
                allocated: allocated(ledger.pid, region),
                ..Segment::default()
            });
            segment.pss += region.proportional;
            if mapped.label == label && mapped.parts.is_empty() {
                segment.pss_as_shared += region.proportional;
            }
            // A process may map the same pages twice, so its largest mapping is all that is sure.
            let [size, resident, swapped] = own.entry(key).or_default();
            *size += region.size();
            *resident = (region.resident + region.hugetlb).max(*resident);
            *swapped = region.swapped.max(*swapped);
        }
        for (key, [size, resident, swapped]) in own {
            self.0.entry(key).and_modify(|segment| {
                segment.processes += 1;
                segment.size = segment.size.max(size);
                segment.resident = segment.resident.max(resident);
                segment.swapped = segment.swapped.max(swapped);
            });
        }
    }

    /// Those that hold anything or may do so, the largest first. If the processes are a whole
    /// cgroup, what that is `charged` for shared memory stands in for what the kernel did not tell.
    pub fn finish(self, charged: Option<u64>) -> Vec<Segment> {
        let whole = |mut segment: Segment| {
            let told = segment
                .allocated
                .unwrap_or(0)
                .saturating_sub(segment.swapped);
            segment.resident = segment.resident.max(segment.pss).max(told);
            segment.is_whole = segment.allocated.is_some();
            segment
        };
        let mut segments: Vec<_> = self.0.into_values().map(whole).collect();
        segments.retain(|segment| segment.resident + segment.swapped > 0 || !segment.is_whole);
        let known = segments.iter().map(|segment| segment.resident).sum();
        let mut left = charged.unwrap_or(0).saturating_sub(known);
        segments.sort_by_key(|segment| Reverse(segment.size));
        for segment in segments.iter_mut().filter(|segment| !segment.is_whole) {
            let more = left.min(
                segment
                    .size
                    .saturating_sub(segment.resident + segment.swapped),
            );
            segment.resident += more;
            left -= more;
        }
        segments.sort_by_key(|segment| Reverse(segment.resident));
        segments
    }
}

#[cfg(not(target_os = "macos"))]
fn allocated(pid: Pid, region: &Region) -> Option<u64> {
    ptally_os::linux::shared_memory::allocated(pid, region)
}

#[cfg(target_os = "macos")]
fn allocated(_: Pid, _: &Region) -> Option<u64> {
    None
}

/// The finding for `segments`, if they are much of `total`. `program` is who maps them.
pub(super) fn finding(segments: &[Segment], total: u64, program: &str) -> Option<Finding> {
    let unowned = segments.iter().filter(|s| s.pss_as_shared == s.pss);
    let bytes: u64 = unowned.clone().map(|segment| segment.resident).sum();
    let largest = unowned.clone().next()?;
    if bytes < LEAST_FINDING.max(total / 100 * LEAST_FINDING_PERCENT) {
        return None;
    }
    let remedy = match program {
        "postgres" | "postmaster" => {
            "lower shared_buffers, which fills as tables are read and never shrinks"
        }
        "nginx" => "make the shared zones smaller: keys_zone, zone= and ssl_session_cache",
        _ => "make the segment smaller, or give its unused pages back with MADV_REMOVE",
    };
    let mut text = format!(
        "is shared memory, counted once; the largest segment is {}",
        largest.path
    );
    let unmapped = bytes - unowned.map(|segment| segment.pss).sum::<u64>();
    if unmapped > bytes / 10 {
        text += &format!(
            ", and {} is in no RSS or PSS here",
            ptally_base::units::size(unmapped)
        );
    }
    Some(Finding {
        kind: FindingKind::SharedMemory,
        bytes,
        text,
        remedy: remedy.to_owned(),
        ..Finding::default()
    })
}
