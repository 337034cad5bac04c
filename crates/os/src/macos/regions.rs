//! Turns the kernel's regions into ours.
//!
//! The kernel cuts a large mapping into pieces of 128 MiB. They are kept as they come: the map
//! folds neighbours that are alike, and `--no-fold` gives the pieces back.

use super::tags;
use ptally_base::units::size;
use ptally_process::{Address, Protection, Region, Share};

use std::io;

/// `PROC_REGION_SUBMAP`: the region stands for a map that processes share.
const SUBMAP: u32 = 1;
const STACK_TAG: u32 = 30;
/// The type of a submap. libproc does not look inside one, and gives every count as 0.
const UNCOUNTED: &str = "shared cache (pages not counted)";
/// That of a process under Rosetta, and of any on an Intel processor.
pub(super) const SMALLEST_PAGE: u64 = 4096;

/// A `proc_regionwithpathinfo`.
#[derive(Clone, Default)]
pub(super) struct RawRegion {
    pub start: u64,
    pub size: u64,
    pub offset: u64,
    pub protection: u32,
    pub max_protection: u32,
    pub flags: u32,
    pub share_mode: u32,
    pub user_tag: u32,
    pub resident_pages: u32,
    pub dirty_pages: u32,
    pub swapped_pages: u32,
    pub inode: u64,
    pub path: String,
}

/// A process's regions.
pub(super) struct Listing {
    pub regions: Vec<Region>,
    /// The unit of the kernel's counts: the smaller of our page size and the process's.
    pub page_size: u64,
}

impl Listing {
    /// Walks the map, given a way to ask for the first region at or above an address. The process's
    /// pages are taken to have `page_size`, unless a region shows that they are smaller.
    pub fn read(
        page_size: u64,
        mut region_from: impl FnMut(u64) -> io::Result<Option<RawRegion>>,
    ) -> io::Result<Self> {
        let mut found: Vec<RawRegion> = Vec::new();
        let mut at = 0;
        while let Some(raw) = region_from(at)? {
            let Some(end) = raw.start.checked_add(raw.size).filter(|&end| end > at) else {
                break;
            };
            at = end;
            // A region that grew while we walked comes again, and covers its old self.
            while (found.pop_if(|last| last.start + last.size > raw.start)).is_some() {}
            found.push(raw);
        }
        let is_aligned = |raw: &RawRegion| (raw.start | raw.size).is_multiple_of(page_size);
        let page_size = match found.iter().all(is_aligned) {
            true => page_size,
            false => SMALLEST_PAGE,
        };
        let regions = found.into_iter().filter_map(|raw| convert(raw, page_size));
        Ok(Self {
            regions: regions.collect(),
            page_size,
        })
    }

    /// Says how much of the address space has no counts.
    pub fn uncounted_note(&self) -> Option<String> {
        let is_uncounted = |region: &&Region| region.tag.as_deref() == Some(UNCOUNTED);
        let bytes: u64 = (self.regions.iter().filter(is_uncounted).map(Region::size)).sum();
        (bytes > 0).then(|| {
            format!(
                "the system's libraries map {} from a cache that all processes share; macOS does \
                 not say how much of it is resident, so only the pages that this process has \
                 copied are in the total",
                size(bytes)
            )
        })
    }
}

/// Leaves out the holes that the kernel keeps others from using, such as page zero.
fn convert(raw: RawRegion, page_size: u64) -> Option<Region> {
    let share = match raw.share_mode {
        1 => Share::CopyOnWrite,
        3 => Share::Empty,
        4 | 5 | 7 => Share::Shared,
        6 => Share::Aliased,
        _ => Share::Private,
    };
    if share == Share::Empty && raw.user_tag == 0 && raw.path.is_empty() && raw.max_protection == 0
    {
        return None;
    }
    let bytes = |pages: u32| (u64::from(pages) * page_size).min(raw.size);
    let is_file = !raw.path.is_empty();
    // The shared cache has a pager and no file, so its copied data has no path.
    let is_backed = is_file || tags::kind(raw.user_tag) == tags::SHARED_CACHE;
    let tag = match raw.user_tag {
        _ if is_file => None,
        _ if raw.flags & SUBMAP != 0 => Some(UNCOUNTED.into()),
        STACK_TAG if raw.protection == 0 => Some("STACK GUARD".into()),
        tag => Some(tags::kind(tag).into()),
    };
    Some(Region {
        start: Address(raw.start),
        end: Address(raw.start + raw.size),
        protection: protection(raw.protection),
        max_protection: Some(protection(raw.max_protection)),
        share,
        // Without a file it is an offset into one of the kernel's own objects.
        offset: if is_file { raw.offset } else { 0 },
        inode: if is_file { raw.inode } else { 0 },
        resident: bytes(raw.resident_pages),
        dirty: bytes(raw.dirty_pages),
        anonymous: bytes(if is_backed {
            raw.dirty_pages
        } else {
            raw.resident_pages
        }),
        swapped: bytes(raw.swapped_pages),
        name: raw.path,
        tag,
        ..Region::default()
    })
}

