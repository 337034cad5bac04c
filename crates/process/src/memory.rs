//! A small cache of the target's memory that reads ahead of a walk, in either direction.

use crate::process::region_at;
use crate::{Address, Pages, Region, Target};
use std::cell::{Cell, Ref, RefCell};
use std::ops::Range;

/// The unit of caching. No page is smaller.
const LINE: u64 = 4096;
const LINES: usize = 512;
/// A target with less resident than this gets a quarter of them. A walk touches them all, and
/// here that would be much of its cost.
const SMALL_TARGET: u64 = 256 << 20;
/// Lines fetched at once when a walk is sequential; small enough to stay in the CPU's cache.
const MOST_AHEAD: u64 = 32;
/// A miss this close to the last fetch continues the same walk.
const NEAR: u64 = 2;
const NO_LINE: u64 = u64::MAX;

pub(crate) struct Memory<'a> {
    target: &'a dyn Target,
    cache: RefCell<Cache>,
    pub obstacles: Cell<Obstacles>,
}

struct Cache {
    /// Which line each slot holds. A line's slot is its number modulo `lines`.
    tags: Box<[u64; LINES]>,
    /// How many slots are used: a power of two.
    lines: usize,
    bytes: Vec<u8>,
    /// The line that last could not be read, so that a scan does not ask for each of its words.
    unreadable: u64,
    last_fetch: Range<u64>,
    ahead: u64,
    fetches: u64,
    /// Which line each slot held before the cache was last dropped, until it is filled again.
    former_tags: Box<[u64; LINES]>,
}

/// What reads have met that can spoil a walk.
#[derive(Clone, Copy, Default)]
pub(crate) struct Obstacles {
    /// A page that was asked for is in swap.
    pub swapped: bool,
    /// A page that was read twice differed, or one that was present could no longer be read.
    pub changed: bool,
}

/// Where the bytes of a page can be had without disturbing the target.
enum Backing<'a> {
    Present,
    Untouched,
    File(&'a Region),
}

impl<'a> Memory<'a> {
    pub(crate) fn new(target: &'a dyn Target) -> Self {
        let resident = (target.snapshot().regions.iter())
            .fold(0, |sum, region| region.resident.saturating_add(sum));
        let lines = if resident < SMALL_TARGET {
            LINES / 4
        } else {
            LINES
        };
        let cache = Cache {
            tags: Box::new([NO_LINE; LINES]),
            lines,
            bytes: vec![0; lines * LINE as usize],
            unreadable: NO_LINE,
            last_fetch: 0..0,
            ahead: 1,
            fetches: 0,
            former_tags: Box::new([NO_LINE; LINES]),
        };
        Self {
            target,
            cache: RefCell::new(cache),
            obstacles: Cell::default(),
        }
    }

    pub(crate) fn fetches(&self) -> u64 {
        self.cache.borrow().fetches
    }

    pub(crate) fn saw_change(&self) {
        self.obstacles.update(|met| Obstacles {
            changed: true,
            ..met
        });
    }

    pub(crate) fn clear(&self) {
        let cache = &mut *self.cache.borrow_mut();
        *cache.former_tags = *cache.tags;
        cache.tags.fill(NO_LINE);
        cache.unreadable = NO_LINE;
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&self, address: Address) -> Option<[u8; N]> {
        let (line, offset) = (address / LINE, (address % LINE) as usize);
        {
            let cache = self.cache.borrow();
            let slot = cache.slot(line);
            if cache.tags[slot] == line && offset + N <= LINE as usize {
                return cache.bytes[slot * LINE as usize + offset..]
                    .first_chunk()
                    .copied();
            }
        }
        let mut bytes = [0; N];
        self.read(address, &mut bytes)?;
        Some(bytes)
    }

