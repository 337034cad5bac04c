//! Figures by call stack.

use crate::recording::unsigned;
use crate::{At, Blocks, Error, HeapChange, Process, Recording, Site, key};
use rusqlite::Row;
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;

/// What can be attributed to a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Metric {
    /// Requested bytes not freed when the process image ended.
    Live,
    /// All requested bytes.
    Allocated,
    /// Requested bytes live at the heap's maximum.
    Peak,
    /// The resident part of live blocks.
    Resident,
    /// Free bytes kept resident because a live block shares their page.
    Pinned,
    /// Bytes of direct `mmap` still mapped.
    Mapped,
    /// CPU samples.
    Cpu,
    /// System calls.
    Syscalls,
    /// Nanoseconds spent in system calls.
    SyscallTime,
    /// System calls that failed.
    SyscallErrors,
    /// Page faults.
    Faults,
}

impl Metric {
    /// Every metric.
    pub const ALL: [Self; 11] = [
        Self::Live,
        Self::Allocated,
        Self::Peak,
        Self::Resident,
        Self::Pinned,
        Self::Mapped,
        Self::Cpu,
        Self::Syscalls,
        Self::SyscallTime,
        Self::SyscallErrors,
        Self::Faults,
    ];

    /// Its name on the command line and in SQL.
    pub fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::Allocated => "allocated",
            Self::Peak => "peak",
            Self::Resident => "resident",
            Self::Pinned => "pinned",
            Self::Mapped => "mapped",
            Self::Cpu => "cpu",
            Self::Syscalls => "syscalls",
            Self::SyscallTime => "syscall-time",
            Self::SyscallErrors => "syscall-errors",
            Self::Faults => "faults",
        }
    }

    /// The event that must be recorded for it. The heap's metrics are bytes.
    pub fn event(self) -> &'static str {
        match self {
            Self::Live
            | Self::Allocated
            | Self::Peak
            | Self::Resident
            | Self::Pinned
            | Self::Mapped => "heap",
            Self::Cpu => "cpu",
            Self::Syscalls | Self::SyscallTime | Self::SyscallErrors => "syscalls",
            Self::Faults => "faults",
        }
    }
}

/// A figure, and how well it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Amount {
    /// Bytes, or whatever the metric counts.
    pub value: i64,
    /// How many blocks, for `live`, `allocated` and `peak`.
    pub count: i64,
    /// The variance of `value` that sampling causes.
    pub variance: f64,
}

impl Amount {
    /// The standard error of `value`; 0 if it is exact.
    pub fn standard_error(&self) -> u64 {
        self.variance.max(0.0).sqrt().round() as u64
    }
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.value = self.value.saturating_add(other.value);
        self.count = self.count.saturating_add(other.count);
        self.variance += other.variance;
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), |mut total, amount| {
            total += amount;
            total
        })
    }
}

/// One site's figure.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// Whose it is.
    pub site: Site,
    /// The figure.
    pub amount: Amount,
}

/// Which part of a recording a profile covers. The default is all of it.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// As `--process` takes it. `peak` is then each selected image's own.
    pub process: Option<String>,
    /// The moment for `live`, `mapped`, `resident` and `pinned`, and the end for the others.
    pub at: At,
}

fn includes(processes: &[Process], upid: u32) -> bool {
    processes
        .binary_search_by_key(&upid, |process| process.upid)
        .is_ok()
}

impl Recording {
    /// Every site, by id.
    pub fn sites(&self) -> Result<FxHashMap<u32, Site>, Error> {
        let text = |row: &Row, column| {
            Ok::<_, rusqlite::Error>(row.get_ref(column)?.as_str_or_null()?.map(Into::into))
        };
        let sites = self.all(
            "SELECT id, upid, utid, heap_name, owner, callsite_id FROM site",
            [],
            |row| {
                let (heap_name, owner) = (text(row, 3)?, text(row, 4)?);
                Ok(Site {
                    id: row.get(0)?,
                    upid: row.get(1)?,
                    utid: row.get(2)?,
                    heap_name,
                    owner,
                    callsite: row.get(5)?,
                })
            },
        )?;
        Ok(sites.into_iter().map(|site| (site.id, site)).collect())
    }

