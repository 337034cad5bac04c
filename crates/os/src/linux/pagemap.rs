//! Which pages of a process are resident, from `/proc/PID/pagemap`.

use ptally_process::{Address, AddressRange, Pages, Region, Runs};
use std::cell::Cell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

/// `struct pm_scan_arg` of `linux/fs.h`.
#[repr(C)]
#[derive(Default)]
struct ScanRequest {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// `struct page_region` of `linux/fs.h`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ScannedRun {
    start: u64,
    end: u64,
    categories: u64,
}

/// `_IOWR('f', 16, struct pm_scan_arg)`, since Linux 6.7.
const PAGEMAP_SCAN: u32 = 0xc060_6610;
const PAGE_IS_PRESENT: u64 = 1 << 3;
const PAGE_IS_SWAPPED: u64 = 1 << 4;
const PAGE_IS_PFNZERO: u64 = 1 << 5;

const ENTRY_PRESENT: u64 = 1 << 63;
const ENTRY_SWAPPED: u64 = 1 << 62;
const ENTRY_EXCLUSIVE: u64 = 1 << 56;

/// The kernel has moved a page, even a huge one, in about this time.
const MIGRATION: Duration = Duration::from_millis(1);

/// Without `PAGEMAP_SCAN`, each GiB of addresses takes a millisecond even if it is empty. A search
/// from either end of a region gives up after this much emptiness, and more for each resident byte.
const PATIENCE: u64 = 32 << 30;
const PATIENCE_PER_BYTE: u64 = 64;
const ENTRIES_PER_READ: u64 = 1 << 13;

pub(super) struct PageMap<'a> {
    pub file: File,
    /// The process's `mem` file, to tell the zero page where the kernel does not.
    pub memory: &'a File,
    pub page_size: u64,
    /// The resident bytes that a search gave up on.
    pub unplaced: Cell<u64>,
}

