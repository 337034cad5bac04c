//! The answer that every view leads with: why a process is large, and what to do about it.

mod busy;
mod from_stacks;
mod large_row;
mod next;
mod of_time;
mod since_attaching;
mod touched;
mod verdict;

pub use large_row::{LargeRow, Profile};
pub use next::Step;
pub use of_time::FEW_SAMPLES;
pub use verdict::of_group as verdict_of_group;

use crate::coverage::{self, Coverage, Gap, Place};
use crate::lead::Lead;
use crate::moment::{Moment, take_first_touches};
use crate::owners::Rules;
use crate::stacks::{Held, Reader, StackRow};
use crate::waiting::Waiting;
use crate::{Source, attached, ledgers, workers};
use anyhow::Result;
use ptally_base::units::size;
use ptally_ledger::{Explanation, Finding, FindingKind};
use ptally_store::{At, Error, Metric, key};
use rustc_hash::FxHashSet;
use std::rc::Rc;
use touched::Touched;

/// What is asked of a recording.
#[derive(Clone, Copy, Default)]
pub struct Question<'a> {
    /// The moment; by default the steady state or the peak, as [`Moment::choose`] says.
    pub at: Option<At>,
    /// With rules, the ledger gets its owner tree.
    pub rules: Option<&'a Rules>,
    /// Whether it is about one process alone, and not about the whole run.
    pub is_of_one_process: bool,
    /// Whether the profiles keep every frame. The verdict and the findings are the same either way.
    pub shows_all_frames: bool,
}

/// A finding, and the code to change.
pub struct Diagnosis {
    /// The finding. Its remedy does not list `stacks`.
    pub finding: Finding,
    /// The largest first, each short enough for one line.
    pub stacks: Vec<StackRow>,
}

/// All that a first screen says. Its sentences hold the target's text as it is.
#[derive(Default)]
pub struct Answer {
    /// What must be said before anything else.
    pub warnings: Vec<String>,
    /// One sentence: how large the process is or was, and what most of that is.
    pub verdict: String,
    /// What its process is to the one that the user named, and how to see another.
    pub relation: Option<String>,
    /// Whether only time was asked for, so that `activity` comes before all that is about memory.
    pub is_about_time: bool,
    /// What keeps the stacks from being the whole heap's. It follows the verdict.
    pub caveats: Vec<String>,
    /// The one whose remedy saves the most is first. No byte is in two.
    pub findings: Vec<Diagnosis>,
    /// The process and the time that it is about, if it is from a recording that has a ledger.
    pub moment: Option<Moment>,
    /// Its findings are `findings` as text alone, and its notes are in `notes`.
    pub ledger: Option<Explanation>,
    /// The largest part of that ledger.
    pub large_row: Option<LargeRow>,
    /// The stacks of the large row, or of the heap if the row has none.
    pub memory: Option<Profile>,
    /// The stacks of CPU time, system calls and page faults, where those were recorded.
    pub activity: Vec<Profile>,
    /// The threads and their waits, where those were recorded.
    pub waiting: Option<Waiting>,
    /// What limits the answer.
    pub notes: Vec<String>,
    /// The commands to type next, the most useful first.
    pub next: Vec<Step>,
}

impl Answer {
    /// Of a running process or a saved map. `source` is how the user named it.
    pub fn of_ledger(ledger: Explanation, source: &str, is_running: bool) -> Self {
        let alone = |finding: &Finding| Diagnosis {
            finding: finding.clone(),
            stacks: Vec::new(),
        };
        let large_row = LargeRow::of(&ledger);
        Self {
            verdict: verdict::of_ledger(&ledger, large_row.as_ref(), is_running),
            findings: ledger.findings.iter().map(alone).collect(),
            notes: notes_of(&ledger),
            next: next::after_ledger(&ledger, large_row.as_ref(), source, is_running),
            large_row,
            ledger: Some(ledger),
            ..Self::default()
        }
    }

