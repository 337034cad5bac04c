//! Creates a recording and appends to it.

use crate::database::Database;
use crate::frames::FrameWriter;
use crate::journal::SIDE_FILES;
use crate::packed::{self, Layout};
use crate::reservation::remove_all;
use crate::{
    APPLICATION_ID, Batch, Error, FORMAT_VERSION, Reservation, Value, callsites, history, key,
    ledgers, sites, thinning, views,
};
use rusqlite::Connection;
use rusqlite::types::ValueRef;
use std::path::{Path, PathBuf};

/// A recording that is being written.
pub struct Writer {
    database: Database,
    layout: Layout,
    frames: FrameWriter,
}

impl Writer {
    /// How often a recorder should call [`Self::thin`].
    pub const WRITES_BETWEEN_THINNINGS: usize = 16;

    /// Makes the empty file for [`Writer::start`]: a [`Reservation`] that is confirmed at once.
    pub fn reserve(path: &Path, replace: bool) -> Result<(), Error> {
        Reservation::for_recording(path, replace).map(|reserved| reserved.confirm())
    }

    /// Writes the schema into a reserved file, or removes a file that would not open.
    pub fn start(path: &Path) -> Result<Self, Error> {
        let schema = format!(
            "BEGIN; PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; {} {}
             INSERT INTO metadata VALUES ('{}', NULL, '{}'), ('{}', 0, NULL); COMMIT",
            include_str!("schema.sql"),
            views::stored(),
            key::VERSION,
            env!("CARGO_PKG_VERSION"),
            key::COMPLETE,
        );
        let created = Database::create(path, &schema).inspect_err(|_| {
            remove_all(path, &[""]);
            remove_all(path, &SIDE_FILES);
        });
        created.map(|database| Self::of(database, Layout::Packed))
    }

    /// Opens a recording to [revise](Self::revise) it, as when it is symbolized again.
    pub fn reopen(path: &Path) -> Result<Self, Error> {
        let database = Database::open(path)?;
        let layout = crate::migrations::apply(&database.connection)?;
        Ok(Self::of(database, layout))
    }

    fn of(database: Database, layout: Layout) -> Self {
        Self {
            database,
            layout,
            frames: FrameWriter::default(),
        }
    }

    /// Where the recording is.
    pub fn path(&self) -> &Path {
        self.database.path()
    }

    /// Adds `batch` to the main file, wholly or not at all. After a failure, nothing more may be added.
    pub fn write(&mut self, batch: &Batch) -> Result<(), Error> {
        self.commit(|db, frames| {
            write_subjects(db, batch)?;
            write_mappings(db, batch)?;
            callsites::write(db, &batch.callsites)?;
            sites::write(db, &batch.sites)?;
            frames.write(db, &batch.frames)?;
            write_figures(db, batch)?;
            (batch.ledgers.iter()).try_for_each(|ledger| ledgers::write(db, ledger))
        })
    }

    /// Replaces the metadata, mappings and frames in `batch`, and the stacks of its sites.
    pub fn revise(&mut self, batch: &Batch) -> Result<(), Error> {
        let layout = self.layout;
        self.commit(|db, frames| {
            write_subjects(db, batch)?;
            write_mappings(db, batch)?;
            sites::revise((db, layout), &batch.sites)?;
            frames.write(db, &batch.frames)
        })
    }

    fn commit(
        &mut self,
        change: impl Fn(&Connection, &mut FrameWriter) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut is_retry = false;
        self.database.commit(|db| {
            if std::mem::replace(&mut is_retry, true) {
                // It may remember strings that were rolled back.
                self.frames = FrameWriter::default();
            }
            change(db, &mut self.frames)
        })
    }

    /// Merges old snapshots and drops old ledgers and CPU samples, if there are many.
    pub fn thin(&mut self, snapshots_too: bool) -> Result<(), Error> {
        if snapshots_too {
            for groups in thinning::plan_merges(&self.database.connection)? {
                (self.database).commit(|db| thinning::merge_snapshots(db, &groups))?;
            }
        }
        self.database.commit(|db| {
            if snapshots_too {
                thinning::drop_samples(db)?;
            }
            thinning::drop_ledgers(db)
        })
    }

    /// Marks the recording complete and leaves one file.
    pub fn finish(mut self) -> Result<(), Error> {
        let metadata = vec![(key::COMPLETE, Value::Number(1))];
        self.write(&Batch {
            metadata,
            ..Batch::default()
        })?;
        self.database.finish()
    }
}

pub(crate) fn side_file(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Keeps SQLite from reading a name such as `:memory:` or `file:x` as anything but a file.
pub(crate) fn plain_path(path: &Path) -> PathBuf {
    Path::new(".").join(path)
}

pub(crate) fn number(value: u64) -> ValueRef<'static> {
    ValueRef::Integer(value.cast_signed())
}

pub(crate) fn id(value: impl Into<u32>) -> ValueRef<'static> {
    ValueRef::Integer(value.into().into())
}

pub(crate) fn text(value: &str) -> ValueRef<'_> {
    ValueRef::Text(value.as_bytes())
}

