//! Symbol tables, and finding the symbols at an address.

use crate::file::{Architecture, Contents, Format, ObjectFile, Section};
use std::ops::Range;

/// Which of a file's symbol tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// The linker's, which `strip` removes.
    Full,
    /// The loader's: imports and exports.
    Dynamic,
}

/// What a symbol names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    /// A function.
    Function,
    /// A function that chooses another at load time.
    Indirect,
    /// A variable or constant.
    Data,
    /// A variable of each thread. Its address is an offset.
    ThreadLocal,
    /// A section.
    Section,
    /// The source file of the local symbols that follow.
    File,
    /// A place of no stated kind.
    Label,
}

/// Who can see a symbol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// Other files.
    Global,
    /// Other files, with one definition for the whole process.
    Unique,
    /// Other files, which may override it.
    Weak,
    /// Its own source file.
    Local,
}

/// Where a symbol is defined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// In another file.
    Undefined,
    /// Nowhere: its address is a plain number.
    Absolute,
    /// Wherever the linker will put it.
    Common,
    /// In the section of this number.
    Section(u32),
}

/// An entry of a symbol table, which also holds its name.
#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    /// Its virtual address.
    pub address: u64,
    /// Its size in bytes, or 0 if none is stated.
    pub size: u64,
    /// Where it is defined.
    pub home: Home,
    /// What it names.
    pub kind: SymbolKind,
    /// Who can see it.
    pub binding: Binding,
    /// ELF's `st_other`.
    pub visibility: u8,
    pub(crate) name: u32,
}

/// A table's symbols. Their names are read on demand.
pub struct SymbolTable {
    /// The symbols, in the file's order.
    pub symbols: Vec<Symbol>,
    names: Contents,
}

impl SymbolTable {
    pub(crate) fn new(symbols: Vec<Symbol>, names: Contents) -> Self {
        Self { symbols, names }
    }

    /// The name of one of this table's symbols, empty if it has none.
    pub fn name(&self, symbol: &Symbol) -> String {
        self.names.string(symbol.name.into()).unwrap_or_default()
    }

    /// The symbols of this name, in any version.
    pub(crate) fn named(&self, name: &str) -> Vec<Symbol> {
        let found = self.names.parse_all(|names| {
            let is_it = |symbol: &&Symbol| {
                let rest = names.get(symbol.name as usize..).unwrap_or_default();
                matches!(rest.strip_prefix(name.as_bytes()), Some([0 | b'@', ..]))
            };
            Some(self.symbols.iter().filter(is_it).copied().collect())
        });
        found.unwrap_or_default()
    }

    /// The symbols that `is_wanted` by their entry and their name, if that has at most `longest` bytes.
    pub(crate) fn select(
        &self,
        longest: usize,
        is_wanted: impl Fn(&Symbol, &str) -> bool,
    ) -> Vec<(String, u64)> {
        let found = self.names.parse_all(|names| {
            let named = self.symbols.iter().filter_map(|symbol| {
                let rest = names.get(symbol.name as usize..)?;
                let name =
                    std::ffi::CStr::from_bytes_until_nul(&rest[..rest.len().min(longest + 1)]);
                let name = name.ok()?.to_str().ok()?;
                is_wanted(symbol, name).then(|| (name.to_owned(), symbol.address))
            });
            Some(named.collect())
        });
        found.unwrap_or_default()
    }

    /// Whether this is one of Arm's `$x` and `$d`, which only tell code from data.
    pub fn is_mapping_symbol(&self, symbol: &Symbol, file: &ObjectFile) -> bool {
        matches!(
            file.architecture,
            Architecture::Aarch64 | Architecture::Other
        ) && symbol.kind == SymbolKind::Label
            && self.name(symbol).starts_with('$')
    }
}

/// A symbol that covers an address.
#[derive(Clone, Debug)]
pub struct NamedSymbol {
    /// Its name as stored.
    pub name: String,
    /// Its entry in the table.
    pub symbol: Symbol,
    /// Its number in the table.
    pub(crate) index: u32,
}

