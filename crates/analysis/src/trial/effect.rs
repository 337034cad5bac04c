//! Whether a variant reached the program at all, from a look at its largest process.

use super::Variant;
use super::variants::PRELOAD;
use crate::live::{Depth, ledger_of};
use ptally_base::units::size;
use ptally_ledger::{Explanation, Finding, findings};
use ptally_process::{Pid, Process, Target};
use std::collections::BTreeMap;
use std::fmt;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

/// In a smaller process, shares of memory say nothing.
const LEAST_TELLING: u64 = 4 << 20;
/// An allocator with less than one part in so many of the anonymous memory is not the program's.
const LEAST_SHARE: u64 = 10;

/// Starts of variables' names, each with the allocator or the runtime's row that reads them.
const READERS: [(&str, &str); 15] = [
    ("MALLOC_CONF", "jemalloc"),
    ("MALLOC_ARENA_", "glibc"),
    ("MALLOC_MMAP_", "glibc"),
    ("MALLOC_TRIM_", "glibc"),
    ("MALLOC_TOP_", "glibc"),
    ("GLIBC_TUNABLES", "glibc"),
    ("MIMALLOC_", "mimalloc"),
    ("TCMALLOC_", "tcmalloc"),
    ("SCUDO_", "scudo"),
    ("GOGC", "runtime/go"),
    ("GOMEMLIMIT", "runtime/go"),
    ("GODEBUG", "runtime/go"),
    ("PYTHONMALLOC", "Python"),
    ("JAVA_TOOL_OPTIONS", "runtime/jvm"),
    ("NODE_OPTIONS", "runtime/v8"),
];

/// Why a variant changes nothing for the program.
#[derive(Clone, Debug, PartialEq)]
pub enum NoEffect {
    /// Something between us and the program removed or replaced this variable.
    Cleared(String),
    /// It is linked statically, so nothing can be preloaded.
    Static,
    /// The loader did not load the library.
    NotLoaded,
    /// It has that library anyway.
    AlreadyInUse,
    /// Its executable defines `malloc`, which comes before any library's.
    OwnMalloc,
    /// It calls this allocator by other names than `malloc`.
    BuiltIn(String),
    /// Only so much of so much anonymous memory is from `malloc`.
    LittleFromMalloc([u64; 2]),
    /// This variable is for an allocator or a runtime that it does not use.
    OtherReader(String, &'static str),
    /// None of its code has this variable's name.
    NotRead(String),
}

impl NoEffect {
    /// Whether it holds whatever was measured. The others only explain why nothing changed.
    pub fn is_certain(&self) -> bool {
        matches!(
            self,
            Self::Static | Self::NotLoaded | Self::AlreadyInUse | Self::OwnMalloc
        )
    }

    /// Its name in JSON.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Cleared(_) => "environment-cleared",
            Self::Static => "static",
            Self::NotLoaded => "not-loaded",
            Self::AlreadyInUse => "already-in-use",
            Self::OwnMalloc | Self::BuiltIn(_) => "built-in-allocator",
            Self::LittleFromMalloc(_) => "little-from-malloc",
            Self::OtherReader(..) | Self::NotRead(_) => "not-read",
        }
    }
}

impl fmt::Display for NoEffect {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cleared(name) => write!(
                f,
                "{name} was cleared or replaced before the program started"
            ),
            Self::Static => f.write_str("the program is static, so nothing can be preloaded"),
            Self::NotLoaded => f.write_str("the loader did not load the library"),
            Self::AlreadyInUse => f.write_str("the program uses this library already"),
            Self::OwnMalloc => f.write_str("the program has a built-in malloc"),
            Self::BuiltIn(name) => {
                write!(f, "the program uses its built-in {name}, and not malloc")
            }
            Self::LittleFromMalloc([part, whole]) => {
                write!(
                    f,
                    "only {} of the program's {} is from malloc",
                    size(*part),
                    size(*whole)
                )
            }
            Self::OtherReader(name, reader) => {
                let reader = reader.trim_start_matches("runtime/");
                write!(
                    f,
                    "{name} is read by {reader}, which the program does not use"
                )
            }
            Self::NotRead(name) => {
                write!(f, "nothing in the program or its libraries reads {name}")
            }
        }
    }
}

