//! A Linux core file as a [`Target`].
//!
//! A core does not say which pages were resident. The kernel leaves a hole in the file for each
//! untouched page, so the rest stand in for the resident ones. gdb and a plain copy store zeros
//! there, and in a file without holes only the pages that are not all zeros do.
//!
//! A page that a truncated core has lost is treated as one in swap, which cannot be read.

mod elf;
mod notes;

use crate::{Address, AddressRange, Pages, Protection, Region, Runs, Share, Snapshot, Target};
use elf::{Header, PT_LOAD, PT_NOTE, Segment};
use notes::{MappedFile, Notes};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

const LARGEST_NOTES: u64 = 256 << 20;
const READ_AT_ONCE: u64 = 1 << 20;
/// The start of an ELF file that every core keeps: its headers, and nearly always its build id.
const HEAD: u64 = 4096;

/// The bytes of a file.
pub trait Bytes {
    /// How many there are.
    fn size(&self) -> u64;

    /// Fills `buffer` from `offset` on, if there are that many.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> bool;

    /// The offsets that are not in holes, if that is known.
    fn data_extents(&self) -> Option<Vec<Range<u64>>> {
        None
    }
}

impl Bytes for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let rest = usize::try_from(offset)
            .ok()
            .and_then(|offset| self.get(offset..));
        let found = rest.and_then(|rest| rest.get(..buffer.len()));
        found.map(|found| buffer.copy_from_slice(found)).is_some()
    }
}

/// Why a core cannot be read at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It is of another processor or word size than ours.
    OtherProcessor,
    /// It has no notes as Linux writes them.
    OtherSystem,
    /// It ends before its headers or its notes do.
    Truncated,
    /// Its headers contradict one another.
    Damaged,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OtherProcessor => {
                "it is a core of another processor or word size than this ptally's"
            }
            Self::OtherSystem => "it is a core without the notes that Linux writes",
            Self::Truncated => {
                "the core is truncated, and has lost its headers or its list of threads and files"
            }
            Self::Damaged => "the core's headers are damaged",
        })
    }
}

/// An executable or library that the process had loaded.
pub struct Binary {
    /// Its path, as the map gives it.
    pub path: String,
    /// Its build id, if the core has that.
    pub build_id: Option<Vec<u8>>,
    /// Its first bytes.
    pub head: Vec<u8>,
}

/// A process as a core has it.
pub struct CoreFile {
    bytes: Box<dyn Bytes>,
    snapshot: Snapshot,
    /// The addresses that are stored, in ascending order, each range with its offset.
    stored: Vec<(Range<Address>, u64)>,
    /// The files that have been supplied, by path.
    files: BTreeMap<String, Box<dyn Bytes>>,
    /// The executables and libraries. The core has little of their code and constants.
    pub binaries: Vec<Binary>,
}

/// Whether a file that begins with `head` is an ELF core, of any system.
pub fn is_core(head: &[u8]) -> bool {
    head.starts_with(b"\x7fELF") && matches!(head.get(16..18), Some([4, 0] | [0, 4]))
}

fn copy(bytes: &dyn Bytes, offset: u64, size: u64) -> Option<Vec<u8>> {
    (offset.checked_add(size)? <= bytes.size()).then_some(())?;
    let mut copy = vec![0; usize::try_from(size).ok()?];
    bytes.read(offset, &mut copy).then_some(copy)
}

impl CoreFile {
    /// Reads the headers and notes, and looks once at each page that is stored.
    pub fn parse(bytes: Box<dyn Bytes>) -> Result<Self, Fault> {
        let header = Header::read(&*bytes)?;
        if !header.is_native() {
            return Err(Fault::OtherProcessor);
        }
        let mut segments = header.segments(&*bytes).ok_or(Fault::Truncated)?;
        let (mut notes, mut room) = (Notes::default(), LARGEST_NOTES);
        for segment in segments.iter().filter(|segment| segment.kind == PT_NOTE) {
            room = room.checked_sub(segment.file_size).ok_or(Fault::Damaged)?;
            notes.add(&copy(&*bytes, segment.offset, segment.file_size).ok_or(Fault::Truncated)?);
        }
        let snapshot = notes.snapshot().ok_or(Fault::OtherSystem)?;
        segments.retain(|segment| segment.kind == PT_LOAD && segment.size > 0);
        check(&mut segments, snapshot.page_size).ok_or(Fault::Damaged)?;
        let mut core = Self {
            bytes,
            snapshot,
            stored: Vec::new(),
            files: BTreeMap::new(),
            binaries: Vec::new(),
        };
        let data = core
            .bytes
            .data_extents()
            .map(|all| all.into_iter().map(Range::of).collect());
        let data = data.filter(|data: &Runs| data.bytes() < core.bytes.size());
        let pages = core.survey(&segments, data.as_ref());
        core.add_regions(&segments, &notes, &pages);
        core.snapshot.notes.push(format!(
"a core does not record residency: the pages that {} stand in for the resident ones. So \
 those in swap count, and most pages of files do not",
if data.is_some() { "its sparse file stores" } else { "are not all zeros" }
));
        if let lost @ 1.. = pages.swapped.bytes() {
            let note = format!(
                "the core is truncated: it lacks {} of the memory, so this is partial",
                ptally_base::units::size(lost)
            );
            core.snapshot.notes.insert(0, note);
        }
        core.snapshot.pages = Some(pages);
        Ok(core)
    }

