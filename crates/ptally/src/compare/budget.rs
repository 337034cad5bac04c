//! What a budget can be set on, and how much of it a source shows.

use super::rows::ancestors;
use super::source::{Content, Source};
use crate::units::{duration, parse_size, size};
use anyhow::Result;
use ptally_ledger::{Entry, How, path};
use ptally_store::{Amount, At, Error, Filter, LedgerInfo, Metric, Recording, key};
use std::time::Duration;

/// A smaller rise in RSS between ledgers casts no doubt on them.
const LEAST_MISSED_PEAK: u64 = 8 << 20;

/// The rows whose names are the ledger's own.
pub const FIXED_ROWS: [&str; 12] = [
    path::REQUESTED,
    path::ROUNDING,
    path::INHERITED,
    path::UNRECORDED,
    path::RELEASABLE,
    path::FRAGMENTED,
    path::CACHED,
    path::METADATA,
    path::UNSPLIT,
    path::KERNEL,
    path::PROFILER,
    path::UNEXPLAINED,
];
/// The rows below which names come from the program or its runtime.
const OPEN_ROWS: [&str; 9] = [
    "stacks",
    "mmap",
    "files",
    "shared",
    "runtime/jvm",
    "runtime/python",
    "runtime/v8",
    "runtime/go",
    "runtime/art",
];

/// A figure in bytes.
#[derive(Clone, Debug, PartialEq)]
pub enum Quantity {
    Rss,
    /// The total of a metric over all stacks.
    Total(Metric),
    /// A row of the ledger with all below it.
    Row(String),
}

#[derive(Clone, Copy, Debug)]
pub enum Limit {
    Bytes(u64),
    /// Of the baseline's figure.
    Percent(f64),
}

#[derive(Clone, Debug)]
pub struct Budget {
    /// As the user wrote it.
    pub name: String,
    pub quantity: Quantity,
    pub limit: Limit,
}

impl Budget {
    /// Reads `PATH=SIZE` or `PATH=N%`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (name, limit) = text
            .rsplit_once('=')
            .ok_or("write a budget like heap/live=200M")?;
        let limit = match limit
            .trim()
            .strip_suffix('%')
            .map(|number| number.trim().parse())
        {
            None => Limit::Bytes(parse_size(limit)?),
            Some(Ok(percent)) if (0.0..f64::INFINITY).contains(&percent) => Limit::Percent(percent),
            Some(_) => return Err(format!("`{limit}` is not a share; write it like 10%")),
        };
        let name = name.trim().trim_end_matches('/');
        let quantity = match name {
            "" => return Err("name a row before the `=`, or `rss` for all of them".to_owned()),
            "rss" => Quantity::Rss,
            "peak" | "peak-heap" => Quantity::Total(Metric::Peak),
            "live" => Quantity::Total(Metric::Live),
            "allocated" => Quantity::Total(Metric::Allocated),
            "mapped" => Quantity::Total(Metric::Mapped),
            _ => Quantity::Row(name.to_owned()),
        };
        Ok(Self {
            name: name.to_owned(),
            quantity,
            limit,
        })
    }
}

/// Whether some ledger could have the row, though this one does not.
fn can_exist(row: &str) -> bool {
    let leads_to = |known: &&str| path::is_under(known, row);
    FIXED_ROWS.iter().chain(&OPEN_ROWS).any(leads_to)
        || OPEN_ROWS.iter().any(|open| path::is_under(row, open))
}

/// What a source shows of one quantity.
#[derive(Default)]
pub struct Reading {
    pub bytes: u64,
    /// The most that it can be, given the bytes that could not be told apart.
    pub at_most: u64,
    /// Why `at_most` is more than `bytes`.
    pub doubt: Option<String>,
    /// Where the figure comes from, and how it is known.
    pub remark: String,
}

impl Reading {
    fn exact(bytes: u64, remark: String) -> Self {
        Self {
            bytes,
            at_most: bytes,
            doubt: None,
            remark,
        }
    }

    fn unknown(why: String) -> Self {
        Self::default().doubted(why)
    }

    /// The same as a lower bound only.
    fn doubted(self, why: String) -> Self {
        Self {
            at_most: u64::MAX,
            doubt: Some(why),
            ..self
        }
    }
}

