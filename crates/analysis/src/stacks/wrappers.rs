//! Finds the functions that only pass on their callers' requests for memory.
//!
//! No list could hold every program's. A wrapper is known by the words of its name, by serving
//! many callers with many sizes, or by some of each.

use super::line::{Line, Role};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// The ends of the words that only an allocator has in its name.
const ALLOCATOR_WORDS: [&str; 8] = [
    "malloc", "calloc", "realloc", "palloc", "zalloc", "memalign", "strdup", "strndup",
];
/// Without a telling name, a wrapper has this many callers, whose blocks have this many sizes that
/// differ by a power of two. A constructor has many callers too, but one size.
const MANY_CALLERS: usize = 6;
const MANY_SIZES: u32 = 4;

/// How much a name is like an allocator's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Likeness {
    None,
    /// Such as `pool_alloc` or `Arena::Allocate`.
    Some,
    /// Such as `xmalloc` or `palloc0`.
    Certain,
}

impl Likeness {
    pub fn of(name: &str) -> Self {
        // Few names have a part of any of the words.
        const PARTS: [&str; 4] = ["alloc", "memalign", "dup", "operator new"];
        let lower = name.to_ascii_lowercase();
        if !PARTS.iter().any(|part| lower.contains(part)) {
            return Self::None;
        }
        let words = words(name.rsplit("::").next().unwrap_or(name));
        let is_allocators = |word: &String| ALLOCATOR_WORDS.iter().any(|end| word.ends_with(end));
        let allocates = |word: &String| word.ends_with("alloc") || word == "allocate";
        match &words[..] {
            [only] if is_allocators(only) => Self::Certain,
            _ if name.contains("operator new") => Self::Certain,
            _ if words.iter().any(is_allocators) => Self::Some,
            // `alloc_node` makes one kind of thing, and `node_alloc` may.
            [_, rest @ ..] if rest.iter().any(allocates) => Self::Some,
            [only] if allocates(only) => Self::Some,
            _ => Self::None,
        }
    }
}

/// The words of a name in snake or camel case, in lower case and without digits.
fn words(name: &str) -> Vec<String> {
    let (mut words, mut last) = (Vec::<String>::new(), '_');
    for c in name.chars() {
        let starts = !last.is_alphabetic() || (last.is_lowercase() && c.is_uppercase());
        match words.last_mut() {
            _ if !c.is_alphabetic() => {}
            Some(word) if !starts => word.push(c.to_ascii_lowercase()),
            _ => words.push(c.to_ascii_lowercase().to_string()),
        }
        last = c;
    }
    words
}

/// How a function near the leaves is used.
#[derive(Default)]
struct Use {
    /// The first few.
    callers: Vec<String>,
    /// A bit for each power of two.
    sizes: u64,
}

/// What one recording shows of the functions that allocate, by name.
#[derive(Default)]
pub(super) struct Wrappers(FxHashMap<String, Use>);

/// Whether `line` may lie between a wrapper and the allocator.
fn may_be_inside(line: &Line) -> bool {
    line.language.is_none()
        && (line.likeness != Likeness::None || line.role == Role::Standard || !line.is_named)
}

impl Wrappers {
    /// How many lines from the leaf [`Self::learn`] needs.
    pub const DEPTH: usize = 12;

    /// Whether it needs no more than these.
    pub fn are_enough(lines: &[Rc<Line>]) -> bool {
        (lines.iter().rev().skip(1)).any(|line| !may_be_inside(line))
    }

    /// Takes note of a stack, leaf first, whose blocks have `size` bytes on average.
    pub fn learn(&mut self, lines: &[Rc<Line>], size: u64) {
        for pair in lines.windows(2) {
            let known = self.0.entry(pair[0].name.clone()).or_default();
            known.sizes |= 1 << size.max(1).ilog2();
            if known.callers.len() < MANY_CALLERS && !known.callers.contains(&pair[1].name) {
                known.callers.push(pair[1].name.clone());
            }
            if !may_be_inside(&pair[0]) {
                break;
            }
        }
    }

    /// How many of `lines`, from the leaf, are wrappers by their names or lie inside those.
    pub fn count_named(&self, lines: &[Rc<Line>]) -> usize {
        let callers = |line: &Line| self.0.get(&line.name).map_or(0, |its| its.callers.len());
        let is_wrapper = |line: &Rc<Line>| match line.likeness {
            Likeness::None => false,
            // The user's own `load_alloc` with one caller is the line that they look for.
            Likeness::Some => line.role != Role::Client || callers(line) > 1,
            Likeness::Certain => true,
        };
        let inside = lines.iter().take_while(|line| may_be_inside(line)).count();
        let outermost = lines[..inside].iter().rposition(is_wrapper);
        outermost.map_or(0, |at| at + 1)
    }

    /// Whether `line` is used as a wrapper is, whatever its name.
    pub fn serves_many(&self, line: &Line) -> bool {
        let is_busy =
            |its: &Use| its.callers.len() >= MANY_CALLERS && its.sizes.count_ones() >= MANY_SIZES;
        line.language.is_none() && self.0.get(&line.name).is_some_and(is_busy)
    }
}

#[cfg(test)]
mod tests {
    use super::Likeness;

    #[test]
    fn each_word_of_an_allocator_is_known() {
        for word in super::ALLOCATOR_WORDS {
            assert_eq!(Likeness::of(&word.to_uppercase()), Likeness::Certain);
        }
    }

    #[test]
    fn a_name_tells_by_its_words() {
        for (likeness, names) in [
            (
                Likeness::Certain,
                "xmalloc zcalloc palloc0 xstrdup os::malloc",
            ),
            (
                Likeness::Some,
                "PyMem_RawMalloc ngx_palloc g_malloc0 sqlite3DbMallocRawNN AllocSetAlloc \
                 ztrymalloc_usable Arena::Allocate MemoryContextAllocZero",
            ),
            (
                Likeness::None,
                "alloc_node allocate_tiles deallocate_all location Allocator::run small_blocks",
            ),
        ] {
            for name in names.split(' ') {
                assert_eq!(Likeness::of(name), likeness, "{name}");
            }
        }
    }
}