    /// The times of the snapshots, in order.
    pub fn snapshots(&self) -> Result<Vec<u64>, Error> {
        self.all("SELECT ts FROM snapshot ORDER BY ts", [], |row| {
            unsigned(row, 0)
        })
    }

    /// Every change in the heap, in order of time.
    pub fn heap_changes(&self) -> Result<Vec<HeapChange>, Error> {
        let sql = "SELECT ts, site_id, samples, allocated, allocated_count, allocated_variance, freed, freed_count,
            freed_variance, ended, ended_count, ended_variance FROM heap_change ORDER BY ts";
        self.all(sql, [], |row| {
            let blocks = |at| {
                Ok::<_, rusqlite::Error>(Blocks {
                    size: row.get(at)?,
                    count: row.get(at + 1)?,
                    variance: row.get(at + 2)?,
                })
            };
            let (allocated, freed, ended) = (blocks(3)?, blocks(6)?, blocks(9)?);
            Ok(HeapChange {
                ts: unsigned(row, 0)?,
                site: row.get(1)?,
                samples: unsigned(row, 2)?,
                allocated,
                freed,
                ended,
            })
        })
    }

    /// Fails unless the recording can tell `metric` for at least one of `processes`.
    pub fn require(&self, metric: Metric, processes: &[Process]) -> Result<(), Error> {
        let (name, event) = (metric.name(), metric.event());
        if !self.has_event(event)? {
            return Err(Error::Absent(format!(
                "the recording has no `{name}` figures\nhelp: record with `-e {event}`"
            )));
        }
        let unseen = |process: &Process| process.heap_unseen.is_some() && process.heap_peak == 0;
        match processes.first() {
            Some(first)
                if event == "heap" && metric != Metric::Mapped && processes.iter().all(unseen) =>
            {
                Err(Error::Absent(format!(
                    "the heap of {} was not seen: {}\nhelp: `ptally explain` on this recording or on the running process shows its memory from outside",
                    first.name,
                    first.heap_unseen.as_deref().unwrap_or_default(),
                )))
            }
            _ => Ok(()),
        }
    }

    /// The sites with a non-zero figure, in order of id.
    pub fn profile(&self, metric: Metric, filter: &Filter) -> Result<Vec<Sample>, Error> {
        let processes = self.select(filter.process.as_deref())?;
        self.samples(self.amounts(metric, filter, &processes)?, &processes)
    }

    /// The figure of each stack, over all selected threads and processes, largest first.
    pub fn by_stack(&self, metric: Metric, filter: &Filter) -> Result<Vec<(u32, Amount)>, Error> {
        let processes = self.select(filter.process.as_deref())?;
        let amounts = self.amounts(metric, filter, &processes)?;
        let mut totals = FxHashMap::<u32, Amount>::default();
        if !amounts.is_empty() {
            self.all("SELECT id, upid, callsite_id FROM site", [], |row| {
                if let Some(&amount) = amounts.get(&row.get(0)?)
                    && includes(&processes, row.get(1)?)
                {
                    *totals.entry(row.get(2)?).or_default() += amount;
                }
                Ok(())
            })?;
        }
        let mut totals: Vec<_> = totals.into_iter().collect();
        totals.sort_unstable_by_key(|&(callsite, amount)| {
            (std::cmp::Reverse(amount.value), callsite)
        });
        Ok(totals)
    }

    fn amounts(
        &self,
        metric: Metric,
        filter: &Filter,
        processes: &[Process],
    ) -> Result<FxHashMap<u32, Amount>, Error> {
        self.require(metric, processes)?;
        let peak = self.number(key::HEAP_PEAK)?.unwrap_or(0);
        let until = self.time_of(filter.at)?;
        let mut amounts = match metric {
            Metric::Resident | Metric::Pinned => {
                self.ledger_amounts(metric, processes, filter.at)?
            }
            Metric::Peak if filter.process.is_some() => self.own_peaks(processes)?,
            Metric::Peak => self.changes(Metric::Peak, 0..=peak)?,
            // Before the end, images that have ended hold nothing.
            Metric::Live if filter.at != At::End => self.changes(Metric::Peak, 0..=until)?,
            _ => self.changes(metric, 0..=until)?,
        };
        amounts.retain(|_, amount| amount.value != 0 || amount.count != 0);
        Ok(amounts)
    }

