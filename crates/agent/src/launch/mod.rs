//! Decides whether a program can load the agent, and gives it the environment to do so.
//!
//! The loader complains on the program's own stderr about a preload that it cannot use. So the
//! agent is offered only where it will load; any other program runs with its environment as it
//! was, and is listed as unrecorded.

pub(crate) mod child;
pub(crate) mod environment;
mod probe;
pub(crate) mod yama;

pub use crate::address_limit::is_costly;
pub use crate::sys::capabilities_after_exec;
pub use child::may_pass_on;
pub use environment::InheritedState;
pub use probe::{Verdict, flavour_named_in, probe};
