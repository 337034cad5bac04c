//! What a recording or a ledger saw, and what it did not. Every view asks here.

mod heap;
mod peak;
mod words;

pub use heap::Place;
pub use peak::PeakRss;
pub(crate) use peak::Spike;
pub use words::{limits, whose};

use ptally_base::Mirror;
use ptally_formats::json;
use ptally_ledger::{Explanation, Incomplete, SiteId};
use ptally_process::Pid;
use ptally_store::{Amount, Error, EventKind, LedgerInfo, Process, Reason, Recording, Upid, key};
use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A smaller difference between two measures of one thing may be the measuring's alone.
const NOISE: u64 = 1 << 20;
/// Compilers and interpreters keep up to this much beside `malloc` as a matter of course.
pub(crate) const LEAST_SECOND_HEAP: u64 = 16 << 20;
/// From this share of its limit, a cgroup can be killed before the next snapshot.
const NEAR_LIMIT_PERCENT: u64 = 85;

/// A process image, as far as is needed to name it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProcessName {
    /// Its number in the recording.
    pub upid: Upid,
    /// The kernel's id.
    pub pid: Pid,
    /// Its short name.
    pub name: String,
}

impl From<&Process> for ProcessName {
    fn from(process: &Process) -> Self {
        Self {
            upid: process.upid,
            pid: process.pid,
            name: process.name.clone(),
        }
    }
}

/// One process's part of a gap.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProcessBytes {
    /// The process.
    #[serde(flatten)]
    pub process: ProcessName,
    /// The most in any of its ledgers.
    pub bytes: u64,
    /// In its last ledger.
    pub bytes_at_end: u64,
}

/// Something that was not seen. Lists of shares have the largest first.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Gap {
    /// The recorder has not finished, or never will.
    Unfinished,
    /// The kernel killed processes for lack of memory. Without `kills` that is only likely, since
    /// the recorder died too.
    OomKill {
        /// How many it killed.
        kills: Option<u64>,
        /// The cgroup's own limit.
        limit: Option<u64>,
        /// What the cgroup was last charged.
        used: Option<u64>,
    },
    /// A saved map does not give every resident byte.
    IncompleteMap {
        /// Why not.
        #[serde(serialize_with = "as_json")]
        cause: Incomplete,
    },
    /// The recording ended before the program.
    EndedEarly,
    /// The command ended, and the recording with it, before these descendants.
    StillRunning {
        /// The descendants.
        processes: Vec<ProcessName>,
    },
    /// Heap events that never reached the recorder.
    LostEvents {
        /// How many.
        count: u64,
    },
    /// Processes whose `malloc` could not be hooked, with their peaks of RSS.
    Unhooked {
        /// What kept the agent out.
        why: String,
        /// The processes.
        processes: Vec<ProcessBytes>,
    },
    /// Memory of hooked processes that did not come through the hooks.
    UnseenHeap {
        /// Where it lies.
        place: Place,
        /// How much each process has there.
        processes: Vec<ProcessBytes>,
    },
    /// Heaps that are known only by polling the profile that Go's runtime keeps.
    GoProfile {
        /// Their processes.
        processes: Vec<ProcessName>,
    },
    /// Blocks that the hooks count as live, and the allocator does not.
    UnseenFrees {
        /// How much of them each process has.
        processes: Vec<ProcessBytes>,
    },
}

fn as_json<S: Serializer>(cause: &Incomplete, to: S) -> Result<S::Ok, S::Error> {
    json::Incomplete::of(cause).serialize(to)
}

impl Gap {
    /// Whether a view says it before anything else.
    pub fn is_warning(&self) -> bool {
        matches!(
            self,
            Self::Unfinished
                | Self::OomKill { .. }
                | Self::IncompleteMap { .. }
                | Self::StillRunning { .. }
        )
    }

    /// Whether the program went on, or would have, after the last that was recorded of it.
    pub fn cuts_short(&self) -> bool {
        matches!(
            self,
            Self::Unfinished | Self::OomKill { .. } | Self::EndedEarly | Self::StillRunning { .. }
        )
    }

