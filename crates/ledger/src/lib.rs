//! Accounts for every resident byte of a process: snapshot in, tree out. No I/O.
//!
//! The kernel's map, the runtimes, the allocators and a recording make claims on address ranges.
//! The engine ([`explain`]) settles the claims, intersects them with the resident pages, and
//! returns an [`Explanation`] whose entries sum to RSS.
#![forbid(unsafe_code)]

mod advice;
mod block_list;
pub mod carry;
pub mod cgroup;
mod claims;
mod engine;
mod explanation;
mod finding;
pub mod findings;
pub mod fold;
pub mod forks;
pub mod glossary;
mod heap;
pub mod holders;
mod huge_pages;
mod likeness;
pub mod owners;
pub mod path;
mod recorded;
pub mod regions;
mod small_objects;
mod stacks;
#[cfg(test)]
mod tests;
pub mod touched;
mod tree;

pub use block_list::{BlockList, Blocks};
pub use engine::{explain, map};
pub use explanation::*;
pub use finding::{Finding, FindingKind};
pub use heap::{PagePicture, Vtables, class_name};
pub use recorded::*;
pub use tree::{Folding, Tree};

use claims::Claims;
use heap::PageTally;
