//! The tree of call sites. Most are called by the one before them, so only each such run has a
//! parent and a depth of its own.

use crate::ids::{id_at, optional_id_at};
use crate::packed::{Layout, damaged};
use crate::writer::{id, insert, or_null};
use crate::{Callsite, CallsiteId, Error, FrameId, Recording, column};
use rusqlite::{Connection, Row};

pub(crate) const NAME: &str = "stack_profile_callsite";
/// Several rows of this many fill a page, where one of more would leave a third of it empty.
const ROWS: usize = 64;

pub(crate) fn write(db: &Connection, callsites: &[Callsite]) -> Result<(), Error> {
    let neighbours = callsites.chunk_by(|one, next| next.id.0 == one.id.0 + 1);
    for chunk in neighbours.flat_map(|neighbours| neighbours.chunks(ROWS)) {
        let calls = |one: &Callsite, next: &Callsite| {
            next.parent == Some(one.id) && next.depth == one.depth + 1
        };
        let heads: Vec<_> = chunk.chunk_by(calls).map(|run| run[0]).collect();
        let (first, wide) = (chunk[0].id.0, &mut Vec::new());
        let start = |head: &Callsite| i64::from(head.id.0 - first);
        let distance = |head: &Callsite| {
            (head.parent).map_or(0, |parent| i64::from(head.id.0) - i64::from(parent.0))
        };
        let starts = column::pack(heads.iter().map(start).chain([chunk.len() as i64]), wide);
        let distances = column::pack(heads.iter().map(distance), wide);
        let depths = column::pack(heads.iter().map(|head| head.depth.into()), wide);
        let frames = column::pack(chunk.iter().map(|one| one.frame.0.into()), wide);
        db.prepare_cached("INSERT INTO packed_stack_profile_callsite VALUES (?, ?, ?, ?, ?, ?)")?
            .execute((first, starts, distances, depths, frames, &*wide))?;
    }
    Ok(())
}

fn unpack(row: &Row, callsites: &mut Vec<Callsite>) -> Option<()> {
    let (first, wide) = (row.get::<_, u32>(0).ok()?, row.get_ref(5).ok()?);
    let numbers = |at: usize| {
        let numbers = column::unpack(row.get_ref(at).ok()?.as_str().ok()?, wide.as_blob().ok()?);
        Some(numbers.map(|number| u32::try_from(number?).ok()))
    };
    let (mut frames, mut start) = (numbers(4)?, first);
    for ((end, distance), depth) in numbers(1)?.skip(1).zip(numbers(2)?).zip(numbers(3)?) {
        let end = first.checked_add(end?)?;
        let mut parent = match distance? {
            0 => None,
            distance => Some(CallsiteId(start.checked_sub(distance)?)),
        };
        for id in start..end {
            callsites.push(Callsite {
                id: CallsiteId(id),
                depth: depth?.checked_add(id - start)?,
                parent: parent.replace(CallsiteId(id)),
                frame: FrameId(frames.next()??),
            });
        }
        start = end;
    }
    Some(())
}

impl Recording {
    /// Call sites in order of id, unchecked: all, or a few that have the one `near` if it exists.
    pub(crate) fn read_callsites(&self, near: Option<CallsiteId>) -> Result<Vec<Callsite>, Error> {
        let (rows, key) = match self.layout {
            Layout::Plain => ("id, depth, parent_id, frame_id FROM ", "id"),
            Layout::Packed => ("* FROM packed_", "first"),
        };
        let mut statement = self.db.prepare_cached(&match near {
            Some(_) => format!("SELECT {rows}{NAME} WHERE {key} <= ? ORDER BY {key} DESC LIMIT 1"),
            None => format!("SELECT {rows}{NAME} ORDER BY {key}"),
        })?;
        let mut rows = statement.query(rusqlite::params_from_iter(near.map(u32::from)))?;
        let mut callsites = Vec::new();
        while let Some(row) = rows.next()? {
            match self.layout {
                Layout::Packed => unpack(row, &mut callsites).ok_or_else(|| damaged(NAME))?,
                Layout::Plain => callsites.push(Callsite {
                    id: id_at(row, 0)?,
                    depth: row.get(1)?,
                    parent: optional_id_at(row, 2)?,
                    frame: id_at(row, 3)?,
                }),
            }
        }
        Ok(callsites)
    }

    /// Makes the temporary table [`NAME`], with every call site.
    pub(crate) fn copy_unpacked_callsites(&self) -> Result<(), Error> {
        let columns = "id INTEGER PRIMARY KEY, depth INT, parent_id INT, frame_id INT";
        (self.db).execute_batch(&format!("CREATE TEMP TABLE {NAME} ({columns})"))?;
        let head = format!("INSERT OR IGNORE INTO temp.{NAME}");
        insert(&self.db, &head, &self.read_callsites(None)?, |one| {
            let parent = or_null(one.parent, id);
            [id(one.id), id(one.depth), parent, id(one.frame)]
        })
    }
}