    /// Whether it bears only on what the hooks count.
    pub fn is_of_hooks(&self) -> bool {
        matches!(
            self,
            Self::LostEvents { .. }
                | Self::Unhooked { .. }
                | Self::UnseenHeap { .. }
                | Self::UnseenFrees { .. }
                | Self::GoProfile { .. }
        )
    }

    /// The processes that it has bytes of.
    pub fn shares(&self) -> &[ProcessBytes] {
        match self {
            Self::Unhooked { processes, .. }
            | Self::UnseenHeap { processes, .. }
            | Self::UnseenFrees { processes } => processes,
            _ => &[],
        }
    }

    /// Its bytes in the process `upid`.
    pub fn share_of(&self, upid: Upid) -> Option<&ProcessBytes> {
        (self.shares().iter()).find(|share| share.process.upid == upid)
    }
}

/// The coverage of some processes of a recording, or of one ledger.
#[derive(Debug, Default)]
pub struct Coverage {
    /// The warnings are first.
    pub gaps: Vec<Gap>,
    /// `None` if no RSS was seen at all, and for one ledger.
    pub peak_rss: Option<PeakRss>,
    /// Where a process was once larger than its ledgers show.
    pub(crate) spikes: Vec<Spike>,
    /// What each site had mapped, in the ledger in which its process had the most.
    pub(crate) most_mapped: Vec<(SiteId, u64)>,
    /// The most that the hooks saw live in one process.
    largest_heap: u64,
    /// When each process started and ended, by upid.
    lifetimes: FxHashMap<Upid, (u64, u64)>,
}

/// A process with those of its ledgers that were read, oldest first.
struct Examined<'a> {
    process: &'a Process,
    ledgers: Vec<(LedgerInfo, Explanation)>,
}

impl Examined<'_> {
    /// Whether it got a ledger as it exited or exec'd, which a killed process does not.
    fn has_last_ledger(&self) -> bool {
        (self.ledgers.iter()).any(|(info, _)| info.reason == Reason::End)
    }

    fn most_mapped(&self) -> &[(SiteId, u64)] {
        let each = self.ledgers.iter().map(|(_, ledger)| &ledger.mapped[..]);
        let most =
            each.max_by_key(|sites| sites.iter().map(|site| u128::from(site.1)).sum::<u128>());
        most.unwrap_or_default()
    }
}

impl Coverage {
    /// Of a snapshot from outside, or a saved map.
    pub fn of_ledger(ledger: &Explanation) -> Self {
        let gap = ledger.incomplete.map(|cause| Gap::IncompleteMap { cause });
        Self {
            gaps: gap.into_iter().collect(),
            ..Self::default()
        }
    }

    /// Of the processes that `selector` selects, as `--process` takes it.
    pub fn of(recording: &Recording, selector: Option<&str>) -> Result<Self, Error> {
        let (all, selected) = (recording.processes()?, recording.select(selector)?);
        let mut ledgers = FxHashMap::<Upid, Vec<LedgerInfo>>::default();
        for ledger in recording.ledgers()? {
            ledgers.entry(ledger.upid).or_default().push(ledger);
        }
        let mut examined = Vec::new();
        for process in &selected {
            let own = ledgers.get(&process.upid).map_or(&[][..], Vec::as_slice);
            let read = |info: LedgerInfo| Ok((info, recording.ledger_figures(info.id)?));
            let ledgers = worth_reading(own).map(read).collect::<Result<_, Error>>()?;
            examined.push(Examined { process, ledgers });
        }

        let mut gaps = endings(recording, &all, &examined)?;
        let mut ledgers = examined.iter().flat_map(|examined| &examined.ledgers);
        let cause = ledgers.find_map(|(_, ledger)| ledger.incomplete);
        gaps.extend(cause.map(|cause| Gap::IncompleteMap { cause }));
        let lost = recording.number(key::HEAP_DROPPED)?.filter(|&n| n > 0);
        gaps.extend(lost.map(|count| Gap::LostEvents { count }));
        gaps.extend(unhooked(&selected));
        if recording.has_event(EventKind::Heap)? {
            gaps.extend(heap::gaps(recording, &all, &examined)?);
        }
        gaps.sort_by_key(|gap| !gap.is_warning());

        let of_command = recording.number(key::PEAK_RSS)?;
        let peak_rss = PeakRss::of(&examined, of_command, selected.len() == all.len());
        let lifetime = |p: &Process| (p.upid, (p.start_ts, p.end_ts.unwrap_or(u64::MAX)));
        Ok(Self {
            gaps,
            spikes: peak::spikes(&examined, &all, peak_rss.as_ref()),
            peak_rss,
            most_mapped: (examined.iter().flat_map(Examined::most_mapped).copied()).collect(),
            largest_heap: selected.iter().map(|p| p.heap_peak).max().unwrap_or(0),
            lifetimes: selected.iter().map(lifetime).collect(),
        })
    }

