//! Text that several commands print.

pub mod answer;
pub mod ledger;
mod owners;
pub mod profile;
mod screen;
pub mod summary;
mod totals;
pub mod tree;
mod waiting;

use ptally_analysis::coverage::{Coverage, Gap};
use ptally_base::printable;
use ptally_base::units::size;
use ptally_ledger::Finding;
use std::io::{self, Write};

pub fn write_warnings<'a>(
    out: &mut dyn Write,
    gaps: impl IntoIterator<Item = &'a Gap>,
) -> io::Result<()> {
    (gaps.into_iter()).try_for_each(|gap| writeln!(out, "warning: {}", printable(&gap.to_string())))
}

/// Warns on stderr, for a command whose output is only data.
pub fn warn(coverage: &Coverage, about_heap: bool) {
    let of_heap = coverage.major_heap_gaps().filter(|_| about_heap);
    // The data is still wanted where stderr is closed.
    let _ = write_warnings(&mut io::stderr(), coverage.warnings().chain(of_heap));
}

/// Writes a finding with its bytes in a column of `width`, the lines of its `stacks`, and its remedy.
pub fn write_finding(
    out: &mut dyn Write,
    finding: &Finding,
    stacks: &[String],
    width: usize,
) -> io::Result<()> {
    let (text, remedy) = (printable(&finding.text), printable(&finding.remedy));
    writeln!(out, "{:>width$}  {text}", size(finding.bytes))?;
    (stacks.iter()).try_for_each(|stack| writeln!(out, "{:width$}  {stack}", ""))?;
    let saves = ptally_analysis::answer::saving(finding);
    let saves = saves.map_or(String::new(), |words| format!(" ({words})"));
    writeln!(out, "{:width$}  remedy: {remedy}{saves}", "")
}

/// Returns `word` as it would be typed into a shell.
pub fn shell_word(word: &std::ffi::OsStr) -> String {
    let word = word.to_string_lossy();
    let is_plain = |c: char| c.is_alphanumeric() || "+-_./:=,@%".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.into_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