pub(crate) fn or_null<'a, T>(value: Option<T>, convert: fn(T) -> ValueRef<'a>) -> ValueRef<'a> {
    value.map_or(ValueRef::Null, convert)
}

/// Runs `head VALUES (...)` for each row, many to a statement, which halves the cost of a row.
pub(crate) fn insert<'a, T, const N: usize>(
    db: &Connection,
    head: &str,
    rows: &'a [T],
    columns: impl Fn(&'a T) -> [ValueRef<'a>; N],
) -> Result<(), Error> {
    const ROWS_PER_STATEMENT: usize = 64;
    let (many, rest) = rows.split_at(rows.len() - rows.len() % ROWS_PER_STATEMENT);
    for (rows, at_once) in [(many, ROWS_PER_STATEMENT), (rest, 1)] {
        if rows.is_empty() {
            continue;
        }
        let one = format!("({})", ["?"; N].join(","));
        let mut statement =
            db.prepare_cached(&format!("{head} VALUES {}", vec![one; at_once].join(",")))?;
        for chunk in rows.chunks(at_once) {
            for (index, value) in chunk.iter().flat_map(&columns).enumerate() {
                statement.raw_bind_parameter(index + 1, value)?;
            }
            statement.raw_execute()?;
        }
    }
    Ok(())
}

fn write_subjects(db: &Connection, batch: &Batch) -> Result<(), Error> {
    insert(
        db,
        "REPLACE INTO metadata",
        &batch.metadata,
        |(name, value)| match value {
            Value::Number(value) => [text(name), number(*value), ValueRef::Null],
            Value::Text(value) => [text(name), ValueRef::Null, text(value)],
        },
    )?;
    insert(db, "INSERT INTO note", &batch.notes, |note| {
        [number(note.ts), or_null(note.upid, id), text(&note.text)]
    })?;
    let head = "REPLACE INTO process (upid, pid, name, start_ts, end_ts, parent_upid, cmdline,
        heap_unseen, heap_peak, heap_peak_ts, peak_rss)";
    insert(db, head, &batch.processes, |process| {
        [
            id(process.upid),
            id(process.pid),
            text(&process.name),
            number(process.start_ts),
            or_null(process.end_ts, number),
            or_null(process.parent_upid, id),
            text(&process.cmdline),
            or_null(process.heap_unseen.as_deref(), text),
            number(process.heap_peak),
            or_null(process.heap_peak_ts, number),
            number(process.peak_rss),
        ]
    })?;
    insert(
        db,
        "REPLACE INTO process_coverage",
        &batch.processes,
        |process| {
            let mapped = process.mapped_between_ledgers;
            let is_final = number(process.peak_rss_final.into());
            [
                id(process.upid),
                is_final,
                number(mapped.anonymous),
                number(mapped.files),
            ]
        },
    )?;
    let found = batch.processes.iter();
    let found: Vec<_> = found.filter_map(|it| Some((it.upid, it.found?))).collect();
    insert(db, "REPLACE INTO process_found", &found, |(upid, sizes)| {
        [id(*upid), number(sizes.rss), number(sizes.peak)]
    })?;
    let head = "REPLACE INTO thread (utid, tid, name, start_ts, upid, is_main_thread)";
    insert(db, head, &batch.threads, |thread| {
        let is_main = id(thread.is_main_thread);
        [
            id(thread.utid),
            id(thread.tid),
            text(&thread.name),
            number(thread.start_ts),
            id(thread.upid),
            is_main,
        ]
    })
}

fn write_mappings(db: &Connection, batch: &Batch) -> Result<(), Error> {
    let head = "REPLACE INTO stack_profile_mapping (id, name, build_id, start, end)";
    insert(db, head, &batch.mappings, |mapping| {
        [
            id(mapping.id),
            text(&mapping.name),
            text(&mapping.build_id),
            number(mapping.start),
            number(mapping.end),
        ]
    })
}

// `OR IGNORE` meets no conflict. It spares SQLite a journal for each statement.
fn write_figures(db: &Connection, batch: &Batch) -> Result<(), Error> {
    insert(
        db,
        "INSERT OR IGNORE INTO snapshot",
        &batch.snapshots,
        |&ts| [number(ts)],
    )?;
    history::write(db, batch)?;
    let mut peaks: Vec<_> = batch.process_peaks.iter().collect();
    peaks.sort_by_key(|(site, _)| *site);
    packed::PROCESS_PEAKS.insert(db, &[], &peaks, |(site, live)| {
        let variance = packed::bits(live.variance);
        [site.0.into(), live.size, live.count, variance]
    })?;
    let head =
        "INSERT OR IGNORE INTO perf_sample (ts, utid, cpu, cpu_mode, callsite_id, unwind_error)";
    insert(db, head, &batch.perf_samples, |sample| {
        let mode = text(if sample.in_kernel { "kernel" } else { "user" });
        let error = or_null(sample.unwind_error.as_deref(), text);
        [
            number(sample.ts),
            id(sample.utid),
            or_null(sample.cpu, id),
            mode,
            id(sample.callsite),
            error,
        ]
    })
}
