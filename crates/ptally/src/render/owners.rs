//! The owner tree as text.

use ptally_base::printable;
use ptally_base::units::{count, size};
use ptally_ledger::owners::{Culprit, Kind, OwnerTree};
use std::io::{self, Write};

/// A tree of up to this many rows is never folded: a small row may be the one that matters.
const ROWS_ALWAYS_SHOWN: usize = 20;
const STACKS_SHOWN: usize = 3;
const FRAMES_SHOWN: usize = 4;

/// Writes `tree`. Unless `all` is set, small rows of a large tree are folded and stacks are cut.
pub fn write(out: &mut dyn Write, tree: &OwnerTree, all: bool) -> io::Result<()> {
    let entries = tree.entries();
    writeln!(out, "\nOwners")?;
    let is_whole = all || entries.len() <= ROWS_ALWAYS_SHOWN;
    let rows = if is_whole {
        usize::MAX
    } else {
        ROWS_ALWAYS_SHOWN
    };
    super::tree::write(out, "allocated, resident or not", &entries, rows)?;
    let outside = tree.rows.iter().filter(|row| row.kind == Kind::NonHeap);
    let outside = outside.map(|row| row.bytes).fold(0, u64::saturating_add);
    for (bytes, what) in [
        (tree.heap, "of it is the heap: usable in live blocks"),
        (outside, "is outside the heap"),
    ] {
        if bytes > 0 {
            writeln!(out, "{:>10} {:>15}  {what}", size(bytes), count(bytes))?;
        }
    }
    for problem in &tree.problems {
        writeln!(out, "warning: {}", printable(problem))?;
    }
    write_culprits(out, "Blocks that nobody claimed", &tree.unclaimed, all)?;
    write_culprits(
        out,
        "Blocks that were claimed twice",
        &tree.claimed_twice,
        all,
    )
}

fn write_culprits(
    out: &mut dyn Write,
    title: &str,
    culprits: &[Culprit],
    all: bool,
) -> io::Result<()> {
    let [stacks, frames] = if all {
        [usize::MAX; 2]
    } else {
        [STACKS_SHOWN, FRAMES_SHOWN]
    };
    if !culprits.is_empty() {
        writeln!(out, "\n{title}")?;
    }
    for Culprit { bytes, stack } in culprits.iter().take(stacks) {
        let names = stack[..frames.min(stack.len())].join(" ← ");
        writeln!(out, "{:>10}  {}", size(*bytes), printable(&names))?;
    }
    Ok(())
}
