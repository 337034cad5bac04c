//! A process as ptally reads it. A running one, a saved map and a test's arrays look alike.
//!
//! A [`Target`] supplies the kernel's view and the bytes. A [`Process`] wraps it for those who walk
//! its structures: reads are cached, and never fault a page in. This crate does no I/O of its own,
//! and knows no allocator or runtime.
#![forbid(unsafe_code)]

mod address;
pub mod cgroup;
pub mod core_file;
mod descriptors;
mod environment;
pub mod fake;
mod figures;
mod frozen;
mod ids;
mod memory;
mod module;
mod process;
pub mod pthreads;
mod region;
mod remedy;
mod runs;
mod runtime_frame;
pub mod smaps;
mod structures;
mod target;

pub use address::{Address, AddressRange};
pub use descriptors::{Held, MemoryFile, MemoryFileKind};
pub use figures::{Census, CensusRow, Counter, How, Term};
pub use frozen::{Frozen, pages_to_copy};
pub use ids::{Pid, Tid};
pub use module::Module;
pub use process::Process;
pub use region::{Protection, Region, RegionOwner, Share};
pub use remedy::{Options, Remedy};
pub use runs::Runs;
pub use runtime_frame::RuntimeFrame;
pub use structures::WORD;
pub use target::{Pages, Relative, Snapshot, Target, Thread};
