//! System calls: tracing them, decoding them and taking their stacks.

mod call;
mod call_stacks;
mod constants;
mod decode;
mod reaper;
mod reports;
mod selection;
mod signatures;
mod source;
mod tracepoints;
mod tracer;
mod tracers;

pub use call::{Call, Errno, Outcome};
pub use call_stacks::{CallStacks, MAPPING_CALLS};
pub use constants::signal_name;
pub use decode::{Arguments, Decoder, Style, signal_details};
pub use reaper::Reaper;
pub use selection::Selection;
pub use source::Syscalls;
pub use tracer::{Event, Finished, Observer, Progress, TICK, Thread, Tracer};
