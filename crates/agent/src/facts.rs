//! What one recording has learned of the files and environments of its programs.
//!
//! A build starts the same few programs thousands of times. Whatever the first of them or the
//! recorder has found out is kept in the shared memory, so that the others neither do that work
//! again nor wake the recorder. A fact may be pushed out by another, and is then learned anew.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use ptally_wire::Header;

/// Something that is known of a module.
#[derive(Clone, Copy)]
pub enum Fact {
    /// Its code has been searched for a way to install a seccomp filter unseen.
    IsSearched = 1,
    /// That search has found one.
    InstallsFilter = 2,
    /// The recorder has its file, and finds it by its build id alone.
    IsOpen = 4,
    /// It has no built-in allocator to patch.
    HasNoAllocator = 8,
}

/// The bits of an entry that hold its facts. The others are a hash of the build id.
const FACTS: u64 = 15;
/// So many of the entries are for environments.
const ENVIRONMENTS: usize = 64;

fn hash(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    (words.chain(rest.iter().map(|&byte| byte.into()))).fold(bytes.len() as u64, |hash, word| {
        let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ product >> 32
    })
}

/// The entry that a module has or would get, and what marks it as that module's.
fn entry<'a>(header: &'a Header, build_id: &[u8]) -> (&'a AtomicU64, u64) {
    let (table, key) = (&header.facts[ENVIRONMENTS..], hash(build_id) & !FACTS);
    let place = |step: usize| &table[((key >> 32) as usize + step) % table.len()];
    let fits = |place: &&AtomicU64| [0, key].contains(&(place.load(Relaxed) & !FACTS));
    ((0..4).map(place).find(fits).unwrap_or(place(0)), key)
}

/// What is known of one module.
#[derive(Clone, Copy, Default)]
pub struct Facts(u64);

impl Facts {
    /// Those of the module with `build_id`. Nothing is ever known of one that has none.
    pub fn of(header: &Header, build_id: Option<&[u8]>) -> Self {
        build_id.map_or(Self(0), |build_id| {
            let (entry, key) = entry(header, build_id);
            let found = entry.load(Relaxed) ^ key;
            Self(if found <= FACTS { found } else { 0 })
        })
    }

    /// Whether `fact` is among them.
    pub fn has(self, fact: Fact) -> bool {
        self.0 & fact as u64 != 0
    }
}

/// Adds `facts`, all at once, to what is known of the module with `build_id`.
pub fn learn(header: &Header, build_id: Option<&[u8]>, facts: &[Fact]) {
    if let Some(build_id) = build_id.filter(|id| !id.is_empty()) {
        let (entry, key) = entry(header, build_id);
        let new = facts.iter().fold(key, |all, &fact| all | fact as u64);
        let _ = entry.fetch_update(Relaxed, Relaxed, |old| {
            Some(if old & !FACTS == key { old | new } else { new })
        });
    }
}

/// The entry for an environment, and its hash. The agent rewrites `LD_PRELOAD` as it hides.
fn environment_entry<'a>(
    header: &Header,
    variables: impl Iterator<Item = &'a [u8]>,
) -> (&AtomicU64, u64) {
    let others = variables.filter(|variable| !variable.starts_with(b"LD_PRELOAD="));
    let key = others.map(hash).fold(0, u64::wrapping_add);
    (&header.facts[(key >> 32) as usize % ENVIRONMENTS], key)
}

/// Notes that the recorder knows the secrets among `variables`.
pub fn learn_environment<'a>(header: &Header, variables: impl Iterator<Item = &'a [u8]>) {
    let (entry, key) = environment_entry(header, variables);
    entry.store(key, Relaxed);
}

/// Whether it does, and so need not read them while their process lives.
pub fn knows_environment<'a>(header: &Header, variables: impl Iterator<Item = &'a [u8]>) -> bool {
    let (entry, key) = environment_entry(header, variables);
    entry.load(Relaxed) == key
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header() -> Box<Header> {
        // SAFETY: a header is all atomics.
        unsafe { Box::new_zeroed().assume_init() }
    }

    #[test]
    fn facts_add_up_and_a_full_table_forgets_but_never_confuses() {
        let (header, id) = (header(), |number: u32| number.to_le_bytes());
        let has = |number, fact| Facts::of(&header, Some(&id(number))).has(fact);
        for number in 0..5000 {
            assert!(!has(number, Fact::IsOpen));
            learn(&header, Some(&id(number)), &[Fact::IsOpen]);
            if number % 2 == 1 {
                learn(&header, Some(&id(number)), &[Fact::HasNoAllocator]);
            }
            assert!(has(number, Fact::IsOpen));
            assert_eq!(has(number, Fact::HasNoAllocator), number % 2 == 1);
        }
        assert!(!(0..2500).any(|half| has(2 * half, Fact::HasNoAllocator)));
    }

    #[test]
    fn an_environment_is_known_by_every_value_but_the_preload() {
        let (header, split) = (header(), |text: &'static str| {
            text.split(' ').map(str::as_bytes)
        });
        learn_environment(&header, split("A=1 TOKEN=first LD_PRELOAD=a "));
        assert!(knows_environment(&header, split("TOKEN=first A=1")));
        assert!(!knows_environment(&header, split("A=1 TOKEN=other")));
        assert!(!knows_environment(&header, split("A=1")));
    }
}