struct Ledger {
    /// Whose it is and when it was taken.
    place: String,
    entries: Vec<Entry>,
}

impl Ledger {
    fn rows_under<'a>(&'a self, row: &'a str) -> impl Iterator<Item = &'a Entry> {
        self.entries
            .iter()
            .filter(move |entry| path::is_under(&entry.path, row))
    }

    fn bytes_under(&self, row: &str) -> u64 {
        self.rows_under(row)
            .map(|entry| entry.resident)
            .fold(0, u64::saturating_add)
    }

    /// The coarser row that may hold bytes of `row`, and its size.
    fn hiding_place(&self, row: &str) -> Option<(String, u64)> {
        let is_present = |row| self.rows_under(row).next().is_some();
        let coarser = ancestors(row).flat_map(|parent| {
            let is_whole = self.rows_under(parent).all(|entry| entry.path == parent);
            let whole = is_whole.then(|| parent.to_owned());
            whole.into_iter().chain([format!("{parent}/unsplit")])
        });
        // With an allocator that ptally does not know, there are no heap rows at all.
        let has_unknown_heap = path::is_under(row, "heap") && !is_present("heap");
        let places = coarser.chain(has_unknown_heap.then(|| path::UNEXPLAINED.to_owned()));
        let sized = |place: String| {
            let bytes = self.bytes_under(&place);
            (place, bytes)
        };
        let apart = places.filter(|place| !path::is_under(row, place) || !is_present(row));
        apart.map(sized).max_by_key(|&(_, bytes)| bytes)
    }
}

/// Reads quantities off one source: at one moment, or the highest over all.
pub struct Gauge<'a> {
    source: &'a Source,
    process: Option<&'a str>,
    at: Option<At>,
    ledgers: Vec<Ledger>,
}

impl<'a> Gauge<'a> {
    pub fn new(source: &'a Source, process: Option<&'a str>, at: Option<At>) -> Result<Self> {
        source.require_moment(at.unwrap_or_default())?;
        let ledgers = match &source.content {
            Content::Ledger(ledger) => vec![Ledger {
                place: String::new(),
                entries: ledger.entries.clone(),
            }],
            Content::Recording(recording) => ledgers_of(recording, process, at)?,
        };
        Ok(Self {
            source,
            process,
            at,
            ledgers,
        })
    }

    /// Whether `row` is a row here, or could be one.
    pub fn knows(&self, row: &str) -> bool {
        can_exist(row) || self.has(row)
    }

    fn has(&self, row: &str) -> bool {
        self.ledgers
            .iter()
            .any(|ledger| ledger.rows_under(row).next().is_some())
    }

    pub fn read(&self, quantity: &Quantity) -> Result<Reading> {
        let reading = match quantity {
            Quantity::Rss => self.rss()?,
            Quantity::Total(metric) => self.total(*metric)?,
            Quantity::Row(row) => self.allow_for_missed_peak(row, self.row(row))?,
        };
        let is_cut_short = match self.source.recording() {
            Some(_) if matches!(self.at, Some(At::Time(_))) => false,
            Some(recording) => recording.number(key::COMPLETE)? != Some(1),
            None => false,
        };
        Ok(match is_cut_short {
            true => reading.doubted(format!("{} is not complete", self.source.name)),
            false => reading,
        })
    }

    fn row(&self, row: &str) -> Reading {
        let Some(highest) = self
            .ledgers
            .iter()
            .max_by_key(|ledger| ledger.bytes_under(row))
        else {
            return Reading::unknown(format!("{} has no ledger", self.source.name));
        };
        let is_leaf = highest.entries.iter().any(|entry| entry.path == row);
        let remark = match highest.rows_under(row).map(|entry| entry.how).max() {
            None if !self.has(row) => "no ledger has this row".to_owned(),
            Some(How::Estimated) if is_leaf => format!("estimated {}", highest.place),
            Some(How::Guessed) if is_leaf => format!("guessed {}", highest.place),
            _ => highest.place.clone(),
        };
        let mut reading = Reading::exact(highest.bytes_under(row), remark);
        for ledger in &self.ledgers {
            if let Some((place, hidden)) = ledger.hiding_place(row)
                && ledger.bytes_under(row).saturating_add(hidden) > reading.at_most
            {
                reading.at_most = ledger.bytes_under(row).saturating_add(hidden);
                reading.doubt = Some(format!("{} in `{place}` may belong to it", size(hidden)));
            }
        }
        reading
    }

