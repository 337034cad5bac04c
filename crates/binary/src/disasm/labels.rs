//! The names that a listing gives to addresses.

use crate::Module;
use crate::file::{Format, ObjectFile, Version};
use crate::symbols::{Binding, Home, Symbol, SymbolKind, SymbolTable, Table};
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::OnceLock;

/// A name for an address.
#[derive(Clone, Debug)]
pub struct Label {
    /// As stored, with the version of a dynamic symbol.
    pub name: String,
    /// Where it points.
    pub address: u64,
    /// Its size in bytes, or 0 if none is stated.
    pub size: u64,
    /// Whether it names data, even if that lies among code.
    pub is_data: bool,
    /// The section that it belongs to, if any.
    pub section: Option<u32>,
    rank: (bool, bool, u8),
}

/// A module's symbols and stubs, by address. Of several at one address, GNU's choice is first.
pub struct Labels<'a> {
    file: &'a ObjectFile,
    labels: Vec<Label>,
    /// Where Arm's mapping symbols switch to data (true) or back to code.
    data_marks: Vec<(u64, bool)>,
    slots: OnceLock<Slots>,
}

/// The addresses that the loader fills in, each with the number of its symbol.
struct Slots {
    symbols: Vec<(u64, u32)>,
    table: Option<SymbolTable>,
    versions: Vec<Option<Version>>,
}

impl Label {
    fn function(name: String, code: Range<u64>, file: &ObjectFile) -> Self {
        let section = file
            .sections
            .iter()
            .position(|section| section.code && section.holds(code.start));
        let (address, size) = (code.start, code.end.saturating_sub(code.start));
        Self {
            name,
            address,
            size,
            is_data: false,
            section: section.map(|number| number as u32),
            rank: (false, true, 0),
        }
    }

    fn of_symbol(name: String, symbol: &Symbol, section: Option<u32>) -> Self {
        let is_data = symbol.kind == SymbolKind::Data;
        let binding = match symbol.binding {
            Binding::Global => 0,
            Binding::Weak | Binding::Unique => 1,
            Binding::Local => 2,
        };
        let rank = (symbol.kind != SymbolKind::Function, !is_data, binding);
        Self {
            name,
            address: symbol.address,
            size: symbol.size,
            is_data,
            section,
            rank,
        }
    }
}

impl<'a> Labels<'a> {
    /// Reads every name that `module` and its debug file have.
    pub fn new(module: &'a Module) -> Self {
        let file = module.file();
        let mut this = Self {
            file,
            labels: Vec::new(),
            data_marks: Vec::new(),
            slots: OnceLock::new(),
        };
        for (holder, table) in module.symbol_tables() {
            this.add_symbols(holder, table);
        }
        for stub in file.sections.iter().flat_map(|section| file.stubs(section)) {
            this.labels.push(Label::function(
                stub.name,
                stub.address..stub.address.saturating_add(stub.size),
                file,
            ));
        }
        if let Some(table) = module.go_table().filter(|_| !file.has_symbols(Table::Full)) {
            this.labels.extend(
                table
                    .functions()
                    .map(|(name, code)| Label::function(name, code, file)),
            );
        }
        let key = |label: &Label| {
            (
                label.address,
                label.rank,
                Reverse(label.size),
                label.name.starts_with('.'),
            )
        };
        this.labels.sort_unstable_by(|a, b| {
            key(a)
                .cmp(&key(b))
                .then_with(|| a.name.split('@').cmp(b.name.split('@')))
        });
        this.data_marks.sort_unstable();
        this
    }

