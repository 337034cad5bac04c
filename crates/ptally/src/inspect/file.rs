//! Saved maps as the subject of `explain` and `map`.

use crate::owners::about_memory;
use anyhow::{Context, ensure};
use ptally_ledger::{Explanation, saved};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The smaps of a million mappings is smaller. This keeps an endless input from filling memory.
const LARGEST: u64 = 1 << 30;

/// Reads the ledger that the saved map or `about:memory` report at `path` describes. `-` is standard input.
pub fn read(path: &Path, process: Option<&str>) -> anyhow::Result<Explanation> {
    let read = || {
        let too_large = "it is over 1 GiB, too large to be a saved map";
        ensure!(
            path.metadata().map_or(0, |file| file.len()) < LARGEST,
            too_large
        );
        let input: Box<dyn Read> = match path == "-" {
            true => Box::new(io::stdin().lock()),
            false => Box::new(File::open(path)?),
        };
        let mut bytes = Vec::new();
        input.take(LARGEST).read_to_end(&mut bytes)?;
        ensure!((bytes.len() as u64) < LARGEST, too_large);
        match about_memory::import(&bytes, process)? {
            Some(ledger) => Ok(ledger),
            None => Ok(saved::read(&bytes)?),
        }
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
