//! Opens a core file, and finds the binaries that it lacks.

mod unpack;

use anyhow::{Context, Result};
use ptally_base::{Diagnostic, open_ordinary};
use ptally_binary::{DebugFolder, DebugSearch, Module};
use ptally_ledger::Explanation;
use ptally_process::Target;
use ptally_process::core_file::{Binary, Bytes, CoreFile, Fault};
use rustc_hash::FxHashMap;
use std::cell::LazyCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use unpack::is_core;

const MOST_NAMED: usize = 4;
/// The ELF header says where the sections are, which stripping changes.
const ELF_HEADER: usize = 64;

/// A core, with the files that were found for it.
pub struct Core {
    file: CoreFile,
    /// Where each binary is now, by its path in the core.
    found: FxHashMap<String, PathBuf>,
    search: DebugSearch,
}

struct Opened(File, u64);

impl Bytes for Opened {
    fn size(&self) -> u64 {
        self.1
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.0.read_exact_at(buffer, offset).is_ok()
    }

    fn data_extents(&self) -> Option<Vec<std::ops::Range<u64>>> {
        ptally_os::data_extents(&self.0).ok()
    }
}

fn bytes_of(file: File) -> std::io::Result<Box<dyn Bytes>> {
    let size = file.metadata()?.len();
    Ok(Box::new(Opened(file, size)))
}

fn open_module(path: &Path) -> Option<Module> {
    Module::open(open_ordinary(path, |_| true).ok()?, path).ok()
}

/// The file at `path`, if it is the build that `binary` was, and not just its debug information.
fn open_if_same(path: &Path, binary: &Binary) -> Option<Box<dyn Bytes>> {
    let module = open_module(path)?;
    let has_code = (module.file().sections.iter()).all(|section| section.stored || !section.code);
    let bytes = bytes_of(open_ordinary(path, |_| true).ok()?).ok()?;
    let is_same = match &binary.build_id {
        Some(id) => module.build_id() == Some(id),
        None => {
            let mut head = vec![0; binary.head.len()];
            bytes.read(0, &mut head) && head[ELF_HEADER..] == binary.head[ELF_HEADER..]
        }
    };
    (has_code && is_same).then_some(bytes)
}

impl Core {
    /// Opens the core at `path`. Its binaries are looked for under `root` before all other places.
    pub fn open(path: &Path, root: Option<&Path>) -> Result<Self> {
        let cannot = || format!("cannot read {}", path.display());
        let file = unpack::open(path).with_context(cannot)?;
        let file = CoreFile::parse(bytes_of(file)?).map_err(|fault| {
            Diagnostic::new(format!("{}: {fault}", cannot())).help(match fault {
                Fault::OtherProcessor => {
                    "read it with a ptally for that processor; 32-bit cores are not read"
                }
                Fault::OtherSystem => "only cores of Linux processes are read",
                Fault::Truncated | Fault::Damaged => {
                    "copy it again, or check `ulimit -c` and the free space where it was written"
                }
            })
        })?;
        let mut core = Self {
            file,
            found: FxHashMap::default(),
            search: DebugSearch::from_environment(),
        };
        if let Some(root) = root {
            root.read_dir()
                .with_context(|| format!("cannot read the folder {}", root.display()))?;
            core.search.folders.insert(0, root.join("usr/lib/debug"));
        }
        core.find_binaries(root);
        Ok(core)
    }

    fn find_binaries(&mut self, root: Option<&Path>) {
        // Only a binary that is not at its path is worth a look at every file under the root.
        let by_id = LazyCell::new(|| {
            let mut known = DebugFolder::default();
            if let Some(root) = root.filter(|root| root.parent().is_some()) {
                known.scan(root).unwrap_or_default();
            }
            DebugSearch {
                known: Some(Arc::new(known)),
                ..self.search.clone()
            }
        });
        let mut missing = Vec::new();
        for binary in std::mem::take(&mut self.file.binaries) {
            let path = Path::new(binary.path.trim_end_matches(" (deleted)"));
            let under_root = root.into_iter().flat_map(|root| {
                let names = [path.strip_prefix("/").ok(), path.file_name().map(Path::new)];
                names.into_iter().flatten().map(|name| root.join(name))
            });
            let by_id = std::iter::once_with(|| Some(by_id.find(binary.build_id.as_ref()?)?.1));
            let mut places = under_root.chain([path.to_owned()]).chain(by_id.flatten());
            match places.find_map(|place| Some((open_if_same(&place, &binary)?, place))) {
                Some((bytes, place)) => {
                    self.file.supply(&binary.path, bytes);
                    self.found.insert(binary.path.clone(), place);
                }
                None => missing.push(binary.path.clone()),
            }
        }
        if !missing.is_empty() {
            let more = match missing.len().saturating_sub(MOST_NAMED) {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            missing.truncate(MOST_NAMED);
            self.file.note(format!(
                "the builds of {}{more} that the core was made with were not found, so names and a \
                 runtime's areas may be missing; --root gives a folder that has them",
                missing.join(", ")
            ));
        }
    }

    /// The process that it is of.
    pub fn target(&self) -> &dyn Target {
        &self.file
    }

    /// Its ledger.
    pub fn ledger(&self) -> Explanation {
        ptally_ledger::explain(&self.file, &Default::default())
    }

    /// The binary that was loaded from `path`.
    pub(crate) fn binary(&self, path: &str) -> Option<Module> {
        Some(open_module(self.found.get(path)?)?.searching(self.search.clone()))
    }
}
