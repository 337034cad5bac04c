//! What the user asked about: a pid, a name or a file.

use anyhow::{Context, bail};
use ptally_os::ProcessEntry;
use std::io::Read;
use std::path::{Path, PathBuf};

pub enum Subject {
    /// Processes that run now. There is at least one.
    Running(Vec<u32>),
    /// A `.ptally` file.
    Recording(PathBuf),
    /// A saved map, or something else that a user hoped was one.
    File(PathBuf),
}

impl Subject {
    /// A number is a pid. Anything else is a file if there is one, and a process name if not.
    pub fn named(text: &str) -> anyhow::Result<Self> {
        if let Ok(pid) = text.parse() {
            return Ok(Self::Running(vec![pid]));
        }
        let path = Path::new(text);
        // In a build folder, `server` is also the name of the program's own file.
        let is_program = is_executable(path);
        let is_named_like_one = path
            .extension()
            .is_some_and(|extension| extension == "ptally");
        if is_named_like_one || (path.is_file() && ptally_store::Recording::is_database(path)) {
            return Ok(Self::Recording(path.into()));
        }
        if text == "-" || (path.exists() && !path.is_dir() && !is_program) {
            return Ok(Self::File(path.into()));
        }
        let name = path
            .file_name()
            .filter(|_| is_program)
            .and_then(|name| name.to_str())
            .unwrap_or(text);
        let is_meant = |entry: &&ProcessEntry| entry.name == name || entry.program == name;
        let pids: Vec<u32> = others()?
            .iter()
            .filter(is_meant)
            .map(|entry| entry.pid)
            .collect();
        if pids.is_empty() {
            bail!(
                "`{text}` is neither the name of a running process nor a file to read\n\
                 help: give a pid, a name as `ps -e` shows it, a recording or a saved map"
            );
        }
        Ok(Self::Running(pids))
    }

    /// Refuses `--at` for what has only one moment.
    pub fn check_moment(&self, at: Option<ptally_store::At>) -> anyhow::Result<()> {
        if at.is_some() && !matches!(self, Self::Recording(_)) {
            bail!(
                "--at picks a moment of a recording\nhelp: `ptally record -p PID` takes ledgers over time"
            );
        }
        Ok(())
    }
}

fn is_executable(path: &Path) -> bool {
    const MAGICS: [[u8; 4]; 3] = [
        *b"\x7fELF",
        [0xcf, 0xfa, 0xed, 0xfe],
        [0xca, 0xfe, 0xba, 0xbe],
    ];
    let mut magic = [0; 4];
    // Reading from a pipe would use up its first bytes.
    path.is_file()
        && std::fs::File::open(path)
            .and_then(|mut file| file.read_exact(&mut magic))
            .is_ok()
        && MAGICS.contains(&magic)
}

/// The running processes that have memory, except ourselves.
pub fn others() -> anyhow::Result<Vec<ProcessEntry>> {
    let mut all = ptally_os::processes().context("cannot list the processes")?;
    all.retain(|entry| entry.pid != std::process::id() && entry.resident > 0);
    Ok(all)
}

/// `pids` and all that descend from them.
pub fn with_descendants(mut pids: Vec<u32>) -> anyhow::Result<Vec<u32>> {
    let mut rest = others()?;
    rest.retain(|entry| !pids.contains(&entry.pid));
    let mut next = 0;
    while let Some(&parent) = pids.get(next) {
        pids.extend(
            rest.extract_if(.., |entry| entry.parent == parent)
                .map(|entry| entry.pid),
        );
        next += 1;
    }
    Ok(pids)
}

/// Of several processes, the one that `--process` names by pid or name; without it, the largest.
pub fn choose(pids: &[u32], wanted: Option<&str>) -> anyhow::Result<u32> {
    if let (&[only], None) = (pids, wanted) {
        return Ok(only);
    }
    let is_wanted = |entry: &ProcessEntry| {
        wanted.is_none_or(|wanted| {
            [&entry.pid.to_string(), &entry.name, &entry.program]
                .iter()
                .any(|own| *own == wanted)
        })
    };
    let among = others()?
        .into_iter()
        .filter(|entry| pids.contains(&entry.pid) && is_wanted(entry));
    match (among.max_by_key(|entry| entry.resident), wanted) {
        (Some(entry), _) => Ok(entry.pid),
        (None, Some(wanted)) => {
            bail!("none of these processes is `{wanted}`\nhelp: leave out --process to list them")
        }
        (None, None) => bail!("none of these processes runs any longer"),
    }
}
