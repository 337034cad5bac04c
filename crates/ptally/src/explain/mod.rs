//! `ptally explain`: the ledger of a process.

mod group;

use crate::flags::{parse_at, refuse_moment};
use crate::output;
use crate::render::answer::{Room, write_explanation};
use anyhow::{Context, bail, ensure};
use ptally_analysis::answer::{Answer, Question};
use ptally_analysis::coverage::Coverage;
use ptally_analysis::ledgers;
use ptally_analysis::live::{self, Depth, Group, Selection};
use ptally_analysis::owners::Rules;
use ptally_analysis::{Content, Expected, Source, open_cgroup, open_under};
use ptally_base::{Diagnostic, Mirror};
use ptally_formats::{json, json_line};
use ptally_ledger::Explanation;
use ptally_os::title;
use ptally_store::At;
use serde::Serialize;
use std::io::Write;
use std::path::{Path, PathBuf};

const EXAMPLES: &str = "Examples:
  ptally explain 4182                  a running process, which is not stopped
  ptally explain postgres              every process of that name, and one in full
  ptally explain --tree 4182           a process and its descendants
  ptally explain --cgroup db.service   a systemd unit or a container
  ptally explain 4182 -o before.ptally save it, to compare with `ptally diff` later
  ptally explain run.ptally --at peak  a recording, when its RSS was highest
  ptally explain smaps.txt             a map that was saved elsewhere";

/// Account for every resident byte of a process
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A pid, a process name, a recording, a core or a saved map
    #[arg(required_unless_present = "cgroup", conflicts_with = "cgroup")]
    target: Option<String>,
    /// The processes of a cgroup: its path, a systemd unit or a container's id
    #[arg(long, value_name = "PATH", conflicts_with = "at")]
    cgroup: Option<String>,
    /// Include the descendants of the process
    #[arg(long)]
    tree: bool,
    /// In a recording: peak, end or a time since the start [default: the steady state or the
    /// peak; with --json, the end]
    #[arg(long, value_name = "WHEN", value_parser = parse_at)]
    at: Option<At>,
    /// Of several processes, the one to explain [default: the one with the most private memory]
    #[arg(long, value_name = "PID|NAME")]
    process: Option<String>,
    /// Stop the process with ptrace while it is read, for an exact answer from a busy one
    #[arg(long)]
    pause: bool,
    /// In a recording: owner rules, from stack patterns to owners
    #[arg(long, value_name = "FILE", conflicts_with = "cgroup")]
    rules: Option<PathBuf>,
    /// Show everything: each section, and each row however small
    #[arg(long, conflicts_with = "brief")]
    all: bool,
    /// Show only the verdict, the findings and the tree
    #[arg(long)]
    brief: bool,
    /// For a core: a folder with its binaries, such as a container's image
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also save the result as a recording
    #[arg(short, long, value_name = "F.ptally")]
    output: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "output")]
    force: bool,
}

/// One ledger and, if the process was one of several, what is known of the rest.
struct Explained {
    answer: Answer,
    group: Option<Group>,
    others: Vec<Explanation>,
    /// Of the recording that it is from.
    coverage: Option<Coverage>,
}

#[derive(Serialize)]
struct Json {
    version: u32,
    #[serde(flatten)]
    ledger: json::Ledger,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<Group>,
    #[serde(skip_serializing_if = "Option::is_none")]
    coverage: Option<serde_json::Value>,
}

