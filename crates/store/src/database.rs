//! The file under a [`crate::Writer`]: what is committed is in the main file, under its name.
//!
//! One remedy serves whatever stands in the way of that, be it a command that removes the file or
//! a reader that holds it: the recording goes on in a copy, and the old file is left to them.

use crate::home::Home;
use crate::journal::SIDE_FILES;
use crate::reservation::remove_all;
use crate::{APPLICATION_ID, Error};
use rusqlite::config::DbConfig;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, OpenFlags, ffi};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// How long a reader may hold the recorder up.
const PATIENCE: Duration = Duration::from_millis(200);
/// The pause after a copy has failed, as it does on a full disk.
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(5);

/// What makes a commit whole.
#[derive(Clone, Copy, PartialEq)]
enum Journal {
    /// The write-ahead log, which needs a file system with shared mappings.
    Log,
    /// A rollback journal that stays between commits. One that came and went would trip `rm -r`.
    Lasting,
    /// One for each commit, as a finished recording has it.
    Brief,
}

pub(crate) struct Database {
    pub connection: Connection,
    home: Home,
    journal: Journal,
    last_failed_move: Option<Instant>,
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(PATIENCE)?;
    connection.set_prepared_statement_cache_capacity(64);
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
    Ok(connection)
}

/// The file survives the recorder's death without fsync. Only a power cut could spoil it.
/// The writer only appends, so a small cache serves it.
const SETTINGS: &str =
    "PRAGMA synchronous = OFF; PRAGMA trusted_schema = OFF; PRAGMA cache_size = -512";
const ENTER_LOG_MODE: &str = "PRAGMA journal_mode = MEMORY; PRAGMA journal_mode = WAL";

fn lacks_shared_memory(error: &rusqlite::Error) -> bool {
    use ffi::{SQLITE_IOERR_SHMLOCK, SQLITE_IOERR_SHMMAP, SQLITE_IOERR_SHMOPEN};
    let code = error.sqlite_error().map(|error| error.extended_code.get());
    matches!(
        code,
        Some(SQLITE_IOERR_SHMMAP | SQLITE_IOERR_SHMOPEN | SQLITE_IOERR_SHMLOCK)
    )
}

/// Opens `path` and runs `first`. A file that is then in WAL mode leaves it if that cannot work.
fn open(path: &Path, first: &str) -> rusqlite::Result<(Connection, Journal)> {
    let mut connection = connect(path)?;
    match connection.execute_batch(&format!("{SETTINGS}; {first}; PRAGMA schema_version")) {
        Err(error) if lacks_shared_memory(&error) => {
            connection = connect(path)?;
            // A connection that has the file to itself keeps the log's index in its own memory.
            connection.execute_batch(&format!(
                "PRAGMA locking_mode = EXCLUSIVE; {SETTINGS}; PRAGMA journal_mode = DELETE;
                 PRAGMA locking_mode = NORMAL; PRAGMA schema_version"
            ))?;
            remove_all(path, &SIDE_FILES);
        }
        opened => opened?,
    }
    let mode: String = connection.query_row("PRAGMA journal_mode", [], |row| row.get(0))?;
    let journal = if mode == "wal" {
        Journal::Log
    } else {
        Journal::Brief
    };
    Ok((connection, journal))
}

impl Database {
    /// Fills the empty file `path` by `schema`, which is one transaction.
    pub fn create(path: &Path, schema: &str) -> Result<Self, Error> {
        let first = format!(
            "PRAGMA page_size = 1024; PRAGMA journal_mode = MEMORY; {schema}; PRAGMA journal_mode = WAL"
        );
        let mut database = Self::open_with(path, &first)?;
        database.make_journal_last()?;
        Ok(database)
    }

    fn make_journal_last(&mut self) -> Result<(), Error> {
        if self.journal == Journal::Brief {
            // Any write makes the file.
            let sql =
                format!("PRAGMA journal_mode = TRUNCATE; PRAGMA application_id = {APPLICATION_ID}");
            match self.connection.execute_batch(&sql) {
                Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {}
                made => made?,
            }
            self.journal = Journal::Lasting;
            self.home.adopt_side_files();
        }
        Ok(())
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::open_with(path, "")
    }

    fn open_with(path: &Path, first: &str) -> Result<Self, Error> {
        let mut home = Home::at(path)?;
        let (connection, journal) = open(home.path(), first)?;
        home.adopt_side_files();
        Ok(Self {
            connection,
            home,
            journal,
            last_failed_move: None,
        })
    }

