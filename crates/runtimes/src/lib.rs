//! Finds the areas of managed runtimes, a module for each, and tells a [`Sink`] of them.
//!
//! Everything that is read is untrusted: a structure is believed only if it agrees with another.
#![forbid(unsafe_code)]

mod areas;
pub mod blocks;
pub mod frames;
pub mod go;
mod jvm;
mod php;
pub mod python;
mod reservations;
mod ruby;
mod sink;
mod spidermonkey;
#[cfg(test)]
mod tests;
pub mod v8;

pub use areas::areas;
pub use go::objects::GoHeap;
pub use python::classes::{Class, Family};
pub use python::collector::Collector as PythonCollector;
pub use python::locals::Locals;
pub use python::objects::{Part, PythonHeap};
pub use sink::{Arena, Overhead, Owner, Sink};

use ptally_base::{Language, Origin};
use ptally_process::{Address, Module, Process};

/// Tells `sink` of the areas of every runtime in `process`.
pub fn claim_areas(process: &Process, sink: &mut dyn Sink) {
    for claim in [
        jvm::claim,
        go::claim,
        python::claim,
        ruby::claim,
        php::claim,
        v8::claim,
        spidermonkey::claim,
    ] {
        process.forget_obstacles();
        claim(process, sink);
    }
}

/// Who wrote a function that the agent has named, as far as its names tell.
pub fn origin(language: Language, function: &str, file: &str) -> Origin {
    match language {
        Language::Python => python::origin(function, file),
        Language::JavaScript => v8::origin(file),
        _ => Origin::Client,
    }
}

/// The executable, or the library whose name starts with one of `libraries`, that exports
/// `symbol`. Asking no other module keeps this cheap in a process without the runtime.
fn exporter<'p>(
    process: &'p Process,
    libraries: &[&str],
    symbol: &str,
) -> Option<(&'p Module, Address)> {
    let is_named = |module: &Module| libraries.iter().any(|l| module.name.starts_with(l));
    (process.modules().iter())
        .filter(|module| module.is_executable() || is_named(module))
        .find_map(|module| Some((module, process.symbol_in(module, symbol)?)))
}
