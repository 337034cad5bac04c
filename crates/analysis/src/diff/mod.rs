//! What changed between two moments: the data behind every form of `diff`.

mod censuses;
mod json;
mod stacks;

pub use censuses::{CensusChange, GroupChange, GroupSize};
pub use json::write_json;
pub use stacks::{MatchedStacks, ProfileChange, StackChange};

use crate::coverage::Gap;
use crate::lead::Lead;
use crate::ledgers::{annotated, estimate_note};
use crate::live::Depth;
use crate::owners::Rules;
use crate::{Content, Source, growth, holders};
use anyhow::{Context, Result, bail};
use ptally_base::Diagnostic;
use ptally_base::units::{duration, size};
use ptally_ledger::owners::OwnerTree;
use ptally_ledger::{Explanation, Finding, Incomplete, Tree};
use ptally_process::Pid;
use ptally_store::{Amount, At, Error, EventKind, Filter, Metric, Recording, key};
use std::time::Duration;

/// The metrics that are compared unless others are asked for, if both sides have them.
const USUAL_METRICS: [Metric; 8] = [
    Metric::Peak,
    Metric::Live,
    Metric::Allocated,
    Metric::Mapped,
    Metric::Cpu,
    Metric::Wait,
    Metric::Syscalls,
    Metric::Faults,
];

/// What to compare. Pairs here and below are before, then after.
pub struct Request<'a> {
    /// Both are the same for two moments of one run.
    pub sources: [&'a Source; 2],
    /// The moment of each.
    pub moments: [At; 2],

    /// Empty for the usual ones.
    pub metrics: &'a [Metric],
}

/// One of the two moments.
pub struct Side {
    /// The source, the moment and the process, in words.
    pub title: String,
    /// Its ledger, if it has one.
    pub ledger: Option<Explanation>,
    /// As [`crate::coverage::Coverage::to_json`] gives it.
    pub coverage: serde_json::Value,
    /// When in its recording that ledger was taken; 0 if it is of none.
    taken: u64,
}

/// Two moments, set against each other.
pub struct Difference {
    /// Before and after.
    pub sides: [Side; 2],
    /// The two ledgers, if both sides have one.
    pub rows: Option<Tree>,
    /// The two owner trees, if both sides have one.
    pub owners: Option<Tree>,
    /// The roots that changed, if both sides have holders.
    pub holders: Option<Vec<holders::Change>>,
    /// The censuses that both ledgers have.
    pub censuses: Vec<CensusChange>,
    /// The stacks of `profiles`; `None` unless both sides are recordings.
    pub stacks: Option<MatchedStacks>,
    /// One for each metric that is compared.
    pub profiles: Vec<ProfileChange>,
    /// The stacks that grow steadily on the later side.
    pub findings: Vec<Finding>,
    /// What must be known before any figure is read.
    pub warnings: Vec<String>,
    /// What else limits the comparison.
    pub notes: Vec<String>,
    /// Whether both moments are of one recording.
    is_one_run: bool,
}

impl Difference {
    /// Fails if the two have nothing in common.
    pub fn of(request: &Request) -> Result<Self> {
        let [before, after] = request.sources;
        let is_one_run = request.is_one_run()?;
        let mut difference = Self {
            sides: [request.side(0)?, request.side(1)?],
            rows: None,
            owners: None,
            holders: None,
            censuses: Vec::new(),
            stacks: None,
            profiles: Vec::new(),
            findings: request.growth(is_one_run)?,
            warnings: Vec::new(),
            notes: Vec::new(),
            is_one_run,
        };
        if let Some(ledgers) = difference.ledgers() {
            let trees = ledgers.map(|ledger| ledger.owners.as_ref().map(OwnerTree::entries));
            let saved = ledgers[0].holders.as_ref().zip(ledgers[1].holders.as_ref());
            let changes = saved.map(|(before, after)| holders::changes(before, after));
            let rows = Tree::between(&ledgers[0].entries, &ledgers[1].entries);
            difference.censuses = censuses::compare(&ledgers[0].censuses, &ledgers[1].censuses);
            difference.rows = Some(rows);
            difference.holders = changes;
            if let [Some(before), Some(after)] = trees {
                difference.owners = Some(Tree::between(&before, &after));
            }
        }
        match (before.recording(), after.recording()) {
            (Some(before), Some(after)) => difference.compare_stacks(request, [before, after])?,
            _ if request.metrics.is_empty() => {}
            _ => bail!(
                Diagnostic::new("--metric compares stacks, which only recordings have")
                    .help("leave it out to compare the ledgers")
            ),
        }
        if difference.ledgers().is_none() && difference.profiles.is_empty() {
            bail!(
                Diagnostic::new(format!(
                    "{} and {} have neither ledgers nor stacks in common",
                    before.name, after.name
                ))
                .help("record both with the same events")
            );
        }
        difference.note_limits(request)?;
        Ok(difference)
    }

