//! Object files: symbols, unwind tables and disassembly. Knows no process.
//!
//! [`Module`] is the way in. Two rules hold throughout:
//!
//! - Files are read, never mapped, so one that shrinks while we hold it cannot raise SIGBUS.
//! - Nothing is read or decoded until an address needs it. A profile asks about a few hundred
//!   addresses in files that describe millions.

mod cursor;
mod debug_files;
mod debuginfod;
pub mod demangle;
pub mod disasm;
mod dwarf;
mod error;
pub mod file;
mod go;
mod intervals;
mod module;
mod symbolize;
pub mod symbols;
mod untrusted;
mod warnings;

pub use debug_files::{DebugFolder, DebugSearch};
pub use debuginfod::Debuginfod;
pub use dwarf::types::{Member, Shape, Storage, Type, TypeId, Types};
pub use error::Error;
pub use file::{Architecture, ObjectFile, Segment};
pub use go::{GoProfileVariables, GoUnwind};
pub use module::{Function, Module, Place, SectionBytes, SourceFrame};
pub use symbolize::{Detail, FrameFunction, NamedFrame, is_allocator_entry};
pub use untrusted::Author;
