//! `ptally symbolize`: names a recording's frames again, from debug files found since.

use anyhow::{Context, ensure};
use ptally_analysis::modules;
use ptally_base::{Diagnostic, printable};
use ptally_binary::{DebugSearch, Detail, FrameFunction, NamedFrame, is_allocator_entry};
use ptally_bintools::Notice;
use ptally_store::{Batch, CallsiteId, Frame, FrameKind, Mapping, Recording, Site, Symbol, Writer};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::iter::successors;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Name a recording's frames again, from debug files that are matched by build id.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ptally symbolize server.ptally --debug-dir build/\n  ptally symbolize server.ptally --debug-dir symbols/ -o named.ptally"
)]
pub struct Args {
    /// The recording. It is replaced only once the new one is whole.
    #[arg(value_name = "F.ptally")]
    recording: PathBuf,
    /// A folder of debug files or unstripped binaries, under any names. May be repeated.
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    /// Write a new recording, and leave the old one as it is.
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    Recording::open(&args.recording)?;
    let destination = match &args.output {
        Some(path) => {
            ensure!(path != Path::new("-"), ptally_store::Error::NotAStream);
            ensure!(
                path.symlink_metadata().is_err(),
                Diagnostic::new(format!("{} exists", path.display())).help("choose another name")
            );
            std::path::absolute(path)?
        }
        None => in_place(&args.recording)?,
    };
    let search = modules::search(&args.debug_dir)?;

    let cannot_write = || {
        Diagnostic::new(format!("cannot write {}", destination.display()))
            .help("give -o a path that you may write to")
    };
    let mut copy = tempfile::NamedTempFile::new_in(destination.with_file_name(""))
        .with_context(cannot_write)?;
    let mut original = File::open(&args.recording)?;
    // While a reader has it open, a recorder leaves the file as it is.
    let held_still = Recording::open(&args.recording)?;
    io::copy(&mut original, &mut copy).with_context(cannot_write)?;
    drop(held_still);
    let recording = Recording::open(copy.path())?;
    let (frames, summary) = rename_frames(&recording, &search)?;
    let sites = trimmed_sites(&recording, &frames)?;
    drop(recording);
    if args.output.is_some() || !frames.is_empty() {
        let batch = Batch {
            frames,
            sites,
            ..Batch::default()
        };
        let written = Writer::reopen(copy.path()).and_then(|mut writer| writer.revise(&batch));
        written.with_context(cannot_write)?;
        if args.output.is_none() {
            copy.as_file()
                .set_permissions(original.metadata()?.permissions())?;
        }
        copy.as_file().sync_all().with_context(cannot_write)?;
        let kept = if args.output.is_some() {
            copy.persist_noclobber(&destination)
        } else {
            copy.persist(&destination)
        };
        kept.map_err(|failure| failure.error)
            .with_context(cannot_write)?;
    }
    io::stdout().write_all(summary.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// The file to replace. A log or a journal beside it would be read as part of the new one.
fn in_place(recording: &Path) -> anyhow::Result<PathBuf> {
    let path = recording.canonicalize()?;
    ptally_store::check_not_being_written(recording)?;
    let has = |suffix: &str| {
        let mut side = path.clone().into_os_string();
        side.push(suffix);
        Path::new(&side).exists()
    };
    ensure!(
        !has("-wal") && !has("-journal"),
        Diagnostic::new(format!(
            "{} is still being written, or its recorder was killed",
            recording.display()
        ))
        .help("give -o to symbolize a copy")
    );
    Ok(path)
}

/// The frames that gain by it, and a line about each module.
fn rename_frames(
    recording: &Recording,
    search: &DebugSearch,
) -> anyhow::Result<(Vec<Frame>, String)> {
    let mut by_mapping: HashMap<_, Vec<_>> = HashMap::new();
    for frame in recording
        .stack_table()?
        .frames
        .into_iter()
        .filter(|frame| frame.kind == FrameKind::Native)
    {
        by_mapping.entry(frame.mapping).or_default().push(frame);
    }
    let mut changed = Vec::new();
    let mut summary = format!(
        "{:>8} {:>8} {:>10} {:>8}  module\n",
        "frames", "named", "with lines", "changed"
    );
    for mapping in recording.mappings()? {
        let Some(mut frames) = by_mapping.remove(&Some(mapping.id)) else {
            continue;
        };
        let before = changed.len();
        if let Some(module) = modules::module(&mapping, search) {
            let path = Path::new(&mapping.name);
            for frame in &mut frames {
                let named =
                    NamedFrame::native(path, Some(&module), frame.rel_pc, Detail::DebugInfo);
                if improve(frame, named) {
                    changed.push(frame.clone());
                }
            }
            for warning in module.warnings() {
                let text = printable(&format!("{}: {warning}", mapping.name)).into_owned();
                super::report(Notice::Warning(text));
            }
        }
        summary += &describe(&mapping, &frames, changed.len() - before);
    }
    Ok((changed, summary))
}

fn has_lines(symbols: &[Symbol]) -> bool {
    symbols.iter().any(|symbol| symbol.line.is_some())
}

/// Changes `frame` only to say more: today's files may be poorer than those at recording time.
fn improve(frame: &mut Frame, named: NamedFrame) -> bool {
    let Some(name) = named.function_name().map(str::to_owned) else {
        return false;
    };
    let symbol = |function: FrameFunction| Symbol {
        name: function.name.unwrap_or_else(|| named.label.clone()),
        file: function.file,
        line: function.line,
        provenance: function.provenance,
    };
    let symbols: Vec<_> = named.functions.into_iter().map(symbol).collect();
    let worth = |symbols: &[Symbol]| (has_lines(symbols), symbols.len());
    let is_better = worth(&symbols) > worth(&frame.symbols);
    if is_better {
        (frame.name, frame.symbols) = (name, symbols);
    }
    is_better
}

/// The heap sites whose stacks turn out to end in an allocator's entry points, without those.
fn trimmed_sites(recording: &Recording, renamed: &[Frame]) -> anyhow::Result<Vec<Site>> {
    let mut table = recording.stack_table()?;
    for frame in renamed {
        table.frames[frame.id.index()].name.clone_from(&frame.name);
    }
    let caller_of_entry = |&id: &CallsiteId| {
        let callsite = table.callsites.get(id.index())?;
        (callsite.parent).filter(|_| is_allocator_entry(&table.frames[callsite.frame.index()].name))
    };
    let trimmed = |site: &Site| {
        let callsite = successors(caller_of_entry(&site.callsite), caller_of_entry).last()?;
        Some(Site {
            callsite,
            ..site.clone()
        })
    };
    let sites = recording.sites()?.all().iter();
    Ok((sites.filter(|site| site.heap_name.is_some()))
        .filter_map(trimmed)
        .collect())
}

fn describe(mapping: &Mapping, frames: &[Frame], changed: usize) -> String {
    let named = frames
        .iter()
        .filter(|frame| !frame.symbols.is_empty())
        .count();
    let with_lines = frames
        .iter()
        .filter(|frame| has_lines(&frame.symbols))
        .count();
    let lack = match (with_lines, mapping.build_id.as_str()) {
        (0, "") => " (has no build id to match)".to_owned(),
        (0, id) => format!(" (found no debug file with build id {id})"),
        _ => String::new(),
    };
    let module = printable(&format!("{}{lack}", mapping.name)).into_owned();
    format!(
        "{:8} {named:8} {with_lines:10} {changed:8}  {module}\n",
        frames.len()
    )
}
