//! The recording: one SQLite file that holds symbolized stacks, their changes over time, and ledgers.
//!
//! A [`Writer`] appends [`Batch`]es, each in one transaction, so the file is valid up to its last
//! snapshot whenever the recorder dies. A [`Recording`] reads one, even while it is being written.
#![forbid(unsafe_code)]

mod callsites;
mod column;
mod database;
mod detail;
mod error;
mod frames;
mod hardening;
mod history;
mod home;
mod ids;
mod journal;
mod ledgers;
mod metric;
mod migrations;
mod packed;
mod profile;
mod query;
mod recording;
mod reservation;
mod rows;
mod sites;
mod stacks;
mod thinning;
mod tree;
mod views;
mod waits;
mod writer;

pub use error::Error;
pub use frames::NAMES_PENDING;
pub use ids::{CallsiteId, FrameId, LedgerId, MappingId, Upid, Utid};
pub use ledgers::{At, LedgerInfo};
pub use metric::{Amount, EventKind, Metric};
pub use profile::{Filter, Sample};
pub use query::{Cell, Rows};
pub use recording::Recording;
pub use reservation::{Reservation, check_not_being_written};
pub use rows::*;
pub use sites::Sites;
pub use stacks::StackTable;
pub use tree::{Function, StackTree};
pub use waits::WaitReason;
pub use writer::Writer;

/// SQLite's `application_id` of a recording: "ptal".
pub const APPLICATION_ID: u32 = u32::from_be_bytes(*b"ptal");
/// SQLite's `user_version`: the format that this build writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 3;
