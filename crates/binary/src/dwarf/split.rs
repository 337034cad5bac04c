//! Split DWARF: the binary keeps a skeleton of each unit, and the entries are in a `.dwo` file
//! or in the `.dwp` package made of those.

use super::sections::Sections;
use super::unit::{Bases, Unit};
use crate::Author;
use crate::file::{Container, ObjectFile, Source};
use crate::warnings::Warnings;
use gimli::{DebugCuIndex, IndexSectionId};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

pub(super) struct SplitFiles {
    /// The binary, and the debug file if there is one.
    owners: Vec<PathBuf>,
    /// Whose word the paths of the split files are.
    author: Author,
    package: OnceLock<Option<Package>>,
    warnings: Warnings,
}

struct Package {
    sections: Arc<Sections>,
    index: Vec<u8>,
}

impl SplitFiles {
    pub fn new(owners: Vec<PathBuf>, author: Author, warnings: Warnings) -> Self {
        Self {
            owners,
            author,
            package: OnceLock::new(),
            warnings,
        }
    }

    /// The full unit for `skeleton`, if it is one. A unit from another build is never returned.
    pub fn unit(&self, skeleton: &Arc<Unit>) -> Option<Unit> {
        let name = Path::new(skeleton.root.split_file.as_ref()?);
        let package = self.package.get_or_init(|| {
            self.owners
                .iter()
                .find_map(|owner| Package::beside(self.author, owner))
        });
        let found = package
            .as_ref()
            .and_then(|package| package.unit(skeleton))
            .or_else(|| {
                let compiled_in = Path::new(skeleton.root.directory.as_deref().unwrap_or_default());
                let beside = self.owners.iter().filter_map(|owner| owner.parent());
                let moved = beside.flat_map(|folder| {
                    [
                        folder.join(name),
                        folder.join(name.file_name().unwrap_or_default()),
                    ]
                });
                [compiled_in.join(name)]
                    .into_iter()
                    .chain(moved)
                    .find_map(|path| from_dwo(self.author, &path, skeleton))
            });
        if found.is_none() {
            self.warnings.add(format!(
                "cannot find {} of this build, so its inlined calls are not shown",
                name.display()
            ));
        }
        found
    }
}

fn open(author: Author, path: &Path) -> Option<ObjectFile> {
    Container::open_for(author, path).ok()?.choose(None).ok()
}

fn from_dwo(author: Author, path: &Path, skeleton: &Arc<Unit>) -> Option<Unit> {
    // Read whole, because a program can have more of these than we may have open files.
    let source = open(author, path)?.source;
    let file = ObjectFile::parse(Source::from_bytes(source.read(0, source.len()).ok()?)).ok()?;
    let sections = Arc::new(Sections::split(&file));
    let mut starts = std::iter::successors(Some(0), |&offset| sections.unit_end(offset));
    starts.find_map(|offset| Unit::read_split(&sections, offset, Bases::default(), skeleton))
}

impl Package {
    fn beside(author: Author, owner: &Path) -> Option<Self> {
        let file = open(author, &owner.with_added_extension("dwp"))?;
        let index = file.bytes(file.debug_section("cu_index")?).ok()?;
        Some(Self {
            sections: Arc::new(Sections::split(&file)),
            index,
        })
    }

    fn unit(&self, skeleton: &Arc<Unit>) -> Option<Unit> {
        let index = DebugCuIndex::new(&self.index, self.sections.endian())
            .index()
            .ok()?;
        let (mut offset, mut bases) = (0, Bases::default());
        for part in index.sections(index.find(skeleton.root.split_id?)?).ok()? {
            match part.section {
                IndexSectionId::DebugInfo => offset = part.offset.into(),
                IndexSectionId::DebugAbbrev => bases.abbreviations = part.offset.into(),
                IndexSectionId::DebugStrOffsets => bases.string_offsets = part.offset.into(),
                IndexSectionId::DebugRngLists => bases.range_lists = part.offset.into(),
                _ => {}
            }
        }
        Unit::read_split(&self.sections, offset, bases, skeleton)
    }
}
