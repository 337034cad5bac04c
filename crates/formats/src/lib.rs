//! Other tools' files and protocols, and ptally's own JSON, in and out.
//!
//! A module translates between one format and the model. What a figure means is not its business.
#![forbid(unsafe_code)]

pub mod about_memory;
mod export;
pub mod firefox;
pub mod folded;
pub mod heapprofd;
pub mod holders;
pub mod json;
pub mod json_line;
pub mod ledger_file;
pub mod map_json;
pub mod perfetto;
pub mod pprof;
pub mod prometheus;
mod protobuf;
pub mod pyroscope;
pub mod rows;
pub mod saved;
