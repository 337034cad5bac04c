//! Lets a program tell ptally whose its memory is.
//!
//! Unless the program runs under `ptally record`, every function here tests one pointer and
//! returns. On systems other than Linux on x86-64 or aarch64 they compile to nothing.
//!
//! ```
//! use ptally_reporter::{Kind, Owner, Reporter};
//!
//! let plugin = Owner::named("plugins/spelling");
//! let dictionary = plugin.scope(|| vec![0_u8; 1 << 20]);
//!
//! let _reporter = Reporter::add("textures", |sink| {
//!     sink.report("gfx/textures", Kind::NonHeap, 4096, "Mapped texture data.");
//! });
//! ptally_reporter::safe_point();
//! # drop(dictionary);
//! ```
//!
//! C and C++ programs get the same from `include/ptally.h`.

mod agent;
mod allocator;
mod owner;
mod reporter;

pub use allocator::{Pool, Profiled};
pub use owner::{Owner, Scope, forget_range};
pub use reporter::{Kind, Reporter, Sink, report_now, safe_point};