/// A table, sorted for look-up by address.
pub(crate) struct SymbolIndex {
    table: SymbolTable,
    /// The address and the number of each symbol that has a place, by address.
    placed: Vec<(u64, u32)>,
    /// For each [`GROUP`] of those, the highest end up to there, where a backward search stops.
    reaches: Vec<u64>,
    /// The addresses of each section, if a symbol without a size reaches to the next.
    sections: Option<Vec<Range<u64>>>,
    /// The numbers of the symbols that name source files.
    files: Vec<u32>,
    /// What the format puts before every name.
    prefix: &'static str,
}

const GROUP: usize = 8;

impl SymbolIndex {
    /// In a `complete` table, a symbol without a size reaches to the next.
    pub fn new(file: &ObjectFile, which: Table, complete: bool) -> Option<Self> {
        let table = file.symbols(which).ok()?;
        let mut placed = Vec::with_capacity(table.symbols.len());
        let mut files = Vec::new();
        for (index, symbol) in (0u32..).zip(&table.symbols) {
            match (symbol.kind, symbol.home) {
                (SymbolKind::File, _) => files.push(index),
                (SymbolKind::Section | SymbolKind::ThreadLocal, _) => {}
                (_, Home::Section(_)) if !table.is_mapping_symbol(symbol, file) => {
                    placed.push((symbol.address, index));
                }
                _ => {}
            }
        }
        if placed.is_empty() {
            return None;
        }
        placed.sort_unstable_by_key(|&(address, _)| address);
        let end = |&(address, index): &(u64, u32)| {
            address.saturating_add(table.symbols[index as usize].size)
        };
        let reaches = placed.chunks(GROUP).scan(0, |reach, group| {
            *reach = group.iter().map(end).fold(*reach, u64::max);
            Some(*reach)
        });
        let addresses = |section: &Section| match section.allocated {
            true => section.address..section.address.saturating_add(section.size),
            false => 0..0,
        };
        Some(Self {
            reaches: reaches.collect(),
            sections: complete.then(|| file.sections.iter().map(addresses).collect()),
            table,
            placed,
            files,
            prefix: if file.format == Format::MachO {
                "_"
            } else {
                ""
            },
        })
    }

    /// The names of the innermost function or variable at `address`, in the table's order.
    /// A label without a size counts only outside of every symbol that has one.
    pub fn aliases(&self, address: u64) -> Vec<NamedSymbol> {
        let before = &self.placed[..self.placed.partition_point(|it| it.0 <= address)];
        let symbol = |&(_, index): &(u64, u32)| &self.table.symbols[index as usize];
        let covers = |entry: &(u64, u32)| address - entry.0 < symbol(entry).size;
        let mut reaching = (0..before.len())
            .rev()
            .take_while(|at| self.reaches[at / GROUP] > address);
        let sized = reaching.find(|&at| covers(&before[at]));
        let up_to = sized.map_or(before, |last| &before[..=last]);
        let aliases = (up_to.chunk_by(|a, b| a.0 == b.0).next_back()).unwrap_or_default();
        let are_labels = aliases.iter().all(|entry| symbol(entry).size == 0);
        let holds = |entry: &&(u64, u32)| match are_labels {
            true => self.label_reaches(symbol(entry), address),
            false => covers(entry),
        };
        let named = aliases.iter().filter(holds).map(|entry| NamedSymbol {
            name: self.name(symbol(entry)),
            symbol: *symbol(entry),
            index: entry.1,
        });
        let mut named: Vec<_> = named.filter(|named| !named.name.is_empty()).collect();
        named.sort_unstable_by_key(|named| named.index);
        named
    }

    /// Whether `label`, which is the last symbol up to `address`, stands for it.
    fn label_reaches(&self, label: &Symbol, address: u64) -> bool {
        match (&self.sections, label.home) {
            (Some(sections), Home::Section(number)) => (sections.get(number as usize))
                .is_some_and(|it| it.contains(&label.address) && it.contains(&address)),
            _ => address == label.address,
        }
    }

    fn name(&self, symbol: &Symbol) -> String {
        let mut name = self.table.name(symbol);
        if name.starts_with(self.prefix) {
            name.drain(..self.prefix.len());
        }
        name
    }

    /// The source file that a local symbol came from.
    pub fn source_file(&self, named: &NamedSymbol) -> Option<String> {
        let before = &self.files[..self.files.partition_point(|&file| file < named.index)];
        let name = self
            .table
            .name(&self.table.symbols[*before.last()? as usize]);
        (named.symbol.binding == Binding::Local && !name.is_empty()).then_some(name)
    }
}