/// A process of a run, when it had the most anonymous memory.
pub(super) struct Observed {
    /// There is none if it ended first.
    ledger: Option<Explanation>,
    anonymous: u64,
    environment: Option<BTreeMap<String, String>>,
    /// The files of its code.
    modules: Vec<PathBuf>,
    is_static: bool,
    is_python: bool,
    /// Who defines `malloc`, if that could be read.
    malloc: Option<Definer>,
    /// The findings at any time whose remedies are settings, the best first.
    pub remedies: Vec<Finding>,
}

/// In the order in which the loader asks them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Definer {
    Executable,
    Library,
    Libc,
}

impl Definer {
    fn of_malloc(process: &Process) -> Option<Self> {
        let modules = process.modules().iter();
        let definers = modules.filter(|module| process.symbol_in(module, "malloc").is_some());
        let kinds = definers.map(|module| match module {
            _ if is_libc(&module.name) || module.name.starts_with("ld-") => Self::Libc,
            _ if module.is_executable() => Self::Executable,
            _ => Self::Library,
        });
        kinds.min()
    }
}

fn is_libc(name: &str) -> bool {
    ["libc.", "libc-", "ld-musl"]
        .iter()
        .any(|start| name.starts_with(start))
}

impl Observed {
    /// Nothing is learned of a process that is still being loaded, or that ends meanwhile.
    pub fn of(pid: Pid, depth: Depth) -> Option<Self> {
        let target = ptally_os::open(pid).ok()?;
        let regions = &target.snapshot().regions;
        let code = || regions.iter().filter(|region| region.protection.execute);
        let is_static = !code().any(|region| region.file_name().starts_with("ld-"));
        // The kernel maps the vdso after the loader, and the loader maps libc after the preloads.
        let is_loaded = code().any(|region| match is_static {
            true => region.name == "[vdso]",
            false => is_libc(region.file_name()),
        });
        let process = is_loaded.then(|| Process::new(&target, false))?;
        let files = code().filter(|region| region.is_file());
        let mut observed = Self {
            ledger: None,
            anonymous: regions.iter().map(|region| region.anonymous).sum(),
            environment: ptally_os::linux::job::environment(pid),
            modules: files.map(|region| PathBuf::from(&region.name)).collect(),
            is_static,
            is_python: process.symbol("Py_Initialize").is_some(),
            malloc: Definer::of_malloc(&process),
            remedies: Vec::new(),
        };
        (!target.has_ended()).then_some(())?;
        let mut ledger = ledger_of(&target, depth);
        if !target.has_ended() {
            observed.remedies = std::mem::take(&mut ledger.findings);
            (observed.remedies).retain(|found| Variant::remedy(found).is_some());
            observed.ledger = Some(ledger);
        }
        Some(observed)
    }

    /// The larger of the two, with the best remedy of each kind from both.
    pub fn merged_with(mut self, earlier: Option<Self>) -> Self {
        let Some(mut earlier) = earlier else {
            return self;
        };
        let mut all = std::mem::take(&mut self.remedies);
        all.append(&mut earlier.remedies);
        findings::order(&mut all);
        let mut remedies = Vec::<Finding>::new();
        for found in all {
            let is_alike = |kept: &Finding| kept.kind == found.kind;
            if !remedies.iter().any(is_alike) {
                remedies.push(found);
            }
        }
        // A wrapper that has called exec since may have been as large as the program is.
        let is_larger = earlier.anonymous > self.anonymous.max(LEAST_TELLING);
        let says_more = self.ledger.is_none() && self.modules == earlier.modules;
        Self {
            remedies,
            ..if is_larger || says_more {
                earlier
            } else {
                self
            }
        }
    }