impl Args {
    pub fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        let (target, process) = (
            self.target.as_deref().unwrap_or_default(),
            self.process.as_deref(),
        );
        let source = match &self.cgroup {
            Some(name) => open_cgroup(name, process)?,
            None => open_under(target, process, Expected::Anything, self.root.as_deref())?,
        };
        let Explained {
            answer,
            group,
            others,
            coverage,
        } = self.answer(source)?;
        let ledger = answer.ledger.as_ref().context("there is no ledger")?;
        if let Some(path) = &self.output {
            let batch = ledgers::as_recording([vec![ledger.clone()], others].concat());
            output::write_recording(path, self.force, &batch)?;
        }
        if self.json {
            let mut ledger = ledger.clone();
            ledger.notes.splice(..0, answer.warnings);
            let json = Json {
                version: json::VERSION,
                ledger: Mirror::of(&ledger),
                group,
                coverage: coverage.as_ref().map(Coverage::to_json),
            };
            return Ok(json_line::write(out, &json)?);
        }
        let mut totals = Vec::new();
        if let Some(group) = group {
            group::write(&mut totals, &group, self.all)?;
        }
        let room = if self.all { Room::ALL } else { Room::PAGE };
        write_explanation(out, &answer, &totals, &room, self.brief)
    }

    fn answer(&self, source: Source) -> anyhow::Result<Explained> {
        refuse_moment(&source, self.at)?;
        ensure!(
            self.rules.is_none() || source.recording().is_some(),
            Diagnostic::new("--rules matches stacks, which only a recording has")
                .help("`ptally record -- COMMAND` makes one")
        );
        let (answer, coverage) = match source.content {
            Content::Running(selection) => return self.of_running(selection),
            _ if self.pause || self.tree => {
                bail!(
                    "--pause and --tree are for running processes, and {} is a file",
                    source.name
                )
            }
            _ if self.would_replace(source.name.as_ref()) => {
                bail!(
                    Diagnostic::new("-o names the file that is being read")
                        .help("choose another name")
                )
            }
            Content::Recording(_) => {
                let rules = Rules::load(self.rules.as_deref())?;
                let question = Question {
                    at: self.at.or(self.json.then_some(At::End)),
                    rules: Some(&rules),
                    is_of_one_process: true,
                    shows_all_frames: false,
                };
                let answer = Answer::of_recording(&source, question)?;
                (answer, Some(source.coverage))
            }
            Content::Core(core) => (Answer::of_ledger(core.ledger(), &source.name, false), None),
            Content::Ledger(ledger) => (Answer::of_ledger(*ledger, &source.name, false), None),
        };
        Ok(Explained {
            answer,
            group: None,
            others: Vec::new(),
            coverage,
        })
    }

    fn would_replace(&self, input: &Path) -> bool {
        let output = self
            .output
            .as_ref()
            .and_then(|path| path.canonicalize().ok());
        output.is_some() && output == input.canonicalize().ok()
    }

    fn of_running(&self, mut selection: Selection) -> anyhow::Result<Explained> {
        if self.tree {
            selection.add_descendants()?;
        }
        let is_lone = !self.tree && !selection.is_group();
        let wanted = (self.process.is_some() || is_lone)
            .then(|| selection.choose(self.process.as_deref()))
            .transpose()?;
        let (mut ledger, mut group, others) = match wanted.filter(|_| is_lone) {
            Some(pid) if self.pause => (live::snapshot_paused(pid)?, None, Vec::new()),
            Some(pid) => (live::snapshot(pid, Depth::Blocks)?, None, Vec::new()),
            None => {
                let mut survey = Group::survey(&selection, wanted, self.output.is_some())?;
                if self.pause {
                    survey.detailed = live::snapshot_paused(survey.detailed.pid)?;
                }
                let group = Some(survey.group).filter(Group::is_more_than_one);
                (survey.detailed, group, survey.others)
            }
        };
        selection.relate_to_cgroup(&mut ledger);
        if let Some(group) = &mut group {
            group.exchange_findings(&mut ledger);
        }
        if ledger.name.len() >= title::SHORT_NAME_BYTES && !self.json {
            let whole = title::whole_name(ledger.pid, &ledger.name, &mut Default::default());
            ledger.name = whole.unwrap_or(ledger.name);
        }
        Ok(Explained {
            answer: Answer::of_ledger(ledger, "", true),
            group,
            others,
            coverage: None,
        })
    }
}
