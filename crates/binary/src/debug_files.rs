//! Finds the file that holds a stripped binary's debug information.

use crate::cursor::Cursor;
use crate::file::{Container, Format, ObjectFile, Source, dsym_files};
use crate::symbols::Table;
use crate::warnings::Warnings;
use crate::{Author, Debuginfod};
use rustc_hash::FxHashMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Where to look for debug files, besides next to the binary.
#[derive(Clone, Debug)]
pub struct DebugSearch {
    /// Folders laid out like `/usr/lib/debug`, which is the default.
    pub folders: Vec<PathBuf>,
    /// Files to try before all others.
    pub known: Option<std::sync::Arc<DebugFolder>>,
    /// Servers to ask last. By default none is asked, since that can take minutes.
    pub servers: Option<Debuginfod>,
}

impl Default for DebugSearch {
    fn default() -> Self {
        Self {
            folders: vec!["/usr/lib/debug".into()],
            known: None,
            servers: None,
        }
    }
}

/// A debug file and where it was found.
pub(crate) struct DebugFile {
    pub file: ObjectFile,
    pub path: PathBuf,
}

impl DebugSearch {
    /// The default, with the servers that `DEBUGINFOD_URLS` names.
    pub fn from_environment() -> Self {
        Self {
            servers: Debuginfod::from_environment(),
            ..Self::default()
        }
    }

    /// The file with this build id that has the most to say about it, and its path.
    pub fn find(&self, id: &[u8]) -> Option<(ObjectFile, PathBuf)> {
        let found = self
            .by_build_id(id)
            .or_else(|| self.fetch(id, &Warnings::default()))?;
        Some((found.file, found.path))
    }

    /// The debug file of `binary`. One from another build is never returned.
    pub(crate) fn debug_file(
        &self,
        binary: &ObjectFile,
        path: &Path,
        warnings: &Warnings,
    ) -> Option<DebugFile> {
        let id = binary.build_id.as_deref();
        let by_name = || match binary.format {
            Format::Elf => self.by_link(binary, path),
            Format::MachO => self.dsym(binary.source.author(), id?, path),
        };
        id.and_then(|id| self.by_build_id(id))
            .or_else(by_name)
            .or_else(|| self.fetch(id?, warnings))
    }

    /// The file into which dwz moved part of the debug information of `file`.
    pub(crate) fn shared_file(
        &self,
        file: &ObjectFile,
        path: &Path,
        warnings: &Warnings,
    ) -> Option<ObjectFile> {
        let (name, id) = shared_link(file)?;
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let paths = [&real, path].map(|path| path.with_file_name("").join(&name));
        let is_right = |file: &ObjectFile| {
            file.build_id.as_ref() == Some(&id)
                || shared_link(file).is_some_and(|(_, own)| own == id)
        };
        let found = first_match(file.source.author(), paths.into_iter(), is_right)
            .or_else(|| self.by_build_id(&id))
            .or_else(|| self.fetch(&id, warnings));
        if found.is_none() {
            warnings.add(format!(
                "cannot find {}, which holds part of the debug information",
                name.display()
            ));
        }
        Some(found?.file)
    }

    fn by_build_id(&self, id: &[u8]) -> Option<DebugFile> {
        let (first, rest) = id.split_first()?;
        let name = format!(".build-id/{first:02x}/{}.debug", hex(rest));
        let known = self
            .known
            .as_ref()
            .and_then(|known| Some(known.files.get(id)?.1.clone()));
        let paths = known
            .into_iter()
            .chain(self.folders.iter().map(|folder| folder.join(&name)));
        first_match(Author::default(), paths, |file| {
            file.build_id.as_deref() == Some(id)
        })
    }

    fn fetch(&self, id: &[u8], warnings: &Warnings) -> Option<DebugFile> {
        let open = |path: &Path| {
            first_match(Author::default(), [path.to_owned()].into_iter(), |file| {
                file.build_id.as_deref() == Some(id)
            })
        };
        let path = self.servers.as_ref()?.fetch(
            &hex(id),
            |path| open(path).is_some(),
            |text| warnings.add(text),
        )?;
        open(&path)
    }

    /// Looks beside the program, and beside each bundle that it is in.
    fn dsym(&self, author: Author, id: &[u8], path: &Path) -> Option<DebugFile> {
        let real = path.canonicalize().ok()?;
        let name = real.file_name()?;
        let places = real
            .ancestors()
            .map(Path::to_owned)
            .chain(self.folders.iter().map(|folder| folder.join(name)));
        let paths = places.flat_map(|place| dsym_files(&place.with_added_extension("dSYM")));
        first_match(author, paths, |file| file.build_id.as_deref() == Some(id))
    }

