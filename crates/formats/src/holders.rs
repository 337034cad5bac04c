//! Holders as a profile: each path is a stack, from its root down.

use crate::{folded, pprof};
use ptally_ledger::holders::{Holders, Holding};
use std::io::{self, Write};

fn stack(entry: &Holding) -> Vec<&str> {
    entry.row().split('/').collect()
}

/// Writes a line of folded stacks with the bytes of each leaf.
pub fn write_folded(out: &mut dyn Write, holders: &Holders) -> io::Result<()> {
    let line = |entry| writeln!(out, "{} {}", folded::joined(stack(entry)), entry.retained);
    holders.entries.iter().try_for_each(line)
}

/// Writes a heap profile in which a row's cumulative bytes are those that it retains.
pub fn write_pprof(out: &mut dyn Write, holders: &Holders) -> io::Result<()> {
    let sample = |entry| (stack(entry), [entry.blocks, entry.retained]);
    out.write_all(&pprof::encode_live(holders.entries.iter().map(sample)))
}
