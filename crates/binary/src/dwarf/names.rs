//! A function's names, which DWARF spreads over its code, its definition and its declaration.

use super::Dwarf;
use super::unit::Unit;
use super::value::Value;
use crate::Function;
use std::sync::Arc;

/// Real chains have three links; a corrupt one may be a loop.
const MAX_LINKS: usize = 16;
const MAX_SCOPES: usize = 64;

/// An entry, by its offset in its unit.
#[derive(Clone)]
pub(super) struct Entry {
    pub unit: Arc<Unit>,
    pub offset: u64,
}

impl Dwarf {
    /// Reads the names of the function at `entry`.
    pub(super) fn function(&self, entry: Entry) -> Function {
        let mut function = Function::default();
        let mut file = None;
        let language = entry.unit.root.language;
        let declaration = self.follow(entry, |unit, name, value| match name {
            gimli::DW_AT_name if function.name.is_none() => function.name = unit.string(value),
            gimli::DW_AT_linkage_name | gimli::DW_AT_MIPS_linkage_name
                if function.linkage_name.is_none() =>
            {
                function.linkage_name = unit.string(value);
            }
            gimli::DW_AT_decl_line if function.line == 0 => {
                function.line = value.number().unwrap_or(0) as u32
            }
            gimli::DW_AT_decl_file if file.is_none() => {
                file = value.number().map(|file| (unit.clone(), file))
            }
            _ => {}
        });
        function.file = file.and_then(|(unit, file)| unit.path(file as u32));
        function.is_mangled = language.is_some_and(has_scopes);
        // Compilers give no linkage name to what other files cannot call.
        if function.linkage_name.is_none() && function.is_mangled {
            function.scope = self.scope(declaration);
        }
        function
    }

    /// Visits the attributes of `entry` and of those it completes, and returns the last.
    pub(super) fn follow(
        &self,
        mut entry: Entry,
        mut visit: impl FnMut(&Arc<Unit>, gimli::DwAt, Value),
    ) -> Entry {
        for _ in 0..MAX_LINKS {
            let mut next = None;
            entry
                .unit
                .attributes(entry.offset, |name, value| match name {
                    gimli::DW_AT_abstract_origin | gimli::DW_AT_specification => {
                        next = self.entry(&entry.unit, value)
                    }
                    _ => visit(&entry.unit, name, value),
                });
            let Some(next) = next else { break };
            entry = next;
        }
        entry
    }

    /// The scopes around a declaration, as in `outer::Inner::`.
    pub(super) fn scope(&self, mut entry: Entry) -> String {
        let mut scope = String::new();
        for _ in 0..MAX_SCOPES {
            let Some(offset) = entry.unit.functions().scopes_around(entry.offset).next() else {
                break;
            };
            let tag = entry
                .unit
                .entries(offset)
                .next_entry()
                .flatten()
                .map(|entry| entry.tag);
            let mut own_name = None;
            entry = self.follow(Entry { offset, ..entry }, |unit, name, value| {
                if name == gimli::DW_AT_name && own_name.is_none() {
                    own_name = unit.string(value);
                }
            });
            let unnamed = match tag {
                Some(gimli::DW_TAG_namespace) => "(anonymous namespace)",
                _ => "{unnamed type}",
            };
            scope = [own_name.as_deref().unwrap_or(unnamed), "::", &scope].concat();
        }
        scope
    }

    pub(super) fn entry(&self, from: &Arc<Unit>, reference: Value) -> Option<Entry> {
        let shared = self.units.sections.shared.as_deref();
        let (units, offset) = match reference {
            Value::UnitReference(offset) => {
                return Some(Entry {
                    unit: from.clone(),
                    offset,
                });
            }
            Value::FileReference(offset) => {
                let mut files = [Some(&self.units), shared].into_iter().flatten();
                (
                    files.find(|units| Arc::ptr_eq(&units.sections, &from.sections))?,
                    offset,
                )
            }
            Value::SharedReference(offset) => (shared?, offset),
            _ => return None,
        };
        let unit = units.holding(offset)?;
        Some(Entry {
            offset: offset - unit.offset,
            unit,
        })
    }
}

fn has_scopes(language: gimli::DwLang) -> bool {
    matches!(
        language,
        gimli::DW_LANG_C_plus_plus
            | gimli::DW_LANG_C_plus_plus_03
            | gimli::DW_LANG_C_plus_plus_11
            | gimli::DW_LANG_C_plus_plus_14
            | gimli::DW_LANG_C_plus_plus_17
            | gimli::DW_LANG_C_plus_plus_20
            | gimli::DW_LANG_ObjC_plus_plus
            | gimli::DW_LANG_Rust
    )
}
