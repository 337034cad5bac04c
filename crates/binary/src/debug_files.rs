//! Finds the file that holds a stripped binary's debug information.

use crate::cursor::Cursor;
use crate::file::ObjectFile;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Where to look for debug files, besides next to the binary.
#[derive(Clone, Debug)]
pub struct DebugSearch {
    /// Folders laid out like `/usr/lib/debug`, which is the default.
    pub folders: Vec<PathBuf>,
}

impl Default for DebugSearch {
    fn default() -> Self {
        Self {
            folders: vec!["/usr/lib/debug".into()],
        }
    }
}

/// A debug file and where it was found.
pub(crate) struct DebugFile {
    pub file: ObjectFile,
    pub path: PathBuf,
}

impl DebugSearch {
    /// The debug file of `binary`. One from another build is never returned.
    pub(crate) fn debug_file(&self, binary: &ObjectFile, path: &Path) -> Option<DebugFile> {
        let by_id = || self.by_build_id(binary.build_id.as_deref()?);
        by_id().or_else(|| self.by_link(binary, path))
    }

    fn by_build_id(&self, id: &[u8]) -> Option<DebugFile> {
        let (first, rest) = id.split_first()?;
        let name = format!(".build-id/{first:02x}/{}.debug", hex(rest));
        let paths = self.folders.iter().map(|folder| folder.join(&name));
        first_match(paths, |file| file.build_id.as_deref() == Some(id))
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
            paths.filter(|found| *found != real && found != path),
            |file| match (&binary.build_id, &file.build_id) {
                (Some(wanted), Some(found)) => wanted == found,
                _ => crc32(file).map(u64::from) == Some(checksum),
            },
        )
    }
}

fn first_match(
    mut paths: impl Iterator<Item = PathBuf>,
    matches: impl Fn(&ObjectFile) -> bool,
) -> Option<DebugFile> {
    paths.find_map(|path| {
        let file = ObjectFile::open(&path).ok().filter(&matches)?;
        Some(DebugFile { file, path })
    })
}

fn crc32(file: &ObjectFile) -> Option<u32> {
    const BLOCK: u64 = 64 << 10;
    let len = file.source.len();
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
