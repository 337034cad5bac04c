//! Opens a recording, and reads what it says about itself and its processes.

use crate::ids::{id_at, optional_id_at};
use crate::journal::SIDE_FILES;
use crate::packed::Layout;
use crate::profile::HeapTotals;
use crate::writer::{plain_path, side_file};
use crate::{
    APPLICATION_ID, Error, EventKind, FORMAT_VERSION, Mapping, Note, PerfSample, Process, Sites,
    StackTree, Thread, hardening, journal, key, migrations,
};
use ptally_base::Diagnostic;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Params, Row};
use std::cell::OnceCell;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";
const HEADER_BYTES: usize = 100;

/// A recording, open for reading. It shows the file as it was when opened.
pub struct Recording {
    pub(crate) db: Connection,
    pub(crate) layout: Layout,
    /// Set once our views are defined, which only the user's SQL needs.
    pub(crate) views: OnceCell<()>,
    processes: OnceCell<Vec<Process>>,
    pub(crate) sites: OnceCell<Sites>,
    pub(crate) stack_tree: OnceCell<StackTree>,
    pub(crate) heap_totals: OnceCell<HeapTotals>,
}

fn read_header(path: &Path) -> Result<(Vec<u8>, u64), Error> {
    let failed = |error| Error::Open(path.to_owned(), error);
    let status = fs::metadata(path).map_err(failed)?;
    if !status.is_file() {
        return Err(Error::Foreign(path.to_owned(), "it is not a regular file"));
    }
    let mut header = Vec::new();
    File::open(path)
        .and_then(|file| file.take(HEADER_BYTES as u64).read_to_end(&mut header))
        .map_err(failed)?;
    Ok((header, status.len()))
}

fn check_header(path: &Path) -> Result<(), Error> {
    let (header, found) = read_header(path)?;
    let foreign = |why| Err(Error::Foreign(path.to_owned(), why));
    let truncated = |expected| {
        Err(Error::Truncated {
            path: path.to_owned(),
            found,
            expected,
        })
    };
    if header.is_empty() {
        return foreign("it is empty");
    } else if !header.starts_with(SQLITE_MAGIC) {
        return foreign("it is not an SQLite file");
    } else if header.len() < HEADER_BYTES {
        return truncated(HEADER_BYTES as u64);
    }
    let field = |at: usize| u32::from_be_bytes([0, 1, 2, 3].map(|byte| header[at + byte]));
    let (page_size, pages, version, application) =
        (field(16) >> 16, field(28), field(60), field(68));
    let expected = u64::from(page_size) * u64::from(pages);
    if application != APPLICATION_ID {
        foreign("it is another program's SQLite database")
    } else if version > FORMAT_VERSION {
        Err(Error::Newer(path.to_owned(), version))
    } else if found < expected && !SIDE_FILES.iter().any(|side| side_file(path, side).exists()) {
        truncated(expected)
    } else {
        Ok(())
    }
}

fn connect(name: &Path) -> Result<Recording, Error> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY
        | OpenFlags::SQLITE_OPEN_URI
        | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags(name, flags)?;
    db.busy_timeout(Duration::from_secs(2))?;
    // Most pages are read once, and each new place in the cache costs more than a read.
    db.execute_batch("PRAGMA main.cache_size = -256; BEGIN")?;
    hardening::disarm(&db)?;
    let layout = migrations::apply(&db)?;
    db.query_row("SELECT count(*) FROM metadata", [], |_| Ok(()))?;
    Ok(Recording {
        db,
        layout,
        views: OnceCell::new(),
        processes: OnceCell::new(),
        sites: OnceCell::new(),
        stack_tree: OnceCell::new(),
        heap_totals: OnceCell::new(),
    })
}

impl Recording {
    /// What a [`crate::packed::Table`] is read from.
    pub(crate) fn tables(&self) -> (&Connection, Layout) {
        (&self.db, self.layout)
    }

    /// Whether `path` is an SQLite file, and so to be opened as a recording rather than as text.
    pub fn is_database(path: &Path) -> bool {
        read_header(path).is_ok_and(|(header, _)| header.starts_with(SQLITE_MAGIC))
    }

