//! A whole recording in words.

use super::answer::{Room, add_head, add_lines, add_next, add_profile};
use super::screen::{ALWAYS, Screen};
use super::{ledger, totals, write_finding};
use anyhow::Result;
use ptally_analysis::Source;
use ptally_analysis::answer::{Answer, Profile, Question};
use ptally_analysis::ledgers::{annotated, purges};
use ptally_analysis::moment::{Moment, When};
use ptally_analysis::owners::Rules;
use ptally_analysis::stacks::Reader;
use ptally_base::units::{elapsed, size};
use ptally_store::{At, Metric, Recording};
use std::io::Write;

/// Writes what `record` says when it ends.
#[cfg(not(target_os = "android"))]
pub fn write_short(
    out: &mut dyn Write,
    recording: Recording,
    path: &std::path::Path,
) -> Result<()> {
    let content = ptally_analysis::Content::Recording(recording.into());
    let source = Source::new(&path.to_string_lossy(), None, content)?;
    let (recording, room) = (source.require_recording()?, Room::RECORD);
    let answer = Answer::of_recording(&source, Question::default())?;
    let mut screen = Screen::default();
    add_lines(&mut screen, "warning", &answer.warnings, &room)?;
    add_head(&mut screen, &answer, &room)?;
    if let Some(ledger) = &answer.ledger {
        screen.add(2, "", |out| {
            Ok(ledger::write_tree(out, "", ledger, room.tree_rows)?)
        })?;
    }
    if let Some(memory) = answer
        .memory
        .as_ref()
        .filter(|_| !answer.findings_name_memory())
    {
        add_profile(&mut screen, memory, 2, &room)?;
    }
    for profile in answer.activity.iter().filter(|_| !answer.is_about_time) {
        let ranking = &profile.ranking;
        if answer.memory.is_none() || ranking.metric != Metric::Cpu {
            add_profile(&mut screen, profile, 1, &room)?;
        } else if ranking.total.value.unsigned_abs() >= ptally_analysis::answer::FEW_SAMPLES {
            add_profile(&mut screen, profile, 5, &room)?;
        }
    }
    screen.add(3, "", |out| totals::write(out, &source, true))?;
    add_purges(&mut screen, recording, answer.moment.as_ref())?;
    add_lines(&mut screen, "note", &answer.notes, &room)?;
    writeln!(out)?;
    screen.write(out, room.lines - 3, "`ptally report --all`")?;
    let name = super::shell_word(path.as_os_str());
    Ok(writeln!(
        out,
        "\nNext: ptally report {}",
        ptally_base::printable(&name)
    )?)
}

/// Writes what `report` says.
pub fn write(
    out: &mut dyn Write,
    source: &Source,
    rules: &Rules,
    room: &Room,
    shows_all_frames: bool,
) -> Result<()> {
    let question = Question {
        rules: Some(rules),
        shows_all_frames,
        ..Question::default()
    };
    let (recording, answer) = (
        source.require_recording()?,
        Answer::of_recording(source, question)?,
    );
    let mut screen = Screen::default();
    add_lines(&mut screen, "warning", &answer.warnings, room)?;
    add_head(&mut screen, &answer, room)?;
    if let Some(memory) = &answer.memory {
        add_profile(&mut screen, memory, 1, room)?;
    }
    if let (Some(moment), Some(ledger)) = (&answer.moment, &answer.ledger) {
        let (title, rows) = (moment.title(recording, &source.coverage)?, room.tree_rows);
        let rows = if room.is_all() { rows } else { rows / 3 * 2 };
        screen.add(ALWAYS, "", |out| {
            Ok(ledger::write_tree(out, &title, ledger, rows)?)
        })?;
        match room.is_all() {
            true => ledger::add_details(&mut screen, ledger, 4, true)?,
            // The stacks have told the client's code from the runtime's already.
            false
                if answer
                    .memory
                    .as_ref()
                    .is_some_and(Profile::has_source_frames) => {}
            false => ledger::add_owners(&mut screen, ledger, 2, false)?,
        }
        add_end(&mut screen, source, moment, rules, room)?;
    }
    add_purges(&mut screen, recording, answer.moment.as_ref())?;
    for profile in answer.activity.iter().filter(|_| !answer.is_about_time) {
        let is_aside = answer.memory.is_some() && room.lines < usize::MAX;
        let functions = if is_aside {
            room.functions / 2 + 1
        } else {
            room.functions
        };
        let stacks = if is_aside && profile.ranking.metric == Metric::Cpu {
            0
        } else {
            room.stacks
        };
        add_profile(
            &mut screen,
            profile,
            2,
            &Room {
                functions,
                stacks,
                ..*room
            },
        )?;
    }
    let reader = &mut Reader::showing(recording, shows_all_frames);
    for metric in Metric::ALL
        .into_iter()
        .filter(|&it| room.is_all() && it != Metric::Running)
    {
        let mut shown = answer.memory.iter().chain(&answer.activity);
        if let Some(profile) = Profile::of(source, reader, metric)?
            && !shown.any(|other| other.title == profile.title)
        {
            add_profile(&mut screen, &profile, 5, room)?;
        }
    }
    screen.add(1, "the totals", |out| totals::write(out, source, false))?;
    add_lines(&mut screen, "note", &answer.notes, room)?;
    add_next(&mut screen, &answer.next)?;
    Ok(screen.write(out, room.lines, "--all")?)
}

/// Adds the last ledger, if the answer is about another.
fn add_end(
    screen: &mut Screen,
    source: &Source,
    moment: &Moment,
    rules: &Rules,
    room: &Room,
) -> Result<()> {
    let (recording, all) = (source.require_recording()?, room.is_all());
    let end = Moment::of_image(recording, moment.process.upid, Some(At::End))?;
    if moment.when == When::End || (moment.teardown.is_some() && !all) {
        return Ok(());
    }
    let last = annotated(recording, &source.coverage, &end.info, all.then_some(rules))?;
    screen.add(4, "the last ledger", |out| {
        let rows = if all {
            usize::MAX
        } else {
            Room::RECORD.tree_rows
        };
        ledger::write_tree(out, &end.title(recording, &source.coverage)?, &last, rows)?;
        for finding in last.findings.iter().take(room.items / 3) {
            write_finding(out, finding, &[], 10)?;
        }
        Ok(if all {
            ledger::write_notes(out, &last)
        } else {
            Ok(())
        }?)
    })?;
    if all {
        ledger::add_details(screen, &last, 4, true)?;
    }
    Ok(())
}

/// Sets what each purge was predicted to return beside what it did.
fn add_purges(screen: &mut Screen, recording: &Recording, moment: Option<&Moment>) -> Result<()> {
    let Some(moment) = moment else { return Ok(()) };
    for purge in purges(recording, moment.process.upid)? {
        let at = elapsed(recording.start()?, purge.ts);
        let [predicted, returned] = [purge.predicted, purge.returned].map(size);
        let [before, after] = purge.rss.map(size);
        screen.add(1, "purge", |out| {
            Ok(writeln!(
                out,
                "\nPurge at {at}: predicted {predicted}, returned {returned}; RSS went from {before} to {after}"
            )?)
        })?;
    }
    Ok(())
}
