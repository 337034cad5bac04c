//! A binary together with its debug information.

use crate::Error;
use crate::debug_files::{DebugFile, DebugSearch};
use crate::dwarf::Dwarf;
use crate::file::{ObjectFile, Segment, Source};
use crate::symbols::{NamedSymbol, Symbol, SymbolIndex, Table};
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
    symbols: OnceLock<Vec<SymbolIndex>>,
}

impl Module {
    /// Reads from `file`, which may have been deleted or replaced. `path` only leads to debug files.
    pub fn open(file: File, path: &Path) -> Result<Self, Error> {
        Ok(Self::new(
            ObjectFile::parse(Source::from_file(file)?)?,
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
        Self {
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
        let marks = [".go.buildinfo", ".note.go.buildid", ".gopclntab"];
        self.file
            .sections
            .iter()
            .any(|section| marks.contains(&section.name.as_str()))
    }

    /// Whether the file itself defines `name`, exported or not.
    pub fn defines(&self, name: &str) -> bool {
        let defines = |table| {
            self.file
                .symbols(table)
                .is_ok_and(|table| table.find(name).is_some())
        };
        defines(Table::Dynamic) || defines(Table::Full)
    }

    /// The definition of `name`, from the file or its debug file.
    pub fn symbol(&self, name: &str) -> Option<Symbol> {
        let find = |file: &ObjectFile, table| file.symbols(table).ok()?.find(name).copied();
        find(&self.file, Table::Dynamic)
            .or_else(|| find(&self.file, Table::Full))
            .or_else(|| find(&self.debug_file()?.file, Table::Full))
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
        let load = || Dwarf::new(&self.file).or_else(|| Dwarf::new(&self.debug_file()?.file));
        let dwarf = self.dwarf.get_or_init(load).as_ref();
        dwarf
            .and_then(|dwarf| dwarf.frames(address))
            .unwrap_or_default()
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

    /// The source file of the local symbol at `address`, as the symbol table gives it.
    pub fn symbol_file_at(&self, address: u64) -> Option<String> {
        let index = self.symbol_indexes().first()?;
        index.source_file(index.aliases(address).last()?)
    }

    fn symbol_indexes(&self) -> &[SymbolIndex] {
        self.symbols.get_or_init(|| {
            let full = SymbolIndex::new(&self.file, Table::Full)
                .or_else(|| SymbolIndex::new(&self.debug_file()?.file, Table::Full));
            full.or_else(|| SymbolIndex::new(&self.file, Table::Dynamic))
                .into_iter()
                .collect()
        })
    }

    fn debug_file(&self) -> Option<&DebugFile> {
        self.debug_file
            .get_or_init(|| self.search.debug_file(&self.file, &self.path))
            .as_ref()
    }
}
