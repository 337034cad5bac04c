//! The settings that a command is tried under.

use ptally_allocators::Overhead;
use ptally_ledger::{Finding, FindingKind};
use std::collections::BTreeMap;
use std::env;
use std::io::Read;
use std::path::{Path, PathBuf};

pub(super) const PRELOAD: &str = "LD_PRELOAD";

/// Each allocator, and its libraries that replace `malloc`, the plainest first.
const ALLOCATORS: [(&str, &[&str]); 6] = [
    ("jemalloc", &["libjemalloc.so"]),
    ("mimalloc", &["libmimalloc.so"]),
    ("tcmalloc", &["libtcmalloc_minimal.so", "libtcmalloc.so"]),
    ("tbbmalloc", &["libtbbmalloc_proxy.so"]),
    ("snmalloc", &["libsnmallocshim.so"]),
    ("hoard", &["libhoard.so"]),
];

/// One way to run the command.
pub struct Variant {
    /// Where it comes from.
    pub origin: Origin,
    /// The variables that it sets, each with its whole value.
    pub environment: BTreeMap<String, String>,
}

/// Where a [`Variant`] comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// The command as it is.
    Bare,
    /// The user asked for it.
    Given,
    /// This allocator is installed.
    Allocator(&'static str),
    /// A finding of this kind has it as its remedy.
    Remedy(FindingKind),
}

impl Variant {
    pub(super) fn bare() -> Self {
        Self {
            origin: Origin::Bare,
            environment: BTreeMap::new(),
        }
    }

    pub(super) fn given(setting: (String, String)) -> Self {
        Self {
            origin: Origin::Given,
            environment: [setting].into(),
        }
    }

    /// The remedy of `finding`, if it is a setting.
    pub(super) fn remedy(finding: &Finding) -> Option<Self> {
        let mut environment = finding.environment.clone();
        // Its first remedy may be a trim. The limit is its second, whose saving only a run tells.
        if environment.is_empty() && finding.kind == FindingKind::Allocator(Overhead::Arenas) {
            environment.insert("MALLOC_ARENA_MAX".to_owned(), "2".to_owned());
        }
        (!environment.is_empty()).then_some(Self {
            origin: Origin::Remedy(finding.kind),
            environment,
        })
    }

    /// Its name in a table: `bare`, an allocator's, or its settings.
    pub fn name(&self) -> String {
        let settings = (self.environment.iter()).map(|(name, value)| format!("{name}={value}"));
        match self.origin {
            Origin::Bare => "bare".to_owned(),
            Origin::Allocator(name) => name.to_owned(),
            Origin::Given | Origin::Remedy(_) => settings.collect::<Vec<_>>().join(" "),
        }
    }
}

/// A variant for each allocator that is installed. It comes before what is preloaded already.
pub(super) fn allocators() -> Vec<Variant> {
    let files: Vec<PathBuf> = library_folders()
        .iter()
        .flat_map(|at| libraries_in(at))
        .collect();
    let already = env::var(PRELOAD).ok().filter(|list| !list.is_empty());
    let variant = |(name, libraries): (&'static str, &[&str])| {
        let is_among = |file: &&PathBuf| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            libraries.iter().any(|start| name.starts_with(start)) && is_64_bit_elf(file)
        };
        let file = files.iter().find(is_among)?.to_str()?;
        let list: Vec<_> = [file].into_iter().chain(already.as_deref()).collect();
        Some(Variant {
            origin: Origin::Allocator(name),
            environment: [(PRELOAD.to_owned(), list.join(":"))].into(),
        })
    };
    ALLOCATORS.into_iter().filter_map(variant).collect()
}

fn library_folders() -> Vec<PathBuf> {
    let chosen = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let conda = env::var_os("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("lib"));
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let usual = ["/usr/local", "/usr"].into_iter().flat_map(|prefix| {
        [&multiarch, "lib64", "lib"].map(|folder| Path::new(prefix).join(folder))
    });
    let mut all: Vec<_> = env::split_paths(&chosen)
        .chain(conda)
        .chain(usual)
        .collect();
    // The loader splits its list of preloads at these.
    all.retain(|folder| folder.is_absolute() && !folder.to_string_lossy().contains([' ', ':']));
    all
}

/// The allocators' libraries in `folder`. One with a major version comes first: a bare `.so` is
/// installed only for developers, and a full version changes with each update.
fn libraries_in(folder: &Path) -> Vec<PathBuf> {
    let known: Vec<_> = ALLOCATORS.iter().flat_map(|(_, names)| *names).collect();
    let ranked = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let index = known.iter().position(|start| name.starts_with(**start))?;
        Some((index, name.ends_with(".so"), name.len(), entry.path()))
    };
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> = entries.filter_map(ranked).collect();
    found.sort();
    found.into_iter().map(|(.., path)| path).collect()
}

fn is_64_bit_elf(path: &Path) -> bool {
    let mut start = [0; 5];
    let file = ptally_base::open_ordinary(path, |_| true);
    file.and_then(|mut file| file.read_exact(&mut start))
        .is_ok()
        && start == *b"\x7fELF\x02"
}
