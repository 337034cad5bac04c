//! Sets what the hooks saw of each process against what its ledgers found.

use super::{Examined, Gap, NOISE, ProcessBytes, grouped};
use ptally_ledger::{Explanation, HeapSummary, path};
use ptally_store::{Error, GO_HEAP, LedgerInfo, PYTHON_HEAP, Process, Reason, Recording, Upid};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// Nearly every program has a little anonymous memory that is not from `malloc`.
pub(super) const LEAST_OUTSIDE: u64 = 4 << 20;

/// Where memory lies that did not come through the hooks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Place {
    /// In an allocator that the ledger walked, by its name.
    Allocator(String),
    /// In a runtime's own heap, by the name of its row under `runtime`.
    Runtime(String),
    /// In anonymous memory that nothing is known of.
    Unexplained,
    /// In the arenas of CPython's small objects.
    PythonArenas,
    /// In the program's own anonymous mappings: buffers, or an allocator that no ledger knows.
    Mappings,
}

impl Place {
    /// Whether its bytes may be an allocator's that the ledger does not know.
    pub fn may_be_any_heap(&self) -> bool {
        matches!(self, Self::Unexplained | Self::Mappings)
    }

    /// Whether the hooks still see the program's allocator, and see this memory being mapped. The
    /// heap is then at most the sum of both.
    pub fn is_bounded(&self) -> bool {
        matches!(self, Self::PythonArenas | Self::Mappings)
    }
}

/// The resident bytes of each runtime that it did not get from `malloc`.
fn runtimes(ledger: &Explanation) -> Vec<(Place, u64)> {
    let mut sizes = BTreeMap::<&str, u64>::new();
    for entry in &ledger.entries {
        let mut names = entry.path.split('/');
        if let (Some("runtime"), Some(name)) = (names.next(), names.next()) {
            *sizes.entry(name).or_default() += entry.resident;
        }
    }
    let moved = ledger.heaps.iter().map(|heap| heap.moved);
    let from_malloc = moved.fold(0, u64::saturating_add);
    let place = |(name, bytes): (&str, u64)| {
        let place = match name {
            "python" => Place::PythonArenas,
            _ => Place::Runtime(name.to_owned()),
        };
        (place, bytes.saturating_sub(from_malloc))
    };
    sizes.into_iter().map(place).collect()
}

/// The live bytes that the allocators' walks found, and how many of those the hooks missed.
fn walked(ledger: &Explanation) -> (u64, u64) {
    let live = ledger.reconciliation.as_ref().map_or(0, |sums| sums.live);
    match (&ledger.hooks, ledger.hooks_saw) {
        (Some(hooks), _) => (live, hooks.unseen),
        // Older recordings have only a share, with the sampling's error in it.
        (None, Some(share)) if share < 0.5 => (live, (live as f64 * (1.0 - share)) as u64),
        (None, _) => (live, 0),
    }
}

/// The memory in one ledger that did not come through the hooks, where it is worth a word.
fn unseen(process: &Process, info: &LedgerInfo, ledger: &Explanation) -> Vec<(Place, u64)> {
    let is_walk = ledger.carried_from.is_none();
    let is_at_rest = is_walk && !matches!(info.reason, Reason::Growth | Reason::Periodic);
    let (live, missed) = walked(ledger);
    // Blocks that the hooks saw and no walk found: their allocator is unknown to the ledger, or
    // they came or went while it was taken.
    let requested = (ledger.reconciliation.as_ref()).and_then(|sums| sums.requested);
    let unwalked = match requested {
        Some(requested) if is_at_rest => requested.saturating_sub(live),
        _ if is_walk => process.heap_peak.saturating_sub(live),
        _ => (process.heap_peak).saturating_sub(ledger.resident_under("heap")),
    };
    let unexplained = match is_walk {
        // With no allocator found, that is the program's break.
        true if ledger.heaps.is_empty() => {
            ledger.resident_under(path::UNEXPLAINED) + ledger.resident_under(path::UNSPLIT)
        }
        true => ledger.resident_under(path::UNEXPLAINED),
        false => 0,
    };
    let mapped = ledger.resident_under("mmap");
    let anonymous = (mapped + unexplained).saturating_sub(unwalked);
    // A mapping that is made during a walk has no name yet.
    let nameless = if is_at_rest {
        unexplained.min(anonymous)
    } else {
        0
    };
    let mut places = runtimes(ledger);
    places.push((Place::Unexplained, nameless));
    places.push((Place::Mappings, anonymous - nameless));
    places.retain(|&(_, bytes)| bytes >= LEAST_OUTSIDE);
    // A second allocator of which the hooks saw nothing may have been emptied before the walk.
    let emptied = |heap: &HeapSummary| match heap.unseen >= heap.live.max(1) {
        true if ledger.heaps.len() > 1 => {
            (heap.resident).saturating_sub(process.heap_peak.saturating_mul(2))
        }
        _ => 0,
    };
    let weight = |heap: &&HeapSummary| (heap.unseen.max(emptied(heap)), heap.live);
    if let Some(heap) = ledger.heaps.iter().max_by_key(weight)
        && let missed = missed.max(emptied(heap))
        && missed >= NOISE
        && (is_at_rest || ledger.hooks.is_some())
    {
        places.push((Place::Allocator(heap.allocator.clone()), missed));
    }
    places
}

