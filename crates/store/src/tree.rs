//! All of a recording's stacks, in a form that is quick to read: a few arrays, and each text once.

use crate::ids::{id_at, optional_id_at};
use crate::stacks::{broken, provenance};
use crate::{CallsiteId, Error, FrameId, FrameKind, MappingId, Recording, Symbol};
use ptally_base::Provenance;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// What [`crate::StackTable`] holds, less the addresses, and checked in the same way.
#[derive(Default)]
pub struct StackTree {
    /// By call site: its frame, and its parent or else itself.
    callsites: Vec<(FrameId, CallsiteId)>,
    /// By frame: itself as a function, and its part of `symbols`.
    frames: Vec<(Function, Range<u32>)>,
    symbols: Vec<Place>,
    texts: String,
}

/// A part of [`StackTree::texts`].
type Text = [u32; 2];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    name: Text,
    file: Option<Text>,
    line: Option<u32>,
    provenance: Option<Provenance>,
}

/// A symbol of a frame, or a frame that has none. Many frames have equal ones.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Function {
    /// The frame's module.
    pub mapping: Option<MappingId>,
    /// The frame's kind.
    pub kind: FrameKind,
    /// Whether it is a symbol.
    pub is_symbol: bool,
    place: Place,
}

impl Function {
    /// Whether it is of a language that has a runtime.
    pub fn is_source(&self) -> bool {
        self.place.provenance.is_some()
    }
}

impl StackTree {
    /// How many frames there are. Their ids count up from 0.
    pub fn frame_count(&self) -> usize {
        self.frames.len()
    }

    /// The frame and the parent of each call site, in order of id. A parent comes first.
    pub fn callsites(&self) -> impl ExactSizeIterator<Item = (FrameId, Option<CallsiteId>)> {
        let all = self.callsites.iter().enumerate();
        all.map(|(id, &(frame, parent))| (frame, (parent.index() != id).then_some(parent)))
    }

    /// The call sites of a stack with their frames, leaf first. An unknown stack has none.
    #[inline]
    pub fn leaf_first(&self, leaf: CallsiteId) -> impl Iterator<Item = (CallsiteId, FrameId)> {
        let mut next = Some(leaf);
        std::iter::from_fn(move || {
            let id = next?;
            let &(frame, parent) = self.callsites.get(id.index())?;
            next = (parent != id).then_some(parent);
            Some((id, frame))
        })
    }

    /// The functions of one of its frames, innermost first. There is at least one.
    pub fn functions(&self, frame: FrameId) -> impl Iterator<Item = Function> {
        let (own, symbols) = &self.frames[frame.index()];
        let symbols = &self.symbols[symbols.start as usize..symbols.end as usize];
        let of_symbol = |&place: &Place| Function {
            is_symbol: true,
            place,
            ..*own
        };
        (symbols.iter().map(of_symbol)).chain(symbols.is_empty().then_some(*own))
    }

    /// The name of one of its functions.
    pub fn name(&self, function: &Function) -> &str {
        self.text(function.place.name)
    }

    /// All that is known of one of its functions.
    pub fn symbol(&self, Function { place, .. }: &Function) -> Symbol {
        Symbol {
            name: self.text(place.name).to_owned(),
            file: place.file.map(|file| self.text(file).to_owned()),
            line: place.line,
            provenance: place.provenance,
        }
    }

    fn text(&self, [start, end]: Text) -> &str {
        &self.texts[start as usize..end as usize]
    }
}

impl Recording {
    /// Every stack. They are read once.
    pub fn stack_tree(&self) -> Result<&StackTree, Error> {
        if let Some(tree) = self.stack_tree.get() {
            return Ok(tree);
        }
        let mut tree = StackTree::default();
        self.read_frames(&mut tree)?;
        self.each_checked_run(|run| {
            let (first, known) = (run.first, tree.frames.len());
            if run.frames.iter().any(|frame| frame.index() >= known) {
                return Err(broken(&first));
            }
            (tree.callsites).push((first.frame, first.parent.unwrap_or(first.id)));
            let callers = (first.id.0..u32::MAX).map(CallsiteId);
            (tree.callsites).extend(run.frames[1..].iter().copied().zip(callers));
            Ok(())
        })?;
        Ok(self.stack_tree.get_or_init(|| tree))
    }

    /// Whether [`Self::stack_tree`] costs nothing any longer.
    pub fn has_read_stacks(&self) -> bool {
        self.stack_tree.get().is_some()
    }

    /// One pass over each table is several times quicker than a look-up for each frame.
    fn read_frames(&self, tree: &mut StackTree) -> Result<(), Error> {
        let missing = |what: &str| Error::Damaged(format!("{what} are missing"));
        let mut texts = FxHashMap::<u32, Text>::default();
        self.each("SELECT id, text FROM string", |row| {
            let start = tree.texts.len() as u32;
            tree.texts += row.get_ref(1)?.as_str().map_err(rusqlite::Error::from)?;
            let end = u32::try_from(tree.texts.len()).map_err(|_| missing("names"))?;
            texts.insert(row.get(0)?, [start, end]);
            Ok(())
        })?;
        let name = |id: u32| texts.get(&id).copied().ok_or_else(|| missing("names"));
        let mut origins = FxHashMap::<i64, Provenance>::default();
        let sql = "SELECT language, origin, symbol_id FROM symbol_origin";
        self.each(sql, |row| {
            let id = row.get(2)?;
            origins.extend(provenance(row, 0).map(|origin| (id, origin)));
            Ok(())
        })?;
        let mut sets = FxHashMap::<i64, Range<u32>>::default();
        let sql =
            "SELECT symbol_set_id, depth, name_id, file_id, line_number FROM symbol ORDER BY 1, 2";
        self.each(sql, |row| {
            let (set, at): (i64, _) = (row.get(0)?, tree.symbols.len() as u32);
            sets.entry(set).or_insert(at..at).end = at + 1;
            tree.symbols.push(Place {
                name: name(row.get(2)?)?,
                file: (row.get::<_, Option<u32>>(3)?).and_then(|id| texts.get(&id).copied()),
                line: row.get(4)?,
                provenance: origins.get(&set.wrapping_add(row.get(1)?)).copied(),
            });
            Ok(())
        })?;
        let sql = "SELECT id, name_id, mapping, type, symbol_set_id FROM frame ORDER BY id";
        self.each(sql, |row| {
            if id_at::<FrameId>(row, 0)?.index() != tree.frames.len() {
                return Err(missing("frames"));
            }
            let kind = row.get_ref(3)?.as_str().map_err(rusqlite::Error::from)?;
            let own = Function {
                mapping: optional_id_at(row, 2)?,
                kind: FrameKind::named(kind),
                is_symbol: false,
                place: Place {
                    name: name(row.get(1)?)?,
                    file: None,
                    line: None,
                    provenance: None,
                },
            };
            let symbols = (row.get::<_, Option<i64>>(4)?).and_then(|set| sets.get(&set).cloned());
            tree.frames.push((own, symbols.unwrap_or_default()));
            Ok(())
        })
    }
}
