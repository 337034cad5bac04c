//! The names that a path below a root is made of.

use ptally_base::units::size;
use ptally_ledger::path;
use rustc_hash::FxHashMap;

/// A template's name can fill a page.
const LONGEST_NAME: usize = 160;
/// Larger blocks are named by a range of sizes, since few have the very same.
const LARGEST_EXACT: u64 = 1024;

/// A name, by its number in [`Steps`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Step(pub u32);

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sort {
    /// A part of a root's path.
    Root,
    /// A field or an attribute.
    Field,
    /// A type of the program's. It is the same thing wherever it appears.
    Class,
    /// A size or a built-in type. What it is depends on the field that holds it.
    Plain,
}

#[derive(Default)]
pub(crate) struct Steps {
    names: Vec<(Sort, String)>,
    known: FxHashMap<(Sort, String), Step>,
    of_sizes: Vec<Option<Step>>,
}

impl Steps {
    pub fn add(&mut self, sort: Sort, name: &str) -> Step {
        let name = match name.char_indices().nth(LONGEST_NAME) {
            Some((end, _)) if sort != Sort::Root => path::escape(&name[..end]) + "…",
            _ => path::escape(name),
        };
        *self.known.entry((sort, name)).or_insert_with_key(|key| {
            self.names.push(key.clone());
            Step(self.names.len() as u32 - 1)
        })
    }

    /// The name of a block of which only the size is known.
    #[inline]
    pub fn of_size(&mut self, bytes: u64) -> Step {
        let slot = match bytes {
            ..=LARGEST_EXACT => bytes as usize,
            _ => LARGEST_EXACT as usize + bytes.ilog2() as usize,
        };
        if let Some(&Some(known)) = self.of_sizes.get(slot) {
            return known;
        }
        let name = match bytes {
            ..=LARGEST_EXACT => format!("{bytes} B"),
            _ => {
                let least = 1 << bytes.ilog2();
                let [least, most] = [least, 2 * least].map(|bound| size(bound).replace(".0 ", " "));
                format!("{least} to {most}")
            }
        };
        let step = self.add(Sort::Plain, &name);
        self.of_sizes
            .resize(self.of_sizes.len().max(slot + 1), None);
        self.of_sizes[slot] = Some(step);
        step
    }

    pub fn sort(&self, step: Step) -> Sort {
        self.names[step.0 as usize].0
    }

    pub fn name(&self, step: Step) -> &str {
        &self.names[step.0 as usize].1
    }
}