    /// Opens a recording: finished, still being written, or left by a crash.
    pub fn open(path: &Path) -> Result<Self, Error> {
        check_header(path)?;
        hardening::check_side_files(path)?;
        connect(&plain_path(path)).or_else(|error| {
            let Error::Storage(_) = error else {
                return Err(error);
            };
            if let Some(copy) = journal::rolled_back_copy(path) {
                return connect(copy.path());
            }
            // An unfinished recording on read-only media: its main file is whole by itself.
            let escaped: String = path
                .as_os_str()
                .as_bytes()
                .iter()
                .map(|byte| format!("%{byte:02x}"))
                .collect();
            connect(Path::new(&format!("file:{escaped}?immutable=1")))
        })
    }

    /// Opens a recording that this very process is writing.
    ///
    /// [`Self::open`] would not do: it reads the header by itself, and closing any descriptor of
    /// a file drops all of a process's locks on it, the writer's too.
    pub fn open_own(path: &Path) -> Result<Self, Error> {
        connect(&plain_path(path))
    }

    pub(crate) fn all<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>, Error> {
        let mut statement = self.db.prepare_cached(sql)?;
        let rows = statement.query_map(parameters, read)?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    pub(crate) fn each(
        &self,
        sql: &str,
        mut visit: impl FnMut(&Row) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut statement = self.db.prepare(sql)?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            visit(row)?;
        }
        Ok(())
    }

    /// The number stored under a [`key`].
    pub fn number(&self, key: &str) -> Result<Option<u64>, Error> {
        let sql = "SELECT int_value FROM metadata WHERE name = ?";
        Ok(self
            .db
            .query_row(sql, [key], |row| optional_unsigned(row, 0))
            .optional()?
            .flatten())
    }

    /// The text stored under a [`key`].
    pub fn text(&self, key: &str) -> Result<Option<String>, Error> {
        let sql = "SELECT str_value FROM metadata WHERE name = ?";
        Ok(self
            .db
            .query_row(sql, [key], |row| row.get(0))
            .optional()?
            .flatten())
    }

    /// When the recording started.
    pub fn start(&self) -> Result<u64, Error> {
        Ok(self.number(key::START)?.unwrap_or(0))
    }

    /// Whether events of this kind were recorded.
    pub fn has_event(&self, event: EventKind) -> Result<bool, Error> {
        Ok(self
            .text(key::EVENTS)?
            .is_some_and(|events| events.split(',').any(|recorded| recorded == event.name())))
    }

    /// What limits the recording, oldest first.
    pub fn notes(&self) -> Result<Vec<Note>, Error> {
        self.all(
            "SELECT ts, upid, text FROM note ORDER BY rowid",
            [],
            |row| {
                Ok(Note {
                    ts: unsigned(row, 0)?,
                    upid: optional_id_at(row, 1)?,
                    text: row.get(2)?,
                })
            },
        )
    }

    /// Every process image, oldest first.
    pub fn processes(&self) -> Result<Vec<Process>, Error> {
        if self.processes.get().is_none() {
            let _ = self.processes.set(self.read_processes()?);
        }
        Ok(self.processes.get().cloned().unwrap_or_default())
    }

    fn read_processes(&self) -> Result<Vec<Process>, Error> {
        let sql = "SELECT upid, pid, name, start_ts, end_ts, parent_upid, cmdline, heap_unseen, heap_peak,
            heap_peak_ts, peak_rss, ifnull(peak_rss_final, 0), ifnull(mapped_anonymous, 0), ifnull(mapped_files, 0),
            found_rss, found_peak
            FROM process LEFT JOIN process_coverage USING (upid) LEFT JOIN process_found USING (upid) ORDER BY upid";
        self.all(sql, [], |row| {
            Ok(Process {
                upid: id_at(row, 0)?,
                pid: id_at(row, 1)?,
                name: row.get(2)?,
                start_ts: unsigned(row, 3)?,
                end_ts: optional_unsigned(row, 4)?,
                parent_upid: optional_id_at(row, 5)?,
                cmdline: row.get(6)?,
                heap_unseen: row.get(7)?,
                heap_peak: unsigned(row, 8)?,
                heap_peak_ts: optional_unsigned(row, 9)?,
                peak_rss: unsigned(row, 10)?,
                peak_rss_final: row.get(11)?,
                mapped_between_ledgers: crate::MappedBytes {
                    anonymous: unsigned(row, 12)?,
                    files: unsigned(row, 13)?,
                },
                found: (optional_unsigned(row, 14)?.zip(optional_unsigned(row, 15)?))
                    .map(|(rss, peak)| crate::FoundSizes { rss, peak }),
            })
        })
    }

