//! The variables of each module, by symbol.

use super::{Finder, Name, Rank, Root, Variable};
use crate::graph::{Hold, Via};
use crate::scan::Shape;
use ptally_binary::symbols::Binding;
use ptally_binary::{Module as Binary, Storage};
use ptally_ledger::holders::GLOBALS;
use ptally_process::{Address, Module, Runs, WORD, pthreads};
use std::collections::BTreeMap;
use std::ops::Range;

/// Go's variables that hold no pointers. Among them are the addresses of its heap.
const POINTER_FREE_SECTIONS: [&str; 2] = [".noptrdata", ".noptrbss"];
/// The packages whose variables are the runtime's books.
const GO_RUNTIME: [&str; 2] = ["runtime.", "internal/"];
const LARGEST_LITERAL: u64 = 4096;

/// The variable at a file's `address`: its name and its addresses.
fn variable_at(binary: &Binary, address: u64) -> Option<(String, Range<u64>)> {
    let symbols = binary.symbols_at(address).into_iter();
    // Go's linker may keep the names that its compiler made up for literals.
    let variables =
        symbols.filter(|named| named.symbol.size > 0 && !named.name.contains("..stmp_"));
    let best =
        variables.min_by_key(|named| (named.symbol.binding == Binding::Local, named.name.len()))?;
    let start = best.symbol.address;
    Some((
        super::variable_name(&best.name),
        start..start.saturating_add(best.symbol.size),
    ))
}

impl Finder<'_, '_, '_> {
    pub(super) fn globals(&mut self) {
        let process = self.scanner.process;
        let libc = pthreads::libc(process).map(|libc| libc.range.start);
        for (index, module) in (0..).zip(process.modules()) {
            self.covered.extend(module.data.iter().cloned());
            if !ptally_ledger::regions::is_profilers(&module.path) {
                self.module(index, module, Some(module.range.start) == libc);
            }
        }
    }

    fn module(&mut self, index: u32, module: &Module, has_malloc: bool) {
        let binaries = self.binaries;
        let go = self.scanner.heaps.go.as_ref();
        let is_go = go.is_some_and(|go| go.module == module.range.start);
        let go_binary = is_go.then(|| binaries.get(index)).flatten();
        let sections = (go_binary.iter())
            .flat_map(|binary| POINTER_FREE_SECTIONS.map(|name| binary.file().section(name)));
        let pointer_free: Runs = (sections.flatten())
            .map(|section| {
                let start = Address(module.bias.wrapping_add(section.address));
                start..start.saturating_add(section.size)
            })
            .collect();
        let parts = module
            .data
            .iter()
            .flat_map(|data| pointer_free.gaps(data.clone()));
        let parts: Vec<_> = parts.collect();
        let literals = go_binary.map_or_else(BTreeMap::new, |_| self.literals(module, &parts));

        let root_of = |name: &str, variable: Range<u64>, through| {
            let is_runtimes = is_go && GO_RUNTIME.iter().any(|package| name.starts_with(package));
            let rank = if is_runtimes {
                Rank::Runtime
            } else {
                Rank::Variables
            };
            Root {
                variable: Some(Variable {
                    module: index,
                    storage: Storage::Static(variable.start),
                    through,
                }),
                ..Root::named(rank, &[GLOBALS, name])
            }
        };
        let place_of = |address: u64| {
            let binary = binaries.get(index)?;
            if let Some((name, range)) = variable_at(binary, address) {
                return Some((root_of(&name, range.clone(), None), range));
            }
            let (&start, &source) = literals.range(..=address).next_back()?;
            (address - start < LARGEST_LITERAL).then_some(())?;
            let is_unbroken = (start..address)
                .step_by(WORD as usize)
                .all(|at| variable_at(binary, at).is_none());
            let (name, range) = variable_at(binary, source).filter(|_| is_unbroken)?;
            let through = Some(source - range.start);
            Some((root_of(&name, range, through), start..address + WORD))
        };
        let mut last: (u32, Range<u64>) = (0, 0..0);
        for part in parts {
            self.search(part, |roots, pointer, hold: Hold| {
                if has_malloc && pointer.shape == Shape::ChunkLink {
                    return;
                }
                let address = pointer.at.0.wrapping_sub(module.bias);
                if !last.1.contains(&address) {
                    let (root, range) = place_of(address).unwrap_or_else(|| {
                        let word = Root {
                            rank: Rank::Variables,
                            name: Name::Word(index, address),
                            variable: None,
                        };
                        (word, address..address.saturating_add(WORD))
                    });
                    last = (roots.index(root), range);
                }
                let via = Via::between(address.wrapping_sub(last.1.start), pointer.hit.offset);
                roots.add(last.0, pointer.hit.block, hold, via);
            });
        }
    }

    /// Go gives `var cache = &Cache{}` a place without a name among its variables. These are the
    /// file's addresses that its variables point to, each with the word that does.
    fn literals(&mut self, module: &Module, parts: &[Range<Address>]) -> BTreeMap<u64, u64> {
        let mut literals = BTreeMap::new();
        let in_file = |address: Address| address.0.wrapping_sub(module.bias);
        let data = module.data.first().zip(module.data.last());
        let data = data.map_or_else(Range::default, |(first, last)| first.start..last.end);
        for part in parts {
            // Those that the linker filled in may never have been touched.
            let words = self
                .scanner
                .process
                .addresses(part.start.align_up(WORD)..part.end);
            for (at, word) in (part.start.align_up(WORD).0..)
                .step_by(WORD as usize)
                .zip(words.unwrap_or_default())
            {
                if data.contains(&word) {
                    literals
                        .entry(in_file(word))
                        .or_insert(in_file(Address(at)));
                }
            }
        }
        literals
    }
}