    /// Gives it the file that was mapped from `path`.
    pub fn supply(&mut self, path: &str, file: Box<dyn Bytes>) {
        self.files.insert(path.to_owned(), file);
    }

    /// Adds to what its snapshot has to say.
    pub fn note(&mut self, text: String) {
        self.snapshot.notes.push(text);
    }

    /// `data` has the offsets that a sparse file stores.
    fn survey(&mut self, segments: &[Segment], data: Option<&Runs>) -> Pages {
        let (mut pages, page) = (Pages::default(), self.snapshot.page_size);
        let (mut buffer, zeros) = (vec![0; READ_AT_ONCE as usize], vec![0; page as usize]);
        let mut lost = Vec::new();
        for segment in segments {
            let start = Address(segment.address);
            let kept = segment
                .file_size
                .min(self.bytes.size().saturating_sub(segment.offset))
                / page
                * page;
            self.stored
                .extend((kept > 0).then(|| (start..start + kept, segment.offset)));
            lost.push(start + kept..(start + segment.file_size).align_down(page));
            // Where pages lie across the file's blocks, its holes are not theirs.
            if let Some(data) = data.filter(|_| segment.offset.is_multiple_of(page)) {
                let offsets = Range::of(segment.offset..segment.offset + kept);
                let at = |offset: Address| start + (offset - offsets.start);

                let runs = data.within(offsets.clone());
                pages.resident.extend(
                    runs.map(|run| at(run.start).align_down(page)..at(run.end).align_up(page)),
                );
                pages
                    .uncharged
                    .extend(pages.resident.gaps(start..start + kept));
                continue;
            }
            for done in (0..kept).step_by(READ_AT_ONCE as usize) {
                let piece = &mut buffer[..(kept - done).min(READ_AT_ONCE) as usize];
                let is_read = self.bytes.read(segment.offset + done, piece);
                for (at, bytes) in (start + done..start + kept)
                    .every(page)
                    .zip(piece.chunks(page as usize))
                {
                    let set = match is_read {
                        false => &mut pages.swapped,
                        true if *bytes == *zeros => &mut pages.uncharged,
                        true => &mut pages.resident,
                    };
                    set.push(at..at + page);
                }
            }
        }
        pages.swapped = pages.swapped.iter().chain(lost).collect();
        pages
    }

