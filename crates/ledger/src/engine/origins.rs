//! Claims that need no knowledge of any allocator or runtime.

use crate::{Claims, Recorded, owners, path, regions};
use ptally_process::{Address, Process};

pub(super) fn claim_profiler(process: &Process, recorded: &Recorded, claims: &mut Claims) {
    let mut ranges = recorded.profiler_ranges.clone();
    let library = recorded.profiler_library.as_deref();
    let is_ours = |name: &str| {
        regions::is_profilers(name)
            || library.is_some_and(|library| name.trim_end_matches(" (deleted)") == library)
    };
    let regions = process
        .regions()
        .iter()
        .filter(|region| is_ours(&region.name));
    ranges.extend(regions.map(|region| region.range()));
    for module in process
        .modules()
        .iter()
        .filter(|module| is_ours(&module.path))
    {
        ranges.extend(module.bss.iter().map(|bss| anonymous_pages(process, bss)));
    }
    for range in ranges {
        claims.counted(range, path::PROFILER, "ptally");
    }
}

/// The pages of a bss that follow the file's last page. The kernel may have merged them with a
/// neighbour, so only the program headers tell where they end.
fn anonymous_pages(process: &Process, bss: &std::ops::Range<Address>) -> std::ops::Range<Address> {
    let page_up = |address: Address| {
        address
            .checked_align_up(process.page_size())
            .unwrap_or_default()
    };
    page_up(bss.start)..page_up(bss.end)
}

pub(super) fn claim_bss(process: &Process, claims: &mut Claims) {
    for module in process.modules() {
        let Some(first) = process.region_at(module.range.start) else {
            continue;
        };
        for bss in &module.bss {
            let path = format!("{}/bss", regions::file_row(first));
            let owner = claims.origin(path, format!("bss: {}", module.path));
            claims.claim(anonymous_pages(process, bss), owner);
        }
    }
}

/// Recorded mappings name anonymous memory only: a file's name says more than its caller's.
pub(super) fn claim_mappings(process: &Process, recorded: &Recorded, claims: &mut Claims) {
    // Of equal claims the first wins, so the program's own names come before its functions'.
    let declared = recorded
        .declared
        .iter()
        .flat_map(|declared| declared.ranges.iter().chain(&declared.mappings));
    let declared = declared.filter(|owned| owners::fault_of(&owned.owner).is_none());
    let declared = declared.map(|owned| (&owned.range, owned.owner.to_string(), &*owned.owner));
    let by_function = recorded.mappings.iter().map(|mapping| {
        (
            &mapping.range,
            path::escape(&mapping.owner),
            &*mapping.owner,
        )
    });
    for (range, path, name) in declared.chain(by_function) {
        let owner = claims.origin(format!("mmap/{path}"), format!("mmap: {name}"));
        for region in process.regions_in(range.clone()) {
            if region.is_anonymous() && region.name.is_empty() {
                claims.claim(
                    region.start.max(range.start)..region.end.min(range.end),
                    owner,
                );
            }
        }
    }
}