/// Reads `VM_PROT_*` bits.
fn protection(bits: u32) -> Protection {
    Protection {
        read: bits & 1 != 0,
        write: bits & 2 != 0,
        execute: bits & 4 != 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_ledger::{Explanation, fold};
    use ptally_process::Snapshot;

    const PAGE: u64 = 16 << 10;
    const PIECE: u64 = 128 << 20;

    fn private(start: u64, size: u64, user_tag: u32, resident_pages: u32) -> RawRegion {
        let (protection, max_protection, share_mode) = (3, 7, 2);
        RawRegion {
            start,
            size,
            protection,
            max_protection,
            share_mode,
            user_tag,
            resident_pages,
            ..RawRegion::default()
        }
    }

    fn listing_of(raw: &[RawRegion]) -> Listing {
        let from = |at| {
            Ok(raw
                .iter()
                .find(|region| region.start + region.size > at)
                .cloned())
        };
        Listing::read(PAGE, from).unwrap()
    }

    fn map_of(raw: &[RawRegion]) -> Explanation {
        let Listing { regions, page_size } = listing_of(raw);
        ptally_ledger::map(&Snapshot {
            page_size,
            regions,
            ..Snapshot::default()
        })
    }

    #[test]
    fn pieces_fold_by_tag_and_unfold_exactly() {
        let tags = [3, 3, 3, 44, 44];
        let raw: Vec<_> = (8..)
            .zip(tags)
            .map(|(n, tag)| private(n * PIECE, PIECE, tag, 10))
            .collect();
        let map = map_of(&raw);
        let folded = fold::folded(&map.regions);
        let rows: Vec<_> = folded
            .iter()
            .map(|r| (&*r.label, r.region.size(), r.region.resident, r.pieces))
            .collect();
        assert_eq!(
            rows,
            [
                ("MALLOC_LARGE", 3 * PIECE, 30 * PAGE, 3),
                ("Java", 2 * PIECE, 20 * PAGE, 2)
            ]
        );
        assert_eq!(fold::unfolded(&map.regions).len(), 5);
    }

    #[test]
    fn pieces_that_differ_in_sharing_or_maximum_protection_stay_apart() {
        let piece = |number| private(number * PIECE, PIECE, 0, 0);
        let map = map_of(&[
            piece(1),
            RawRegion {
                share_mode: 1,
                ..piece(2)
            },
            RawRegion {
                share_mode: 1,
                max_protection: 3,
                ..piece(3)
            },
        ]);
        let folded = fold::folded(&map.regions);
        let rows: Vec<_> = folded
            .iter()
            .map(|r| (r.region.share, r.region.max_protection.unwrap().to_string()))
            .collect();
        let expected = [
            (Share::Private, "rwx"),
            (Share::CopyOnWrite, "rwx"),
            (Share::CopyOnWrite, "rw-"),
        ];
        assert_eq!(rows, expected.map(|(share, most)| (share, most.to_owned())));
    }

    #[test]
    fn tags_and_files_give_the_rows_and_untagged_memory_stays_unexplained() {
        let at = |number, tag, pages| private(number * PIECE, 1 << 20, tag, pages);
        let map = map_of(&[
            RawRegion {
                size: PIECE,
                share_mode: 3,
                ..RawRegion::default()
            },
            RawRegion {
                protection: 5,
                share_mode: 1,
                inode: 9,
                path: "/bin/zsh".into(),
                ..at(1, 0, 1)
            },
            at(2, 7, 2),
            at(3, 8, 3),
            at(4, 30, 4),
            at(5, 253, 5),
            at(6, 0, 6),
        ]);
        let rows: Vec<_> = map
            .entries
            .iter()
            .map(|e| (&*e.path, e.resident / PAGE))
            .collect();
        let expected = [
            ("files/zsh/code/clean", 1),
            ("heap/free/releasable", 3),
            ("heap/unsplit/MALLOC_TINY", 2),
            ("mmap/Memory Tag 253", 5),
            ("stacks/threads", 4),
            ("unexplained", 6),
        ];
        assert_eq!(rows, expected);
        assert_eq!((map.rss, map.regions.len()), (21 * PAGE, 6));
    }

    #[test]
    fn counts_are_in_small_pages_if_the_process_has_them() {
        let heap = private(PIECE, 8 << 20, 2, 256);
        let stack = |size| private(2 * PIECE, size, 30, 0);
        assert_eq!(map_of(&[heap.clone(), stack(PAGE)]).rss, 4 << 20);
        assert_eq!(map_of(&[heap, stack(4096)]).rss, 1 << 20);
    }

    #[test]
    fn a_submap_does_not_pass_for_empty() {
        let submap = |number| RawRegion {
            flags: SUBMAP,
            share_mode: 3,
            ..private(number * PIECE, PIECE, 32, 0)
        };
        let copied = || RawRegion {
            dirty_pages: 2,
            ..private(2 * PIECE, 1 << 20, 35, 10)
        };
        let raw = [submap(1), copied(), submap(3)];
        let listing = listing_of(&raw);
        assert!(listing.uncounted_note().unwrap().contains("256.0 MiB"));
        assert_eq!(listing.regions[1].anonymous, 2 * PAGE);
        assert_eq!(fold::folded(&map_of(&raw).regions)[0].label, UNCOUNTED);
        assert_eq!(listing_of(&[copied()]).uncounted_note(), None);
    }

    #[test]
    fn a_region_that_grows_is_counted_once_and_a_stuck_walk_ends() {
        let mut answers = [private(PIECE, PAGE, 2, 1), private(PIECE, 2 * PAGE, 2, 2)].into_iter();
        let stuck = private(PIECE, 2 * PAGE, 2, 2);
        let listing = Listing::read(PAGE, |_| Ok(answers.next().or(Some(stuck.clone()))));
        let regions = listing.unwrap().regions;
        assert_eq!(
            regions.iter().map(|r| r.resident).collect::<Vec<_>>(),
            [2 * PAGE]
        );
    }
}