    /// The images that `--process` selects: by pid, by name, or as `upid:N`. With `None`, all.
    pub fn select(&self, selector: Option<&str>) -> Result<Vec<Process>, Error> {
        const NAMES_SHOWN: usize = 8;
        let all = self.processes()?;
        let Some(selector) = selector else {
            return Ok(all);
        };
        let is_named = |process: &&Process| {
            [
                &process.name,
                // The program in a title, such as `nginx: worker process`.
                process.name.split([':', ' ']).next().unwrap_or_default(),
                &process.pid.to_string(),
                &format!("upid:{}", process.upid),
            ]
            .contains(&selector)
        };
        let selected: Vec<_> = all.iter().filter(is_named).cloned().collect();
        if selected.is_empty() {
            let known: Vec<_> = all
                .iter()
                .take(NAMES_SHOWN)
                .map(|process| format!("{} ({})", process.name, process.pid))
                .collect();
            let more = if all.len() > NAMES_SHOWN {
                " and more; see the table `process`"
            } else {
                ""
            };
            let known = known.join(", ");
            return Err(Error::Absent(
                Diagnostic::new(format!("the recording has no process `{selector}`"))
                    .help(format!("it has {known}{more}")),
            ));
        }
        Ok(selected)
    }

    /// Every thread.
    pub fn threads(&self) -> Result<Vec<Thread>, Error> {
        self.all(
            "SELECT utid, tid, name, start_ts, upid, is_main_thread FROM thread ORDER BY utid",
            [],
            |row| {
                Ok(Thread {
                    utid: id_at(row, 0)?,
                    tid: id_at(row, 1)?,
                    name: row.get(2)?,
                    start_ts: unsigned(row, 3)?,
                    upid: id_at(row, 4)?,
                    is_main_thread: row.get(5)?,
                })
            },
        )
    }

    /// Every executable and library.
    pub fn mappings(&self) -> Result<Vec<Mapping>, Error> {
        self.all(
            "SELECT id, name, build_id, start, end FROM stack_profile_mapping ORDER BY id",
            [],
            |row| {
                let (start, end) = (unsigned(row, 3)?, unsigned(row, 4)?);
                Ok(Mapping {
                    id: id_at(row, 0)?,
                    name: row.get(1)?,
                    build_id: row.get(2)?,
                    start,
                    end,
                })
            },
        )
    }

    /// The CPU samples that are kept one by one, in order of time.
    pub fn perf_samples(&self) -> Result<Vec<PerfSample>, Error> {
        let sql = "SELECT ts, utid, cpu, cpu_mode = 'kernel', callsite_id, unwind_error FROM perf_sample ORDER BY ts";
        self.all(sql, [], |row| {
            Ok(PerfSample {
                ts: unsigned(row, 0)?,
                utid: id_at(row, 1)?,
                cpu: row.get(2)?,
                in_kernel: row.get(3)?,
                callsite: id_at(row, 4)?,
                unwind_error: row.get(5)?,
            })
        })
    }
}

/// SQLite has only signed integers; addresses and times are stored by their bits.
pub(crate) fn unsigned(row: &Row, column: usize) -> rusqlite::Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}

fn optional_unsigned(row: &Row, column: usize) -> rusqlite::Result<Option<u64>> {
    Ok(row.get::<_, Option<i64>>(column)?.map(i64::cast_unsigned))
}
