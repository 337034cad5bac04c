//! What recordings, saved ledgers and running processes show, as data. Nothing here prints.
//!
//! [`open`] turns a name from the command line into a [`Source`], and the modules ask questions of
//! that. Their sentences hold the target's text as it is, so a view must escape them.
#![forbid(unsafe_code)]

pub mod annotate;
pub mod answer;
mod attached;
pub mod budget;
mod cores;
pub mod coverage;
pub mod diff;
pub mod growth;
pub mod holders;
mod lead;
pub mod ledgers;
pub mod live;
pub mod modules;
pub mod moment;
pub mod owners;
pub mod page;
pub mod rollup;
mod source;
pub mod stacks;
#[cfg(target_os = "linux")]
pub mod trial;
pub mod waiting;
pub mod watch;
pub mod workers;

pub use cores::Core;
pub use source::{Content, Expected, Source, open, open_cgroup, open_under};