    /// If RSS was once far above every ledger, the live heap may have been too.
    fn allow_for_missed_peak(&self, row: &str, mut reading: Reading) -> Result<Reading> {
        if self.at.is_none() && path::is_under(path::REQUESTED, row) {
            let (highest, in_ledgers) = (self.rss()?.bytes, self.row("").bytes);
            let missed = highest.saturating_sub(in_ledgers);
            if missed > in_ledgers.max(LEAST_MISSED_PEAK)
                && reading.bytes.saturating_add(missed) > reading.at_most
            {
                reading.at_most = reading.bytes.saturating_add(missed);
                reading.doubt = Some(format!(
                    "RSS was once {} above every ledger; try peak-heap, or --at end",
                    size(missed)
                ));
            }
        }
        Ok(reading)
    }

    fn rss(&self) -> Result<Reading> {
        let in_ledgers = self.row("");
        let (Some(recording), None) = (self.source.recording(), self.at) else {
            return Ok(in_ledgers);
        };
        // The kernel keeps the high-water mark, so a spike between two ledgers counts too.
        let processes = recording.select(self.process)?;
        Ok(
            match processes.iter().max_by_key(|process| process.peak_rss) {
                Some(largest) if largest.peak_rss > in_ledgers.bytes => {
                    let remark = format!("VmHWM of {} (pid {})", largest.name, largest.pid);
                    Reading::exact(largest.peak_rss, remark)
                }
                _ => in_ledgers,
            },
        )
    }

    fn total(&self, metric: Metric) -> Result<Reading> {
        let name = &self.source.name;
        let Some(recording) = self.source.recording() else {
            return Ok(Reading::unknown(format!(
                "{name} is a ledger, not a recording of the heap"
            )));
        };
        let filter = Filter {
            process: self.process.map(str::to_owned),
            at: self.at.unwrap_or_default(),
        };
        let total: Amount = match recording.by_stack(metric, &filter) {
            Ok(stacks) => stacks.into_iter().map(|(_, amount)| amount).sum(),
            Err(Error::Absent(why)) => return Ok(Reading::unknown(why.replace("\nhelp: ", "; "))),
            Err(error) => return Err(error.into()),
        };
        let remark = match total.standard_error() {
            0 if recording.number(key::INTERVAL)? > Some(0) && metric != Metric::Mapped => {
                "estimated".to_owned()
            }
            0 => String::new(),
            error => format!("estimated, ± {}", size(error)),
        };
        let reading = Reading::exact(total.value.max(0).unsigned_abs(), remark);
        let processes = recording.select(self.process)?;
        if let Some(unseen) = processes
            .iter()
            .find(|process| process.heap_unseen.is_some())
        {
            let advice = "--process checks the others";
            return Ok(reading.doubted(format!(
                "the heap of {} (pid {}) was not seen; {advice}",
                unseen.name, unseen.pid
            )));
        }
        Ok(match recording.number(key::HEAP_DROPPED)? {
            Some(1..) => reading.doubted(format!("{name} lost heap events")),
            _ => reading,
        })
    }
}

/// Every ledger of the selected processes, or the one of each for a moment.
fn ledgers_of(recording: &Recording, process: Option<&str>, at: Option<At>) -> Result<Vec<Ledger>> {
    let (all, start) = (recording.ledgers()?, recording.start()?);
    let mut ledgers = Vec::new();
    for process in recording.select(process)? {
        let own: Vec<&LedgerInfo> = match at {
            Some(at) => at.choose(&all, process.upid, start).into_iter().collect(),
            None => all
                .iter()
                .filter(|info| info.upid == process.upid)
                .collect(),
        };
        for info in own {
            let time = duration(Duration::from_nanos(info.ts.saturating_sub(start)));
            ledgers.push(Ledger {
                place: format!("in {} (pid {}) at {time}", process.name, process.pid),
                entries: recording.ledger_entries(info.id)?,
            });
        }
    }
    Ok(ledgers)
}
