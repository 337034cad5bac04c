//! One source per managed runtime. They run before the allocators, so an area that a runtime
//! took from malloc is the runtime's.

mod go;
mod jvm;
mod peek;
mod python;
mod v8;

use crate::{Claims, Process};

/// Every runtime source, in the order they run.
pub(crate) const ALL: &[fn(&Process, &mut Claims)] =
    &[jvm::claim, go::claim, python::claim, v8::claim];
