//! The addresses of the runtimes' areas, for a reader that needs no more of them.

use crate::{Overhead, Owner, Sink};
use ptally_process::{Address, Census, How, Process, Remedy, Runs};
use std::ops::Range;

/// What the runtimes in `process` have taken for themselves.
pub fn areas(process: &Process) -> Runs {
    let mut ranges = Vec::new();
    crate::claim_areas(process, &mut ranges);
    ranges.into_iter().collect()
}

impl Sink for Vec<Range<Address>> {
    fn owner(&mut self, _path: &str, _label: &str, _how: How) -> Owner {
        Owner(0)
    }

    fn loader(&mut self) -> Owner {
        Owner(1)
    }

    fn claim(&mut self, range: Range<Address>, owner: Owner) {
        if owner != self.loader() {
            self.push(range);
        }
    }

    fn carve(&mut self, _from: Owner, _path: &str, _bytes: u64, _how: How) {}

    fn census(&mut self, _row: &'static str, _census: Census) {}

    fn finding(&mut self, _: Overhead, _: u64, _: &[&str], _: &str, _: Remedy) {}

    fn note(&mut self, _text: &str) {}

    fn note_if_unexplained(&mut self, _text: &str) {}
}
