//! Files as the subject of `explain` and `map`.

use super::Depth;
use ptally_ledger::Explanation;
use std::path::Path;

/// Reads the ledger that the file at `path` holds or describes. `-` is standard input.
pub fn read(path: &Path, _depth: Depth) -> anyhow::Result<Explanation> {
    anyhow::bail!("{} is neither a recording nor a saved map", path.display())
}