    fn add_symbols(&mut self, holder: &ObjectFile, which: Table) {
        let Ok(table) = holder.symbols(which) else {
            return;
        };
        let versions = if which == Table::Dynamic {
            holder.versions()
        } else {
            Vec::new()
        };
        for (index, symbol) in table.symbols.iter().enumerate() {
            let section = match (symbol.kind, symbol.home) {
                (SymbolKind::File | SymbolKind::ThreadLocal, _) => continue,
                (_, Home::Undefined | Home::Common | Home::Absolute) => continue,
                (_, home) => holder.home_section(home),
            };
            let mut name = table.name(symbol);
            if symbol.kind == SymbolKind::Section {
                // Other sections start with a symbol of their own.
                let unnamed =
                    section.filter(|section| [".plt", ".got"].contains(&section.name.as_str()));
                name = unnamed
                    .map(|section| section.name.clone())
                    .unwrap_or_default();
            }
            // A debug file may number its sections otherwise.
            let same = |section: &crate::file::Section| {
                self.file
                    .sections
                    .iter()
                    .position(|own| own.address == section.address && own.name == section.name)
            };
            let section = match symbol.home {
                Home::Section(number) if std::ptr::eq(holder, self.file) => Some(number),
                _ => section.and_then(same).map(|number| number as u32),
            };
            if table.is_mapping_symbol(symbol, holder) {
                self.data_marks
                    .push((symbol.address, name.starts_with("$d")));
            } else if !name.is_empty() {
                name.extend(
                    versions
                        .get(index)
                        .and_then(Option::as_ref)
                        .map(Version::suffix),
                );
                self.labels.push(Label::of_symbol(name, symbol, section));
            }
        }
    }

    /// Whether the module names nothing at all.
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }

    /// The labels at the addresses in `range`, in order.
    pub fn within(&self, range: Range<u64>) -> &[Label] {
        let from = &self.labels[self
            .labels
            .partition_point(|label| label.address < range.start)..];
        &from[..from.partition_point(|label| label.address < range.end)]
    }

    /// The nearest label at or before `address`. Of several there, one of `section` is preferred.
    pub fn before(&self, address: u64, section: u32) -> Option<&Label> {
        let earlier = &self.labels[..self
            .labels
            .partition_point(|label| label.address <= address)];
        let last = earlier.last()?.address;
        let count = earlier
            .iter()
            .rev()
            .take_while(|label| label.address == last)
            .count();
        let aliases = &earlier[earlier.len() - count..];
        aliases
            .iter()
            .find(|label| label.section == Some(section))
            .or(aliases.first())
    }

    /// The innermost label whose stated size covers `address`.
    pub fn holding(&self, address: u64) -> Option<&Label> {
        let nearest = self
            .within(0..address.saturating_add(1))
            .iter()
            .rfind(|label| label.size > 0)?
            .address;
        self.within(nearest..nearest.saturating_add(1))
            .iter()
            .find(|label| address - nearest < label.size)
    }

    /// Whether Arm's mapping symbols say that `address` holds data.
    pub fn is_marked_as_data(&self, address: u64, section: &Range<u64>) -> bool {
        let before = &self.data_marks[..self.data_marks.partition_point(|&(at, _)| at <= address)];
        before
            .last()
            .is_some_and(|&(at, is_data)| is_data && section.contains(&at))
    }

    /// The symbol whose address the loader stores at `address`.
    pub fn slot(&self, address: u64) -> Option<String> {
        let holds = |section: &crate::file::Section| section.writable && section.holds(address);
        if self.file.format != Format::Elf || !self.file.sections.iter().any(holds) {
            return None;
        }
        let slots = self.slots.get_or_init(|| {
            let relocations = self.file.relocations(|table| table.allocated).into_iter();
            let mut symbols: Vec<_> = relocations
                .filter(|slot| slot.symbol != 0)
                .map(|slot| (slot.place, slot.symbol))
                .collect();
            symbols.sort_unstable();
            Slots {
                symbols,
                table: self.file.symbols(Table::Dynamic).ok(),
                versions: self.file.versions(),
            }
        });
        let index = slots.symbols[slots
            .symbols
            .binary_search_by_key(&address, |slot| slot.0)
            .ok()?]
        .1 as usize;
        let table = slots.table.as_ref()?;
        let symbol = table.symbols.get(index)?;
        let version = slots
            .versions
            .get(index)
            .and_then(Option::as_ref)
            .map(|version| {
                Version {
                    default: version.default && symbol.home != Home::Undefined,
                    ..version.clone()
                }
                .suffix()
            });
        Some(table.name(symbol) + &version.unwrap_or_default())
    }
}