    /// Of the recording that `source` is.
    pub fn of_recording(source: &Source, question: Question) -> Result<Self> {
        let (recording, coverage) = (source.require_recording()?, &source.coverage);
        let reader = &mut Reader::new(recording);
        let mut processes = recording.select(source.process.as_deref())?;
        let mut answer = Self {
            warnings: coverage.warnings().map(Gap::to_string).collect(),
            caveats: coverage.major_heap_gaps().map(Gap::to_string).collect(),
            ..Self::default()
        };
        let busy = match question.is_of_one_process {
            true => None,
            false => busy::processes(source, &processes)?,
        };
        answer.is_about_time = busy.is_some();
        let busy = busy.unwrap_or_default();
        answer.moment = match busy.first() {
            Some((busiest, _)) => {
                if_present(Moment::of_image(recording, busiest.upid, question.at))?
            }
            None if question.is_of_one_process => Some(ledgers::moment_of(source, question.at)?),
            None => if_present(Moment::choose(
                recording,
                source.process.as_deref(),
                question.at,
            ))?,
        };
        let lead = match answer.is_about_time && source.process.is_none() {
            true => Lead::by_time(recording, &busy)?,
            false => (answer.moment.as_ref()).and_then(|moment| moment.lead.clone()),
        };
        answer.relation = lead.as_ref().map(Lead::to_string);
        // A heap that has shrunk since attaching was largest before there were any stacks.
        if let Some(moment) = answer.moment.as_mut().filter(|_| question.at.is_none())
            && recording.number(key::ATTACHED)?.is_some()
            && attached::is_about_end(recording, moment)?
        {
            let end = Moment::of_image(recording, moment.process.upid, Some(At::End))?;
            (moment.info, moment.when) = (end.info, end.when);
        }
        let mut held = None;
        if let Some(moment) = &answer.moment {
            let mut ledger = ledgers::read(recording, coverage, moment, question.rules)?;
            // The kernel may know it by its script's name, and a screen has one name for it.
            ledger.name.clone_from(&moment.process.name);
            if question.is_of_one_process {
                ledgers::add_notes(source, moment, &mut ledger)?;
                processes.retain(|process| process.upid == moment.process.upid);
            }
            if source.process.is_none() {
                workers::add_forks(recording, &mut ledger)?;
            }
            let of_pages = take_first_touches(recording, &mut ledger)?;
            held = large_row::held(recording, moment, &ledger)?;
            answer.large_row = LargeRow::of(&ledger);
            answer.memory = large_row::stacks(source, reader, moment, &ledger, held.as_ref())?;
            answer.notes = notes_of(&ledger);
            answer.notes.retain(|note| {
                !answer.caveats.contains(note) && Some(note) != answer.relation.as_ref()
            });
            answer.add_touched(Touched::of(reader, &of_pages)?);
            if let Some(memory) = &mut answer.memory {
                memory.compare_with(ledger.rss);
            }
            ledger.stacks.extend(of_pages);
            ledger.stacks.sort_by_key(|one| one.stack);
            answer.ledger = Some(ledger);
        }
        if answer.moment.is_none() {
            answer.memory = Profile::of(source, reader, Metric::Peak)?;
        }
        answer.diagnose(source, reader, &processes, held.as_ref())?;
        if !question.is_of_one_process {
            for metric in [
                Metric::Cpu,
                Metric::SyscallTime,
                Metric::Syscalls,
                Metric::Faults,
            ] {
                answer.activity.extend(Profile::of(source, reader, metric)?);
            }
            answer.waiting = Waiting::of(reader, source.process.as_deref())?;
            (answer.notes).splice(..0, coverage::limits(recording, &processes, coverage)?);
        }
        answer.excuse_named_mappings(coverage);
        answer.verdict = verdict::of_recording(&answer, source, &processes, &busy)?;
        if let Some(waiting) = &answer.waiting {
            answer.notes.extend_from_slice(&waiting.notes);
            let runs = waiting.verdict.is_mostly_running
                && (answer.activity.iter()).any(|it| {
                    it.ranking.metric == Metric::Cpu
                        && it.ranking.total.value >= FEW_SAMPLES.cast_signed()
                });
            if answer.moment.is_none() && !(answer.is_about_time && runs) {
                answer.verdict.clone_from(&waiting.verdict.text);
            }
        }
        if question.shows_all_frames {
            let reader = &mut Reader::showing(recording, true);
            for profile in answer.memory.iter_mut().chain(&mut answer.activity) {
                Rc::make_mut(&mut profile.ranking).read_again(reader)?;
            }
            if let Some(waiting) = &mut answer.waiting {
                waiting.ranking.read_again(reader)?;
            }
        }
        answer.next = next::after_recording(&answer, source, question.is_of_one_process);
        Ok(answer)
    }

