//! The tables that grow with the number of stacks. Many of their rows are stored as one.
//!
//! A row of the table `packed_NAME` has the keys that its rows share, the first row's site, a
//! [`column`] for each integer, their `wide`, and the bits of the reals. The view `NAME` unpacks it.
//! Before format 3, `NAME` was a table, and is read as if each of its rows were packed alone.

use crate::{Error, column};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, Params, Row};

/// The most rows that are packed together. `packed_place` counts this far.
pub(crate) const ROWS: usize = 256;

/// A table whose rows are `N` numbers beside their keys. The first number is a site.
pub(crate) struct Table<const N: usize> {
    pub name: &'static str,
    pub keys: usize,
    /// How many of the last numbers are the bits of reals.
    pub reals: usize,
    /// The columns of `packed_NAME`. An empty text or blob in place of one reads as zeros.
    pub from_packed: &'static str,
    /// The keys and the numbers, from the columns of `NAME`.
    pub from_plain: &'static str,
    /// Those columns, and their values from the keys and the numbers.
    pub to_plain: (&'static str, &'static str),
}

pub(crate) const SITES: Table<4> = Table {
    name: "site",
    keys: 3,
    reals: 0,
    from_packed: "*",
    from_plain: "heap_name, owner, 0, id, upid, utid, callsite_id",
    to_plain: (
        "id INTEGER PRIMARY KEY, upid INT, utid INT, heap_name TEXT, owner TEXT, callsite_id INT",
        "?4, ?5, ?6, ?1, ?2, ?3 + ?7",
    ),
};

pub(crate) const HEAP_CHANGES: Table<11> = Table {
    name: "heap_change",
    keys: 1,
    reals: 3,
    from_packed: "*",
    from_plain: "ts, site_id, allocated, allocated_count, freed, freed_count, ended, ended_count,
        allocated_count - samples, allocated_variance, freed_variance, ended_variance",
    to_plain: (
        "ts INT, site_id INT, allocated INT, allocated_count INT, freed INT, freed_count INT, ended INT,
        ended_count INT, samples INT, allocated_variance REAL, freed_variance REAL, ended_variance REAL",
        "?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?4 - ?9, ?10, ?11, ?12",
    ),
};

/// The same, for who needs only the bytes.
pub(crate) const HEAP_CHANGE_SIZES: Table<11> = Table {
    from_packed: "ts, first, gaps, allocated, '', freed, '', ended, '', '', wide, x''",
    ..HEAP_CHANGES
};

pub(crate) const PROCESS_PEAKS: Table<4> = Table {
    name: "heap_process_peak",
    keys: 0,
    reals: 1,
    from_packed: "*",
    from_plain: "site_id, size, count, variance",
    to_plain: (
        "site_id INT, size INT, count INT, variance REAL",
        "?1, ?2, ?3, ?4",
    ),
};

pub(crate) const METRIC_CHANGES: Table<2> = Table {
    name: "metric_change",
    keys: 2,
    reals: 0,
    from_packed: "*",
    from_plain: "ts, metric, site_id, value",
    to_plain: (
        "ts INT, site_id INT, metric TEXT, value INT",
        "?1, ?3, ?2, ?4",
    ),
};

pub(crate) const LEDGER_SITES: Table<5> = Table {
    name: "ledger_site",
    keys: 1,
    reals: 0,
    from_packed: "*",
    from_plain: "ledger_id, site_id, resident, pinned, resident - unclassified, claimed_twice",
    to_plain: (
        "ledger_id INT, site_id INT, resident INT, pinned INT, unclassified INT, claimed_twice INT",
        "?1, ?2, ?3, ?4, ?3 - ?5, ?6",
    ),
};

/// How a recording stores these tables.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Layout {
    Plain,
    Packed,
}

pub(crate) fn bits(real: f64) -> i64 {
    real.to_bits().cast_signed()
}

pub(crate) fn real(bits: i64) -> f64 {
    f64::from_bits(bits.cast_unsigned())
}

pub(crate) fn damaged(table: &str) -> Error {
    Error::Damaged(format!("a row of `{table}` cannot be unpacked"))
}

/// A number that is a key of some table.
#[inline]
pub(crate) fn id_of<T: From<u32>>(number: i64) -> Result<T, Error> {
    let id = u32::try_from(number).map_err(|_| Error::Damaged(format!("{number} is no id")));
    id.map(T::from)
}