    fn samples(
        &self,
        amounts: FxHashMap<u32, Amount>,
        processes: &[Process],
    ) -> Result<Vec<Sample>, Error> {
        let mut sites = self.sites()?;
        let selected = |site: &Site| includes(processes, site.upid);
        let amounts = amounts
            .into_iter()
            .filter(|(_, amount)| amount.value != 0 || amount.count != 0);
        let mut samples: Vec<_> = amounts
            .filter_map(|(id, amount)| {
                Some(Sample {
                    site: sites.remove(&id).filter(selected)?,
                    amount,
                })
            })
            .collect();
        samples.sort_unstable_by_key(|sample| sample.site.id);
        Ok(samples)
    }

    /// Adds up rows of site, value, count and variance. This is quicker than SQLite's sorting.
    fn sum(
        &self,
        sql: &str,
        parameters: impl rusqlite::Params,
        totals: &mut FxHashMap<u32, Amount>,
    ) -> Result<(), Error> {
        self.all(sql, parameters, |row| {
            *totals.entry(row.get(0)?).or_default() += Amount {
                value: row.get(1)?,
                count: row.get(2)?,
                variance: row.get(3)?,
            };
            Ok(())
        })?;
        Ok(())
    }

    fn changes(
        &self,
        metric: Metric,
        times: RangeInclusive<u64>,
    ) -> Result<FxHashMap<u32, Amount>, Error> {
        let heap = |terms: &str| {
            let [size, count, variance] =
                ["", "_count", "_variance"].map(|suffix| terms.replace('#', suffix));
            format!("SELECT site_id, {size}, {count}, {variance} FROM heap_change WHERE")
        };
        let select = match metric {
            Metric::Allocated => heap("allocated#"),
            Metric::Live => heap("allocated# - freed#"),
            Metric::Peak => heap("allocated# - freed# - ended#"),
            _ => format!(
                "SELECT site_id, value, 0, 0 FROM metric_change WHERE metric = '{}' AND",
                metric.name()
            ),
        };
        let mut totals = FxHashMap::default();
        let bounds =
            [times.start(), times.end()].map(|&time| i64::try_from(time).unwrap_or(i64::MAX));
        self.sum(&format!("{select} ts BETWEEN ? AND ?"), bounds, &mut totals)?;
        Ok(totals)
    }

    /// By site, what was live at the peak of the site's own image, for all of `processes`.
    pub fn own_peaks(&self, processes: &[Process]) -> Result<FxHashMap<u32, Amount>, Error> {
        let mut totals = FxHashMap::default();
        self.sum(
            "SELECT site_id, size, count, variance FROM heap_process_peak",
            [],
            &mut totals,
        )?;
        if self.number(key::COMPLETE)? != Some(1) {
            // An image's own peak is written when it ends. Until then the nearest snapshot serves.
            let sql = "SELECT site_id, allocated - freed, allocated_count - freed_count, allocated_variance - freed_variance
                FROM heap_change JOIN site ON site.id = site_id WHERE upid = ? AND ts <= ?";
            for process in processes.iter().filter(|process| process.end_ts.is_none()) {
                self.sum(
                    sql,
                    (
                        process.upid,
                        process.heap_peak_ts.unwrap_or(0).cast_signed(),
                    ),
                    &mut totals,
                )?;
            }
        }
        Ok(totals)
    }

    fn ledger_amounts(
        &self,
        metric: Metric,
        processes: &[Process],
        at: At,
    ) -> Result<FxHashMap<u32, Amount>, Error> {
        let sql = format!(
            "SELECT site_id, {}, 0, 0 FROM ledger_site WHERE ledger_id = ?",
            metric.name()
        );
        let (ledgers, start, mut totals) = (self.ledgers()?, self.start()?, FxHashMap::default());
        for process in processes {
            if let Some(ledger) = at.choose(&ledgers, process.upid, start) {
                self.sum(&sql, [ledger.id], &mut totals)?;
            }
        }
        Ok(totals)
    }
}
