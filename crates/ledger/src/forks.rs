//! Findings for a forked worker: pages of its own that it could share with its relatives.
//!
//! A fork keeps addresses, so a sample of the worker's private pages is compared with the pages at
//! the same addresses in its parent. One that was filled anew differs; one that was copied for the
//! sake of a counter or a mark is nearly the same.

use crate::fold::share_of;
use crate::likeness::{Part, Sample, common_bytes, is_nearly_same};
use crate::{Entry, Finding, FindingKind};
use ptally_allocators::Host;
use ptally_process::{Address, Process, Relative, Runs};
use ptally_runtimes::PythonCollector;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Every worker copies some pages.
const LEAST_BYTES: u64 = 4 << 20;
/// Workers that load the same are this near in size. What they gather as they serve differs more.
const SAME_SIZE_PERCENT: u64 = 95;
/// With fewer of the copied pages holding collected objects, more than the collector is at work.
const COLLECTORS_PERCENT: u64 = 90;

const PYTHON_COUNTS: &str = "CPython writes a reference count into each object that a worker uses, \
     so keep large shared data in a few objects: bytes, array, mmap or numpy arrays";
const PYTHON_FREEZE: &str = "call gc.freeze() in the parent just before it forks (in gunicorn, in \
     the pre_fork hook)";

/// The findings of `worker`, whose ledger has `entries`. There are none unless it is a fork.
pub fn findings(worker: &Process, entries: &[Entry]) -> Vec<Finding> {
    let anonymous = worker.regions().iter().filter(|r| r.is_anonymous());
    let in_private = anonymous.filter_map(|region| region.private);
    if in_private.fold(0, u64::saturating_add) < LEAST_BYTES {
        return Vec::new();
    }
    let Some(parent) = worker.relative(Relative::Parent) else {
        return Vec::new();
    };
    let parent = Process::new(&*parent, false);
    let private = private_pages(worker);
    let found = [
        copied(worker, &parent, &private),
        loaded_again(worker, &parent, &private),
    ];
    let with_rows = |finding| Finding {
        rows: private_rows(entries),
        ..finding
    };
    found.into_iter().flatten().map(with_rows).collect()
}

fn private_pages(worker: &Process) -> Runs {
    let anonymous = worker.regions().iter().filter(|r| r.is_anonymous());
    let resident = anonymous.flat_map(|region| worker.resident().within(region.range()));
    resident.flat_map(|run| worker.shared().gaps(run)).collect()
}

fn copied(worker: &Process, parent: &Process, private: &Runs) -> Option<Finding> {
    let in_both = private.iter().flat_map(|run| parent.resident().within(run));
    let copies = Alike::find(worker, parent, &in_both.collect())?;
    let (remedy, saves) = if Host::of(worker) == Host::Python {
        python_remedy(worker, parent, &copies)
    } else if Host::of(worker) == Host::Ruby {
        let remedy = "call Process.warmup (before Ruby 3.3, GC.start a few times) in the parent \
             just before it forks";
        (remedy.to_owned(), None)
    } else {
        let remedy = "keep what changes after the fork, such as counters, marks and locks, apart \
             from the data that is only read";
        (remedy.to_owned(), Some(copies.bytes))
    };
    Some(Finding {
        kind: FindingKind::CopyOnWrite,
        bytes: copies.bytes,
        text: "is no longer shared since the fork: copy-on-write made private pages in which \
               little has changed"
            .to_owned(),
        remedy,
        saves,
        ..Finding::default()
    })
}