    /// Both ledgers, if both sides have one.
    pub fn ledgers(&self) -> Option<[&Explanation; 2]> {
        let [before, after] = &self.sides;
        Some([before.ledger.as_ref()?, after.ledger.as_ref()?])
    }

    /// The standard error of the change between two amounts; 0 if both are exact.
    pub fn standard_error(&self, metric: Metric, [before, after]: [Amount; 2]) -> u64 {
        let variance = match metric {
            // The earlier samples are among the later ones, so their error cancels.
            Metric::Allocated if self.is_one_run => (after.variance - before.variance).abs(),
            _ if self.is_one_run && before == after => 0.0,
            _ => before.variance + after.variance,
        };
        Amount { variance, ..after }.standard_error()
    }

    fn compare_stacks(&mut self, request: &Request, recordings: [&Recording; 2]) -> Result<()> {
        let is_asked_for = !request.metrics.is_empty();
        // A peak belongs to a whole run.
        let fits = |metric: &Metric| *metric != Metric::Peak || request.moments == [At::End; 2];
        let metrics = match is_asked_for {
            true => request.metrics.to_vec(),
            false => USUAL_METRICS.into_iter().filter(fits).collect(),
        };
        let stacks = MatchedStacks::of(recordings)?;
        for metric in metrics {
            let figures = [0, 1].map(|side| {
                let filter = Filter {
                    process: request.sources[side].process.clone(),
                    at: request.moments[side],
                };
                recordings[side].by_stack(metric, &filter)
            });
            match figures {
                [Ok(before), Ok(after)] => {
                    self.profiles.push(stacks.compare(metric, [before, after]));
                }
                [Err(Error::Absent(_)), Err(Error::Absent(_))] if !is_asked_for => {}
                [Err(Error::Absent(_)), Ok(_)] | [Ok(_), Err(Error::Absent(_))]
                    if !is_asked_for =>
                {
                    let note = format!("only one side has stacks for `{}`", metric.event().name());
                    if !self.notes.contains(&note) {
                        self.notes.push(note);
                    }
                }
                [Err(error), _] => return Err(error).context(request.cannot_use(0)),
                [_, Err(error)] => return Err(error).context(request.cannot_use(1)),
            }
        }
        let [before, after] = recordings.map(|recording| recording.number(key::CPU_PERIOD));
        if self
            .profiles
            .iter()
            .any(|profile| profile.metric == Metric::Cpu)
            && before? != after?
        {
            let note =
                "the two were recorded with different --hz, so their CPU samples differ in worth";
            self.notes.push(note.to_owned());
        }
        self.stacks = Some(stacks);
        Ok(())
    }

    fn note_limits(&mut self, request: &Request) -> Result<()> {
        let distinct = if self.is_one_run { 1 } else { 2 };
        let sources = &request.sources[..distinct];
        (self.warnings).extend(sources.iter().flat_map(|source| source.warnings()));
        let [before, after] = &self.sides;
        if self.is_one_run
            && request.moments[0] != request.moments[1]
            && (before.taken, before.ledger.is_some()) == (after.taken, true)
        {
            let text = "one ledger is the nearest to both moments, so what its rows did between them is unknown";
            self.warnings.push(text.to_owned());
        }
        let has_heap =
            (self.profiles.iter()).any(|profile| profile.metric.event() == EventKind::Heap);
        for (source, side) in sources.iter().zip(&self.sides) {
            let major: Vec<&Gap> = source.coverage.major_heap_gaps().collect();
            for gap in source.coverage.gaps.iter().filter(|gap| !gap.is_warning()) {
                match has_heap && major.contains(&gap) {
                    true => &mut self.warnings,
                    false => &mut self.notes,
                }
                .push(format!("{}: {gap}", source.name));
            }
            let mut note = |text: &str| self.notes.push(format!("{} {text}", source.name));
            if side.ledger.is_none() {
                note("has no ledger, so rows are not compared");
            }
            if self.rows.is_some() && side.ledger.as_ref().is_some_and(|l| l.private.is_none()) {
                note("does not tell private bytes from shared ones, so only RSS is compared");
            }
            let Some(recording) = source.recording() else {
                continue;
            };
            if !self.profiles.is_empty() && recording.select(source.process.as_deref())?.len() > 1 {
                note(
                    "has several processes: rows are of the one in the heading, stacks of all; --process picks one",
                );
            }
        }
        for (source, side) in request.sources.iter().zip(&self.sides) {
            let how = side.ledger.as_ref().and_then(estimate_note);
            (self.notes).extend(how.map(|how| format!("{}: {how}", source.name)));
        }
        Ok(())
    }
}