    /// Why `variant`, under which this ran, changes nothing. That is so if none of its settings does.
    pub fn no_effect(&self, variant: &Variant, bare: Option<&Self>) -> Option<NoEffect> {
        let reasons = variant
            .environment
            .iter()
            .map(|(name, value)| match &**name {
                PRELOAD if self.is_static => Some(NoEffect::Static),
                _ if self.lacks(name, value) => Some(NoEffect::Cleared(name.clone())),
                PRELOAD => self.ignores_preload(value, bare),
                _ => self.ignores_variable(name),
            });
        reasons.collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    fn lacks(&self, name: &str, value: &str) -> bool {
        // A wrapper may add to a list, and glibc cuts its tunables apart where they stand.
        let first = value.split(':').next().unwrap_or(value);
        (self.environment.as_ref())
            .is_some_and(|all| !all.get(name).is_some_and(|has| has.contains(first)))
    }

    fn has_library(&self, library: &str) -> bool {
        let real = Path::new(library)
            .canonicalize()
            .ok()
            .filter(|_| library.contains('/'));
        self.modules.iter().any(|module| match &real {
            Some(real) => module == real,
            None => (module.file_name().unwrap_or_default().to_string_lossy()).starts_with(library),
        })
    }

    fn ignores_preload(&self, list: &str, bare: Option<&Self>) -> Option<NoEffect> {
        let library = list.split([':', ' ']).find(|name| !name.is_empty())?;
        if !self.has_library(library) {
            return Some(NoEffect::NotLoaded);
        }
        // What follows is about allocators, and the user may preload anything.
        if self.malloc == Some(Definer::Libc) {
            return None;
        } else if self.malloc == Some(Definer::Executable) {
            return Some(NoEffect::OwnMalloc);
        }
        let bare = bare?;
        if bare.has_library(library) {
            return Some(NoEffect::AlreadyInUse);
        }
        let is_replaced = |name: &str| {
            bare.malloc != Some(Definer::Libc) || name.contains("glibc") || name.contains("musl")
        };
        let (heaps, anonymous) = (bare.ledger.as_ref()?.heaps.iter(), bare.anonymous);
        let replaced = heaps.clone().filter(|heap| is_replaced(&heap.allocator));
        let replaced: u64 = replaced.map(|heap| heap.resident).sum();
        (anonymous >= LEAST_TELLING && replaced < anonymous / LEAST_SHARE).then_some(())?;
        Some(match heaps.max_by_key(|heap| heap.resident) {
            Some(heap) if heap.resident > anonymous / 2 => {
                NoEffect::BuiltIn(heap.allocator.clone())
            }
            _ => NoEffect::LittleFromMalloc([replaced, anonymous]),
        })
    }

    fn ignores_variable(&self, name: &str) -> Option<NoEffect> {
        let ledger = self.ledger.as_ref()?;
        let reader = READERS.iter().find(|(start, _)| name.starts_with(start));
        if let Some(&(_, reader)) = reader {
            let heaps = &ledger.heaps;
            let in_heaps: u64 = heaps.iter().map(|heap| heap.resident).sum();
            let is_used = match reader {
                "Python" => self.is_python,
                _ if reader.starts_with("runtime/") => ledger.resident_under(reader) > 0,
                // glibc's heap is not seen until the first malloc.
                "glibc" if heaps.is_empty() => self.malloc == Some(Definer::Libc),
                _ => heaps.iter().any(|heap| {
                    heap.allocator.contains(reader) && heap.resident >= in_heaps / LEAST_SHARE
                }),
            };
            if !is_used {
                return Some(NoEffect::OtherReader(name.to_owned(), reader));
            }
        }
        // jemalloc's name for its variable depends on its build. A script may read any other.
        let is_in_code = name.ends_with("MALLOC_CONF")
            || (reader.is_none() && ledger.resident_under("runtime") == 0 && !self.is_python);
        let is_named = || {
            self.modules
                .iter()
                .any(|file| has_string(file, name).unwrap_or(true))
        };
        (is_in_code && !is_named()).then(|| NoEffect::NotRead(name.to_owned()))
    }
}

/// Whether the file has `name`, and not merely as the end of a longer C string such as
/// `_RJEM_MALLOC_CONF`. Rust's strings follow one another with nothing between.
fn has_string(file: &Path, name: &str) -> Option<bool> {
    let reader = BufReader::new(ptally_base::open_ordinary(file, |_| true).ok()?);
    let strings = reader.split(0).map_while(Result::ok);
    Some(
        strings
            .filter(|string| string.len() >= name.len())
            .any(|string| {
                let string = String::from_utf8_lossy(&string);
                string
                    .match_indices(name)
                    .any(|(at, _)| !string[..at].ends_with('_'))
            }),
    )
}
