//! Keeps a recording, which may be anyone's, from deciding what runs when it is read.
//!
//! An SQLite file holds code as well as data: views, triggers, virtual tables and computed columns.

use crate::Error;
use crate::journal::SIDE_FILES;
use crate::writer::side_file;
use rusqlite::Connection;
use rusqlite::config::DbConfig;
use std::path::Path;

/// Switches off the file's views and triggers, and refuses tables that compute their contents.
pub(crate) fn disarm(db: &Connection) -> Result<(), Error> {
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
    let mut tables =
        db.prepare("SELECT name, sql FROM sqlite_schema WHERE lower(type) = 'table'")?;
    let mut tables = tables.query([])?;
    while let Some(table) = tables.next()? {
        if computes(&table.get::<_, String>(1)?) {
            let name: String = table.get(0)?;
            return Err(Error::Damaged(format!("its table `{name}` holds code")));
        }
    }
    Ok(())
}

fn computes(definition: &str) -> bool {
    const OUR_ALIASES: [&str; 2] = [" AS (upid)", " AS (utid)"];
    let rest =
        (OUR_ALIASES.iter()).fold(definition.to_owned(), |rest, ours| rest.replace(ours, ""));
    rest.to_ascii_uppercase()
        .split(|letter: char| !letter.is_ascii_alphabetic())
        .any(|word| ["AS", "VIRTUAL", "CHECK"].contains(&word))
}

/// SQLite opens the files beside a database, and would wait for ever on a pipe.
pub(crate) fn check_side_files(path: &Path) -> Result<(), Error> {
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let sides = SIDE_FILES.map(|suffix| side_file(&real, suffix));
    let is_odd = |side: &Path| side.symlink_metadata().is_ok_and(|found| !found.is_file());
    match sides.into_iter().find(|side| is_odd(side)) {
        Some(side) => Err(Error::OddSideFile(side)),
        None => Ok(()),
    }
}