impl PageMap<'_> {
    /// The states of the pages of `regions`. Only regions that are partly resident cost anything.
    pub fn read(&self, regions: &[Region]) -> Pages {
        let mut pages = Pages::default();
        let (mut can_scan, mut may_wait) = (true, true);
        for region in regions {
            if region.resident == region.size() {
                pages.resident.push(region.range());
            } else if region.resident + region.swapped + region.hugetlb > 0 {
                let mut found = self.read_region(region, &mut can_scan);
                // A page that the kernel is migrating shows as swapped, though it is resident. So does a
                // guard marker, which stays so: hence one wait serves all regions.
                if found.swapped.bytes() > 0 && region.swapped == 0 {
                    if std::mem::take(&mut may_wait) {
                        std::thread::sleep(MIGRATION);
                    }
                    found = self.read_region(region, &mut can_scan);
                }
                pages.resident.extend(found.resident.iter());
                pages.uncharged.extend(found.uncharged.iter());
                pages.swapped.extend(found.swapped.iter());
            }
            if region.is_anonymous() && (1..region.resident).contains(&region.shared()) {
                for run in pages.resident.within(region.range()) {
                    // A failure leaves the kernel's count of them, without their places.
                    let _ = self.find_shared(run, &mut pages.shared);
                }
            }
        }
        pages
    }

    /// Only the entries tell which pages of a resident `run` are shared since a fork.
    fn find_shared(&self, run: Range<Address>, shared: &mut Runs) -> io::Result<()> {
        let (page, mut at) = (self.page_size, run.start);
        let mut buffer = Vec::new();
        while at < run.end {
            for entry in self.entries(at..run.end, &mut buffer)?.iter().map(value) {
                if entry & (ENTRY_PRESENT | ENTRY_EXCLUSIVE) == ENTRY_PRESENT {
                    shared.push(at..at + page);
                }
                at += page;
            }
        }
        Ok(())
    }

    /// The entries of the first pages of `range`.
    fn entries<'b>(
        &self,
        range: Range<Address>,
        buffer: &'b mut Vec<[u8; 8]>,
    ) -> io::Result<&'b [[u8; 8]]> {
        let count = range.size().div_ceil(self.page_size).min(ENTRIES_PER_READ);
        buffer.resize(count as usize, [0; 8]);
        let offset = range.start / self.page_size * 8;
        self.file.read_exact_at(buffer.as_flattened_mut(), offset)?;
        Ok(buffer)
    }

    fn read_region(&self, region: &Region, can_scan: &mut bool) -> Pages {
        let mut pages = Pages::default();
        *can_scan = *can_scan && self.scan_region(region, &mut pages).is_ok();
        if !*can_scan {
            // A failure leaves the region's bytes with no address, and so unexplained.
            let _ = self.read_entries(region, &mut pages);
        }
        pages
    }

    /// A heap is often resident but for its end. If all that a region lacks is found there, the
    /// page tables of the rest need not be walked again.
    fn scan_region(&self, region: &Region, pages: &mut Pages) -> io::Result<()> {
        /// The end may have a few resident pages among the absent ones, or a huge one.
        const MARGIN: u64 = 4 << 20;
        let lacking = region.size().saturating_sub(region.resident);
        let end_bytes = (lacking + MARGIN).next_multiple_of(self.page_size);
        if end_bytes <= region.size() / 8 {
            let (end, mut found) = (region.end - end_bytes..region.end, Pages::default());
            self.scan(region, end.clone(), &mut found)?;
            let resident: u64 = found
                .resident
                .within(end.clone())
                .map(|run| run.end - run.start)
                .sum();
            if end_bytes - resident == lacking {
                pages.resident.push(region.start..end.start);
                return self.scan(region, end, pages);
            }
        }
        self.scan(region, region.range(), pages)
    }

    /// Asks the kernel for the runs in `part` of `region`. It skips empty page tables, so reserved space is free.
    fn scan(&self, region: &Region, part: Range<Address>, pages: &mut Pages) -> io::Result<()> {
        let mut runs = [ScannedRun::default(); 256];
        let part = part.start.0..part.end.0;
        let mut start = part.start;
        while start < part.end {
            let mut request = ScanRequest {
                size: size_of::<ScanRequest>() as u64,
                start,
                end: part.end,
                vec: runs.as_mut_ptr() as u64,
                vec_len: runs.len() as u64,
                category_anyof_mask: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
                return_mask: PAGE_IS_PRESENT | PAGE_IS_SWAPPED | PAGE_IS_PFNZERO,
                ..ScanRequest::default()
            };
            // SAFETY: the kernel writes to `request`, and at most `vec_len` elements to `runs`.
            let found =
                unsafe { libc::ioctl(self.file.as_raw_fd(), PAGEMAP_SCAN as _, &mut request) };
            let found = usize::try_from(found).map_err(|_| io::Error::last_os_error())?;
            for run in &runs[..found] {
                let range = Range::of(run.start..run.end);
                match run.categories {
                    PAGE_IS_PRESENT if region.hugetlb == 0 => pages.resident.push(range),
                    PAGE_IS_SWAPPED => pages.swapped.push(range),
                    _ => pages.uncharged.push(range),
                }
            }
            start = if found < runs.len() {
                part.end
            } else {
                runs[found - 1].end
            };
        }
        Ok(())
    }

    /// Reads one entry per page, for kernels that cannot scan.
    fn read_entries(&self, region: &Region, pages: &mut Pages) -> io::Result<()> {
        let page = self.page_size;
        let mut present: Vec<(Range<Address>, bool)> = Vec::new();
        let (mut buffer, mut swapped) = (Vec::new(), Vec::new());
        let (mut unread, mut present_bytes, mut certain) = (region.range(), 0, 0);
        let all = region.resident + region.swapped + region.hugetlb;
        for is_backwards in [false, true] {
            let mut patience = PATIENCE + PATIENCE_PER_BYTE * all;
            // Stopping once everything is found spares the empty end of a large reservation.
            while !unread.is_empty() && certain < all && patience > 0 {
                let size = unread.size().min(ENTRIES_PER_READ * page);
                let part = match is_backwards {
                    false => unread.start..unread.start + size,
                    true => unread.end - size..unread.end,
                };
                unread = match is_backwards {
                    false => part.end..unread.end,
                    true => unread.start..part.start,
                };
                let entries = self.entries(part.clone(), &mut buffer)?;
                let are_alike =
                    entries[1..].as_flattened() == entries[..entries.len() - 1].as_flattened();
                if are_alike && value(&entries[0]) & (ENTRY_PRESENT | ENTRY_SWAPPED) == 0 {
                    patience = patience.saturating_sub(size);
                    continue;
                }
                for (at, entry) in part.every(page).zip(entries.iter().map(value)) {
                    if entry & ENTRY_PRESENT != 0 {
                        let is_charged = entry & ENTRY_EXCLUSIVE != 0 || !region.is_anonymous();
                        match present.last_mut() {
                            Some((run, alike)) if run.end == at && *alike == is_charged => {
                                run.end += page
                            }
                            _ => present.push((at..at + page, is_charged)),
                        }
                        present_bytes += page;
                        certain += u64::from(is_charged) * page;
                    } else if entry & ENTRY_SWAPPED != 0 {
                        swapped.push(at..at + page);
                        certain += page;
                    }
                }
            }
        }
        if !unread.is_empty() && certain < all {
            (self.unplaced).update(|bytes| bytes + region.resident.saturating_sub(present_bytes));
        }
        pages.swapped = swapped.into_iter().collect();
        present.sort_unstable_by_key(|(run, _)| run.start);
        // A page that others map too is the zero page or is shared since a fork. The region's
        // charge tells how many are the zero page, and their contents tell which.
        let mut surplus = present_bytes.saturating_sub(region.resident);
        for (run, is_charged) in present {
            for start in run.every(page) {
                if region.hugetlb > 0 || (!is_charged && surplus > 0 && self.is_zero(start)) {
                    surplus = surplus.saturating_sub(page);
                    pages.uncharged.push(start..start + page);
                } else {
                    pages.resident.push(start..start + page);
                }
            }
        }
        Ok(())
    }

    fn is_zero(&self, page: Address) -> bool {
        let mut bytes = vec![0; self.page_size as usize];
        self.memory.read_exact_at(&mut bytes, page.0).is_ok() && bytes.iter().all(|&byte| byte == 0)
    }
}

