//! Runs a command bare and under other settings, to see whether any of them saves memory.
//!
//! A first run, which is not timed, finds the remedies. Then the variants take turns, so that a
//! change in the machine's load falls on them all.

mod effect;
mod input;
mod run;
mod variants;
mod verdict;

pub use effect::NoEffect;
pub use run::{Ending, Run};
pub use variants::{Origin, Variant};
pub use verdict::{Measure, Outcome, Spread};

use crate::live::Depth;
use anyhow::{Result, ensure};
use effect::Observed;
use input::Input;
use ptally_base::Diagnostic;
use ptally_os::linux::job;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// The findings give at most so many variants.
const MOST_REMEDIES: usize = 3;

/// What to run, and how.
pub struct Plan {
    /// The file that the first word stands for.
    pub program: PathBuf,
    /// The command.
    pub words: Vec<OsString>,
    /// How often each variant runs.
    pub runs: usize,
    /// When to end a run that has not ended by itself.
    pub duration: Option<Duration>,
}

/// A trial that is under way.
pub struct Trial {
    plan: Plan,
    input: Input,
    /// The bare command first.
    pub outcomes: Vec<Outcome>,
    is_surveyed: bool,
}

impl Trial {
    /// Runs nothing yet. Each of `settings` is a variant, as is each allocator that is installed.
    pub fn new(plan: Plan, settings: Vec<(String, String)>) -> Self {
        job::supervise();
        let mut trial = Self {
            plan,
            input: Input::of_caller(),
            outcomes: Vec::new(),
            is_surveyed: false,
        };
        trial.add([Variant::bare()]);
        trial.add(settings.into_iter().map(Variant::given));
        trial.add(variants::allocators());
        trial
    }

    fn add(&mut self, variants: impl IntoIterator<Item = Variant>) {
        for variant in variants {
            let is_same = |known: &Outcome| known.variant.environment == variant.environment;
            if !self.outcomes.iter().any(is_same) {
                self.outcomes.push(Outcome::new(variant));
            }
        }
    }

    /// How often the command runs in all; until the [survey](Self::survey), at most.
    pub fn total_runs(&self) -> usize {
        let to_come = if self.is_surveyed { 0 } else { MOST_REMEDIES };
        1 + (self.outcomes.len() + to_come) * self.plan.runs
    }

    /// Runs the command while taking ledgers, and adds a variant for each remedy that is a setting.
    /// Returns that run, unless it was interrupted.
    pub fn survey(&mut self) -> Result<Option<Run>> {
        let Some(run) = self.run(0, Some(Depth::Blocks))? else {
            return Ok(None);
        };
        if let Ending::Exited(status @ (126 | 127)) = run.ending {
            let said = run.complaint.as_ref().map(|words| format!(": {words}"));
            let fact = format!("the command did not start (status {status})");
            anyhow::bail!(Diagnostic::new(fact + &said.unwrap_or_default()));
        }
        let found = run.observed.iter().flat_map(|seen| &seen.remedies);
        let remedies: Vec<_> = found
            .filter_map(Variant::remedy)
            .take(MOST_REMEDIES)
            .collect();
        self.add(remedies);
        self.is_surveyed = true;
        Ok(Some(run))
    }

    /// Runs every variant, and tells `starting` of each run with its number. Stops if interrupted.
    pub fn measure(&mut self, mut starting: impl FnMut(usize, &Variant)) -> Result<()> {
        let count = self.outcomes.len();
        let mut observed: Vec<Option<Observed>> = (0..count).map(|_| None).collect();
        for turn in 0..count * self.plan.runs {
            // Each round starts with another variant.
            let index = (turn + turn / count) % count;
            starting(turn + 2, &self.outcomes[index].variant);
            let is_unseen = observed[index].is_none();
            let Some(mut run) = self.run(index, is_unseen.then_some(Depth::Map))? else {
                break;
            };
            observed[index] = run.observed.take().or(observed[index].take());
            self.outcomes[index].runs.push(run);
        }
        let (bare, others) = self.outcomes.split_at_mut(1);
        for (outcome, seen) in others.iter_mut().zip(&observed[1..]) {
            let differs = outcome.differs_from(&bare[0]);
            outcome.was_observed = seen.is_some();
            outcome.no_effect = (seen.as_ref())
                .and_then(|seen| seen.no_effect(&outcome.variant, observed[0].as_ref()))
                .filter(|why| why.is_certain() || !differs);
        }
        Ok(())
    }

    fn run(&mut self, index: usize, depth: Option<Depth>) -> Result<Option<Run>> {
        if job::interruption().is_some() {
            return Ok(None);
        }
        let run = run::run(
            &self.plan,
            &self.outcomes[index].variant,
            &self.input,
            depth,
        )?;
        ensure!(
            !self.input.is_cut(),
            Diagnostic::new("cannot keep the standard input for the next run")
                .help("save it to a file, and give that with `< FILE`")
        );
        Ok(job::interruption().is_none().then_some(run))
    }

    /// The variant that beats the bare command by more than the noise, if one does.
    pub fn winner(&self) -> Option<&Outcome> {
        verdict::winner(&self.outcomes[0], &self.outcomes[1..])
    }
}