    fn by_link(&self, binary: &ObjectFile, path: &Path) -> Option<DebugFile> {
        let link = binary.bytes(binary.section(".gnu_debuglink")?).ok()?;
        let name = OsStr::from_bytes(Cursor::new(&link, false).string()?);
        let checksum = link.get((name.len() + 1).next_multiple_of(4)..)?;
        let checksum = Cursor::new(checksum, binary.big_endian).uint(4)?;

        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let folder = real.parent()?;
        let mut folders = vec![folder.to_owned(), folder.join(".debug")];
        folders.extend(path.parent().map(Path::to_owned));
        for root in &self.folders {
            folders.extend([
                root.join(folder.strip_prefix("/").unwrap_or(folder)),
                root.clone(),
            ]);
        }
        // The link often names the binary itself, to be found under another root.
        let paths = folders.iter().map(|folder| folder.join(name));
        first_match(
            binary.source.author(),
            paths.filter(|found| *found != real && found != path),
            |file| match (&binary.build_id, &file.build_id) {
                (Some(wanted), Some(found)) => wanted == found,
                _ => crc32(file).map(u64::from) == Some(checksum),
            },
        )
    }
}

/// The object files under a folder, by build id, whatever their names.
#[derive(Debug, Default)]
pub struct DebugFolder {
    /// For each id, the most useful file: one with DWARF, or else with a symbol table.
    files: FxHashMap<Vec<u8>, ((bool, bool), PathBuf)>,
}

impl DebugFolder {
    /// Adds the files under `folder`. Links to folders are not followed, since they may loop.
    pub fn scan(&mut self, folder: &Path) -> io::Result<()> {
        for entry in folder.read_dir()? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                // A folder that we may not read hides only its own files.
                self.scan(&entry.path()).unwrap_or_default();
            } else if let Ok(container) = Container::open(&entry.path()) {
                for file in container
                    .members()
                    .into_iter()
                    .filter_map(|member| member.file.ok())
                {
                    self.add(&file, entry.path());
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, file: &ObjectFile, path: PathBuf) {
        let Some(id) = &file.build_id else { return };
        let worth = (
            file.debug_section("info").is_some(),
            file.has_symbols(Table::Full),
        );
        if self.files.get(id).is_none_or(|(best, _)| worth > *best) {
            self.files.insert(id.clone(), (worth, path));
        }
    }
}

/// The name and id of dwz's shared file, in GNU's form or in that of DWARF 5.
fn shared_link(file: &ObjectFile) -> Option<(PathBuf, Vec<u8>)> {
    let gnu = file.section(".gnu_debugaltlink");
    let bytes = file
        .bytes(gnu.or_else(|| file.debug_section("sup"))?)
        .ok()?;
    let mut link = Cursor::new(&bytes, file.big_endian);
    if gnu.is_none() {
        let _version_and_role = link.bytes(3)?;
    }
    let name = OsStr::from_bytes(link.string()?).into();
    let id = if gnu.is_some() {
        link.rest
    } else {
        link.uleb().and_then(|size| link.bytes(size))?
    };
    Some((name, id.to_vec()))
}

/// MiniDebugInfo: the symbols that stripping removed, compressed into the binary itself.
pub(crate) fn embedded_symbols(binary: &ObjectFile) -> Option<ObjectFile> {
    /// Far more than any symbol table, and a bound on what a hostile file can cost.
    const MAX_SIZE: u64 = 1 << 30;
    let packed = binary.bytes(binary.section(".gnu_debugdata")?).ok()?;
    let mut bytes = Vec::new();
    lzma_rust2::XzReader::new(packed.as_slice(), false)
        .take(MAX_SIZE)
        .read_to_end(&mut bytes)
        .ok()?;
    ObjectFile::parse(Source::from_bytes(bytes)).ok()
}

/// The first of `paths`, which `author` chose, that leads to a file that `matches`.
fn first_match(
    author: Author,
    mut paths: impl Iterator<Item = PathBuf>,
    matches: impl Fn(&ObjectFile) -> bool,
) -> Option<DebugFile> {
    paths.find_map(|path| {
        let members = Container::open_for(author, &path).ok()?.members();
        let file = members
            .into_iter()
            .filter_map(|member| member.file.ok())
            .find(&matches)?;
        Some(DebugFile { file, path })
    })
}

fn crc32(file: &ObjectFile) -> Option<u32> {
    const BLOCK: u64 = 64 << 10;
    /// A sparse file can be of any length for free.
    const LONGEST: u64 = 16 << 30;
    let len = Some(file.source.len()).filter(|&len| len <= LONGEST)?;
    (0..len).step_by(BLOCK as usize).try_fold(0, |sum, at| {
        Some(zlib_rs::crc32::crc32(
            sum,
            &file.source.read(at, BLOCK.min(len - at)).ok()?,
        ))
    })
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
