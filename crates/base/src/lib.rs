//! What every layer of ptally shares. It knows no process, binary or recording.
#![forbid(unsafe_code)]

mod diagnostic;
mod file;
mod id;
mod mirror;
mod provenance;
mod text;
pub mod units;

pub use diagnostic::Diagnostic;
pub use file::open_ordinary;
pub use mirror::Mirror;
pub use provenance::{Language, Origin, Provenance};
pub use text::{acts_on_terminal, decode, printable};
