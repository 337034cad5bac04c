//! Event sources in, a recording out, through one model of each process's address space.

pub mod modules;
pub mod space;
pub mod stacks;
