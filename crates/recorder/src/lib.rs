//! Event sources in, a recording out, through one model of each process's address space.
//!
//! A [`Session`] polls its [`source`]s on the caller's thread, which keeps the [`model`]. Other
//! threads symbolize, write snapshots and take ledgers, so that none of that makes the recorded
//! program wait.
// Nothing is recorded on Android.
#![cfg(not(target_os = "android"))]
#![forbid(unsafe_code)]

pub mod cpu;
#[cfg(target_os = "linux")]
mod family;
#[cfg(target_os = "linux")]
pub mod heap;
pub mod model;
pub mod modules;
#[cfg(target_os = "linux")]
pub mod monitor;
mod naming;

pub mod processes;
mod ranges;
mod resolver;
mod session;
pub mod source;
pub mod space;
pub mod stacks;
pub mod symbolizer;
#[cfg(target_os = "linux")]
pub mod syscalls;
pub mod unwind;
#[cfg(target_os = "linux")]
pub mod waits;
mod waker;
mod writer;

pub use session::{Options, Session};
pub use waker::Waker;