fn python_remedy(worker: &Process, parent: &Process, copies: &Alike) -> (String, Option<u64>) {
    let both = (format!("{PYTHON_FREEZE}; and {PYTHON_COUNTS}"), None);
    let Some(collector) = PythonCollector::find(parent) else {
        return both;
    };
    if collector.is_frozen(worker) {
        return (PYTHON_COUNTS.to_owned(), None);
    }
    if collector.full_collections(worker) == collector.full_collections(parent) {
        return (format!("{PYTHON_COUNTS}; and {PYTHON_FREEZE}"), None);
    }
    let is_collected = |page: &&Address| PythonCollector::writes_to(parent, **page);
    let collected = copies.sample.iter().filter(is_collected).count() as u64;
    let sampled = copies.sample.len() as u64;
    if collected * 100 < sampled * COLLECTORS_PERCENT {
        return both;
    }
    (
        format!("{PYTHON_FREEZE}, so that the workers' collectors leave its objects alone"),
        Some(share_of(copies.bytes, collected, sampled)),
    )
}

/// What each worker built for itself after the fork. Only in an interpreter is that likely to be
/// code and data that the parent could have loaded; elsewhere it is buffers and tables.
fn loaded_again(worker: &Process, parent: &Process, private: &Runs) -> Option<Finding> {
    let host = Host::of(worker);
    let then = match host {
        Host::Python => "gunicorn --preload, uWSGI without lazy-apps), then call gc.freeze()",
        Host::Ruby => "preload_app in Puma and Unicorn)",
        _ => return None,
    };
    let made_since = |private: &Runs| -> Runs {
        (private.iter().flat_map(|run| parent.resident().gaps(run))).collect()
    };
    let new = made_since(private);
    (new.bytes() >= LEAST_BYTES).then_some(())?;
    let sibling = worker.relative(Relative::ElderSibling)?;
    let sibling = Process::new(&*sibling, false);
    let siblings = made_since(&private_pages(&sibling));
    let bytes = common_bytes(
        Part {
            process: worker,
            pages: &new,
        },
        Part {
            process: &sibling,
            pages: &siblings,
        },
    );
    let [own, others] = [new.bytes(), siblings.bytes()];
    let is_same_size = own.min(others) >= own.max(others) / 100 * SAME_SIZE_PERCENT;
    (bytes >= LEAST_BYTES).then(|| Finding {
        kind: FindingKind::LoadedAfterFork,
        bytes,
        text: "is much like what another worker holds, but each made it after the fork, so it is \
               not shared"
            .to_owned(),
        remedy: format!(
            "if the workers load it as they start, and do not gather it as they serve, load it \
             once in the parent before it forks ({then}"
        ),
        // Ruby keeps its garbage for a while, and workers that do the same work have the same.
        saves: (host == Host::Python && is_same_size).then_some(bytes),
        ..Finding::default()
    })
}

/// Pages that are nearly the same in two processes.
struct Alike {
    /// Estimated from the sample.
    bytes: u64,
    sample: Vec<Address>,
}

impl Alike {
    /// Those among `pages`, if they are worth a finding.
    fn find(one: &Process, other: &Process, pages: &Runs) -> Option<Self> {
        (pages.bytes() >= LEAST_BYTES).then_some(())?;
        let all = Sample::of(one, pages);
        let mut sample = all.pages.clone();
        sample.retain(|&page| is_nearly_same(one, other, page));
        let bytes = all.bytes_of(sample.len());
        (bytes >= LEAST_BYTES).then_some(Self { bytes, sample })
    }
}

/// The top-level rows of anonymous memory, the one with the most private bytes first.
fn private_rows(entries: &[Entry]) -> Vec<String> {
    let mut rows = BTreeMap::<&str, u64>::new();
    for entry in entries {
        let top = entry.path.split('/').next().unwrap_or_default();
        if !["shared", crate::path::KERNEL, crate::path::PROFILER].contains(&top) {
            *rows.entry(top).or_default() += entry.private.unwrap_or(0);
        }
    }
    let mut rows: Vec<_> = rows.into_iter().filter(|&(_, bytes)| bytes > 0).collect();
    rows.sort_by_key(|&(_, bytes)| Reverse(bytes));
    rows.into_iter().map(|(row, _)| row.to_owned()).collect()
}
