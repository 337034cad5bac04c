//! The one way in: what a name on the command line stands for.

use crate::cores::{self, Core};
use crate::coverage::Coverage;
use crate::live::{Selection, Selector};
use anyhow::{Context, Result, bail, ensure};
use ptally_base::Diagnostic;
use ptally_base::units::duration;
use ptally_formats::ledger_file;
use ptally_ledger::Explanation;
use ptally_store::{At, Recording, key};
use std::io::Read;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

/// Something to analyse.
pub struct Source {
    /// As the user wrote it.
    pub name: String,
    /// Which of its processes are meant, as `--process` takes it.
    pub process: Option<String>,
    /// What it turned out to be.
    pub content: Content,
    /// What it lacks of those processes.
    pub coverage: Coverage,
}

/// What a [`Source`] is.
pub enum Content {
    /// A `.ptally` file.
    Recording(Rc<Recording>),
    /// One moment of one process: a saved map, an `about:memory` report or our own JSON.
    Ledger(Box<Explanation>),
    /// A core file.
    Core(Box<Core>),
    /// Processes that run now. There is at least one, and none has been read yet.
    Running(Selection),
}

/// What a command can use. It decides only between two meanings of one name, so every command has
/// the same error for a file that is missing or damaged.
#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    /// A number is a pid. Anything else is a file if there is one, and a process name if not.
    Anything,
    /// A file may be named like a pid.
    Recording,
    /// A process may be named like a file.
    Running,
}

/// Opens a recording, a core, a saved ledger, standard input as `-`, a pid or the processes of a name.
pub fn open(name: impl AsRef<Path>, process: Option<&str>, expected: Expected) -> Result<Source> {
    open_under(name, process, expected, None)
}

/// The same, with a folder under which a core's binaries are looked for first.
pub fn open_under(
    name: impl AsRef<Path>,
    process: Option<&str>,
    expected: Expected,
    root: Option<&Path>,
) -> Result<Source> {
    let content = content_of(name.as_ref(), process, expected, root)?;
    ensure!(
        root.is_none() || matches!(content, Content::Core(_)),
        "--root is for a core, and {} is none",
        name.as_ref().display()
    );
    Source::new(&name.as_ref().to_string_lossy(), process, content)
}

/// Opens the processes of a cgroup, given by its path, a systemd unit or a container's id.
pub fn open_cgroup(name: &str, process: Option<&str>) -> Result<Source> {
    let selection = Selection::of(Selector::Cgroup(name.to_owned()))?;
    ensure!(
        selection.has_cgroup(),
        Diagnostic::new(format!(
            "found no running process: there is no cgroup `{name}`"
        ))
        .help("/proc/PID/cgroup gives the path of a process's cgroup")
    );
    ensure!(
        !selection.pids.is_empty(),
        "found no running process in the cgroup `{name}`"
    );
    Source::new(name, process, Content::Running(selection))
}

fn content_of(
    path: &Path,
    process: Option<&str>,
    expected: Expected,
    root: Option<&Path>,
) -> Result<Content> {
    let text = path.to_string_lossy();
    if let Ok(pid) = text.parse()
        && !(expected == Expected::Recording && path.is_file())
    {
        return Selection::of(Selector::Pid(pid)).map(Content::Running);
    }
    let running = || {
        let program = path.file_name().filter(|_| path.is_file());
        let name = program.map_or(text.clone(), |name| name.to_string_lossy());
        let selection = Selection::of(Selector::Name(name.into_owned()))?;
        anyhow::Ok((!selection.pids.is_empty()).then_some(Content::Running(selection)))
    };
    if expected == Expected::Running
        && let Some(content) = running()?
    {
        return Ok(content);
    }
    let is_stream = text == "-" || (path.exists() && !path.is_file() && !path.is_dir());
    if path.extension().is_some_and(|extension| extension == "ptally")
        || (path.is_file() && Recording::is_database(path))
        // It is refused unread: a pipe might never end, and could hold nothing of use.
        || (is_stream && expected != Expected::Anything)
    {
        return Ok(Content::Recording(Recording::open(path)?.into()));
    }
    if path.is_file() && cores::is_core(path) {
        return Ok(Content::Core(Core::open(path, root)?.into()));
    }
    // In a build folder, `server` is also the name of the program's own file.
    if is_stream || (path.is_file() && !is_program(path)) {
        return Ok(Content::Ledger(ledger_file::read(path, process)?.into()));
    }
    running()?.with_context(|| {
        let file = match path.metadata() {
            Ok(found) if found.is_dir() => "it is a folder".to_owned(),
            Ok(_) => "it is a program, not a ptally recording or a saved map".to_owned(),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                "there is no such file".to_owned()
            }
            Err(error) => error.to_string(),
        };
        Diagnostic::new(format!(
            "cannot open {text}: found no running process of that name, and {file}"
        ))
        .help("check the path, or give a pid or a name as `ps -e` shows it")
    })
}

