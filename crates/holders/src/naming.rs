//! Gives each block a row: its dominator's, or one a few steps below that.

use crate::binaries::Binaries;
use crate::blocks::Sizes;
use crate::classes::{Class, Classes, Label};
use crate::fields::{Fields, Kind};
use crate::roots::{Name, Root};
use crate::rows::{RowId, Rows};
use crate::search::Forest;
use crate::sharing::Sharing;
use crate::steps::Steps;
use ptally_ledger::holders::{GLOBALS, Holders, SHARED, Sharers, UNREACHABLE};
use ptally_ledger::path;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// So many words without a symbol, none further than this from the next, are taken for an array.
const LEAST_ARRAY: usize = 16;
const LARGEST_GAP: u64 = 512;
/// A word that holds so many times what is usual among those is a variable of its own.
const OUTLIER: u64 = 8;
const MOST_SHARERS: usize = 100;

pub(crate) struct Naming<'a> {
    pub forest: &'a Forest,
    pub dominators: &'a [u32],
    pub sharing: &'a Sharing,
    pub roots: &'a [Root],
    pub kinds_of_roots: &'a [Kind],
    pub sizes: &'a Sizes,
    pub classes: &'a Classes,
    pub binaries: &'a Binaries<'a>,
    /// Whether a pointer may lie in what was not read.
    pub is_in_doubt: bool,
}

impl Naming<'_> {
    pub fn run(&self, mut fields: Fields, steps: Steps) -> Holders {
        let Forest {
            nodes,
            parents,
            vias,
            ..
        } = self.forest;
        let blocks = self.classes.blocks();
        let mut rows = Rows::new(steps);
        let namesakes = self.namesakes();
        let shared = rows.of_path(SHARED);
        let unheld = rows.of_path(if self.is_in_doubt {
            path::UNEXPLAINED
        } else {
            UNREACHABLE
        });
        let mut root_rows: Vec<Option<RowId>> = vec![None; self.roots.len()];
        let mut root_row = |rows: &mut Rows, root: u32| {
            let root = namesakes[root as usize];
            *root_rows[root as usize].get_or_insert_with(|| rows.of_path(&self.path_of(root)))
        };

        // By number.
        let mut places: Vec<(RowId, Kind)> = Vec::with_capacity(nodes.len());
        places.push((unheld, Kind::UNKNOWN));
        for number in 1..nodes.len() {
            let node = nodes[number];
            let Some(size) = self.sizes.get(node) else {
                let root = node - blocks;
                places.push((
                    root_row(&mut rows, root),
                    self.kinds_of_roots[root as usize],
                ));
                continue;
            };
            let (parent, dominator, via) = (parents[number], self.dominators[number], vias[number]);
            let (parents_row, parents_kind) = places[parent as usize];
            let Class { label, kind } = match self.classes.of(node) {
                Class::UNKNOWN if parents_kind == Kind::PYTHON => Class {
                    label: Label::Part,
                    kind: Kind::PYTHON,
                },
                class => class,
            };
            // Most of a container's nodes have several ways to them, all within the container.
            let is_direct = dominator != 0
                && (parent == dominator
                    || fields.is_storage(kind) && fields.is_storage(parents_kind));
            let mut row = match dominator {
                _ if is_direct => parents_row,
                0 if number as u32 >= self.forest.first_unheld => unheld,
                0 => match self.sharing.roots_of(number as u32) {
                    &[only] => root_row(&mut rows, only),
                    _ => shared,
                },
                _ => places[dominator as usize].0,
            };
            if is_direct {
                let link = fields.link(parents_kind, via, &mut rows.steps);
                let typed = link.iter().flat_map(|link| link.steps.iter().copied());
                row = typed
                    .chain(via.name())
                    .fold(row, |row, step| rows.enter(row, step));
            }
            let label = match label {
                Label::Part if dominator != 0 => None,
                Label::Named(name) => Some(name),
                _ => Some(rows.steps.of_size(size)),
            };
            row = label.map_or(row, |label| rows.enter(row, label));
            rows.add(row, size, label);
            places.push((row, kind));
        }
        drop(places);
        Holders {
            entries: rows.into_entries(),
            sharers: self.sharers(&namesakes),
            notes: Vec::new(),
        }
    }

    /// For each root, the bytes that the search first reached from it.
    fn reached_bytes(&self) -> Vec<u64> {
        let blocks = self.classes.blocks();
        let mut reached = vec![0; self.roots.len()];
        let mut root = None;
        for number in 1..self.forest.first_unheld as usize {
            let node = self.forest.nodes[number];
            match (self.sizes.get(node), root) {
                (None, _) => root = Some((node - blocks) as usize),
                (Some(size), Some(root)) => reached[root] += size,
                (Some(_), None) => {}
            }
        }
        reached
    }

    /// For each root, the one that it is listed under: itself, or the first word of its array.
    fn namesakes(&self) -> Vec<u32> {
        let reached = std::cell::LazyCell::new(|| self.reached_bytes());
        let mut namesakes: Vec<u32> = (0..self.roots.len() as u32).collect();
        let is_near = |earlier: &Root, later: &Root| {
            (later.distance_from(earlier)).is_some_and(|gap| gap <= LARGEST_GAP)
        };
        let mut first = 0;
        for run in self.roots.chunk_by(is_near) {
            let members = first..first + run.len();
            first = members.end;
            if run.len() >= LEAST_ARRAY {
                let mut sorted = reached[members.clone()].to_vec();
                let usual = *sorted.select_nth_unstable(run.len() / 2).1;
                let mut alike = members
                    .filter(|&root| reached[root] / OUTLIER <= usual)
                    .peekable();
                let head = alike.peek().map_or(0, |&head| head as u32);
                alike.for_each(|root| namesakes[root] = head);
            }
        }
        namesakes
    }

    fn path_of(&self, root: u32) -> String {
        match &self.roots[root as usize].name {
            Name::Path(path) => path.clone(),
            Name::Word(module, address) => {
                let module = &self.binaries.process.modules()[*module as usize];
                format!("{GLOBALS}/{}+{address:#x}", path::escape(&module.name))
            }
        }
    }

    /// The bytes of `shared` by the roots that hold them, the most first.
    fn sharers(&self, namesakes: &[u32]) -> Vec<Sharers> {
        let held = self.forest.first_unheld as usize;
        let is_top = |number: usize| {
            self.dominators[number] == 0 && self.sizes.get(self.forest.nodes[number]).is_some()
        };
        if !(1..held).any(is_top) {
            return Vec::new();
        }
        // For each number, the block below `shared` that it is under, or 0.
        let mut tops = vec![0; held];
        let mut by_roots = FxHashMap::<&[u32], u64>::default();
        for number in 1..held {
            tops[number] = match is_top(number) {
                true => number as u32,
                false => tops[self.dominators[number] as usize],
            };
            if let (top @ 1.., Some(size)) =
                (tops[number], self.sizes.get(self.forest.nodes[number]))
            {
                *by_roots.entry(self.sharing.roots_of(top)).or_default() += size;
            }
        }
        let mut largest: Vec<_> = by_roots
            .into_iter()
            .filter(|(roots, _)| roots.len() != 1)
            .collect();
        largest.sort_unstable_by_key(|&(roots, bytes)| (Reverse(bytes), roots));
        let named = |(roots, retained): (&[u32], u64)| {
            let mut roots: Vec<_> = roots
                .iter()
                .map(|&root| self.path_of(namesakes[root as usize]))
                .collect();
            roots.sort();
            roots.dedup();
            Sharers { roots, retained }
        };
        largest.into_iter().take(MOST_SHARERS).map(named).collect()
    }
}
