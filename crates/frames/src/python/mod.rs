//! CPython 3.9 to 3.14, in builds with the GIL.
//!
//! A thread's Python frames form a list of their own, apart from the native stack. [`Steps`] walks
//! it, [`Python::describe`] names each call, and [`Python::place`] finds the native frame
//! that runs it.

mod code;
mod layout;
mod lines;
mod place;
mod pool;
mod steps;

pub use layout::{Interpreters, Python, Unsupported, Version};
pub use place::Placed;
pub use pool::{LARGEST_SMALL_OBJECT, POOL_HEADER, POOL_SIZES, PoolHeader};
pub use steps::{Call, Step, Steps};
