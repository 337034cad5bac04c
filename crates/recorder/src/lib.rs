//! Event sources in, a recording out, through one model of each process's address space.
//!
//! A [`Session`] runs on three threads. The caller's reads events and keeps the [`model`]. A
//! second symbolizes and writes snapshots, and a third takes ledgers, so that neither makes the
//! recorded program wait.
// Nothing is recorded on Android.
#![cfg(not(target_os = "android"))]
#![forbid(unsafe_code)]

pub mod cpu;
#[cfg(target_os = "linux")]
pub mod heap;
#[cfg(target_os = "linux")]
mod ledgers;
pub mod model;
pub mod modules;
#[cfg(target_os = "linux")]
mod pace;
pub mod processes;
mod ranges;
mod scribe;
#[cfg(target_os = "linux")]
mod session;
pub mod source;
pub mod space;
pub mod stacks;
pub mod symbolizer;
#[cfg(target_os = "linux")]
pub mod syscalls;
pub mod unwind;

#[cfg(target_os = "linux")]
pub use session::{Options, Session, Waker};
