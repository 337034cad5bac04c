//! Stacks as people read them: the user's own line first, and nothing that every stack has.
//!
//! Only views use these. Exports keep every frame, in its true order.

mod blame;
mod line;
mod ranking;
mod reader;
mod stack;
#[cfg(test)]
mod tests;
mod wait;
mod wrappers;

pub use blame::{Blamed, blame};
pub use line::Line;
pub(crate) use line::{is_interpreter, is_machinery, nearness};
pub(crate) use ranking::Held;
pub use ranking::{FunctionRow, Ranking, StackRow};
pub use reader::Reader;
pub use stack::Stack;
