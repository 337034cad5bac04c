//! The tree that blocks are folded into.

use crate::steps::{Sort, Step, Steps};
use ptally_ledger::holders::{Holding, OWN, UNREACHABLE};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// With [`OWN`], a path stays within what the ledger's tree splits.
const DEEPEST: u8 = 14;
/// More sizes in a row than this are a list of unequal blocks.
const MOST_PLAIN_STEPS: usize = 4;
/// Bounds the memory that a heap of all-different shapes takes.
const MOST_ROWS: usize = 1 << 20;
/// A row below a root is listed if it has one part in so many of all the bytes.
const LEAST_SHARE: u64 = 10_000;

/// A row, by its number. Parents have lower ones, and 0 is the top.
pub(crate) type RowId = u32;

struct Row {
    parent: RowId,
    step: Step,
    depth: u8,
    bytes: u64,
    blocks: u64,
    /// How many of the blocks are what the step names. The rest are parts of those.
    objects: u64,
}

pub(crate) struct Rows {
    pub steps: Steps,
    rows: Vec<Row>,
    /// Where each step from each row has led.
    known: FxHashMap<(RowId, Step), RowId>,
}

impl Rows {
    pub fn new(steps: Steps) -> Self {
        let mut rows = Self {
            steps,
            rows: Vec::new(),
            known: FxHashMap::default(),
        };
        let top = rows.steps.add(Sort::Root, "");
        rows.push(0, top, 0);
        rows
    }

    /// The row of a root's path.
    pub fn of_path(&mut self, path: &str) -> RowId {
        path.split('/').fold(0, |row, name| {
            let step = self.steps.add(Sort::Root, name);
            self.enter(row, step)
        })
    }

    /// The row that `step` leads to from `from`. A step that was already taken on the way leads
    /// back to its row, which folds lists and trees.
    #[inline]
    pub fn enter(&mut self, from: RowId, step: Step) -> RowId {
        let known = self.known.get(&(from, step)).copied();
        known.unwrap_or_else(|| self.enter_first(from, step))
    }

    #[cold]
    fn enter_first(&mut self, from: RowId, step: Step) -> RowId {
        let sort = self.steps.sort(step);
        let above = std::iter::successors(Some(from), |&row| Some(self.rows[row as usize].parent));
        let alike: Vec<_> = above
            .take_while(
                |&row| match (sort, self.steps.sort(self.rows[row as usize].step)) {
                    (Sort::Class, other) => other != Sort::Root,
                    (Sort::Plain, other) => other == Sort::Plain,
                    (Sort::Root | Sort::Field, _) => false,
                },
            )
            .collect();
        let depth = self.rows[from as usize].depth + 1;
        let row = match alike
            .iter()
            .find(|&&row| self.rows[row as usize].step == step)
        {
            Some(&earlier) => earlier,
            None if sort == Sort::Root => self.push(from, step, depth),
            None if self.known.len() >= MOST_ROWS => return from,
            None if depth > DEEPEST => from,
            None if sort == Sort::Plain && alike.len() >= MOST_PLAIN_STEPS => from,
            None => self.push(from, step, depth),
        };
        self.known.insert((from, step), row);
        row
    }

    /// Adds a block, which `label` names if it is more than a part of something.
    #[inline]
    pub fn add(&mut self, row: RowId, bytes: u64, label: Option<Step>) {
        let row = &mut self.rows[row as usize];
        row.bytes += bytes;
        row.blocks += 1;
        row.objects += u64::from(label == Some(row.step));
    }

    fn push(&mut self, parent: RowId, step: Step, depth: u8) -> RowId {
        self.rows.push(Row {
            parent,
            step,
            depth,
            bytes: 0,
            blocks: 0,
            objects: 0,
        });
        self.rows.len() as RowId - 1
    }

    /// The leaves, sorted by path. A small row's bytes go to its parent.
    pub fn into_entries(mut self) -> Vec<Holding> {
        let unreachable = self.of_path(UNREACHABLE) as usize;
        let Self {
            steps, mut rows, ..
        } = self;
        let mut totals: Vec<u64> = rows.iter().map(|row| row.bytes).collect();
        for (index, row) in rows.iter().enumerate().skip(1).rev() {
            totals[row.parent as usize] += totals[index];
        }
        for index in (1..rows.len()).rev() {
            let parent = rows[index].parent as usize;
            // A leak is worth its name however large the rest is.
            let whole = totals[if parent == unreachable { parent } else { 0 }];
            if steps.sort(rows[index].step) != Sort::Root && totals[index] < whole / LEAST_SHARE {
                let row = &mut rows[index];
                let [bytes, blocks] = [&mut row.bytes, &mut row.blocks].map(std::mem::take);
                rows[parent].bytes += bytes;
                rows[parent].blocks += blocks;
            }
        }
        // Rows of different sorts may have one name.
        let mut by_path = BTreeMap::<String, Holding>::new();
        for row in rows.iter().filter(|row| row.blocks > 0) {
            let up = std::iter::successors(Some(row), |row| Some(&rows[row.parent as usize]));
            let mut names: Vec<_> = up
                .take(row.depth.into())
                .map(|row| steps.name(row.step))
                .collect();
            names.reverse();
            let entry = by_path.entry(names.join("/") + "/").or_default();
            entry.retained += row.bytes;
            entry.blocks += row.blocks;
            entry.objects += row.objects;
        }
        let mut sorted = by_path.into_iter().peekable();
        let mut entries = Vec::new();
        while let Some((mut path, entry)) = sorted.next() {
            match sorted.peek() {
                Some((next, _)) if next.starts_with(&path) => path += OWN,
                _ => path.truncate(path.len() - 1),
            }
            entries.push(Holding { path, ..entry });
        }
        entries
    }
}
