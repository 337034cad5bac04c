//! Gathers one recording for the page, within a budget of bytes.

use super::part::{Part, size_of};
use super::series::{self, Change};
use super::stacks::{RecordedStacks, Stacks};
use super::trees::RangeTree;
use super::{answer, lanes, ledgers, sources, with_head};
use crate::Source;
use crate::answer::Answer;
use crate::coverage::{self, Coverage, Gap};
use crate::ledgers::annotated;
use crate::owners::Rules;
use ptally_ledger::{Entry, SiteId};
use ptally_store::{
    Amount, At, Blocks, Filter, LedgerId, LedgerInfo, Metric, Process, Reason, Recording, Upid, key,
};
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};
use std::time::{Duration, SystemTime};

/// Detail in time is given up to keep the data below this. No stack is ever left out.
const MOST_BYTES: usize = 9_500_000;
/// The most that ledgers take of it, and the same again for their figures by stack.
const MOST_LEDGER_BYTES: usize = 1_500_000;
/// CPU samples are counted in about this many steps, of at least so many nanoseconds.
const CPU_STEPS: u64 = 200;
const SHORTEST_CPU_STEP: u64 = 100_000_000;

/// The times at which the figures by stack change.
struct Steps {
    snapshots: Vec<u64>,
    /// CPU samples have times of their own, so their steps need not wait for a snapshot.
    cpu: Vec<u64>,
}

struct Builder<'a> {
    recording: &'a Recording,
    processes: Vec<Process>,
    stubs: FxHashSet<Upid>,
    coverage: &'a Coverage,
    start: u64,
    /// The page's number for each site of `processes`.
    sites: FxHashMap<SiteId, u32>,
    /// The leaves of each of their ledgers.
    entries: FxHashMap<LedgerId, Vec<Entry>>,
    parts: Vec<Part>,
    metrics: Vec<Metric>,
    notes: Vec<String>,
    /// Their numbers, if waits were recorded.
    busy_threads: Vec<u32>,
    /// About the whole run, and about some more processes.
    answer: Answer,
    other_answers: FxHashMap<Upid, Answer>,
}

/// The page of a recording, `with_source` lines or without.
pub fn report(source: &Source, with_source: bool) -> anyhow::Result<Vec<Part>> {
    let recording = source.require_recording()?;
    let processes = recording.select(source.process.as_deref())?;
    let stubs = stubs(&processes);
    let mut largest: Vec<_> = (processes.iter().filter(|one| !stubs.contains(&one.upid))).collect();
    largest.sort_by_key(|process| std::cmp::Reverse((process.peak_rss, process.heap_peak)));
    let others = largest.iter().filter(|_| largest.len() > 1);
    let (answer, other_answers) = answer::of_largest(source, others.map(|process| process.upid))?;
    let mut builder = Builder {
        recording,
        processes,
        stubs,
        answer,
        other_answers,
        coverage: &source.coverage,
        start: recording.start()?,
        sites: FxHashMap::default(),
        entries: FxHashMap::default(),
        parts: Vec::new(),
        metrics: Vec::new(),
        notes: Vec::new(),
        busy_threads: Vec::new(),
    };
    let threads = builder.add_stacks(with_source)?;
    builder.add_peaks()?;
    let ledgers = builder.add_ledgers()?;
    let steps = builder.add_series(&ledgers)?;
    let head = builder.head(threads, &ledgers, &steps)?;
    Ok(with_head(head, builder.parts))
}

/// The images that did no more than exec: a child just after its fork, `env` or `sh -c`.
fn stubs(processes: &[Process]) -> FxHashSet<Upid> {
    const MOST_HEAP: u64 = 1 << 20;
    const MOST_RSS: u64 = 16 << 20;
    let parent = |image: &Process| {
        let found = processes.binary_search_by_key(&image.parent_upid?, |other| other.upid);
        Some(&processes[found.ok()?])
    };
    let is_forked = |image: &Process| {
        parent(image)
            .is_some_and(|parent| parent.pid != image.pid && parent.cmdline == image.cmdline)
    };
    (processes.iter())
        .filter_map(|image| parent(image).filter(|before| before.pid == image.pid))
        .filter(|image| image.heap_peak < MOST_HEAP)
        .filter(|image| image.peak_rss < MOST_RSS || is_forked(image))
        .map(|image| image.upid)
        .collect()
}

