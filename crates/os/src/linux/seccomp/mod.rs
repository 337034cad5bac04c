//! Seccomp: the filter that the tracer can install, and those that ptally itself runs under.

mod filter;
mod foreign;
mod probe;
mod rehearsal;
mod stand_ins;

pub use filter::Filter;
pub(super) use filter::NATIVE_ARCH;
pub use foreign::{Filters, filters_of};
pub use probe::{Call, allows, check, is_confined, is_forbidden, survives};
pub use rehearsal::fatal_calls;
pub use stand_ins::{anonymous_file, pipe};
