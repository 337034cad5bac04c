//! V8, as node embeds it: the JavaScript that runs in a machine frame.
//!
//! [`Heap::sites`] tells what runs in a frame, in a few reads and with a key to cache by.
//! [`Heap::calls`] expands that into the calls that were inlined, and [`Heap::describe`] names one.

mod bytes;
mod code;
mod function;
mod heap;
mod layout;
mod maglev;
mod positions;
mod safepoints;
mod stack;
mod strings;
#[cfg(test)]
mod tests;

pub use function::{Call, Description, push_all};
pub use heap::{Caches, Heap, Table, hash};
pub use layout::{Layout, MAJOR_VERSION, PAGE_ALIGNMENT, PAGE_RECORDS, PageRecord};
pub use positions::Calls;
pub use stack::{Frame, Interrupted, Running, Site, Stub, is_marker};
