//! Reads call stacks back.

use crate::callsites::Run;
use crate::ids::{id_at, optional_id_at};
use crate::recording::unsigned;
use crate::{Callsite, CallsiteId, Error, Frame, FrameId, FrameKind, Recording, Symbol};
use ptally_base::Provenance;
use rusqlite::Row;

const FRAMES: &str = "SELECT id, (SELECT text FROM string WHERE id = name_id), mapping, rel_pc, type, symbol_set_id FROM frame";
const SYMBOLS: &str = "SELECT (SELECT text FROM string WHERE id = name_id), (SELECT text FROM string WHERE id = file_id),
    line_number, language, origin FROM symbol LEFT JOIN symbol_origin ON symbol_id = symbol_set_id + depth
    WHERE symbol_set_id = ? ORDER BY depth";

/// Four times what any unwinder keeps. Views take time and memory by the square of a stack's depth.
const DEEPEST: u16 = 8192;

/// All frames and stacks of a recording, checked so that no look-up fails or loops.
pub struct StackTable {
    /// Each at the index of its id.
    pub frames: Vec<Frame>,
    /// Each at the index of its id, after its parent.
    pub callsites: Vec<Callsite>,
}

impl StackTable {
    /// The frames of a stack, leaf first. An unknown stack has none.
    pub fn leaf_first(&self, callsite: CallsiteId) -> impl Iterator<Item = &Frame> {
        let at = |id: CallsiteId| self.callsites.get(id.index());
        std::iter::successors(at(callsite), move |callsite| at(callsite.parent?))
            .map(|callsite| &self.frames[callsite.frame.index()])
    }

    /// The function names of a stack, root first, inlined ones included.
    pub fn names(&self, callsite: CallsiteId) -> Vec<&str> {
        let mut names: Vec<_> = self
            .leaf_first(callsite)
            .flat_map(|frame| frame.names().rev())
            .collect();
        names.reverse();
        names
    }
}

/// A language that a later release adds reads as none.
pub(crate) fn provenance(symbol: &Row, first: usize) -> Option<Provenance> {
    let text = |column: usize| symbol.get_ref(column).ok()?.as_str().ok();
    Some(Provenance {
        language: text(first)?.parse().ok()?,
        origin: text(first + 1)?.parse().ok()?,
    })
}

pub(crate) fn broken(callsite: &Callsite) -> Error {
    Error::Damaged(format!(
        "call site {} does not fit its neighbours",
        callsite.id
    ))
}

fn too_deep() -> Error {
    Error::Damaged(format!("a stack has more than {DEEPEST} frames"))
}

impl Recording {
    fn frames(
        &self,
        condition: &str,
        parameters: impl rusqlite::Params,
    ) -> Result<Vec<Frame>, Error> {
        let mut symbols = self.db.prepare_cached(SYMBOLS)?;
        let symbol = |row: &Row| {
            Ok(Symbol {
                name: row.get(0)?,
                file: row.get(1)?,
                line: row.get(2)?,
                provenance: provenance(row, 3),
            })
        };
        self.all(&format!("{FRAMES} {condition}"), parameters, |row| {
            Ok(Frame {
                id: id_at(row, 0)?,
                name: row.get(1)?,
                mapping: optional_id_at(row, 2)?,
                rel_pc: unsigned(row, 3)?,
                kind: FrameKind::named(row.get_ref(4)?.as_str()?),
                symbols: match row.get::<_, Option<i64>>(5)? {
                    Some(set) => (symbols.query_map([set], symbol)?).collect::<Result<_, _>>()?,
                    None => Vec::new(),
                },
            })
        })
    }

    /// Loads every stack.
    pub fn stack_table(&self) -> Result<StackTable, Error> {
        let frames = self.frames("ORDER BY id", [])?;
        if frames
            .iter()
            .zip(0..)
            .any(|(frame, id)| frame.id != FrameId(id))
        {
            return Err(Error::Damaged("frames are missing".to_owned()));
        }
        let callsites = self.callsites()?;
        match (callsites.iter()).find(|callsite| callsite.frame.index() >= frames.len()) {
            Some(callsite) => Err(broken(callsite)),
            None => Ok(StackTable { frames, callsites }),
        }
    }

    /// Every call site, each at the index of its id and after its parent.
    pub fn callsites(&self) -> Result<Vec<Callsite>, Error> {
        let mut callsites = Vec::new();
        self.each_checked_run(|run| {
            callsites.extend(run.callsites());
            Ok(())
        })?;
        Ok(callsites)
    }

    /// Visits the same.
    pub(crate) fn each_checked_run(
        &self,
        mut visit: impl FnMut(Run) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut depths = Vec::<u16>::new();
        self.each_run(None, |run| {
            let below = |parent: CallsiteId| Some(depths.get(parent.index())? + 1);
            let depth = (run.first.parent.map_or(Some(0), below))
                .filter(|_| run.first.id.index() == depths.len())
                .ok_or_else(|| broken(&run.first))?;
            match depth + run.frames.len() as u16 {
                end @ ..=DEEPEST => depths.extend(depth..end),
                _ => return Err(too_deep()),
            }
            visit(run)
        })
    }

    /// Loads the frames of one stack, leaf first. For a few stacks this beats [`Self::stack_table`].
    pub fn stack(&self, leaf: CallsiteId) -> Result<Vec<Frame>, Error> {
        let (mut frames, mut next, mut near) = (Vec::new(), Some(leaf), Vec::new());
        while let Some(id) = next {
            let find = |near: &[Callsite]| {
                let found = near.binary_search_by_key(&id, |callsite| callsite.id);
                found.ok().map(|at| near[at])
            };
            if find(&near).is_none() {
                near = self.read_callsites(Some(id))?;
            }
            let missing = || Error::Damaged(format!("call site {id} is missing"));
            let callsite = find(&near).ok_or_else(missing)?;
            if callsite.parent.is_some_and(|parent| parent >= id) {
                return Err(broken(&callsite));
            } else if frames.len() >= usize::from(DEEPEST) {
                return Err(too_deep());
            }
            frames.extend(self.frames("WHERE id = ?", [callsite.frame.0])?);
            next = callsite.parent;
        }
        Ok(frames)
    }
}
