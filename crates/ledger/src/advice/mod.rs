//! The findings that belong to no one allocator or runtime.

mod kernel;
mod live;
mod outside;

use crate::{Claims, Explanation};
use ptally_process::Process;

/// Adds what follows from the finished rows to the findings of `claims`.
pub(crate) fn add(process: &Process, claims: &mut Claims, explanation: &mut Explanation) {
    kernel::advise(process, claims, explanation);
    if process.wants_blocks() {
        outside::measure(process, claims, explanation);
        live::advise(process, claims, explanation);
    }
}
