//! Writes frames and their symbols, with each name and path stored once.

use crate::writer::{id, insert, number, or_null, text};
use crate::{Error, Frame};
use rusqlite::Connection;
use rustc_hash::FxHashMap;

/// A name in the `metadata` table: 1 while some frames still lack their lines or names.
pub const NAMES_PENDING: &str = "names_pending";

#[derive(Default)]
pub(crate) struct FrameWriter {
    /// The strings that this writer has stored.
    strings: FxHashMap<String, u32>,
}

fn next_id(db: &Connection, sql: &str) -> Result<u32, Error> {
    let next: Option<u32> = db.prepare_cached(sql)?.query_row([], |row| row.get(0))?;
    Ok(next.unwrap_or(0))
}

impl FrameWriter {
    pub fn write(&mut self, db: &Connection, frames: &[Frame]) -> Result<(), Error> {
        if frames.is_empty() {
            return Ok(());
        }
        let first_string = next_id(db, "SELECT max(id) + 1 FROM string")?;
        let first_symbol = next_id(
            db,
            "SELECT (SELECT symbol_set_id + depth + 1 FROM symbol ORDER BY symbol_set_id DESC, depth DESC)",
        )?;
        let (mut strings, mut symbols, mut rows) = (Vec::new(), Vec::new(), Vec::new());
        let mut origins = Vec::new();
        let mut intern = |string: &str| {
            self.strings.get(string).copied().unwrap_or_else(|| {
                let new = first_string + strings.len() as u32;
                self.strings.insert(string.to_owned(), new);
                strings.push((new, string.to_owned()));
                new
            })
        };
        for frame in frames {
            // As in Perfetto, a set's id is that of its first row.
            let set = first_symbol + symbols.len() as u32;
            for (depth, symbol) in (0_u32..).zip(&frame.symbols) {
                let (name, file) = (
                    intern(&symbol.name),
                    symbol.file.as_deref().map(&mut intern),
                );
                let inlined = depth as usize + 1 < frame.symbols.len();
                origins.extend(
                    symbol
                        .provenance
                        .map(|provenance| (set + depth, provenance)),
                );
                symbols.push([
                    id(set),
                    id(depth),
                    id(name),
                    or_null(file, id),
                    or_null(symbol.line, id),
                    id(inlined),
                ]);
            }
            let set = or_null((!frame.symbols.is_empty()).then_some(set), id);
            rows.push([
                id(frame.id),
                id(intern(&frame.name)),
                or_null(frame.mapping, id),
                number(frame.rel_pc),
                set,
                text(frame.kind.name()),
            ]);
        }
        insert(
            db,
            "INSERT OR IGNORE INTO string",
            &strings,
            |(new, string)| [id(*new), text(string)],
        )?;
        insert(db, "INSERT OR IGNORE INTO symbol", &symbols, |&row| row)?;
        insert(
            db,
            "REPLACE INTO symbol_origin",
            &origins,
            |(symbol, of)| {
                [
                    id(*symbol),
                    text(of.language.name()),
                    text(of.origin.name()),
                ]
            },
        )?;
        insert(db, "REPLACE INTO frame", &rows, |&row| row)
    }
}
