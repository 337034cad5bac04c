//! A frame of a language that a runtime interprets, or compiles as it runs.

use ptally_base::Provenance;

/// One function of a stack, as its runtime describes it. An inlined call is a frame of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RuntimeFrame {
    /// Its name, with its class if it has one.
    pub function: String,
    /// Its source file.
    pub file: Option<String>,
    /// The line that runs, counted from 1.
    pub line: Option<u32>,
    /// Its language, and who wrote it.
    pub provenance: Provenance,
    /// Whether it runs as generated machine code.
    pub is_compiled: bool,
}
