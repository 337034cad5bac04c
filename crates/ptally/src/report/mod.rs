//! `ptally report`: what a recording shows.

mod annotate;

use crate::render::answer::Room;
use crate::render::{profile, summary};
use crate::{output, page, render};
use ptally_analysis::answer::Profile;
use ptally_analysis::owners::Rules;
use ptally_analysis::stacks::Reader;
use ptally_analysis::{Expected, open};
use ptally_store::EventKind;
use std::io::Write;
use std::path::PathBuf;

/// Show where a recorded program's memory went, and the stacks to blame
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptally report server.ptally
  ptally report server.ptally --metric allocated
  ptally report server.ptally --all
  ptally report server.ptally --annotate parse_request
  ptally report server.ptally --html server.html
  ptally report make.ptally --process cc1plus --top 20")]
pub struct Args {
    /// The recording
    #[arg(value_name = "FILE")]
    recording: PathBuf,

    /// Only this process: its name, its pid, or upid:N
    #[arg(long)]
    process: Option<String>,

    /// Show everything: each metric, each row, the ledger at the end, and all frames
    #[arg(long, conflicts_with_all = ["html", "annotate"])]
    all: bool,

    /// Show start-up, allocator wrappers, libraries and the interpreter's own frames in stacks
    #[arg(long, conflicts_with_all = ["html", "annotate"])]
    all_frames: bool,

    /// How many functions and stacks to show for each figure, however long the report gets
    #[arg(long, value_name = "N")]
    top: Option<usize>,

    /// How many frames to show of each stack, likewise
    #[arg(long, value_name = "N")]
    frames: Option<usize>,

    /// Owner rules, from stack patterns to owners
    #[arg(long, value_name = "FILE", conflicts_with_all = ["html", "annotate"])]
    rules: Option<PathBuf>,

    #[command(flatten)]
    annotation: annotate::Annotate,

    /// Write a page to explore in a browser: one file that needs no network
    #[arg(long, value_name = "FILE", conflicts_with_all = ["top", "frames", "annotate"])]
    html: Option<PathBuf>,

    /// Put source lines into the page, read from the files that the recording names
    #[arg(long, requires = "html")]
    source: bool,

    /// Replace the page if it exists
    #[arg(long, requires = "html")]
    force: bool,
}

impl Args {
    pub fn run(self, out: &mut dyn Write) -> anyhow::Result<()> {
        let source = open(
            &self.recording,
            self.process.as_deref(),
            Expected::Recording,
        )?;
        let recording = source.require_recording()?;
        if self.annotation.function.is_some() {
            render::warn(&source.coverage, false);
            return self.annotation.write(out, recording, self.process);
        }
        if let Some(path) = &self.html {
            return output::write(Some(path), self.force, out, |out| {
                let parts = ptally_analysis::page::report(&source, self.source)?;
                Ok(page::write(out, &parts)?)
            });
        }
        let (room, all_frames) = (self.room(), self.all || self.all_frames);
        let Some(metric) = self.annotation.metric else {
            let rules = Rules::load(self.rules.as_deref())?;
            return summary::write(out, &source, &rules, &room, all_frames);
        };
        recording.require(metric, &recording.select(self.process.as_deref())?)?;
        render::warn(&source.coverage, metric.event() == EventKind::Heap);
        let mut reader = Reader::showing(recording, all_frames);
        let profiles = Profile::all_of(&source, &mut reader, metric)?;
        if profiles.is_empty() {
            writeln!(out, "No stack has any `{}`.", metric.name())?;
        }
        for (shown, gap) in profiles.iter().zip(["", "\n"]) {
            let total = shown.ranking.total.value.unsigned_abs();
            writeln!(out, "{gap}{}: {}", shown.title, metric.unit().format(total))?;
            profile::write_functions(out, shown, room.functions, false)?;
            profile::write_stacks(out, shown, [room.stacks, room.frames], false)?;
        }
        Ok(())
    }

    fn room(&self) -> Room {
        let usual = match (self.all, self.annotation.metric) {
            (true, _) => Room::ALL,
            (_, Some(_)) => Room {
                functions: 15,
                stacks: 10,
                frames: 8,
                ..Room::PAGE
            },
            _ => Room::PAGE,
        };
        let is_asked = self.all_frames || self.top.or(self.frames).is_some();
        let frames = if self.all_frames {
            usize::MAX
        } else {
            usual.frames
        };
        Room {
            lines: if is_asked { usize::MAX } else { usual.lines },
            functions: self.top.unwrap_or(usual.functions),
            stacks: self.top.unwrap_or(usual.stacks),
            frames: self.frames.unwrap_or(frames),
            ..usual
        }
    }
}
