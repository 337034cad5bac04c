//! Totals over several processes, as text.

use crate::render::{tree, write_finding};
use ptally_analysis::answer::verdict_of_group;
use ptally_analysis::live::Group;
use ptally_base::printable;
use ptally_base::units::size;
use std::io::{self, Write};

const FINDINGS_SHOWN: usize = 4;
const ROWS_SHOWN: usize = 20;
const MEMBERS_SHOWN: usize = 10;
const LONGEST_TITLE: usize = 60;

pub fn write(out: &mut dyn Write, group: &Group, all: bool) -> io::Result<()> {
    let shown = |most| if all { usize::MAX } else { most };
    let processes = match group.processes.len() {
        1 => "1 process".to_owned(),
        count => format!("{count} processes"),
    };
    writeln!(out, "{}\n", verdict_of_group(group))?;
    if !group.findings.is_empty() {
        writeln!(out, "Findings")?;
        for finding in group.findings.iter().take(shown(FINDINGS_SHOWN)) {
            write_finding(out, finding, &[], 10)?;
        }
        writeln!(out)?;
    }
    let title = match group.segments.is_empty() {
        true => format!("PSS of {processes}"),
        false => format!("PSS of {processes}, with their shared memory whole"),
    };
    tree::write(out, &title, &group.entries(), shown(ROWS_SHOWN))?;
    let heading = ["PRIVATE", "PSS", "RSS", "SWAP"].map(|name| format!("{name:>10} "));
    writeln!(out, "\n{}{:>8}  TITLE", heading.concat(), "PID")?;
    let (members, rest) =
        (group.processes).split_at(shown(MEMBERS_SHOWN).min(group.processes.len()));
    let columns = |sizes: &[Option<u64>]| {
        let cell = |bytes: &Option<u64>| format!("{:>10} ", bytes.map_or("unknown".into(), size));
        sizes.iter().map(cell).collect::<String>()
    };
    for one in members {
        let sizes = columns(&[one.private, Some(one.pss), Some(one.rss), Some(one.swapped)]);
        let title: String = one.title.chars().take(shown(LONGEST_TITLE)).collect();
        let cut = if title == one.title { "" } else { "…" };
        writeln!(out, "{sizes}{:>8}  {}{cut}", one.pid, printable(&title))?;
    }
    if !rest.is_empty() {
        let private = rest.iter().map(|one| one.private).sum();
        let sizes = columns(&[private, Some(rest.iter().map(|one| one.pss).sum())]);
        writeln!(out, "{sizes}{:30}  ({} smaller)", "", rest.len())?;
    }
    if let untold @ 1_048_576.. = group.untold() {
        writeln!(
            out,
            "note: shared memory may hold up to {} that no process has mapped in; root is told how much, and --cgroup estimates it",
            size(untold)
        )?;
    }
    for (count, what) in [
        (
            group.unreadable.len(),
            "processes that may not be read, and are left out",
        ),
        (
            group.unwalked,
            "processes whose heaps were not walked for findings",
        ),
    ] {
        if count > 0 {
            writeln!(out, "note: {what}: {count}")?;
        }
    }
    writeln!(out, "\nThe ledger of one follows; --process picks another.")
}