    /// Lends the cached bytes from `address` to the end of its line, if there are any.
    #[inline]
    pub(crate) fn cached_from(&self, address: Address) -> Option<Ref<'_, [u8]>> {
        let line = address / LINE;
        Ref::filter_map(self.cache.borrow(), |cache| {
            let slot = cache.slot(line);
            let rest = slot * LINE as usize + (address % LINE) as usize..(slot + 1) * LINE as usize;
            (cache.tags[slot] == line).then(|| &cache.bytes[rest])
        })
        .ok()
    }

    pub(crate) fn read(&self, mut address: Address, mut buffer: &mut [u8]) -> Option<()> {
        address.checked_add(buffer.len() as u64)?;
        let cached = buffer.len() <= LINE as usize;
        while !buffer.is_empty() {
            let (backing, end) = match cached {
                true => (None, address.align_down(LINE).checked_add(LINE)?),
                false => self
                    .backing(address)
                    .map(|(backing, run)| (Some(backing), run.end))?,
            };
            let length = (end - address).min(buffer.len() as u64);
            let (piece, rest) = buffer.split_at_mut(length as usize);
            match backing {
                Some(backing) => self.fetch(&backing, address, piece)?,
                None => self.read_in_line(address, piece)?,
            }
            (address, buffer) = (address + length, rest);
        }
        Some(())
    }

    fn read_in_line(&self, address: Address, piece: &mut [u8]) -> Option<()> {
        let cache = &mut *self.cache.borrow_mut();
        let line = address / LINE;
        if cache.tags[cache.slot(line)] != line {
            if std::mem::replace(&mut cache.unreadable, line) == line {
                return None;
            }
            let (backing, run) = self.backing(address)?;
            let lines = cache.plan(line, run.start / LINE..run.end / LINE);
            // A neighbour may have been unmapped since the snapshot.
            (self.load(cache, &backing, lines))
                .or_else(|| self.load(cache, &backing, line..line + 1))?;
            cache.unreadable = NO_LINE;
        }
        let at = address.0 as usize & (cache.bytes.len() - 1);
        piece.copy_from_slice(&cache.bytes[at..at + piece.len()]);
        Some(())
    }

    fn load(&self, cache: &mut Cache, backing: &Backing, lines: Range<u64>) -> Option<()> {
        let first = cache.slot(lines.start);
        let slots = first..first + (lines.end - lines.start) as usize;
        cache.tags[slots.clone()].fill(NO_LINE);
        let bytes = &mut cache.bytes[slots.start * LINE as usize..slots.end * LINE as usize];
        let former_tags = &mut cache.former_tags[slots.clone()];
        let pages = bytes.as_chunks::<{ LINE as usize }>().0;
        let read_before: Vec<_> = (lines.clone().zip(&*former_tags).zip(pages).enumerate())
            .filter(|(_, ((line, former), _))| line == *former && !self.obstacles.get().changed)
            .map(|(index, (_, page))| (index, *page))
            .collect();
        former_tags.fill(NO_LINE);
        self.fetch(backing, Address(lines.start * LINE), bytes)?;
        let pages = bytes.as_chunks().0;
        if read_before
            .iter()
            .any(|(index, page)| pages[*index] != *page)
        {
            self.saw_change();
        }
        for (tag, line) in cache.tags[slots].iter_mut().zip(lines.clone()) {
            *tag = line;
        }
        cache.last_fetch = lines;
        cache.fetches += 1;
        Some(())
    }

    fn fetch(&self, backing: &Backing, address: Address, buffer: &mut [u8]) -> Option<()> {
        let done = match backing {
            Backing::Present => {
                let done = self.target.read_memory(address, buffer);
                // A guard page may be present, and still refuse to be read.
                let regions = &self.target.snapshot().regions;
                let is_plain = |r: &Region| {
                    r.is_anonymous() && r.protection.read && address + buffer.len() as u64 <= r.end
                };
                if !done && region_at(regions, address).is_some_and(is_plain) {
                    self.saw_change();
                }
                done
            }
            Backing::Untouched => {
                buffer.fill(0);
                true
            }
            Backing::File(region) => {
                let offset = region
                    .offset
                    .checked_add(address.offset_from(region.start)?)?;
                self.target.read_file(region, offset, buffer)
            }
        };
        done.then_some(())
    }

    /// How the page at `address` is read, and the addresses around it that are read alike.
    fn backing(&self, address: Address) -> Option<(Backing<'a>, Range<Address>)> {
        let snapshot = self.target.snapshot();
        let Pages {
            resident,
            uncharged,
            swapped,
            ..
        } = snapshot.pages.as_ref()?;
        if let Some(run) = resident
            .run_at(address)
            .or_else(|| uncharged.run_at(address))
        {
            return Some((Backing::Present, run));
        }
        let region = region_at(&snapshot.regions, address)?;
        if swapped.run_at(address).is_some() {
            self.obstacles.update(|met| Obstacles {
                swapped: true,
                ..met
            });
            return None;
        }
        let next_of = |runs: &crate::Runs| Some(runs.within(address..region.end).next()?.start);
        let next = [resident, uncharged, swapped]
            .into_iter()
            .filter_map(next_of)
            .min();
        let absent = address.align_down(LINE)..next.unwrap_or(region.end);
        match region.is_anonymous() {
            true => Some((Backing::Untouched, absent)),
            false => Some((Backing::File(region), absent)),
        }
    }
}

impl Cache {
    #[inline]
    fn slot(&self, line: u64) -> usize {
        (line as usize & (self.lines - 1)) % LINES
    }

    /// The lines to fetch for a miss on `line`: within `run`, and in consecutive slots.
    fn plan(&mut self, line: u64, run: Range<u64>) -> Range<u64> {
        let forwards = line.wrapping_sub(self.last_fetch.end) <= NEAR;
        let backwards = self.last_fetch.start.wrapping_sub(line) <= NEAR;
        self.ahead = match forwards || backwards {
            true => (self.ahead * 2).min(MOST_AHEAD),
            false => 1,
        };
        let wanted = match backwards {
            true => (line + 1).saturating_sub(self.ahead)..line + 1,
            false => line..line + self.ahead,
        };
        let lap = line - self.slot(line) as u64;
        let end = wanted.end.min(run.end).min(lap + self.lines as u64);
        wanted.start.max(run.start).max(lap)..end.max(line + 1)
    }
}
