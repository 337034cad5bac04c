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

/// Call sites with consecutive ids, each of which calls the next.
pub(crate) struct Run<'a> {
    pub first: Callsite,
    /// Those of all of them.
    pub frames: &'a [FrameId],
}

impl Run<'_> {
    pub fn callsites(&self) -> impl Iterator<Item = Callsite> {
        let first = self.first;
        let nth = move |(nth, &frame): (usize, _)| match nth as u32 {
            0 => first,
            nth => Callsite {
                id: CallsiteId(first.id.0 + nth),
                depth: first.depth.saturating_add(nth),
                parent: Some(CallsiteId(first.id.0 + nth - 1)),
                frame,
            },
        };
        self.frames.iter().enumerate().map(nth)
    }
}

/// Visits the runs that are packed in `row`. `None` if it is damaged.
fn unpack(
    row: &Row,
    visit: &mut impl FnMut(Run) -> Result<(), Error>,
) -> Option<Result<(), Error>> {
    let (first, wide) = (row.get::<_, u32>(0).ok()?, row.get_ref(5).ok()?);
    let mut numbers = [0; ROWS + 1];
    let mut column = |at: usize| {
        let text = row.get_ref(at).ok()?.as_bytes().ok()?;
        let count = column::unpack(text, wide.as_blob().ok()?, &mut numbers)?;
        let bits = numbers[..count].iter().fold(0, |all, number| all | number);
        (bits >> 32 == 0).then(|| (numbers.map(|number| number as u32), count))
    };
    let ((starts, count), (distances, _), (depths, _)) = (column(1)?, column(2)?, column(3)?);
    let (frames, length) = column(4)?;
    let frames = &frames.map(FrameId)[..length];
    first.checked_add(length as u32)?;
    for (at, ends) in starts[..count].windows(2).enumerate() {
        let frames = frames.get(ends[0] as usize..ends[1] as usize)?;
        let id = first + ends[0];
        let first = Callsite {
            id: CallsiteId(id),
            depth: depths[at],
            parent: (distances[at] != 0).then_some(CallsiteId(id.checked_sub(distances[at])?)),
            frame: *frames.first()?,
        };
        if let Err(error) = visit(Run { first, frames }) {
            return Some(Err(error));
        }
    }
    Some(Ok(()))
}

impl Recording {
    /// Call sites in order of id, unchecked: all, or a few that have the one `near` if it exists.
    pub(crate) fn read_callsites(&self, near: Option<CallsiteId>) -> Result<Vec<Callsite>, Error> {
        let mut callsites = Vec::new();
        self.each_run(near, |run| {
            callsites.extend(run.callsites());
            Ok(())
        })?;
        Ok(callsites)
    }

    /// Visits the same.
    pub(crate) fn each_run(
        &self,
        near: Option<CallsiteId>,
        mut visit: impl FnMut(Run) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (rows, key) = match self.layout {
            Layout::Plain => ("id, depth, parent_id, frame_id FROM ", "id"),
            Layout::Packed => ("* FROM packed_", "first"),
        };
        let mut statement = self.db.prepare_cached(&match near {
            Some(_) => format!("SELECT {rows}{NAME} WHERE {key} <= ? ORDER BY {key} DESC LIMIT 1"),
            None => format!("SELECT {rows}{NAME} ORDER BY {key}"),
        })?;
        let mut rows = statement.query(rusqlite::params_from_iter(near.map(u32::from)))?;
        while let Some(row) = rows.next()? {
            match self.layout {
                Layout::Packed => unpack(row, &mut visit).ok_or_else(|| damaged(NAME))??,
                Layout::Plain => {
                    let first = Callsite {
                        id: id_at(row, 0)?,
                        depth: row.get(1)?,
                        parent: optional_id_at(row, 2)?,
                        frame: id_at(row, 3)?,
                    };
                    let frames = &[first.frame];
                    visit(Run { first, frames })?;
                }
            }
        }
        Ok(())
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