    pub fn path(&self) -> &Path {
        self.home.path()
    }

    /// Makes `change` wholly or not at all. It may be called again, on a file without its first try.
    pub fn commit(
        &mut self,
        mut change: impl FnMut(&Connection) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.home.is_overwritten() {
            return Err(Error::Damaged("it was overwritten".to_owned()));
        }
        self.do_without_journal_if_gone()?;
        if let Err(error) = self.transact(&mut change) {
            if !self.do_without_journal_if_gone()? {
                return Err(error);
            }
            self.transact(&mut change)?;
        }
        let is_in_main_file = self.checkpoint()?;
        let in_place = (!is_in_main_file && self.home.is_intact()).then(|| self.path().to_owned());
        let may_move = (self.last_failed_move).is_none_or(|at| at.elapsed() >= BETWEEN_ATTEMPTS);
        if may_move && let Some(to) = self.home.due_move(false).or(in_place) {
            // Nothing is lost yet if this fails, and `finish` tries once more.
            self.last_failed_move = self.move_to(&to).is_err().then(Instant::now);
        }
        Ok(())
    }

    /// SQLite makes no journal beside a file that is gone, and we make none in a folder that is going.
    fn do_without_journal_if_gone(&self) -> Result<bool, Error> {
        let is_gone = self.journal != Journal::Log && !self.home.is_intact();
        if is_gone {
            (self.connection).execute_batch("PRAGMA journal_mode = MEMORY")?;
        }
        Ok(is_gone)
    }

    fn transact(
        &mut self,
        change: &mut impl FnMut(&Connection) -> Result<(), Error>,
    ) -> Result<(), Error> {
        while let Err(error) = self.connection.execute_batch("BEGIN EXCLUSIVE") {
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) {
                return Err(error.into());
            }
            self.move_to(&self.home.name_for_now())?;
        }
        let made = change(&self.connection);
        made.and_then(|()| Ok(self.connection.execute_batch("COMMIT")?))
            .inspect_err(|_| drop(self.connection.execute_batch("ROLLBACK")))
    }

    /// Makes the main file whole by itself. Returns false if a reader prevents that.
    fn checkpoint(&self) -> Result<bool, Error> {
        let is_whole = |row: &rusqlite::Row| Ok(row.get::<_, i64>(1)? == row.get::<_, i64>(2)?);
        let mut statement = (self.connection).prepare_cached("PRAGMA wal_checkpoint(FULL)")?;
        Ok(statement.query_row([], is_whole)?)
    }

    fn move_to(&mut self, to: &Path) -> Result<(), Error> {
        let failed = |error: io::Error| Error::Storage(format!("{}: {error}", to.display()));
        let copy = self.home.prepare(to).map_err(failed)?;
        let name = ValueRef::Text(copy.path().as_os_str().as_bytes());
        let mut vacuum = self.connection.prepare("VACUUM INTO ?")?;
        vacuum.raw_bind_parameter(1, name)?;
        vacuum.raw_execute()?;
        drop(vacuum);
        if self.journal == Journal::Log {
            // Under its real name, a reader could be in the way of this.
            connect(copy.path())?.execute_batch(&format!("{SETTINGS}; {ENTER_LOG_MODE}"))?;
        }
        let old = self.home.move_in(copy, to).map_err(failed)?;
        let is_finished = self.journal == Journal::Brief;
        (self.connection, self.journal) = open(to, "")?;
        drop(old);
        self.home.adopt_side_files();
        if is_finished {
            Ok(())
        } else {
            self.make_journal_last()
        }
    }

    /// The statement commits after its one row, so it must be read to its end.
    fn leave_log_mode(&self) -> rusqlite::Result<()> {
        (self.connection).pragma(None, "journal_mode", "DELETE", |_| Ok(()))
    }

    /// Leaves one file, under the name that was asked for unless another file has taken it.
    pub fn finish(mut self) -> Result<(), Error> {
        self.journal = Journal::Brief;
        if let Some(to) = self.home.due_move(true) {
            self.move_to(&to)?;
        } else if let Err(error) = self.leave_log_mode() {
            let copied = self.move_to(&self.home.name_for_now());
            // If a reader has it open, the side files may stay, which loses nothing.
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) {
                copied?;
            }
        }
        self.home.check_arrived()
    }
}
