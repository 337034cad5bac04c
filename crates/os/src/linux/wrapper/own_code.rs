//! Gives back the pages of ptally's own file that only its start has needed.

use crate::linux::procfs;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// Unmaps the pages of our code and constants. Those that are still needed come back from the page
/// cache. The loader's tables, the parser of flags and the setting up are a third of them.
pub fn shed_start_up() {
    shed();
}

fn shed() -> Option<()> {
    const PRESENT_OR_SWAPPED: u64 = 3 << 62;
    const OF_FILE: u64 = 1 << 61;
    let (page, here) = (procfs::page_size(), shed as *const () as u64);
    let regions = procfs::regions_in("/proc/self/maps").ok()?;
    let code = (regions.iter()).position(|it| (it.start.0..it.end.0).contains(&here))?;
    let map = File::open("/proc/self/pagemap").ok()?;
    // The segments up to the code are read-only from the start.
    let own = regions[..=code]
        .iter()
        .filter(|it| it.is_file() && it.inode == regions[code].inode);
    for region in own.filter(|region| !region.protection.write) {
        let mut entries = vec![[0; 8]; (region.size() / page) as usize];
        (map.read_exact_at(entries.as_flattened_mut(), region.start.0 / page * 8)).ok()?;
        // A debugger's breakpoints and a profiler's patches are in copies, which must stay.
        let is_copy = |entry: u64| entry & PRESENT_OR_SWAPPED != 0 && entry & OF_FILE == 0;
        if !entries.into_iter().map(u64::from_ne_bytes).any(is_copy) {
            let (start, bytes) = (region.start.0 as *mut _, region.size() as usize);
            // SAFETY: every page is the file's own, and so reads the same when it is next touched.
            unsafe { libc::madvise(start, bytes, libc::MADV_DONTNEED) };
        }
    }
    Some(())
}
