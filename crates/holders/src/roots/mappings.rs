//! All other memory that may hold pointers: that of unknown allocators, of runtimes whose objects
//! are not read, of the loader, and what the program mapped itself.

use super::{Finder, Rank, Root};
use ptally_ledger::holders::GLOBALS;
use ptally_process::{Region, Runs, Share};

const KERNELS: [&str; 4] = ["[vdso", "[vvar", "[vsyscall", "[uprobes"];
const ANONYMOUS: &str = "[anonymous memory]";

/// What the pointers in `region` are listed under, if it can have any.
fn root_name(region: &Region) -> Option<&'static str> {
    let is_kernels = KERNELS.iter().any(|name| region.name.starts_with(name));
    let is_ours = ptally_ledger::regions::is_profilers(&region.name);
    (region.may_hold_pointers() && !is_kernels && !is_ours).then_some(match region.share {
        Share::Shared => "[shared memory]",
        _ => ANONYMOUS,
    })
}

impl Finder<'_, '_, '_> {
    pub(super) fn mappings(&mut self) {
        let covered: Runs = self.covered.drain(..).collect();
        for region in self.scanner.process.regions() {
            let Some(name) = root_name(region) else {
                continue;
            };
            // The page table does not show which pages of shared memory are in swap.
            self.scanner.reader.met_swap |= region.share == Share::Shared && region.swapped > 0;
            for gap in covered.gaps(region.range()) {
                self.search_for(Root::named(Rank::Mappings, &[GLOBALS, name]), gap);
            }
        }
        for range in &self.scanner.heaps.foreign {
            self.search_for(
                Root::named(Rank::Mappings, &[GLOBALS, ANONYMOUS]),
                range.clone(),
            );
        }
    }
}