impl Request<'_> {
    fn cannot_use(&self, side: usize) -> String {
        format!("cannot compare {}", self.sources[side].name)
    }

    fn is_one_run(&self) -> Result<bool> {
        let [Some(before), Some(after)] = self.sources.map(Source::recording) else {
            return Ok(false);
        };
        Ok(before.start()? == after.start()?
            && before.number(key::START_UNIX)? == after.number(key::START_UNIX)?)
    }

    /// Whether the other side has holders, or both are cores.
    fn compares_holders(&self, side: usize) -> Result<bool> {
        let are_cores =
            (self.sources.iter()).all(|source| matches!(source.content, Content::Core(_)));
        Ok(are_cores || holders::saved_in(self.sources[1 - side])?.is_some())
    }

    fn side(&self, side: usize) -> Result<Side> {
        let (source, at) = (self.sources[side], self.moments[side]);
        source.require_moment(at)?;
        // Two runs may have different leads, and their largest processes are likelier to match.
        let lead = match source.recording() {
            Some(recording) if self.is_one_run()? => Lead::by_memory(recording)?,
            _ => None,
        };
        let of_lead = lead.as_ref().map(Lead::selector);
        let process = source.process.as_deref().or(of_lead.as_deref());
        let (ledger, taken) = match &source.content {
            Content::Ledger(ledger) => (Some((**ledger).clone()), 0),
            Content::Running(_) | Content::Core(_) if self.compares_holders(side)? => {
                let reading = holders::Reading {
                    pauses: false,
                    wants_ledger: true,
                    progress: &|_| {},
                };
                (Some(holders::of(source, &reading)?), 0)
            }
            Content::Core(core) => (Some(core.ledger()), 0),
            Content::Running(running) => (Some(running.snapshot(process, Depth::Blocks)?), 0),
            Content::Recording(recording) => match recording.find_ledger(process, at) {
                Ok((_, info)) => {
                    let rules = Rules::load(None)?;
                    let ledger = annotated(recording, &source.coverage, &info, Some(&rules))?;
                    (Some(ledger), info.ts.saturating_sub(recording.start()?))
                }
                Err(Error::Absent(_)) => (None, 0),
                Err(error) => return Err(error).context(self.cannot_use(side)),
            },
        };
        if let Some(cause @ Incomplete::NoResidentSizes) =
            ledger.as_ref().and_then(|l| l.incomplete)
        {
            bail!(
                Diagnostic::new(format!("{}: {cause}", self.cannot_use(side)))
                    .help("save /proc/PID/smaps, or the output of pmap -X")
            );
        }
        let peak = source.coverage.peak_rss.as_ref();
        let mut title = match at {
            At::End => source.name.clone(),
            At::Peak => {
                let rss = peak.map(|peak| format!(" of {}", size(peak.bytes)));
                format!("{} at its peak{}", source.name, rss.unwrap_or_default())
            }
            At::Time(offset) => format!("{} at {}", source.name, duration(offset)),
        };
        if let Some(ledger) = ledger
            .as_ref()
            .filter(|ledger| ledger.pid != Pid::default())
        {
            title += &format!(": {} (pid {})", ledger.name, ledger.pid);
        }
        if taken > 0 {
            title += &format!(
                ", ledger taken at {}",
                duration(Duration::from_nanos(taken))
            );
        }
        if let (At::Peak, Some(peak), Some(ledger)) = (at, peak, &ledger)
            && peak.is_above(ledger.rss)
        {
            title += &format!(", which has only {} of it", size(ledger.rss));
        }
        Ok(Side {
            title,
            ledger,
            coverage: source.coverage.to_json(),
            taken,
        })
    }

    /// Steady growth on the later side: between the two moments, if they are of one run.
    fn growth(&self, is_one_run: bool) -> Result<Vec<Finding>> {
        let Some(recording) = self.sources[1].recording() else {
            return Ok(Vec::new());
        };
        let [from, to] = self.moments.map(|at| recording.time_of(at));
        let times = if is_one_run { from? } else { 0 }..=to?;
        let processes = recording.select(self.sources[1].process.as_deref())?;
        growth::findings(recording, &processes, &self.sources[1].coverage, times)
    }
}
