//! What `diff` and `check` read: a recording, a saved ledger or a running process.

use crate::inspect::{self, Depth, Subject};
use crate::units::duration;
use anyhow::{Context, Result, bail, ensure};
use ptally_ledger::Explanation;
use ptally_store::{At, Recording, key};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::Duration;

/// The newest `version` of `explain --json` that is understood.
const LEDGER_JSON_VERSION: u64 = 1;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Source {
    /// As the user wrote it.
    pub name: String,
    pub content: Content,
}

pub enum Content {
    Recording(Recording),
    /// One moment of one process.
    Ledger(Box<Explanation>),
}

impl Source {
    pub fn open(name: &str, process: Option<&str>) -> Result<Self> {
        let ledger = |ledger| Content::Ledger(Box::new(ledger));
        let content = match Subject::named(name)? {
            Subject::Recording(path) => Content::Recording(Recording::open(&path)?),
            Subject::File(path) => ledger(match read_json(&path)? {
                Some(saved) => saved,
                None => inspect::read_file(&path, process)?,
            }),
            Subject::Running(pids) => ledger(inspect::look(
                inspect::choose(&pids, process)?,
                Depth::Blocks,
            )?),
        };
        Ok(Self {
            name: name.to_owned(),
            content,
        })
    }

    pub fn recording(&self) -> Option<&Recording> {
        match &self.content {
            Content::Recording(recording) => Some(recording),
            Content::Ledger(_) => None,
        }
    }

    /// Refuses a time that the source does not have. Its only moment is its peak and its end.
    pub fn require_moment(&self, at: At) -> Result<()> {
        match (self.recording(), at) {
            (Some(recording), _) => require_moment(recording, &self.name, at),
            (None, At::Time(_)) => bail!(
                "{} is a single ledger, which has no times\nhelp: `ptally record -p PID` takes ledgers over time",
                self.name
            ),
            (None, _) => Ok(()),
        }
    }
}

/// Refuses a time after the end of the recording called `name`.
pub fn require_moment(recording: &Recording, name: &str, at: At) -> Result<()> {
    let end = recording.number(key::END)?.unwrap_or(0);
    let length = Duration::from_nanos(end.saturating_sub(recording.start()?));
    match at {
        At::Time(offset) if offset > length => bail!(
            "{name} ends after {}, before {}\nhelp: give an earlier time, or `end`",
            duration(length),
            duration(offset)
        ),
        _ => Ok(()),
    }
}

/// The ledger in a file that `explain --json` wrote. `None` for anything else, such as a saved map.
fn read_json(path: &Path) -> Result<Option<Explanation>> {
    // A pipe can be read only once, so it is left to the reader of saved maps.
    if !path.is_file() {
        return Ok(None);
    }
    let cannot_read = || format!("cannot read {}", path.display());
    let mut file = BufReader::new(File::open(path).with_context(cannot_read)?);
    if file
        .fill_buf()
        .with_context(cannot_read)?
        .starts_with(BYTE_ORDER_MARK)
    {
        file.consume(BYTE_ORDER_MARK.len());
    }
    if !file.fill_buf()?.trim_ascii_start().starts_with(b"{") {
        return Ok(None);
    }
    let json: serde_json::Value = serde_json::from_reader(file).with_context(cannot_read)?;
    if json.get("entries").is_none() {
        return Ok(None);
    }
    ensure!(
        json["version"].as_u64() <= Some(LEDGER_JSON_VERSION),
        "{} comes from a later ptally\nhelp: upgrade ptally",
        path.display()
    );
    let ledger: Explanation = serde_json::from_value(json).with_context(cannot_read)?;
    ledger
        .check()
        .map_err(anyhow::Error::msg)
        .with_context(cannot_read)?;
    let sum: u128 = ledger
        .entries
        .iter()
        .map(|entry| u128::from(entry.resident))
        .sum();
    ensure!(
        sum == u128::from(ledger.rss),
        "the entries of {} do not add up to its `rss`\nhelp: save it again with `ptally explain --json`",
        path.display()
    );
    Ok(Some(ledger))
}