fn net(allocated: Blocks, freed: Blocks) -> Amount {
    Amount {
        value: allocated.size.saturating_sub(freed.size),
        count: allocated.count.saturating_sub(freed.count),
        variance: allocated.variance - freed.variance,
    }
}

fn plain(value: i64) -> Amount {
    Amount {
        value,
        ..Amount::default()
    }
}

impl Builder<'_> {
    fn process_index(&self, upid: Upid) -> Option<usize> {
        let found = self.processes.binary_search_by_key(&upid, |p| p.upid);
        found.ok()
    }

    /// Milliseconds since the start.
    fn time(&self, ts: u64) -> f64 {
        ts.saturating_sub(self.start) as f64 / 1e6
    }

    /// Packs every stack, and returns the threads that they ran on.
    fn add_stacks(&mut self, with_source: bool) -> anyhow::Result<Vec<Value>> {
        let known = self.recording.threads()?.into_iter();
        let known: FxHashMap<_, _> = known.map(|thread| (thread.utid, thread)).collect();
        let (mut threads, mut thread_ids) = (Vec::new(), FxHashMap::default());
        let (mut stacks, mut source) = (Stacks::default(), RecordedStacks::read(self.recording)?);
        for site in self.recording.sites()?.all() {
            let Some(process) = self.process_index(site.upid) else {
                continue;
            };
            let thread = *thread_ids.entry(site.utid).or_insert_with(|| {
                let (name, tid) = known
                    .get(&site.utid)
                    .map_or(("", 0), |t| (&t.name, t.tid.0));
                threads.push(json!({ "name": name, "tid": tid, "process": process }));
                threads.len() as u32 - 1
            });
            self.sites
                .insert(site.id, stacks.site(&mut source, site.callsite, thread));
        }
        self.parts.push(stacks.part());
        if let Some(waiting) = &self.answer.waiting {
            (self.parts).push(lanes::part(self.recording, waiting, &thread_ids)?);
            let busy = waiting.busy.iter().flat_map(|times| &times.threads);
            self.busy_threads = busy
                .filter_map(|utid| thread_ids.get(utid).copied())
                .collect();
        }
        if with_source {
            let since_1970 = self.recording.number(key::START_UNIX)?;
            let started = since_1970.map(|ns| SystemTime::UNIX_EPOCH + Duration::from_nanos(ns));
            self.parts.push(sources::part(
                &stacks,
                started.unwrap_or_else(SystemTime::now),
            ));
        }
        Ok(threads)
    }

    /// Packs the figures of one moment, if there are any.
    fn moment(
        &self,
        name: &str,
        amounts: impl IntoIterator<Item = (SiteId, Amount)>,
    ) -> Option<Part> {
        let own = |(site, amount): (SiteId, Amount)| Some((*self.sites.get(&site)?, amount));
        let amounts = amounts.into_iter().filter(|(_, amount)| amount.value != 0);
        let mut amounts = amounts.filter_map(own).peekable();
        amounts.peek()?;
        Some(series::part_of_moment(name, amounts))
    }

    /// Packs the peak of all processes together and, if there are several, each one's own.
    fn add_peaks(&mut self) -> anyhow::Result<()> {
        let together = match self.recording.profile(Metric::Peak, &Filter::default()) {
            Err(ptally_store::Error::Absent(_)) => return Ok(()),
            samples => samples?.into_iter().map(|s| (s.site.id, s.amount)),
        };
        let known = self.parts.len();
        self.parts.extend(self.moment("peak", together));
        if self.recording.processes()?.len() > 1 {
            let own = self.recording.own_peaks(&self.processes)?;
            self.parts.extend(self.moment("own-peaks", own));
        }
        if self.parts.len() > known {
            self.metrics.push(Metric::Peak);
        }
        Ok(())
    }

    /// `None` for a process with one ledger, which has no ranges.
    fn range_tree(&self, ledgers: &[LedgerInfo], upid: Upid) -> Option<RangeTree> {
        let own = ledgers.iter().filter(|ledger| ledger.upid == upid);
        let own: Vec<_> = own.map(|ledger| &self.entries[&ledger.id][..]).collect();
        (own.len() > 1).then(|| RangeTree::over(&own))
    }

    /// Packs the ledgers that fit, and returns all of them.
    fn add_ledgers(&mut self) -> anyhow::Result<Vec<LedgerInfo>> {
        let mut all = self.recording.ledgers()?;
        all.retain(|ledger| self.process_index(ledger.upid).is_some());
        for ledger in &all {
            self.entries
                .insert(ledger.id, self.recording.ledger_entries(ledger.id)?);
        }
        // No walk was made at an answer's moment if its ledger is the end's, wound back.
        let mut rewound = FxHashMap::default();
        for answer in [&self.answer]
            .into_iter()
            .chain(self.other_answers.values())
        {
            if let (Some(moment), Some(ledger)) = (&answer.moment, &answer.ledger)
                && moment.is_rewound
            {
                let id = LedgerId(u32::MAX - moment.process.upid.0);
                let place = all.partition_point(|other| other.ts <= moment.info.ts);
                let reason = Reason::Peak;
                all.insert(
                    place,
                    LedgerInfo {
                        id,
                        reason,
                        ..moment.info
                    },
                );
                self.entries.insert(id, ledger.entries.clone());
                rewound.insert(id, ledger.clone());
            }
        }
        let mut ranges = FxHashMap::default();
        // Half of what the stacks leave stays free for the changes over time.
        let budget = MOST_LEDGER_BYTES.min(MOST_BYTES.saturating_sub(size_of(&self.parts)) / 4);
        let (mut ledger_bytes, mut held_bytes, mut kept) = (0, 0, 0);
        let rules = Rules::load(None)?;
        for info in ledgers::by_importance(&all) {
            let LedgerInfo { id, upid, .. } = info;
            if ledger_bytes > budget {
                self.notes.push(format!(
                    "To keep this page small, it has the rows of {kept} of the {} ledgers. `ptally explain --at TIME` shows any of them.",
                    all.len()
                ));
                break;
            }
            let is_at = |at: At| {
                at.choose(&all, upid, 0)
                    .is_some_and(|chosen| chosen.id == id)
            };
            // An owner tree takes a pass over all stacks, which is too slow for every ledger.
            let ledger = if let Some(ledger) = rewound.remove(&id) {
                ledger
            } else if is_at(At::Peak) || is_at(At::End) || info.reason == Reason::Peak {
                annotated(self.recording, self.coverage, &info, Some(&rules))?
            } else {
                let mut ledger = self.recording.explanation(id)?;
                self.coverage.correct(upid, &mut ledger);
                ledger.owners = None;
                ledger
            };
            let mut parts = Vec::new();
            let range = ranges.entry(upid).or_insert_with(|| {
                let range = self.range_tree(&all, upid)?;
                parts.push(range.part(self.process_index(upid)?));
                Some(range)
            });
            parts.push(ledgers::ledger_part(id, &ledger, range.as_ref()));
            parts.extend(ledgers::map_part(id, &ledger));
            (ledger_bytes, kept) = (ledger_bytes + size_of(&parts), kept + 1);
            self.parts.append(&mut parts);
            if held_bytes > budget || ledger.stacks.is_empty() {
                continue;
            }
            for metric in [Metric::Resident, Metric::Pinned] {
                let amounts = ledger.stacks.iter().map(|stack| {
                    let is_pinned = metric == Metric::Pinned;
                    let bytes = if is_pinned {
                        stack.pinned
                    } else {
                        stack.resident
                    };
                    (stack.stack, plain(bytes.cast_signed()))
                });
                parts.extend(self.moment(&format!("{}-{id}", metric.name()), amounts));
            }
            held_bytes += size_of(&parts);
            if !parts.is_empty() {
                self.metrics.extend([Metric::Resident, Metric::Pinned]);
            }
            self.parts.append(&mut parts);
        }
        Ok(all)
    }

    /// The changes of each metric that has any.
    fn changes(&self) -> anyhow::Result<Vec<(Metric, Vec<Change>)>> {
        let change = |ts, site, amount: Amount| {
            let site = *self.sites.get(&site)?;
            (amount.value != 0 || amount.count != 0).then_some(Change { ts, site, amount })
        };
        let heap = self.recording.heap_changes()?;
        let mut all = Vec::new();
        for metric in Metric::ALL {
            let changes: Vec<_> = match metric {
                Metric::Peak | Metric::Resident | Metric::Pinned | Metric::Running => continue,
                Metric::Live => (heap.iter())
                    .filter_map(|c| change(c.ts, c.site, net(c.allocated, c.freed)))
                    .collect(),
                Metric::Allocated => (heap.iter())
                    .filter_map(|c| change(c.ts, c.site, net(c.allocated, Blocks::default())))
                    .collect(),
                Metric::Cpu => (self.recording.cpu_samples_over_time()?.iter())
                    .filter_map(|c| change(c.ts, c.site, plain(c.value)))
                    .collect(),
                _ => (self.recording.changes_over_time(metric)?.iter())
                    .filter_map(|c| change(c.ts, c.site, plain(c.value)))
                    .collect(),
            };
            if !changes.is_empty() {
                all.push((metric, changes));
            }
        }
        Ok(all)
    }

    /// Every time besides the snapshots that the timeline can select, and an even grid.
    fn other_moments(&self, ledgers: &[LedgerInfo], end: u64) -> Vec<u64> {
        let span = (end.saturating_sub(self.start) / CPU_STEPS).max(SHORTEST_CPU_STEP);
        let grid = (1..=CPU_STEPS).map(|step| self.start.saturating_add(step * span));
        let with_ledgers = ledgers.iter().filter_map(|l| self.process_index(l.upid));
        let processes = with_ledgers.map(|index| &self.processes[index]);
        let lives = processes.flat_map(|process| [process.start_ts, process.end_ts.unwrap_or(end)]);
        let mut times: Vec<_> = (ledgers.iter().map(|ledger| ledger.ts))
            .chain(lives)
            .chain(grid)
            .filter(|&ts| ts < end)
            .collect();
        times.sort_unstable();
        times.dedup();
        times
    }

    /// Packs the changes in as many steps as fit, and returns the times of those.
    fn add_series(&mut self, ledgers: &[LedgerInfo]) -> anyhow::Result<Steps> {
        let (changes, snapshots) = (self.changes()?, self.recording.snapshots()?);
        let others = self.other_moments(ledgers, snapshots.last().copied().unwrap_or(0));
        let peak = self.recording.number(key::HEAP_PEAK)?;
        let budget = MOST_BYTES.saturating_sub(size_of(&self.parts)).max(1);
        let mut stride = 1;
        loop {
            let is_kept = |&(index, &ts): &(usize, &u64)| {
                (snapshots.len() - 1 - index).is_multiple_of(stride) || Some(ts) == peak
            };
            let kept = snapshots.iter().enumerate().filter(is_kept);
            let steps: Vec<_> = kept.map(|(_, &ts)| ts).collect();
            let mut cpu = steps.clone();
            cpu.extend(others.iter().step_by(stride));
            cpu.sort_unstable();
            cpu.dedup();
            let pack = |(metric, changes): &(Metric, Vec<_>)| {
                let steps = if *metric == Metric::Cpu { &cpu } else { &steps };
                series::part(metric.name(), changes, steps)
            };
            let mut parts: Vec<_> = changes.iter().map(pack).collect();
            if size_of(&parts) > budget && stride < snapshots.len() {
                stride *= size_of(&parts).div_ceil(budget).min(snapshots.len());
                continue;
            }
            if steps.len() < snapshots.len() {
                self.notes.push(format!(
                    "To keep this page small, its stacks move in {} steps where the recording has {}. Totals, the peak and the end are unchanged.",
                    steps.len(),
                    snapshots.len()
                ));
            }
            self.parts.append(&mut parts);
            self.metrics
                .extend(changes.iter().map(|(metric, _)| metric));
            return Ok(Steps {
                snapshots: steps,
                cpu,
            });
        }
    }

    fn describe_processes(&self, ledgers: &[LedgerInfo]) -> Vec<Value> {
        let mut timelines = vec![Vec::new(); self.processes.len()];
        for ledger in ledgers {
            if let Some(process) = self.process_index(ledger.upid) {
                let (time, reason) = (self.time(ledger.ts), ledger.reason.name());
                let entries = &self.entries[&ledger.id];
                timelines[process].push(ledgers::point(ledger.id, time, reason, entries));
            }
        }
        let describe = |(process, ledgers): (&Process, Vec<Value>)| {
            json!({
                "pid": process.pid,
                "name": process.name,
                "command": process.cmdline,
                "isStub": self.stubs.contains(&process.upid),
                "start": self.time(process.start_ts),
                "end": process.end_ts.map(|ts| self.time(ts)),
                "peakRss": process.peak_rss,
                "heapPeak": process.heap_peak,
                "heapPeakTime": process.heap_peak_ts.map(|ts| self.time(ts)),
                "ledgers": ledgers,
                "answer": (self.other_answers.get(&process.upid))
                    .map(|own| answer::describe(own, |ts| self.time(ts))),
            })
        };
        self.processes.iter().zip(timelines).map(describe).collect()
    }

    fn head(
        &self,
        threads: Vec<Value>,
        ledgers: &[LedgerInfo],
        steps: &Steps,
    ) -> anyhow::Result<Value> {
        let (recording, coverage) = (self.recording, self.coverage);
        let warnings = coverage.warnings().chain(coverage.major_heap_gaps());
        let times_of = |steps: &[u64]| steps.iter().map(|&ts| self.time(ts)).collect::<Vec<_>>();
        let notes = [
            coverage::limits(recording, &self.processes, coverage)?,
            self.notes.clone(),
        ]
        .concat();
        let metrics = Metric::ALL.into_iter().filter(|m| self.metrics.contains(m));
        let times = ledgers
            .iter()
            .map(|ledger| ledger.ts)
            .chain(steps.snapshots.last().copied());
        let end = times.chain(recording.number(key::END)?).max();
        let subject = (self.answer.moment.as_ref()).map(|moment| moment.process.upid);
        Ok(json!({
            "command": recording.text(key::COMMAND)?,
            "outcome": recording.text(key::OUTCOME)?,
            "warnings": warnings.map(Gap::to_string).collect::<Vec<_>>(),
            "answer": answer::describe(&self.answer, |ts| self.time(ts)),
            "subject": subject.and_then(|upid| self.process_index(upid)),
            "started": recording.number(key::START_UNIX)?.map(|ns| ns / 1_000_000),
            "duration": self.time(end.unwrap_or(0)),
            "interval": recording.number(key::INTERVAL)?,
            "heapPeakTime": recording.number(key::HEAP_PEAK)?.map(|ts| self.time(ts)),
            "steps": times_of(&steps.snapshots),
            "cpuSteps": times_of(&steps.cpu),
            "metrics": metrics.map(series::describe).collect::<Vec<_>>(),
            "processes": self.describe_processes(ledgers),
            "threads": threads,
            "busyThreads": self.busy_threads,
            "leadingWait": (self.answer.waiting.as_ref())
                .and_then(|waiting| self.sites.get(&waiting.verdict.site?)),
            "notes": notes,
        }))
    }
}