    /// Shows who first touched the memory that no hook explains, where that says the most.
    fn add_touched(&mut self, touched: Touched) {
        let says_more = touched.says_more(self.memory.as_ref(), self.large_row.as_ref());
        if says_more || self.mapped().is_none() {
            self.notes.splice(..0, touched.note());
        }
        if says_more {
            self.memory = Some(touched.into_profile());
            if let Some(row) = &mut self.large_row {
                let has_them = touched::ROWS.contains(&row.path) || row.path == large_row::BSS;
                row.metric = has_them.then_some(Metric::Resident);
            }
        }
    }

    /// The bytes of the stacks that it shows, if those are of mappings.
    fn mapped(&self) -> Option<u64> {
        let ranking = &self.memory.as_ref()?.ranking;
        (ranking.metric == Metric::Mapped).then_some(ranking.total.value.unsigned_abs())
    }

    /// Mappings whose stacks it shows are no cause for a warning, only for a note.
    fn excuse_named_mappings(&mut self, coverage: &Coverage) {
        let (Some(mapped), Some(moment)) = (self.mapped(), &self.moment) else {
            return;
        };
        let is_named = |share: &coverage::ProcessBytes| {
            share.process.upid == moment.process.upid && mapped >= share.bytes / 4 * 3
        };
        for gap in coverage.major_heap_gaps() {
            if matches!(gap, Gap::UnseenHeap { place: Place::Mappings, processes } if processes.iter().all(is_named))
            {
                let text = gap.to_string();
                self.caveats.retain(|caveat| *caveat != text);
                self.notes.push(text);
            }
        }
    }

    /// Whether the stacks of the findings say nearly all that `memory` would.
    pub fn findings_name_memory(&self) -> bool {
        let first = self.findings.first().map_or(&[][..], |found| &found.stacks);
        let named = first.iter().take(2).flat_map(|row| &row.sites);
        let named: FxHashSet<_> = named.map(|&(site, _)| site).collect();
        self.memory.as_ref().is_some_and(|Profile { ranking, .. }| {
            let sites = ranking.rows.iter().flat_map(|row| &row.sites);
            let values = sites
                .filter(|(site, _)| named.contains(site))
                .map(|site| site.1);
            values.fold(0, u64::saturating_add) >= ranking.total.value.unsigned_abs() / 10 * 9
        })
    }

    /// Sets the findings: those of the ledger, and those that only stacks tell.
    fn diagnose(
        &mut self,
        source: &Source,
        reader: &mut Reader,
        processes: &[ptally_store::Process],
        held: Option<&Held>,
    ) -> Result<()> {
        let subject = self.moment.as_ref().zip(self.ledger.as_mut());
        let large = (held, self.memory.as_ref());
        for finding in from_stacks::all(reader, &source.coverage, processes, subject, large)? {
            let stacks = ledgers::culprits(reader, &finding)?;
            self.findings.push(Diagnosis { finding, stacks });
        }
        if let Some(ledger) = &mut self.ledger {
            ledger.findings = (self.findings.iter().map(|one| one.finding.clone())).collect();
            ledgers::name_stacks_to_change(reader, ledger)?;
        }
        Ok(())
    }
}

/// `None` for what the recording does not hold.
fn if_present<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::Absent(_)) => Ok(None),
        result => result.map(Some),
    }
}

/// What limits a ledger or a map, a sentence each.
pub fn notes_of(ledger: &Explanation) -> Vec<String> {
    let overlaps = ledger.overlaps.iter().map(|overlap| {
        let ([first, second], start, end) = (&overlap.labels, overlap.start, overlap.end);
        format!("\"{first}\" and \"{second}\" both claim {start:x}-{end:x}; it is counted once")
    });
    ledger.notes.iter().cloned().chain(overlaps).collect()
}

/// What the remedy of `finding` saves, in words, if that can be predicted.
pub fn saving(finding: &Finding) -> Option<String> {
    Some(match finding.saves? {
        0 => "saves no resident memory".to_owned(),
        bytes if finding.kind == FindingKind::LiveStacks => format!("saves up to {}", size(bytes)),
        bytes => format!("saves about {}", size(bytes)),
    })
}
