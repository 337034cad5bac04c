//! A binary together with its debug information.

use crate::Error;
use crate::debug_files::{DebugFile, DebugSearch, embedded_symbols};
use crate::dwarf::Dwarf;
use crate::file::{Container, Format, ObjectFile, Segment, Source, Stub};
use crate::go::{GoTable, GoUnwind};
use crate::symbols::{Home, NamedSymbol, Symbol, SymbolIndex, SymbolKind, Table};
use crate::warnings::Warnings;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// A place in the source. A number that is not known is 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The file's path on the machine that compiled it.
    pub file: Option<Arc<str>>,
    /// Counted from 1.
    pub line: u32,
    /// Counted from 1.
    pub column: u32,
    /// Tells apart the blocks of code on one line.
    pub discriminator: u32,
}

/// A function as debug information describes it.
#[derive(Debug, Default)]
pub struct Function {
    /// Its name in the source.
    pub name: Option<String>,
    /// Its name for the linker, where that differs.
    pub linkage_name: Option<String>,
    /// What qualifies `name` when there is no linkage name, as in `outer::Inner::`.
    pub scope: String,
    /// Whether its language mangles names, so that `name` is not what the linker saw.
    pub is_mangled: bool,
    /// The file that defines it.
    pub file: Option<Arc<str>>,
    /// The line that defines it, or 0.
    pub line: u32,
}

/// One level of inlining at an address, as debug information describes it.
#[derive(Clone, Debug, Default)]
pub struct SourceFrame {
    /// Missing for code that has only lines, as assembly may.
    pub function: Option<Arc<Function>>,
    /// Where this copy of the function starts, if it is in one piece.
    pub start_address: Option<u64>,
    /// The place within that function.
    pub place: Place,
    /// Whether this function was inlined into the next frame's.
    pub inlined: bool,
}

impl SourceFrame {
    /// Whether only the symbol table has this function's linkage name.
    pub fn needs_symbol(&self) -> bool {
        let unlinked = |function: &Function| {
            function.linkage_name.is_none() && (function.is_mangled || function.name.is_none())
        };
        !self.inlined && self.function.as_deref().is_none_or(unlinked)
    }

    /// The file and line that define the function, or failing that those of this frame.
    pub fn definition(&self) -> Option<(Arc<str>, u32)> {
        let declared = self
            .function
            .as_ref()
            .and_then(|function| Some((function.file.clone()?, function.line)));
        declared.or_else(|| Some((self.place.file.clone()?, self.place.line)))
    }
}

/// A section's address and its bytes, decompressed.
pub struct SectionBytes {
    /// The file's own virtual address of the first byte.
    pub address: u64,
    /// A copy, which stays valid whatever happens to the file.
    pub bytes: Vec<u8>,
}

/// An executable or library. Every address here is the file's own virtual address.
///
/// Opening reads only the headers. Debug information that is missing or damaged is no error:
/// look-ups then return less.
pub struct Module {
    file: ObjectFile,
    path: PathBuf,
    search: DebugSearch,
    debug_file: OnceLock<Option<DebugFile>>,
    dwarf: OnceLock<Option<Dwarf>>,
    is_go: bool,
    go: OnceLock<Option<GoTable>>,
    embedded: OnceLock<Option<ObjectFile>>,
    symbols: OnceLock<Vec<SymbolIndex>>,
    exports: OnceLock<Option<SymbolIndex>>,
    /// The stubs of each section.
    stubs: Vec<OnceLock<Vec<Stub>>>,
    warnings: Warnings,
}

impl Module {
    /// Reads from `file`, which may have been deleted or replaced. `path` only leads to debug files.
    pub fn open(file: File, path: &Path) -> Result<Self, Error> {
        Ok(Self::new(
            Container::parse(Source::from_file(file)?)?.choose(None)?,
            path,
        ))
    }