/// Whether the regular file `path` is ELF or Mach-O.
fn is_program(path: &Path) -> bool {
    const MAGICS: [[u8; 4]; 3] = [
        *b"\x7fELF",
        [0xcf, 0xfa, 0xed, 0xfe],
        [0xca, 0xfe, 0xba, 0xbe],
    ];
    let mut magic = [0; 4];
    let read = std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic));
    read.is_ok() && MAGICS.contains(&magic)
}

impl Source {
    /// A source for content that is at hand.
    pub fn new(name: &str, process: Option<&str>, content: Content) -> Result<Self> {
        let coverage = match &content {
            Content::Recording(recording) => {
                Coverage::of(recording, process).with_context(|| format!("cannot use {name}"))?
            }
            Content::Ledger(ledger) => Coverage::of_ledger(ledger),
            Content::Core(_) | Content::Running(_) => Coverage::default(),
        };
        Ok(Self {
            name: name.to_owned(),
            process: process.map(str::to_owned),
            content,
            coverage,
        })
    }

    /// The same recording, of which only `process` is meant.
    pub(crate) fn narrowed_to(&self, process: &str) -> Result<Self> {
        let Content::Recording(recording) = &self.content else {
            bail!("{} is no recording", self.name);
        };
        let content = Content::Recording(Rc::clone(recording));
        Self::new(&self.name, Some(process), content)
    }

    /// What must be said of it before anything else.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        (self.coverage.warnings()).map(|gap| format!("{}: {gap}", self.name))
    }

    /// Its recording, if it is one.
    pub fn recording(&self) -> Option<&Recording> {
        match &self.content {
            Content::Recording(recording) => Some(recording),
            Content::Ledger(_) | Content::Core(_) | Content::Running(_) => None,
        }
    }

    /// Its recording, for a command that can use nothing else.
    pub fn require_recording(&self) -> Result<&Recording> {
        let (what, help) = match &self.content {
            Content::Recording(recording) => return Ok(recording),
            Content::Ledger(_) => (
                "is a single ledger",
                "`ptally explain` shows it, and with -o saves it as a recording",
            ),
            Content::Core(_) => (
                "is a core",
                "`ptally explain` and `ptally holders` read it, and with -o save a recording",
            ),
            Content::Running(_) => ("names a process", "`ptally record -p PID` makes one"),
        };
        bail!(
            Diagnostic::new(format!(
                "{} is not a ptally recording: it {what}",
                self.name
            ))
            .help(help)
        )
    }

    /// Its processes, for a command that can use nothing else.
    pub fn require_running(self) -> Result<Selection> {
        let (what, help) = match self.content {
            Content::Running(selection) => return Ok(selection),
            Content::Recording(_) => ("a recording", "`ptally report` shows it"),
            Content::Core(_) => ("a core", "`ptally explain` shows it"),
            Content::Ledger(_) => ("a single ledger", "`ptally explain` shows it"),
        };
        bail!(
            Diagnostic::new(format!(
                "found no running process for {}: it is {what}",
                self.name
            ))
            .help(help)
        )
    }

    /// Refuses a time that the source does not have. A single ledger is its own peak and end.
    pub fn require_moment(&self, at: At) -> Result<()> {
        let (At::Time(offset), name) = (at, &self.name) else {
            return Ok(());
        };
        let recording = self.recording().with_context(|| {
            Diagnostic::new(format!("{name} is a single ledger, which has no times"))
                .help("`ptally record -p PID` takes ledgers over time")
        })?;
        let end = recording.number(key::END)?.unwrap_or(0);
        let length = Duration::from_nanos(end.saturating_sub(recording.start()?));
        ensure!(
            offset <= length,
            Diagnostic::new(format!(
                "{name} ends after {}, before {}",
                duration(length),
                duration(offset)
            ))
            .help("give an earlier time, or `end`")
        );
        Ok(())
    }
}