impl<const N: usize> Table<N> {
    /// Adds a row for each of `items`. They pack best in the order of their sites.
    pub fn insert<T>(
        &self,
        db: &Connection,
        keys: &[ValueRef],
        items: &[T],
        numbers: impl Fn(&T) -> [i64; N],
    ) -> Result<(), Error> {
        const { assert!(ROWS * N <= column::MOST_NUMBERS) };
        if items.is_empty() {
            return Ok(());
        }
        let integers = N - self.reals;
        let places = vec!["?"; self.keys + integers + 3].join(",");
        let sql = format!("INSERT INTO packed_{} VALUES ({places})", self.name);
        let mut statement = db.prepare_cached(&sql)?;
        for chunk in items.chunks(ROWS) {
            let rows: Vec<_> = chunk.iter().map(&numbers).collect();
            let (first, mut wide) = (rows[0][0], Vec::new());
            let gaps = (first..).zip(&rows).map(|(next, row)| row[0] - next);
            let sites = column::pack(gaps, &mut wide);
            let pack = |at: usize| column::pack(rows.iter().map(|row| row[at]), &mut wide);
            let others: Vec<_> = (1..integers).map(pack).collect();
            let reals = (integers..N).flat_map(|at| rows.iter().map(move |row| row[at]));
            let mut reals: Vec<_> = reals.map(i64::to_le_bytes).collect();
            while (reals.last()).is_some_and(|&last| f64::from_le_bytes(last) == 0.0) {
                reals.pop();
            }
            let others = (others.iter()).map(|text| text.trim_end_matches(column::ZERO));
            let texts = std::iter::once(sites.as_str()).chain(others);
            let values = (keys.iter().copied().chain([ValueRef::Integer(first)]))
                .chain(texts.map(ValueRef::from))
                .chain([&wide[..], reals.as_flattened()].map(ValueRef::Blob));
            for (index, value) in values.enumerate() {
                statement.raw_bind_parameter(index + 1, value)?;
            }
            statement.raw_execute()?;
        }
        Ok(())
    }

    /// Visits the rows that `clause` selects by their keys, a few at a time. Each few come with a
    /// row that starts with their keys.
    pub fn each(
        &self,
        (db, layout): (&Connection, Layout),
        clause: &str,
        parameters: impl Params,
        mut visit: impl FnMut(&Row, &[[i64; N]]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut statement = db.prepare_cached(&match layout {
            Layout::Plain => format!("SELECT {} FROM {} {clause}", self.from_plain, self.name),
            Layout::Packed => format!(
                "SELECT {} FROM packed_{} {clause}",
                self.from_packed, self.name
            ),
        })?;
        let (mut stored, mut rows) = (statement.query(parameters)?, Vec::new());
        while let Some(row) = stored.next()? {
            match layout {
                Layout::Plain => visit(row, &[self.read_plain(row)?])?,
                Layout::Packed => {
                    self.unpack(row, &mut rows)?;
                    visit(row, &rows)?;
                }
            }
        }
        Ok(())
    }

    fn read_plain(&self, row: &Row) -> rusqlite::Result<[i64; N]> {
        let mut numbers = [0; N];
        for (at, number) in numbers.iter_mut().enumerate() {
            *number = match at < N - self.reals {
                true => row.get(self.keys + at)?,
                false => bits(row.get(self.keys + at)?),
            };
        }
        Ok(numbers)
    }

    /// Makes `rows` those that are packed in `row`.
    pub fn unpack(&self, row: &Row, rows: &mut Vec<[i64; N]>) -> Result<(), Error> {
        self.try_unpack(row, rows).ok_or_else(|| damaged(self.name))
    }

    fn try_unpack(&self, row: &Row, rows: &mut Vec<[i64; N]>) -> Option<()> {
        let integers = N - self.reals;
        let cell = |at: usize| row.get_ref(self.keys + at).ok();
        let first = i64::from(u32::try_from(cell(0)?.as_i64().ok()?).ok()?);
        let gaps = cell(1)?.as_bytes().ok()?;
        let count = gaps.iter().filter(|&&byte| byte >> 6 != 0b10).count();
        let wide = cell(integers + 1)?.as_blob().ok()?;
        rows.clear();
        rows.resize((1..=ROWS).contains(&count).then_some(count)?, [0; N]);
        for at in 0..integers {
            let places = rows.iter_mut().map(|row| &mut row[at]);
            column::unpack(cell(1 + at)?.as_bytes().ok()?, wide, places)?;
        }
        for (next, row) in (first..).zip(rows.iter_mut()) {
            row[0] = row[0].checked_add(next)?;
        }
        let (reals, _) = cell(integers + 2)?.as_blob().ok()?.as_chunks();
        for (at, reals) in (integers..N).zip(reals.chunks(count)) {
            for (row, &real) in rows.iter_mut().zip(reals) {
                row[at] = i64::from_le_bytes(real);
            }
        }
        Some(())
    }

    /// Adds the numbers of `row` to those of `sum`, which is of the same site.
    pub fn add(&self, sum: &mut [i64; N], row: &[i64; N]) {
        for at in 1..N {
            sum[at] = match at < N - self.reals {
                true => sum[at].saturating_add(row[at]),
                false => bits(real(sum[at]) + real(row[at])),
            };
        }
    }

    /// Makes the temporary table `NAME`, with every row unpacked.
    pub fn copy_unpacked(&self, db: &Connection) -> Result<(), Error> {
        let (name, (columns, values)) = (self.name, self.to_plain);
        db.execute_batch(&format!("CREATE TEMP TABLE {name} ({columns})"))?;
        let sql = format!("INSERT OR IGNORE INTO temp.{name} VALUES ({values})");
        let mut insert = db.prepare(&sql)?;
        self.each((db, Layout::Packed), "", [], |keys, rows| {
            for at in 0..self.keys {
                insert.raw_bind_parameter(at + 1, keys.get_ref(at)?)?;
            }
            for row in rows {
                for (at, &number) in row.iter().enumerate() {
                    let value = match at < N - self.reals {
                        true => ValueRef::Integer(number),
                        false => ValueRef::Real(real(number)),
                    };
                    insert.raw_bind_parameter(self.keys + at + 1, value)?;
                }
                insert.raw_execute()?;
            }
            Ok(())
        })
    }
}
