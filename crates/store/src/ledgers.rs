//! Ledgers in a recording. Entries and stacks are rows; the rest of each is one JSON document.

use crate::ids::id_at;
use crate::packed::{LEDGER_SITES, Layout, id_of};
use crate::recording::unsigned;
use crate::writer::{id, insert, number, text};
use crate::{Error, Ledger, LedgerId, Process, Reason, Recording, Upid, detail};
use ptally_base::Diagnostic;
use ptally_ledger::{Entry, Explanation, StackBytes};
use ptally_process::How;
use rusqlite::Connection;
use rusqlite::types::ValueRef;
use std::time::Duration;

const HOW: [(How, &str); 3] = [
    (How::Counted, "counted"),
    (How::Estimated, "estimated"),
    (How::Guessed, "guessed"),
];

/// A moment of a recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum At {
    /// For a ledger, the one at the peak of RSS, or else the largest. For stacks, the heap's peak.
    Peak,
    /// The end, before any purge.
    #[default]
    End,
    /// This long after the start; for a ledger, the nearest.
    Time(Duration),
}

impl At {
    /// The ledger of `upid` for this moment, in a recording that began at `start`.
    pub fn choose(self, ledgers: &[LedgerInfo], upid: Upid, start: u64) -> Option<&LedgerInfo> {
        let own = ledgers.iter().filter(|ledger| ledger.upid == upid);
        // The peak's ledger is an estimate, and stands for no other moment if a walk can.
        let is_peak = |ledger: &LedgerInfo| ledger.reason == Reason::Peak;
        match self {
            Self::Peak => own.max_by_key(|ledger| ledger.rss),
            Self::End => {
                own.max_by_key(|ledger| (ledger.reason == Reason::End, !is_peak(ledger), ledger.ts))
            }
            Self::Time(offset) => {
                let time = start.saturating_add(offset.as_nanos() as u64);
                own.min_by_key(|ledger| (is_peak(ledger), ledger.ts.abs_diff(time)))
            }
        }
    }
}

/// A ledger's row, without its content.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LedgerInfo {
    /// Unique in the recording.
    pub id: LedgerId,
    /// Its process.
    pub upid: Upid,
    /// When it was taken.
    pub ts: u64,
    /// Why.
    pub reason: Reason,
    /// The sum of its entries.
    pub rss: u64,
    /// RSS with shared pages divided among their users.
    pub pss: u64,
}

impl LedgerInfo {
    /// Whether it is of the moment at which `process`, its own, ended.
    pub fn is_at_end_of(&self, process: &Process) -> bool {
        match self.reason {
            Reason::Death => process.end_ts.is_some_and(|end| self.ts >= end),
            reason => reason == Reason::End,
        }
    }
}

/// Adds a ledger. A process has one peak and one death, so a new ledger of either replaces the old.
pub(crate) fn write(db: &Connection, ledger: &Ledger) -> Result<(), Error> {
    if matches!(ledger.reason, Reason::Peak | Reason::Death) {
        let (upid, reason) = (ledger.upid, ledger.reason.name());
        let old = format!("FROM ledger WHERE upid = {upid} AND reason = '{reason}'");
        db.execute_batch(&format!(
            "DELETE FROM ledger_entry WHERE ledger_id IN (SELECT id {old});
             DELETE FROM packed_ledger_site WHERE ledger_id IN (SELECT id {old});
             DELETE {old}"
        ))?;
    }
    let whole = &ledger.explanation;
    let (detail, regions) = detail::write(whole)?;
    let regions = lz4_flex::compress_prepend_size(&regions);
    insert(
        db,
        "INSERT INTO ledger (upid, ts, reason, rss, pss, swapped, detail, regions)",
        &[()],
        |()| {
            let [ts, rss, pss, swapped] =
                [ledger.ts, whole.rss, whole.pss, whole.swapped].map(number);
            [
                id(ledger.upid),
                ts,
                text(ledger.reason.name()),
                rss,
                pss,
                swapped,
                text(&detail),
                ValueRef::Blob(&regions),
            ]
        },
    )?;
    let ledger_id = number(db.last_insert_rowid().cast_unsigned());
    insert(db, "INSERT INTO ledger_entry", &whole.entries, |entry| {
        [
            ledger_id,
            text(&entry.path),
            number(entry.resident),
            number(entry.swapped),
            text(HOW[entry.how as usize].1),
            entry.private.map_or(ValueRef::Null, number),
        ]
    })?;
    LEDGER_SITES.insert(db, &[ledger_id], &whole.stacks, |stack| {
        let classified = stack.resident.wrapping_sub(stack.unclassified);
        let site = stack.stack.0.into();
        [
            site,
            stack.resident,
            stack.pinned,
            classified,
            stack.claimed_twice,
        ]
        .map(u64::cast_signed)
    })
}

fn decompress(regions: &[u8]) -> Option<Vec<u8>> {
    const GREATEST_RATIO: usize = 255;
    let (size, block) = lz4_flex::block::uncompressed_size(regions).ok()?;
    (size / GREATEST_RATIO <= block.len()).then(|| lz4_flex::decompress(block, size).ok())?
}

