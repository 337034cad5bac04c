//! Threads and their waits, as text.

use super::answer::Room;
use super::screen::{ALWAYS, Screen};
use anyhow::Result;
use ptally_analysis::answer::Answer;
use ptally_analysis::waiting::DEPTH;
use ptally_base::printable;
use ptally_base::units::{count, elapsed};

/// Adds the wait that matters most, the busy threads, the idle ones, and where the busy ones waited.
pub fn add(screen: &mut Screen, answer: &Answer, room: &Room) -> Result<()> {
    let Some(waiting) = &answer.waiting else {
        return Ok(());
    };
    let (time, most) = (|nanos| elapsed(0, nanos), room.functions.max(5));
    screen.add(ALWAYS, "", |out| {
        if waiting.verdict.text != answer.verdict {
            writeln!(out, "\n{}", printable(&waiting.verdict.text))?;
        }
        let mut remedy = waiting.verdict.remedy.iter();
        Ok(remedy.try_for_each(|remedy| writeln!(out, "remedy: {remedy}"))?)
    })?;
    screen.add(1, "the threads", |out| {
        writeln!(out)?;
        if !waiting.busy.is_empty() {
            writeln!(out, "   running    waiting  thread")?;
        }
        for row in waiting.rows(if room.is_all() { usize::MAX } else { most }) {
            let (running, waited) = (time(row.running), time(row.waiting()));
            let line = format!(
                "{running:>10} {waited:>10}  {}: {}",
                row.label,
                row.reasons()
            );
            writeln!(out, "{}", printable(line.trim_end_matches([':', ' '])))?;
        }
        if !waiting.idle.is_empty() {
            writeln!(out, "Set aside: {}", waiting.idle_threads())?;
        }
        for pool in waiting.idle.iter().take(room.culprits) {
            writeln!(out, "{:>10}  {}", count(pool.count), pool.label)?;
        }
        Ok(())
    })?;
    let rows = waiting.stacks(most, room.frames.max(DEPTH));
    for (index, row) in rows.iter().enumerate() {
        screen.add(if index < 2 { 1 } else { 3 }, "wait", |out| {
            if index == 0 {
                writeln!(
                    out,
                    "\nWaits of the busy threads, the likeliest trouble first"
                )?;
            }
            let nanos = row.amount.value.unsigned_abs();
            Ok(writeln!(out, "{:>10}  {}", time(nanos), row.stack)?)
        })?;
    }
    Ok(())
}
