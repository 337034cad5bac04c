//! What keeps a process's live blocks alive: found now, or read from a recording.

mod change;
mod live;
mod reading;
mod view;

pub use change::{Change, changes};
pub use live::of_process;
pub use ptally_holders::Stage;
pub use reading::Reading;
pub use view::{CAVEAT, Largest, largest, sharing_sentence, shown_tree};

use crate::{Content, Source};
use anyhow::{Result, bail, ensure};
use ptally_base::Diagnostic;
use ptally_ledger::Explanation;
use ptally_ledger::holders::Holders;
use ptally_store::{At, Error, Recording};

/// A ledger of `source` that has its holders. Unless `reading` asks for more, that of a running
/// process has only those and its name.
pub fn of(source: &Source, reading: &Reading) -> Result<Explanation> {
    let (name, process) = (&source.name, source.process.as_deref());
    let ledger = match &source.content {
        Content::Running(selection) => return of_process(selection.choose(process)?, reading),
        _ if reading.pauses => bail!("--pause is for running processes, and {name} is a file"),
        Content::Recording(recording) => last_ledger(recording, process)?,
        Content::Ledger(ledger) => (**ledger).clone(),
        Content::Core(core) => {
            reading.read(core.target(), &|module| core.binary(&module.path), &|| {
                false
            })?
        }
    };
    ensure!(
        ledger.holders.is_some(),
        Diagnostic::new(format!(
            "{name} has no holders: finding them takes the process's memory"
        ))
        .help("`ptally holders PID -o FILE` saves those of a running process")
    );
    Ok(ledger)
}

/// The holders that were saved in `source`, if any were.
pub fn saved_in(source: &Source) -> Result<Option<Holders>> {
    Ok(match &source.content {
        Content::Recording(recording) => last_ledger(recording, source.process.as_deref())?.holders,
        Content::Ledger(ledger) => ledger.holders.clone(),
        Content::Core(_) | Content::Running(_) => None,
    })
}

/// It is empty if there is none.
fn last_ledger(recording: &Recording, process: Option<&str>) -> Result<Explanation> {
    match recording.find_ledger(process, At::End) {
        Ok((_, info)) => Ok(recording.ledger_figures(info.id)?),
        Err(Error::Absent(_)) => Ok(Explanation::default()),
        Err(error) => Err(error.into()),
    }
}