    /// The gaps that a view says before anything else.
    pub fn warnings(&self) -> impl Iterator<Item = &Gap> {
        self.gaps.iter().filter(|gap| gap.is_warning())
    }

    /// Why what the program did last is unknown, if it is.
    pub fn cut_short(&self) -> Option<&Gap> {
        self.gaps.iter().find(|gap| gap.cuts_short())
    }

    /// Whether the hooks may count blocks of `upid` as live that were freed.
    pub fn missed_frees_of(&self, upid: Upid) -> bool {
        (self.gaps.iter())
            .any(|gap| matches!(gap, Gap::UnseenFrees { .. }) && gap.share_of(upid).is_some())
    }

    /// The gaps that keep the hooks' figures from being called the heap's.
    pub fn major_heap_gaps(&self) -> impl Iterator<Item = &Gap> {
        self.gaps.iter().filter(|gap| {
            let largest = gap.shares().first().map_or(0, |share| share.bytes);
            match gap {
                Gap::LostEvents { .. } | Gap::UnseenFrees { .. } => true,
                // Every program of that runtime has some.
                Gap::UnseenHeap {
                    place: Place::Runtime(_),
                    ..
                } => largest > self.largest_heap / 4,
                Gap::UnseenHeap { place, .. } if !place.is_bounded() => true,
                Gap::UnseenHeap { .. } => largest > self.largest_heap.max(LEAST_SECOND_HEAP),
                _ => largest > self.largest_heap.max(heap::LEAST_OUTSIDE),
            }
        })
    }

    /// Whether `requested` is surely more than `processes` can have had resident together.
    pub fn exceeds_rss(&self, processes: &[Process], requested: Amount) -> bool {
        let of_any = self.peak_rss.as_ref().and_then(|peak| peak.at_most);
        let most = |process: &Process| match process.peak_rss_final || process.end_ts.is_none() {
            true => process.peak_rss,
            false => of_any.unwrap_or(u64::MAX),
        };
        let most = processes.iter().map(most).fold(0, u64::saturating_add);
        let doubt = requested.standard_error().saturating_mul(3).max(NOISE);
        (1..requested.value.unsigned_abs().saturating_sub(doubt)).contains(&most)
    }

    /// The most that processes can have held at one time, of so many bytes by upid.
    pub fn most_at_once(&self, bytes: impl Iterator<Item = (Upid, u64)>) -> u64 {
        let mut changes = Vec::new();
        for (upid, bytes) in bytes {
            let (start, end) = self.lifetimes.get(&upid).copied().unwrap_or((0, u64::MAX));
            let end = end.max(start.saturating_add(1));
            changes.extend([(start, i128::from(bytes)), (end, -i128::from(bytes))]);
        }
        changes.sort_unstable();
        let levels = changes.iter().scan(0, |level, (_, change)| {
            *level += change;
            Some(*level)
        });
        u64::try_from(levels.max().unwrap_or(0)).unwrap_or(u64::MAX)
    }