fn value(entry: &[u8; 8]) -> u64 {
    u64::from_ne_bytes(*entry)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::hint::black_box;

    fn own_map(memory: &File) -> PageMap<'_> {
        PageMap {
            file: File::open("/proc/self/pagemap").unwrap(),
            memory,
            page_size: super::super::procfs::page_size(),
            unplaced: Cell::default(),
        }
    }

    #[test]
    fn entries_tell_written_pages_from_the_zero_page() {
        let page = super::super::procfs::page_size();
        // Large enough that malloc maps it afresh, and too small to hold a huge page.
        let mut block = vec![0_u8; 1 << 20];
        let skip = block.as_ptr().align_offset(page as usize) + page as usize;
        let start = Address(block[skip..].as_ptr() as u64);
        for (index, bytes) in block[skip..].chunks_mut(page as usize).take(8).enumerate() {
            match index {
                1 | 6 => *black_box(&mut bytes[0]) = 1,
                3 => assert_eq!(*black_box(&bytes[0]), 0),
                _ => {}
            }
        }
        let region = Region {
            start,
            end: start + 8 * page,
            resident: 2 * page,
            ..Region::default()
        };
        let memory = File::open("/proc/self/mem").unwrap();
        let map = own_map(&memory);
        let mut by_entries = Pages::default();
        map.read_entries(&region, &mut by_entries).unwrap();

        let nth = |index: u64| start + index * page..start + (index + 1) * page;
        for pages in [by_entries, map.read(&[region])] {
            assert_eq!(pages.resident, [nth(1), nth(6)].into_iter().collect());
            assert_eq!(pages.uncharged, [nth(3)].into_iter().collect());
        }
    }

    #[test]
    fn entries_are_read_near_the_ends_of_a_vast_region_and_the_rest_is_counted() {
        const SIZE: u64 = 4 * PATIENCE;
        let page = super::super::procfs::page_size();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let written = [page, SIZE / 2, SIZE - 3 * page];
        // SAFETY: a new mapping overlaps nothing, and the writes are within it.
        let start = unsafe {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let start = libc::mmap(std::ptr::null_mut(), SIZE as usize, access, flags, -1, 0);
            assert_ne!(start, libc::MAP_FAILED);
            libc::madvise(start, SIZE as usize, libc::MADV_NOHUGEPAGE);
            for offset in written {
                start
                    .byte_add(offset as usize)
                    .cast::<u8>()
                    .write_volatile(1);
            }
            Address(start as u64)
        };
        let memory = File::open("/proc/self/mem").unwrap();
        let map = own_map(&memory);
        let region = Region {
            start,
            end: start + SIZE,
            resident: 3 * page,
            ..Region::default()
        };
        let mut pages = Pages::default();
        map.read_entries(&region, &mut pages).unwrap();
        let found: Runs = [written[0], written[2]]
            .map(|at| start + at..start + at + page)
            .into_iter()
            .collect();
        assert_eq!((pages.resident, map.unplaced.get()), (found, page));
    }

    #[test]
    fn a_hole_is_found_at_the_end_of_a_region_and_far_from_it() {
        const SIZE: usize = 64 << 20;
        let page = super::super::procfs::page_size();
        for hole in [SIZE - 3 * page as usize, 5 * page as usize] {
            let mut block = vec![1_u8; SIZE + page as usize];
            let skip = block.as_ptr().align_offset(page as usize);
            // A huge page could otherwise fill the hole again.
            for advice in [libc::MADV_NOHUGEPAGE, libc::MADV_DONTNEED] {
                // SAFETY: the page lies within `block`, and at most turns to zeros.
                unsafe {
                    libc::madvise(
                        block[skip + hole..].as_mut_ptr().cast(),
                        page as usize,
                        advice,
                    )
                };
            }
            let start = Address(black_box(&block)[skip..].as_ptr() as u64);
            let (hole, end) = (start + hole as u64, start + SIZE as u64);
            let memory = File::open("/proc/self/mem").unwrap();
            let map = own_map(&memory);
            let region = Region {
                start,
                end,
                resident: SIZE as u64 - page,
                ..Region::default()
            };
            assert_eq!(
                map.read(&[region]).resident,
                [start..hole, hole + page..end].into_iter().collect()
            );
        }
    }
}
