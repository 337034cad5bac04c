//! The binary tools, against answers known by construction and against the tools they replace.

#[path = "../support/mod.rs"]
mod support;
#[path = "../support/tls.rs"]
mod tls;

mod agreement;
mod debuginfod;
mod disassembly;
mod formats;
mod go;
mod helpers;
mod mutations;
mod pprof;
mod profile_names;
mod protocols;
mod recordings;
