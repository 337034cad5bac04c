//! Each gap as a sentence, so that all views say the same. The sentences hold the target's text.

use super::{Coverage, Gap, Place, ProcessBytes, ProcessName};
use ptally_base::units::{count, size};
use ptally_store::{Error, Process, Recording};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

/// Names the first few of `processes`, and counts the rest.
fn list(processes: impl ExactSizeIterator<Item = impl Display>) -> String {
    const NAMED: usize = 5;
    let more = match processes.len().saturating_sub(NAMED) {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    let names: Vec<_> = processes.take(NAMED).map(|one| one.to_string()).collect();
    names.join(", ") + &more
}

/// Names the process of a peak, which the kernel may have left unnamed.
pub fn whose(process: Option<&ProcessName>) -> String {
    process.map_or(
        "a process that ended between two polls".to_owned(),
        ProcessName::to_string,
    )
}

impl Display for ProcessName {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{} (pid {})", self.name, self.pid)
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Allocator(name) => write!(
                f,
                "in {name}, which the program has built in or calls directly"
            ),
            Self::Runtime(name) => write!(f, "under runtime/{name}, which manages its own heap"),
            Self::Unexplained => f.write_str("in anonymous memory that no ledger explains"),
            Self::PythonArenas => f.write_str(
                "in CPython's arenas for small objects; PYTHONMALLOC=malloc sends those through the hooks",
            ),
            Self::Mappings => f.write_str(
                "in mappings of its own, which may hold an allocator that the hooks do not see; the metric `mapped` has the stacks of those made during the recording",
            ),
        }
    }
}

/// Such as `up to 12.0 MiB of cc1 (pid 7), cc1 (pid 9)`.
fn amount_of(shares: &[ProcessBytes]) -> String {
    let largest = size(shares.first().map_or(0, |share| share.bytes));
    let each = if shares.len() > 1 { "up to " } else { "" };
    format!("{each}{largest} of {}", names(shares))
}

fn names(shares: &[ProcessBytes]) -> String {
    list(shares.iter().map(|share| &share.process))
}

impl Display for Gap {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Unfinished => f.write_str(
                "the recording is unfinished, and is not complete beyond its last snapshot: it is still being written, or ptally was killed or could not write",
            ),
            Self::OomKill { kills, limit, used } => {
                let limit = limit.map_or("no limit of its own".to_owned(), |limit| {
                    format!("a memory limit of {}", size(limit))
                });
                match kills {
                    Some(1) => write!(f, "out of memory: the kernel's OOM killer ended a process of the cgroup, which has {limit}"),
                    Some(kills) => write!(f, "out of memory: the kernel's OOM killer ended {} processes of the cgroup, which has {limit}", count(*kills)),
                    None => write!(
                        f,
                        "unless it still runs, it was most likely out of memory, and the kernel's OOM killer ended ptally too: the cgroup was last charged {}, and has {limit}",
                        size(used.unwrap_or(0))
                    ),
                }
            }
            Self::IncompleteMap { cause } => cause.fmt(f),
            Self::EndedEarly => f.write_str(
                "the recording ended before the program did, so what came later is unknown",
            ),
            Self::StillRunning { processes } => write!(
                f,
                "still running, and no longer recorded: {}. Their peaks may have come later; `record --wait -- COMMAND` follows descendants to their end",
                list(processes.iter())
            ),
            Self::LostEvents { count: lost } => write!(
                f,
                "the heap figures are inexact, since the recording lost heap events: {}",
                count(*lost)
            ),
            Self::Unhooked { why, processes } => write!(
                f,
                "the hooks could not see the heap of {}: {why}",
                names(processes)
            ),
            Self::UnseenHeap { place: place @ Place::Mappings, processes } => {
                write!(f, "{} is {place}", amount_of(processes))
            }
            Self::UnseenHeap { place, processes } => write!(
                f,
                "the hooks did not see {}: it is {place}",
                amount_of(processes)
            ),
            Self::GoProfile { processes } => write!(
                f,
                "the stacks of {} are from Go's own profile, which is sampled and was polled: they leave out garbage, and the last moment before the end",
                list(processes.iter())
            ),
            Self::UnseenFrees { processes } => write!(
                f,
                "the hooks missed frees: they count {} as live, which its allocator does not",
                amount_of(processes)
            ),
        }
    }
}

impl Coverage {
    /// The value of the key `coverage` in a command's JSON.
    pub fn to_json(&self) -> Value {
        let with_text = |gap: &Gap| {
            let mut object = json!(gap);
            object["text"] = gap.to_string().into();
            object
        };
        json!({
            "gaps": Value::from_iter(self.gaps.iter().map(with_text)),
            "peak_rss": self.peak_rss,
        })
    }
}

/// What limits the recording of `processes`, a sentence each, besides the gaps that are warnings.
pub fn limits(
    recording: &Recording,
    processes: &[Process],
    coverage: &Coverage,
) -> Result<Vec<String>, Error> {
    let warned: Vec<_> = coverage
        .warnings()
        .chain(coverage.major_heap_gaps())
        .collect();
    // The recorder's own note says which limit ended it.
    let is_left = |gap: &&Gap| !warned.contains(gap) && **gap != Gap::EndedEarly;
    let gaps = coverage.gaps.iter().filter(is_left);
    let mut notes: Vec<_> = gaps.map(Gap::to_string).collect();
    let mut told = BTreeMap::<_, Vec<_>>::new();
    for note in recording.notes()? {
        match note
            .upid
            .map(|upid| processes.iter().find(|process| process.upid == upid))
        {
            None => notes.push(note.text),
            Some(process) => process.into_iter().for_each(|process| {
                told.entry(note.text.clone())
                    .or_default()
                    .push(ProcessName::from(process))
            }),
        }
    }
    notes.extend(
        told.iter()
            .map(|(text, names)| format!("{}: {text}", list(names.iter()))),
    );
    Ok(notes)
}