    /// The kernel has a segment for each mapping, and gdb none for a file's that it does not store.
    fn add_regions(&mut self, segments: &[Segment], notes: &Notes, pages: &Pages) {
        let page = self.snapshot.page_size;
        let mut regions: BTreeMap<Address, Region> = BTreeMap::new();
        for segment in segments {
            let range = Range::of(segment.address..segment.address + segment.size);
            let name = match notes.landmarks.iter().find(|(at, _)| range.contains(at)) {
                Some((_, name)) => (*name).to_owned(),
                None => String::new(),
            };
            regions.insert(
                range.start,
                Region {
                    start: range.start,
                    end: range.end,
                    protection: segment.protection(),
                    name,
                    ..Region::default()
                },
            );
        }
        // By path: a number for its inode, and its segments if it is an ELF file.
        let mut known = BTreeMap::<&str, (u64, Option<Vec<Segment>>)>::new();
        for MappedFile {
            range,
            offset,
            path,
        } in &notes.files
        {
            let count = known.len() as u64;
            let (inode, layout) = known.entry(path).or_insert((count + 1, None));
            if *offset == 0 && layout.is_none() {
                *layout = self.add_binary(path, range.start);
            }
            let before = regions.range(..range.end).next_back();
            let is_free = before.is_none_or(|(_, before)| before.end <= range.start);
            if is_free
                && !range.is_empty()
                && range.end.is_plausible()
                && range.start.is_aligned(page)
                && range.end.is_aligned(page)
            {
                let mut loads = layout
                    .iter()
                    .flatten()
                    .filter(|segment| segment.kind == PT_LOAD);
                let own = loads.rfind(|segment| segment.offset / page <= offset / page);
                let protection = own.map_or(Protection::from_letters("r"), Segment::protection);
                regions.insert(
                    range.start,
                    Region {
                        start: range.start,
                        end: range.end,
                        protection,
                        ..Region::default()
                    },
                );
            }
            if let Some(region) = regions.get_mut(&range.start) {
                (region.name, region.offset, region.inode) = (path.clone(), *offset, *inode);
            }
        }
        for region in regions.values_mut() {
            if region.is_file() && region.may_hold_pointers() {
                region.share = Share::Shared;
            }
            region.resident = pages.resident.bytes_in(region.range());

            // Of a file's private mapping a core stores all, if any page was written, or else only
            // the ELF header.
            let is_header = region.is_file() && region.offset == 0 && !region.protection.write;
            if !is_header {
                region.dirty = region.resident;
                region.anonymous = if region.share == Share::Shared {
                    0
                } else {
                    region.resident
                };
            }
        }
        self.snapshot.regions = regions.into_values().collect();
    }

    fn add_binary(&mut self, path: &str, start: Address) -> Option<Vec<Segment>> {
        let mut head = vec![0; HEAD as usize];
        self.read_memory(start, &mut head).then_some(())?;
        let segments = Header::read(&head).ok()?.segments(&head)?;
        let mut notes = segments.iter().filter(|segment| segment.kind == PT_NOTE);
        let build_id =
            notes.find_map(|own| notes::build_id(&copy(&head, own.offset, own.file_size)?));
        self.binaries.push(Binary {
            path: path.to_owned(),
            build_id,
            head,
        });
        Some(segments)
    }
}

/// Sorts `segments` by address, if no two have the same addresses or the same bytes. So the work on
/// them is bounded by the file's size.
fn check(segments: &mut Vec<Segment>, page: u64) -> Option<()> {
    // The page of x86-64's old system calls lies above all others, and is of no use.
    segments.retain(|segment| segment.address < 1 << 63);
    for segment in segments.iter() {
        let is_paged = (segment.address | segment.size).is_multiple_of(page);
        let end = Address(segment.address.checked_add(segment.size)?);
        segment.offset.checked_add(segment.file_size)?;
        (is_paged && end.is_plausible() && segment.file_size <= segment.size).then_some(())?;
    }
    let stored = segments
        .iter()
        .map(|own| Range::of(own.offset..own.offset + own.file_size));
    let total = (segments.iter()).try_fold(0_u64, |sum, own| sum.checked_add(own.file_size))?;
    (stored.collect::<Runs>().bytes() == total).then_some(())?;
    segments.sort_by_key(|segment| segment.address);
    let is_apart = |pair: &[Segment]| pair[0].address + pair[0].size <= pair[1].address;
    segments.windows(2).all(is_apart).then_some(())
}

impl Target for CoreFile {
    fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    fn read_memory(&self, mut address: Address, mut buffer: &mut [u8]) -> bool {
        let first = self
            .stored
            .partition_point(|(range, _)| range.end <= address);
        for (range, offset) in &self.stored[first..] {
            if buffer.is_empty() || !range.contains(&address) {
                break;
            }
            let (piece, rest) =
                buffer.split_at_mut((range.end - address).min(buffer.len() as u64) as usize);
            if !self.bytes.read(offset + (address - range.start), piece) {
                return false;
            }
            (address, buffer) = (range.end, rest);
        }
        buffer.is_empty()
    }

    fn read_file(&self, region: &Region, offset: u64, buffer: &mut [u8]) -> bool {
        self.files.get(&region.name).is_some_and(|file| {
            let inside = file.size().saturating_sub(offset).min(buffer.len() as u64);
            let (inside, beyond) = buffer.split_at_mut(inside as usize);
            beyond.fill(0);
            inside.is_empty() || file.read(offset, inside)
        })
    }
}
