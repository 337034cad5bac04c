//! What each block is known to be.

use crate::fields::{Fields, Kind};
use crate::steps::{Step, Steps};
use ptally_ledger::class_name;
use ptally_process::{Address, Process};
use rustc_hash::FxHashMap;

/// Bounds the memory spent on remembering what is no vtable.
const MOST_FIRST_WORDS: usize = 1 << 18;

/// What a block is called in a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Label {
    /// Only its size is known.
    Size,
    /// It is counted with what holds it, as a container's node or an instance's dictionary is.
    Part,
    Named(Step),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Class {
    pub label: Label,
    pub kind: Kind,
}

impl Class {
    pub const UNKNOWN: Self = Self {
        label: Label::Size,
        kind: Kind::UNKNOWN,
    };
}

pub(crate) struct Classes {
    /// By block, an index into `all`.
    of_blocks: Vec<u32>,
    all: Vec<Class>,
    known: FxHashMap<Class, u32>,
    /// The class that was last set. Most blocks have that of the one before.
    last: u32,
    of_first_words: FxHashMap<Address, Class>,
}

impl Classes {
    pub fn new(blocks: u32) -> Self {
        Self {
            of_blocks: vec![0; blocks as usize],
            all: vec![Class::UNKNOWN],
            known: FxHashMap::default(),
            last: 0,
            of_first_words: FxHashMap::default(),
        }
    }

    pub fn blocks(&self) -> u32 {
        self.of_blocks.len() as u32
    }

    #[inline]
    pub fn of(&self, block: u32) -> Class {
        self.all[self.of_blocks[block as usize] as usize]
    }

    #[inline]
    pub fn set(&mut self, block: u32, class: Class) {
        if class == Class::UNKNOWN {
            return;
        }
        if self.all[self.last as usize] != class {
            self.last = *self.known.entry(class).or_insert_with(|| {
                self.all.push(class);
                self.all.len() as u32 - 1
            });
        }
        self.of_blocks[block as usize] = self.last;
    }

    /// The class of a block that begins with `word`, which may point to a C++ vtable.
    pub fn by_first_word(
        &mut self,
        process: &Process,
        word: Address,
        fields: &mut Fields,
        steps: &mut Steps,
    ) -> Class {
        if let Some(&known) = self.of_first_words.get(&word) {
            return known;
        } else if self.of_first_words.len() >= MOST_FIRST_WORDS {
            return Class::UNKNOWN;
        }
        let class = class_name(process, word)
            .map_or(Class::UNKNOWN, |name| fields.of_class(&name, word, steps));
        self.of_first_words.insert(word, class);
        class
    }
}
