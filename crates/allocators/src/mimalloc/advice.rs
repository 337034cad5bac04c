//! mimalloc's remedies, in the terms of the program that has it built in.

use crate::Host;
use ptally_process::{Module, Process, Remedy};

/// How a program's author can have mimalloc collect.
#[derive(Clone, Copy)]
pub(super) enum Collect {
    Directly,
    ThroughPyarrow,
    /// A script cannot call a copy that is hidden in its interpreter or in an extension.
    Never,
}

impl Collect {
    /// For the copy in `module`, if that is known.
    pub fn of(process: &Process, module: Option<&Module>) -> Self {
        let is_exported = || match module {
            Some(module) => process.symbol_in(module, "mi_collect").is_some(),
            None => process.symbol("mi_collect").is_some(),
        };
        match Host::of(process) {
            Host::Python if is_arrow(module) => Self::ThroughPyarrow,
            Host::Python | Host::Ruby | Host::Php | Host::Node if !is_exported() => Self::Never,
            _ => Self::Directly,
        }
    }

    /// `when` follows the call in a sentence.
    pub fn remedy(self, when: &str) -> Remedy {
        Remedy::new(match self {
            Self::Directly => format!("call `mi_collect(true)` {when}"),
            Self::ThroughPyarrow => {
                format!("call `pyarrow.mimalloc_memory_pool().release_unused()` {when}")
            }
            Self::Never => "do the work that makes the short-lived data in a child process, \
                 since a script cannot call this built-in mimalloc"
                .to_owned(),
        })
    }
}

fn is_arrow(module: Option<&Module>) -> bool {
    module.is_some_and(|module| module.name.starts_with("libarrow"))
}

/// In Arrow, it is release 3 itself that asks for huge pages, and not the program.
pub(super) fn without_huge_pages(process: &Process, module: Option<&Module>) -> Option<Remedy> {
    const ALLOW: &str = "MIMALLOC_ALLOW_THP";
    let is_asked = is_arrow(module) && !process.target().has_huge_pages_by_default();
    (is_asked && process.variable(ALLOW).as_deref() != Some("0"))
        .then(|| Remedy::setting([(ALLOW.to_owned(), "0".to_owned())]))
}