    /// Makes a ledger of the process `upid` claim no more for the hooks than they saw.
    pub fn correct(&self, upid: Upid, ledger: &mut Explanation) {
        let has_gap = self.gaps.iter().any(|gap| gap.share_of(upid).is_some());
        if has_gap {
            ledger.hooks_saw = heap::share_seen(ledger).filter(|&share| share < 0.99);
        }
    }
}

/// The largest of a process's ledgers, those that it waited for, and each at which its size had
/// changed. Reading every ledger of a steady server would only slow each view.
fn worth_reading(own: &[LedgerInfo]) -> impl Iterator<Item = LedgerInfo> {
    let walks = own
        .iter()
        .filter(|ledger| !matches!(ledger.reason, Reason::Peak | Reason::Death));
    let largest = walks.max_by_key(|ledger| ledger.rss).map(|walk| walk.id);
    let last = own.last().map(|ledger| ledger.id);
    let mut read_at = 0;
    own.iter().copied().filter(move |ledger| {
        let is_read = matches!(ledger.reason, Reason::End | Reason::Peak | Reason::Death)
            || [largest, last].contains(&Some(ledger.id))
            || ledger.rss.abs_diff(read_at) > (read_at / 8).max(NOISE);
        if is_read {
            read_at = ledger.rss;
        }
        is_read
    })
}

/// The ways in which the recording stops short of the program's own end.
fn endings(
    recording: &Recording,
    all: &[Process],
    examined: &[Examined],
) -> Result<Vec<Gap>, Error> {
    let is_finished = recording.number(key::COMPLETE)? == Some(1);
    let kills = recording.number(key::OOM_KILLS)?;
    let limit = recording.number(key::MEMORY_LIMIT)?;
    let used = recording.number(key::MEMORY_USED)?;
    let was_near_limit =
        (limit.zip(used)).is_some_and(|(limit, used)| used >= limit / 100 * NEAR_LIMIT_PERCENT);
    // The count is the cgroup's, which others may share.
    let exited = |one: &Examined| {
        one.has_last_ledger() || (one.process.peak_rss_final && one.ledgers.is_empty())
    };
    let kills = kills.filter(|&kills| kills > 0 && !(is_finished && examined.iter().all(exited)));
    let mut gaps = Vec::new();
    gaps.extend((!is_finished).then_some(Gap::Unfinished));
    if kills.is_some() || (!is_finished && was_near_limit) {
        gaps.push(Gap::OomKill { kills, limit, used });
    }
    // What `explain` saves is one moment, and is meant to be.
    let is_one_moment = recording.number(key::END)? == Some(recording.start()?);
    if !is_finished || is_one_moment {
        return Ok(gaps);
    }
    // One in another pid namespace cannot be watched.
    let runs = |process: &&Process| process.end_ts.is_none() && process.pid != Pid::default();
    if recording.text(key::OUTCOME)?.is_none() {
        gaps.extend(all.iter().find(runs).map(|_| Gap::EndedEarly));
    } else {
        let running = examined.iter().map(|one| one.process).filter(runs);
        let processes: Vec<_> = running.map(ProcessName::from).collect();
        gaps.extend((!processes.is_empty()).then_some(Gap::StillRunning { processes }));
    }
    Ok(gaps)
}

/// Gathers `shares` by their key, the largest of each first.
fn grouped<K: Ord>(
    shares: impl Iterator<Item = (K, ProcessBytes)>,
) -> BTreeMap<K, Vec<ProcessBytes>> {
    let mut groups = BTreeMap::<K, Vec<ProcessBytes>>::new();
    for (key, share) in shares {
        groups.entry(key).or_default().push(share);
    }
    for group in groups.values_mut() {
        group.sort_by_key(|share| Reverse(share.bytes));
    }
    groups
}

fn unhooked(processes: &[Process]) -> impl Iterator<Item = Gap> {
    let shares = processes.iter().filter_map(|process| {
        let share = ProcessBytes {
            process: process.into(),
            bytes: process.peak_rss,
            bytes_at_end: process.peak_rss,
        };
        Some((process.heap_unseen.clone()?, share))
    });
    (grouped(shares).into_iter()).map(|(why, processes)| Gap::Unhooked { why, processes })
}