impl Recording {
    /// Every ledger, in order of time.
    pub fn ledgers(&self) -> Result<Vec<LedgerInfo>, Error> {
        self.all(
            "SELECT id, upid, ts, reason, rss, pss FROM ledger ORDER BY ts",
            [],
            |row| {
                let reason = Reason::named(&row.get::<_, String>(3)?);
                Ok(LedgerInfo {
                    id: id_at(row, 0)?,
                    upid: id_at(row, 1)?,
                    ts: unsigned(row, 2)?,
                    reason,
                    rss: unsigned(row, 4)?,
                    pss: unsigned(row, 5)?,
                })
            },
        )
    }

    /// The ledger at a moment, of the largest process that `selector` selects.
    pub fn find_ledger(
        &self,
        selector: Option<&str>,
        at: At,
    ) -> Result<(Process, LedgerInfo), Error> {
        let (processes, ledgers) = (self.select(selector)?, self.ledgers()?);
        let process_of =
            |ledger: &LedgerInfo| processes.iter().find(|process| process.upid == ledger.upid);
        let largest = ledgers
            .iter()
            .filter_map(|ledger| Some((ledger.rss, process_of(ledger)?)))
            .max_by_key(|&(rss, process)| (rss.max(process.peak_rss), rss));
        let start = self.start()?;
        let found = largest.and_then(|(_, process)| {
            Some((process.clone(), *at.choose(&ledgers, process.upid, start)?))
        });
        found.ok_or_else(|| {
            let whose = selector.map_or(String::new(), |selector| format!(" of `{selector}`"));
            Error::Absent(Diagnostic::new(format!("the recording has no ledger{whose}")).help("a process gets one as it grows and when it exits, unless it is a child under 16 MiB or is killed at once; a brief fork whose memory is mostly its parent's needs `record --max-wait 1s`"))
        })
    }

    /// The walk of the same process that is nearest to `ledger`: itself, unless it is carried.
    pub fn nearest_walk(&self, ledger: &LedgerInfo) -> Result<Option<LedgerInfo>, Error> {
        let mut own = self.ledgers()?;
        own.retain(|other| other.upid == ledger.upid);
        own.sort_by_key(|other| (other.id != ledger.id, other.ts.abs_diff(ledger.ts)));
        for other in own {
            if self.ledger_figures(other.id)?.carried_from.is_none() {
                return Ok(Some(other));
            }
        }
        Ok(None)
    }

    /// The leaves of a ledger, sorted by path.
    pub fn ledger_entries(&self, ledger: LedgerId) -> Result<Vec<Entry>, Error> {
        let entries = self.all("SELECT path, resident, swapped, how, private FROM ledger_entry WHERE ledger_id = ? ORDER BY rowid", [ledger.0], |row| {
            let name: String = row.get(3)?;
            let how = HOW.iter().find(|(_, known)| *known == name).map_or(How::Guessed, |&(how, _)| how);
            let private = row.get::<_, Option<i64>>(4)?.map(i64::cast_unsigned);
            Ok(Entry { path: row.get(0)?, resident: unsigned(row, 1)?, private, swapped: unsigned(row, 2)?, how })
        })?;
        Entry::check_all(&entries).map_err(Error::Damaged)?;
        Ok(entries)
    }

    /// A ledger without its map, its picture and its stacks, which are most of its bytes.
    pub fn ledger_figures(&self, ledger: LedgerId) -> Result<Explanation, Error> {
        self.ledger_with(
            ledger,
            "json_remove(detail, '$.regions', '$.picture'), NULL",
        )
    }

    /// A ledger's entries, and the rest as the SQL expressions for its detail and regions have it.
    fn ledger_with(&self, ledger: LedgerId, columns: &str) -> Result<Explanation, Error> {
        let sql = format!("SELECT {columns} FROM ledger WHERE id = ?");
        let mut statement = self.db.prepare_cached(&sql)?;
        let (detail, regions): (String, Option<Vec<u8>>) =
            statement.query_row([ledger.0], |row| row.try_into())?;
        let damaged = || Error::Damaged("a ledger's regions cannot be unpacked".to_owned());
        let regions = regions.map(|regions| decompress(&regions).ok_or_else(damaged));
        let whole = Explanation {
            entries: self.ledger_entries(ledger)?,
            ..detail::read(&detail, regions.transpose()?.as_deref())?
        };
        whole.check().map_err(Error::Damaged)?;
        Ok(whole)
    }

    /// What each stack has in a ledger, in order of site.
    pub(crate) fn ledger_stacks(&self, ledger: LedgerId) -> Result<Vec<StackBytes>, Error> {
        let mut stacks = Vec::new();
        LEDGER_SITES.each(
            self.tables(),
            "WHERE ledger_id = ?",
            [ledger.0],
            |_, rows| {
                for row in rows {
                    let [_, resident, pinned, classified, claimed_twice] =
                        row.map(i64::cast_unsigned);
                    stacks.push(StackBytes {
                        stack: id_of(row[0])?,
                        resident,
                        pinned,
                        unclassified: resident.wrapping_sub(classified),
                        claimed_twice,
                    });
                }
                Ok(())
            },
        )?;
        stacks.sort_by_key(|bytes| bytes.stack);
        Ok(stacks)
    }

    /// The whole of a ledger.
    pub fn explanation(&self, ledger: LedgerId) -> Result<Explanation, Error> {
        let columns = match self.layout {
            Layout::Plain => "detail, NULL",
            Layout::Packed => "detail, regions",
        };
        Ok(Explanation {
            stacks: self.ledger_stacks(ledger)?,
            ..self.ledger_with(ledger, columns)?
        })
    }
}
