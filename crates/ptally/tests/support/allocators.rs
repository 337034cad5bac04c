//! The allocators that programs are run on.
#![allow(
    dead_code,
    reason = "each test binary uses its own part of this module"
)]

use ptally_ledger::{Explanation, HeapSummary};
use std::env::consts::ARCH;
use std::path::PathBuf;

/// An allocator, and the library that brings it into a program.
pub struct Allocator {
    /// How the name that ptally gives it starts.
    pub name: &'static str,
    pub library: PathBuf,
}

impl Allocator {
    pub fn new(name: &'static str, library: PathBuf) -> Self {
        assert!(
            library.exists(),
            "{library:?} is missing; scripts/test installs it"
        );
        Self { name, library }
    }

    pub fn glibc() -> Self {
        Self {
            name: "glibc",
            library: PathBuf::new(),
        }
    }

    pub fn jemalloc() -> Self {
        Self::new("jemalloc 5.3", system_library("libjemalloc.so.2"))
    }

    pub fn mimalloc() -> Self {
        Self::new("mimalloc 2", system_library("libmimalloc.so.2"))
    }

    pub fn tcmalloc() -> Self {
        Self::new(
            "gperftools tcmalloc",
            system_library("libtcmalloc_minimal.so.4"),
        )
    }

    pub fn scudo() -> Self {
        let folder = "/usr/lib/llvm-14/lib/clang/14.0.6/lib/linux";
        Self::new(
            "scudo",
            format!("{folder}/libclang_rt.scudo_standalone-{ARCH}.so").into(),
        )
    }

    pub fn android_scudo() -> Self {
        let library = crate::support::tool("scudo-android").join("libscudo.so");
        Self::new("scudo (Android's configuration)", library)
    }

    pub fn all() -> [Self; 5] {
        [
            Self::glibc(),
            Self::jemalloc(),
            Self::mimalloc(),
            Self::tcmalloc(),
            Self::scudo(),
        ]
    }

    /// This allocator's summary, which must be the ledger's largest.
    #[track_caller]
    pub fn heap_in<'l>(&self, ledger: &'l Explanation) -> &'l HeapSummary {
        let heap = ledger.heaps.iter().max_by_key(|heap| heap.resident);
        let heap =
            heap.unwrap_or_else(|| panic!("{} was not found: {:?}", self.name, ledger.notes));
        assert!(
            heap.allocator.starts_with(self.name),
            "{} is not {}",
            heap.allocator,
            self.name
        );
        heap
    }
}

pub fn system_library(name: &str) -> PathBuf {
    format!("/usr/lib/{ARCH}-linux-gnu/{name}").into()
}

/// A file that scripts/conda/allocators installs.
pub fn installed(path: &str) -> PathBuf {
    crate::support::conda("allocators").join(path)
}

/// The counter as the ledger's named terms give it.
pub fn counter_by_terms(live: u64, counter: &ptally_process::Counter) -> u64 {
    let named = counter
        .terms
        .iter()
        .filter(|term| term.name != "not accounted for");
    live.strict_add_signed(named.map(|term| term.bytes).sum())
}

/// The mimalloc of a later `suite` of Debian, and its version.
pub fn debian_mimalloc(suite: &str) -> (PathBuf, String) {
    let root = crate::support::conda("newer-debian").join(suite);
    let version = std::fs::read_to_string(root.join("libmimalloc3.version")).unwrap();
    let library = root.join(format!("usr/lib/{ARCH}-linux-gnu/libmimalloc.so.3"));
    (
        library,
        version.split(['+', '-']).next().unwrap().to_owned(),
    )
}
