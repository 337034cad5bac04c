//! Cuts a growing recording into one profile for each interval, since the server adds them up.

use super::limits;
use crate::pprof::{Content, Profile};
use crate::protobuf::gzip;
use anyhow::Result;
use ptally_ledger::SiteId;
use ptally_store::{Amount, At, Error, Filter, Metric, NAMES_PENDING, Recording, Sample, key};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

/// The server files an upload under one kind, so memory and CPU go apart.
const PROFILES: [&[Metric]; 2] = [&[Metric::Allocated, Metric::Live], &[Metric::Cpu]];

/// One profile for the server.
pub struct Upload {
    /// The gzipped profile.
    pub pprof: Vec<u8>,
    /// Its size before it was gzipped, which is what the server's limits count.
    pub size: usize,
    /// Nanoseconds since 1970.
    pub times: Range<u64>,
}

/// Each site's total so far. A range of times would not do: the recorder merges old snapshots
/// into later ones, which would then be sent twice.
type Totals = FxHashMap<(Metric, SiteId), Amount>;

/// A recording that is being written, and how much of it has been read.
pub struct Intervals {
    path: PathBuf,
    /// The last snapshot that has been covered.
    covered: u64,
    totals: Totals,
}

impl Intervals {
    /// Of the recording that this process writes to `path`.
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            covered: 0,
            totals: Totals::default(),
        }
    }

    /// The profiles of all that was recorded since the last call that succeeded.
    pub fn read_new(&mut self) -> Result<Vec<Upload>> {
        let recording = Recording::open_own(&self.path)?;
        let (start, end) = (recording.start()?, recording.number(key::END)?.unwrap_or(0));
        let times = self
            .covered
            .max(start)
            .max(end.saturating_sub(limits::LONGEST_INTERVAL))..end;
        // A server would keep the plain names for good.
        if times.is_empty() || recording.number(NAMES_PENDING)? == Some(1) {
            return Ok(Vec::new());
        }
        let filter = Filter {
            process: None,
            at: At::Time(Duration::from_nanos(end - start)),
        };
        let table = recording.stack_table()?;
        let (mut uploads, mut totals) = (Vec::new(), Totals::default());
        for profile in PROFILES {
            let mut metrics = Vec::new();
            for &metric in profile {
                match recording.profile(metric, &filter) {
                    Ok(samples) => metrics.push((metric, self.news(metric, samples, &mut totals))),
                    Err(Error::Absent(_)) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            if metrics.iter().all(|(_, samples)| samples.is_empty()) {
                continue;
            }
            let content = Content {
                metrics: &metrics,
                shown: profile[profile.len() - 1],
                times: times.clone(),
                is_detailed: false,
                longest_text: limits::LONGEST_SYMBOL,
            };
            let plain = limits::fit(&Profile::new(&recording, &table, content)?, &table);
            uploads.push(Upload {
                pprof: gzip(&plain),
                size: plain.len(),
                times: recording.unix_time_of(times.start)?..recording.unix_time_of(end)?,
            });
        }
        (self.covered, self.totals) = (end, totals);
        Ok(uploads)
    }

    /// What of `samples` belongs to this interval. Live bytes are a state, and are sent whole.
    fn news(&self, metric: Metric, mut samples: Vec<Sample>, totals: &mut Totals) -> Vec<Sample> {
        if metric != Metric::Live {
            samples.retain_mut(|Sample { site, amount }| {
                totals.insert((metric, site.id), *amount);
                let before = self
                    .totals
                    .get(&(metric, site.id))
                    .copied()
                    .unwrap_or_default();
                amount.value -= before.value;
                amount.count -= before.count;
                amount.value != 0 || amount.count != 0
            });
        }
        samples
    }
}