/// The share of all that may be heap in `ledger` which the hooks saw.
pub(super) fn share_seen(ledger: &Explanation) -> Option<f64> {
    let (live, _) = walked(ledger);
    let rows = ["runtime", "mmap", path::UNEXPLAINED].map(|row| ledger.resident_under(row));
    let whole = rows.into_iter().fold(live, u64::saturating_add);
    Some(ledger.hooks_saw? * live as f64 / whole.max(1) as f64)
}

/// The processes that have stacks in the heap called `name`.
fn with_heap(recording: &Recording, name: &str) -> Result<BTreeSet<Upid>, Error> {
    let sites = recording.sites()?.all().iter();
    let own = sites.filter(|site| site.heap_name.as_deref() == Some(name));
    Ok(own.map(|site| site.upid).collect())
}

/// The processes whose hooks saw CPython's small objects. A forked child may have made none yet.
fn with_small_objects(recording: &Recording, all: &[Process]) -> Result<BTreeSet<Upid>, Error> {
    let mut hooked = with_heap(recording, PYTHON_HEAP)?;
    let mut commands = BTreeMap::new();
    for process in all {
        let of_parent = process.parent_upid.and_then(|parent| commands.get(&parent));
        if hooked.contains(&process.upid) || of_parent == Some(&&process.cmdline) {
            commands.insert(process.upid, &process.cmdline);
            hooked.insert(process.upid);
        }
    }
    Ok(hooked)
}

/// What the hooks missed in the processes that had them.
pub(super) fn gaps(
    recording: &Recording,
    all: &[Process],
    examined: &[Examined],
) -> Result<Vec<Gap>, Error> {
    let (python, go) = (
        with_small_objects(recording, all)?,
        with_heap(recording, GO_HEAP)?,
    );
    let has_stacks = |place: &Place, upid| match place {
        Place::PythonArenas => python.contains(&upid),
        Place::Runtime(name) => name == GO_HEAP && go.contains(&upid),
        _ => false,
    };
    let (mut heaps, mut frees) = (Vec::new(), Vec::new());
    for Examined { process, ledgers } in examined {
        if process.heap_unseen.is_some() {
            continue;
        }
        let nothing = || ProcessBytes {
            process: (*process).into(),
            bytes: 0,
            bytes_at_end: 0,
        };
        let (mut places, mut stale) = (BTreeMap::new(), nothing());
        for (index, (info, ledger)) in ledgers.iter().enumerate() {
            let note = |share: &mut ProcessBytes, bytes: u64| {
                share.bytes = share.bytes.max(bytes);
                share.bytes_at_end = if index + 1 == ledgers.len() { bytes } else { 0 };
            };
            for (place, bytes) in unseen(process, info, ledger) {
                if !has_stacks(&place, process.upid) {
                    note(places.entry(place).or_insert_with(nothing), bytes);
                }
            }
            let hooks = ledger.hooks.as_ref();
            note(&mut stale, hooks.map_or(0, |hooks| hooks.stale));
        }
        heaps.extend(places);
        frees.extend((stale.bytes >= NOISE).then_some(((), stale)));
    }
    let heaps = grouped(heaps.into_iter()).into_iter();
    let frees = grouped(frees.into_iter()).into_values();
    let heaps = heaps.map(|(place, processes)| Gap::UnseenHeap { place, processes });
    let frees = frees.map(|processes| Gap::UnseenFrees { processes });
    let polled = examined.iter().filter(|one| go.contains(&one.process.upid));
    let processes: Vec<_> = polled.map(|one| one.process.into()).collect();
    let profiles = (!processes.is_empty()).then_some(Gap::GoProfile { processes });
    Ok(heaps.chain(frees).chain(profiles).collect())
}
