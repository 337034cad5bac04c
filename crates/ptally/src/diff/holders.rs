//! The roots that hold more or less, as sentences.

use ptally_analysis::holders::Change;
use ptally_base::printable;
use ptally_base::units::size;
use std::io::{self, Write};

pub fn write(out: &mut dyn Write, changes: &[Change], most: usize) -> io::Result<()> {
    writeln!(out, "\nHolders")?;
    if changes.is_empty() {
        writeln!(out, "  No root holds more or less.")?;
    }
    for change in changes.iter().take(most) {
        let verb = if change.after > change.before {
            "grew"
        } else {
            "shrank"
        };
        let (root, by) = (
            printable(&change.root),
            size(change.after.abs_diff(change.before)),
        );
        let colon = if change.trail.is_empty() { "" } else { ": " };
        let (after, trail) = (size(change.after), printable(&change.trail));
        writeln!(out, "  {root} {verb} by {by}, to {after}{colon}{trail}")?;
    }
    match changes.len().saturating_sub(most) {
        0 => Ok(()),
        rest => writeln!(out, "  and {rest} more that changed less"),
    }
}
