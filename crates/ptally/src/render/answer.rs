//! An [`Answer`] as the first screen of `record`, `report` and `explain`.

use super::screen::{ALWAYS, Screen};
use super::{ledger, profile, shell_word, waiting, write_finding};
use anyhow::Result;
use ptally_analysis::answer::{Answer, Profile, Step};
use ptally_analysis::stacks::StackRow;
use ptally_base::printable;
use ptally_base::units::size;
use ptally_ledger::FindingKind;
use std::io::Write;

/// The most of each thing that a screen shows.
#[derive(Clone, Copy)]
pub struct Room {
    pub lines: usize,
    /// Of findings, and again of notes and of caveats.
    pub items: usize,
    /// Of the stacks under a finding.
    pub culprits: usize,
    pub tree_rows: usize,
    pub functions: usize,
    pub stacks: usize,
    pub frames: usize,
}

impl Room {
    pub const RECORD: Self = Self {
        lines: 35,
        items: 3,
        culprits: 2,
        tree_rows: 9,
        functions: 3,
        stacks: 0,
        frames: 0,
    };
    pub const PAGE: Self = Self {
        lines: 120,
        items: 6,
        culprits: 5,
        tree_rows: 32,
        functions: 8,
        stacks: 4,
        frames: 5,
    };
    pub const ALL: Self = Self {
        lines: usize::MAX,
        items: usize::MAX,
        tree_rows: usize::MAX,
        functions: 10,
        stacks: 5,
        frames: 16,
        ..Self::PAGE
    };

    pub fn is_all(&self) -> bool {
        self.items == usize::MAX
    }

    /// `rank` for the item at `index`, unless that is one too many.
    fn rank(&self, index: usize, rank: u8) -> u8 {
        if index < self.items { rank } else { u8::MAX }
    }
}

/// Adds a line for each of `texts`.
pub fn add_lines(
    screen: &mut Screen,
    name: &'static str,
    texts: &[String],
    room: &Room,
) -> Result<()> {
    for (index, text) in texts.iter().enumerate() {
        let gap = if index == 0 && name == "note" {
            "\n"
        } else {
            ""
        };
        screen.add(room.rank(index, 1), name, |out| {
            Ok(writeln!(out, "{gap}{name}: {}", printable(text))?)
        })?;
    }
    Ok(())
}

/// Adds the verdict, the findings and the waits. An answer about time has its tables before the findings.
pub fn add_head(screen: &mut Screen, answer: &Answer, room: &Room) -> Result<()> {
    screen.add(ALWAYS, "", |out| {
        let mut lines = std::iter::once(&answer.verdict).chain(&answer.relation);
        Ok(lines.try_for_each(|line| writeln!(out, "{}", printable(line)))?)
    })?;
    add_lines(screen, "warning", &answer.caveats, room)?;
    if answer.is_about_time {
        waiting::add(screen, answer, room)?;
        for profile in &answer.activity {
            add_profile(screen, profile, 1, room)?;
        }
    }
    for (index, found) in answer.findings.iter().enumerate() {
        let rank = [ALWAYS, 2, 3].get(index).copied().unwrap_or(4);
        // It saves nothing, so it comes last, and it is the most urgent.
        let is_urgent = found.finding.kind == FindingKind::NearLimit;
        let rank = if is_urgent {
            rank.min(1)
        } else {
            room.rank(index, rank)
        };
        screen.add(rank, "finding", |out| {
            writeln!(out, "{}", if index == 0 { "\nFindings" } else { "" })?;
            let line = |row: &StackRow| {
                format!(
                    "{:>10}  {}",
                    size(row.amount.value.unsigned_abs()),
                    row.stack
                )
            };
            let stacks: Vec<_> = found.stacks.iter().take(room.culprits).map(line).collect();
            Ok(write_finding(out, &found.finding, &stacks, 10)?)
        })?;
    }
    if !answer.is_about_time {
        waiting::add(screen, answer, room)?;
    }
    Ok(())
}

/// Adds a table by function at `rank`, and the stacks at `rank + 2`.
pub fn add_profile(screen: &mut Screen, profile: &Profile, rank: u8, room: &Room) -> Result<()> {
    let is_short = room.lines < usize::MAX;
    let name = if room.stacks > 0 { "the stacks" } else { "" };
    if room.functions > 0 {
        screen.add(rank, name, |out| {
            Ok(profile::write_functions(
                out,
                profile,
                room.functions,
                is_short,
            )?)
        })?;
    }
    if room.stacks > 0 {
        screen.add(rank + 2, name, |out| {
            Ok(profile::write_stacks(
                out,
                profile,
                [room.stacks, room.frames],
                is_short,
            )?)
        })?;
    }
    Ok(())
}

/// Adds the commands to type next.
pub fn add_next(screen: &mut Screen, steps: &[Step]) -> Result<()> {
    screen.add(ALWAYS, "", |out| {
        for (index, step) in steps.iter().enumerate() {
            let words: Vec<_> = step
                .words
                .iter()
                .map(|word| shell_word(word.as_ref()))
                .collect();
            let lead = if index == 0 { "\nNext:" } else { "     " };
            writeln!(
                out,
                "{lead} ptally {}   # {}",
                printable(&words.join(" ")),
                step.purpose
            )?;
        }
        Ok(())
    })
}

/// Writes the answer about one process, after that about its group, which is `first`. `is_brief` leaves out the stacks
/// and all that stands beside the tree.
pub fn write_explanation(
    out: &mut dyn Write,
    answer: &Answer,
    first: &[u8],
    room: &Room,
    is_brief: bool,
) -> Result<()> {
    let mut screen = Screen::default();
    add_lines(&mut screen, "warning", &answer.warnings, room)?;
    screen.add(ALWAYS, "", |out| Ok(out.write_all(first)?))?;
    // A group has its own verdict, and its findings hold each member's.
    if first.is_empty() || room.is_all() {
        add_head(&mut screen, answer, room)?;
    }
    if let Some(ledger) = &answer.ledger {
        screen.add(ALWAYS, "", |out| {
            Ok(ledger::write_tree(out, "", ledger, room.tree_rows)?)
        })?;
        if let Some(memory) = answer.memory.as_ref().filter(|_| !is_brief) {
            add_profile(&mut screen, memory, 2, &Room { stacks: 0, ..*room })?;
        }
        if !is_brief {
            ledger::add_details(&mut screen, ledger, 3, room.is_all())?;
        }
    }
    add_lines(&mut screen, "note", &answer.notes, room)?;
    add_next(&mut screen, &answer.next)?;
    Ok(screen.write(out, room.lines, "--all")?)
}