    /// Reads an image that is in no file, such as a copy of the vdso.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, Error> {
        Ok(Self::new(
            ObjectFile::parse(Source::from_bytes(bytes))?,
            Path::new(""),
        ))
    }

    /// Wraps a file that was found at `path`.
    pub fn new(file: ObjectFile, path: &Path) -> Self {
        let marks = [".go.buildinfo", ".note.go.buildid", ".gopclntab"];
        Self {
            is_go: (file.sections.iter()).any(|it| marks.iter().any(|mark| it.is_named(mark))),
            stubs: vec![OnceLock::new(); file.sections.len()],
            go: OnceLock::new(),
            exports: OnceLock::new(),
            embedded: OnceLock::new(),
            warnings: Warnings::default(),
            file,
            path: path.to_owned(),
            search: DebugSearch::default(),
            debug_file: OnceLock::new(),
            dwarf: OnceLock::new(),
            symbols: OnceLock::new(),
        }
    }

    /// Sets where debug files are looked for.
    #[must_use]
    pub fn searching(self, search: DebugSearch) -> Self {
        Self {
            search,
            ..Self::new(self.file, &self.path)
        }
    }

    /// The file's headers.
    pub fn file(&self) -> &ObjectFile {
        &self.file
    }

    /// What tells this build from every other.
    pub fn build_id(&self) -> Option<&[u8]> {
        self.file.build_id.as_deref()
    }

    /// The parts that the loader maps.
    pub fn segments(&self) -> &[Segment] {
        &self.file.segments
    }

    /// Where execution starts.
    pub fn entry(&self) -> u64 {
        self.file.entry
    }

    /// Whether the file asks for a dynamic loader, as a static program does not.
    pub fn has_interpreter(&self) -> bool {
        self.file.has_interpreter
    }

    /// Whether Go's runtime is linked in.
    pub fn is_go(&self) -> bool {
        self.is_go
    }

    /// Whether the file itself defines `name`, exported or not.
    pub fn defines(&self, name: &str) -> bool {
        self.exports(name) || self.file.definition(Table::Full, name).is_some()
    }

    /// Whether the file defines `name` for other modules.
    pub fn exports(&self, name: &str) -> bool {
        self.file.definition(Table::Dynamic, name).is_some()
    }

    /// Whether the file expects `name` of another module.
    pub fn imports(&self, name: &str) -> bool {
        let named = self.file.symbols_named(Table::Dynamic, name);
        named.iter().any(|symbol| symbol.home == Home::Undefined)
    }

    /// False if [`Self::functions_named`] would find no name that has any of `parts`.
    pub fn may_name(&self, parts: &[&str]) -> bool {
        let full = match self.file.has_symbols(Table::Full) {
            true => Some(&self.file),
            false => self.debug_file().map(|debug| &debug.file),
        };
        self.file.may_name(Table::Dynamic, parts)
            || full.is_some_and(|file| file.may_name(Table::Full, parts))
    }

    /// The name and address of each function, in the file or its debug file, whose name has at most
    /// `longest` bytes and `is_wanted`. One may come twice.
    pub fn functions_named(
        &self,
        longest: usize,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Vec<(String, u64)> {
        let is_it = |symbol: &Symbol, name: &str| {
            symbol.kind == SymbolKind::Function && symbol.home != Home::Undefined && is_wanted(name)
        };
        let full = |file: &ObjectFile| {
            (file.symbols(Table::Full).ok()).filter(|table| !table.symbols.is_empty())
        };
        let full = full(&self.file).or_else(|| full(&self.debug_file()?.file));
        let tables = self.file.symbols(Table::Dynamic).into_iter().chain(full);
        tables
            .flat_map(|table| table.select(longest, is_it))
            .collect()
    }

    /// The definition of `name`, from the file or its debug file.
    pub fn symbol(&self, name: &str) -> Option<Symbol> {
        (self.file.definition(Table::Dynamic, name))
            .or_else(|| self.file.definition(Table::Full, name))
            .or_else(|| self.debug_file()?.file.definition(Table::Full, name))
    }

    /// Reads the section `name`. A `.debug_` section may come from the debug file.
    pub fn section(&self, name: &str) -> Option<SectionBytes> {
        let (file, section) = match name.strip_prefix(".debug_") {
            None => (&self.file, self.file.section(name)?),
            Some(name) => {
                let file = match self.file.debug_section(name) {
                    Some(_) => &self.file,
                    None => &self.debug_file()?.file,
                };
                (file, file.debug_section(name)?)
            }
        };
        Some(SectionBytes {
            address: section.address,
            bytes: file.bytes(section).ok()?,
        })
    }

    /// Where the separate debug file is, if one was found.
    pub fn debug_path(&self) -> Option<&Path> {
        Some(&self.debug_file()?.path)
    }

    /// What debug information says about `address`, innermost frame first. Empty if nothing.
    pub fn source_frames(&self, address: u64) -> Vec<SourceFrame> {
        let described = self
            .dwarf()
            .and_then(|dwarf| dwarf.frames(address, usize::MAX));
        described
            .or_else(|| self.go_frames(address))
            .unwrap_or_default()
    }

    /// The first of [`Self::source_frames`], at less cost.
    pub fn innermost_frame(&self, address: u64) -> Option<SourceFrame> {
        let described = self.dwarf().and_then(|dwarf| dwarf.frames(address, 1));
        described
            .or_else(|| self.go_frames(address))?
            .into_iter()
            .next()
    }

    /// The types of its variables and classes, if it has debug information of a size that can be
    /// searched. This reads all of that.
    pub fn types(&self) -> Option<crate::Types<'_>> {
        crate::Types::new(self.dwarf()?)
    }

    /// What look-ups have had to do without so far, a sentence each. The list only grows.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.all()
    }

    /// Every name that the symbol table has for the function or variable at `address`.
    pub fn symbols_at(&self, address: u64) -> Vec<NamedSymbol> {
        let mut found = self
            .symbol_indexes()
            .iter()
            .map(|index| index.aliases(address));
        found
            .find(|aliases| !aliases.is_empty())
            .unwrap_or_default()
    }

    /// As [`Self::symbols_at`], but without those that only a debug file has.
    pub fn own_symbols_at(&self, address: u64) -> Vec<NamedSymbol> {
        if self.file.has_symbols(Table::Full) {
            return self.symbols_at(address);
        }
        let exports = self
            .exports
            .get_or_init(|| SymbolIndex::new(&self.file, Table::Dynamic, false));
        exports
            .as_ref()
            .map(|exports| exports.aliases(address))
            .unwrap_or_default()
    }

    /// The source file of the local symbol at `address`, as the symbol table gives it.
    pub fn symbol_file_at(&self, address: u64) -> Option<String> {
        let index = self.symbol_indexes().first()?;
        index.source_file(index.aliases(address).last()?)
    }

    /// What Go's function table says about the frame at `address`, if that is Go code.
    pub fn go_unwind(&self, address: u64) -> Option<GoUnwind> {
        self.go_table()?.unwind(address)
    }

    pub(crate) fn stub_at(&self, address: u64) -> Option<&Stub> {
        let mut sections = self.file.sections.iter().zip(&self.stubs);
        let (section, stubs) =
            sections.find(|(section, _)| section.code && section.holds(address))?;
        let stubs = stubs.get_or_init(|| self.file.stubs(section));
        stubs
            .iter()
            .find(|stub| address.wrapping_sub(stub.address) < stub.size)
    }

    /// The tables that together name the most.
    pub(crate) fn symbol_tables(&self) -> Vec<(&ObjectFile, Table)> {
        // Stripping a Mach-O file only thins out its table.
        let own = Some(&self.file).filter(|file| file.has_symbols(Table::Full));
        let separate =
            || Some(&self.debug_file()?.file).filter(|file| file.has_symbols(Table::Full));
        let full = match self.file.format {
            Format::Elf => own.or_else(separate),
            Format::MachO => separate().or(own),
        };
        if let Some(file) = full {
            return vec![(file, Table::Full)];
        }
        let embedded = self.embedded.get_or_init(|| embedded_symbols(&self.file));
        embedded
            .iter()
            .map(|file| (file, Table::Full))
            .chain([(&self.file, Table::Dynamic)])
            .collect()
    }

    fn symbol_indexes(&self) -> &[SymbolIndex] {
        self.symbols.get_or_init(|| {
            let tables = self.symbol_tables();
            // What a partial table leaves out lies between the symbols that it has.
            let complete = matches!(tables[..], [(_, Table::Full)]);
            tables
                .into_iter()
                .filter_map(|(file, table)| SymbolIndex::new(file, table, complete))
                .collect()
        })
    }

    pub(crate) fn go_table(&self) -> Option<&GoTable> {
        self.go
            .get_or_init(|| self.is_go().then(|| GoTable::new(&self.file))?)
            .as_ref()
    }

    pub(crate) fn go_frames(&self, address: u64) -> Option<Vec<SourceFrame>> {
        self.go_table()?.frames(&self.file, address)
    }

    fn dwarf(&self) -> Option<&Dwarf> {
        let load = || {
            let (file, path) = match self.file.debug_section("info") {
                Some(_) => (&self.file, &self.path),
                None => self.debug_file().map(|debug| (&debug.file, &debug.path))?,
            };
            file.debug_section("info")?;
            let shared = self.search.shared_file(file, path, &self.warnings);
            Some(Dwarf::new(
                file,
                shared.as_ref(),
                vec![self.path.clone(), path.clone()],
                &self.warnings,
            ))
        };
        self.dwarf.get_or_init(load).as_ref()
    }

    fn debug_file(&self) -> Option<&DebugFile> {
        let find = || {
            self.search
                .debug_file(&self.file, &self.path, &self.warnings)
        };
        self.debug_file.get_or_init(find).as_ref()
    }
}
