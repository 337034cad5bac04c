//! How sources look at a target: its map, its modules, and reads that fault nothing in.

use crate::memory::{Memory, Obstacles};
use crate::module::{self, Module};
use crate::pthreads::{self, Descriptor};
use crate::{Address, AddressRange, Region, Runs, Snapshot, Target, Thread};
use std::cell::OnceCell;
use std::ops::Range;

/// A target as sources see it. Everything read from it is untrusted.
///
/// Reads are cached and never fault a page in. A page that is absent reads as zeros if it is
/// anonymous, and from the file if it has one. A swapped or unmapped page gives `None`.
pub struct Process<'a> {
    target: &'a dyn Target,
    snapshot: &'a Snapshot,
    resident: Runs,
    shared: OnceCell<Runs>,
    memory: Memory<'a>,
    modules: OnceCell<Vec<Module>>,
    descriptors: OnceCell<Vec<Descriptor>>,
    wants_blocks: bool,
    has_swap: bool,
}

impl<'a> Process<'a> {
    /// Wraps `target`. See [`Self::wants_blocks`] for the flag.
    pub fn new(target: &'a dyn Target, wants_blocks: bool) -> Self {
        let snapshot = target.snapshot();
        Self {
            target,
            snapshot,
            resident: charged_pages(snapshot),
            shared: OnceCell::new(),
            memory: Memory::new(target),
            modules: OnceCell::new(),
            descriptors: OnceCell::new(),
            wants_blocks,
            has_swap: snapshot.regions.iter().any(|region| region.swapped > 0),
        }
    }

    /// False when only the map is asked for: sources then claim their areas and walk no blocks.
    pub fn wants_blocks(&self) -> bool {
        self.wants_blocks
    }

    /// The kernel's view.
    pub fn snapshot(&self) -> &'a Snapshot {
        self.snapshot
    }

    /// See [`Target::relative`].
    pub fn relative(&self, which: crate::Relative) -> Option<Box<dyn Target>> {
        self.target.relative(which)
    }

    /// The size of a base page.
    pub fn page_size(&self) -> u64 {
        self.snapshot.page_size
    }

    /// The live threads, the main one first.
    pub fn threads(&self) -> &'a [Thread] {
        &self.snapshot.threads
    }

    /// glibc's records of the threads, dead ones included.
    pub fn thread_descriptors(&self) -> &[Descriptor] {
        self.descriptors.get_or_init(|| pthreads::find(self))
    }

    /// The mappings in ascending order.
    pub fn regions(&self) -> &'a [Region] {
        &self.snapshot.regions
    }

    /// The mapping that holds `address`.
    pub fn region_at(&self, address: Address) -> Option<&'a Region> {
        region_at(self.regions(), address)
    }

    /// The mappings that overlap `range`.
    pub fn regions_in(&self, range: Range<Address>) -> &'a [Region] {
        let regions = self.regions();
        let from = &regions[regions.partition_point(|region| region.end <= range.start)..];
        &from[..from.partition_point(|region| region.start < range.end)]
    }

    /// Whether mappings cover all of `range`, which is not empty.
    pub fn is_mapped(&self, range: Range<Address>) -> bool {
        let reach = |at, region: &Region| (region.start <= at).then_some(region.end);
        let reached = self
            .regions_in(range.clone())
            .iter()
            .try_fold(range.start, reach);
        !range.is_empty() && reached.is_some_and(|end| end >= range.end)
    }

    /// The pages that count towards RSS.
    pub fn resident(&self) -> &Runs {
        &self.resident
    }

    /// How many bytes of `range` count towards RSS.
    pub fn resident_bytes(&self, range: Range<Address>) -> u64 {
        self.resident.bytes_in(range)
    }

    /// Whether the kernel counts any of its pages as swapped.
    #[inline]
    pub fn has_swap(&self) -> bool {
        self.has_swap
    }

    /// The parts of `range` that are in swap.
    pub fn swapped_in(&self, range: Range<Address>) -> impl Iterator<Item = Range<Address>> {
        (self.snapshot.pages.iter()).flat_map(move |pages| pages.swapped.within(range.clone()))
    }

    /// Whether the page of `address` is in swap.
    pub fn is_swapped(&self, address: Address) -> bool {
        (self.snapshot.pages.as_ref()).is_some_and(|pages| pages.swapped.run_at(address).is_some())
    }

    /// Whether a part of `range` is in swap. That then counts as met, as it would for a read.
    pub fn meets_swap(&self, range: Range<Address>) -> bool {
        let first = self.swapped_in(range).next();
        let (obstacles, swapped) = (&self.memory.obstacles, true);
        first
            .inspect(|_| obstacles.update(|met| Obstacles { swapped, ..met }))
            .is_some()
    }

    /// Whether the current source has asked for a page in swap.
    pub fn met_swap(&self) -> bool {
        self.memory.obstacles.get().swapped
    }

    /// The resident pages that other processes map too. Giving one up frees no memory.
    ///
    /// Each region has as many as the kernel counts. Which they are is known in anonymous memory.
    pub fn shared(&self) -> &Runs {
        (self.shared).get_or_init(|| shared_pages(self.snapshot, &self.resident))
    }

    /// The loaded ELF files, in ascending order.
    pub fn modules(&self) -> &[Module] {
        self.modules
            .get_or_init(|| self.target.modules().unwrap_or_else(|| module::find(self)))
    }

    /// The first module whose file name starts with `prefix`.
    pub fn module(&self, prefix: &str) -> Option<&Module> {
        self.modules()
            .iter()
            .find(|module| module.name.starts_with(prefix))
    }

    /// The module whose image holds `address`.
    pub fn module_at(&self, address: Address) -> Option<&Module> {
        // The kernel leaves a hole between the loader's segments, in which another module may lie.
        let around = self
            .modules()
            .iter()
            .filter(|module| module.range.contains(&address));
        around.max_by_key(|module| module.range.start)
    }

    /// The address of a symbol that `module` defines and exports.
    pub fn symbol_in(&self, module: &Module, name: &str) -> Option<Address> {
        module.export(self, name)
    }

    /// The addresses that an object or a function takes, which `module` exports as `name`.
    pub fn symbol_extent(&self, module: &Module, name: &str) -> Option<Range<Address>> {
        module.export_extent(self, name)
    }

    /// The first module that exports `name`, and the symbol's address. The executable comes
    /// first, as it does for the loader.
    pub fn symbol(&self, name: &str) -> Option<(&Module, Address)> {
        (self.modules().iter()).find_map(|module| Some((module, module.export(self, name)?)))
    }

    /// Whether one module exports both `name` and `malloc`.
    pub fn exports_beside_malloc(&self, name: &str) -> bool {
        let exports = |module: &Module, name| module.export(self, name).is_some();
        (self.modules().iter()).any(|module| exports(module, name) && exports(module, "malloc"))
    }

    /// Fills `buffer` from `address`. Large reads bypass the cache.
    pub fn read(&self, address: Address, buffer: &mut [u8]) -> Option<()> {
        self.memory.read(address, buffer)
    }

    /// Reads `range`, if it is at most 64 MiB: a longer one is taken for a corrupt length.
    pub fn bytes(&self, range: Range<Address>) -> Option<Vec<u8>> {
        const LONGEST: u64 = 64 << 20;
        let length = range
            .end
            .offset_from(range.start)
            .filter(|&n| n <= LONGEST)?;
        let mut bytes = vec![0; length as usize];
        self.read(range.start, &mut bytes)?;
        Some(bytes)
    }

    /// Reads `range` as 64-bit words, with the limit of [`Self::bytes`].
    pub fn words(&self, range: Range<Address>) -> Option<Vec<u64>> {
        let bytes = self.bytes(range)?;
        Some(
            bytes
                .as_chunks()
                .0
                .iter()
                .map(|&word| u64::from_le_bytes(word))
                .collect(),
        )
    }

    /// Reads `range` as pointers, which may be null or wild.
    pub fn addresses(&self, range: Range<Address>) -> Option<Vec<Address>> {
        Some(self.words(range)?.into_iter().map(Address).collect())
    }

    /// Reads a pointer, which may be null or wild.
    #[inline]
    pub fn address(&self, at: Address) -> Option<Address> {
        self.u64(at).map(Address)
    }

    /// Reads a 64-bit number.
    #[inline]
    pub fn u64(&self, address: Address) -> Option<u64> {
        self.memory.array(address).map(u64::from_le_bytes)
    }

    /// Reads a pointer in anonymous memory that was first touched after the snapshot. Only a pointer
    /// from a structure that is already proven may lead here, as a wrong one could map a page.
    pub fn address_since_snapshot(&self, address: Address) -> Option<Address> {
        let pages = self.snapshot.pages.as_ref()?;
        let is_new = pages.resident.run_at(address).is_none()
            && pages.swapped.run_at(address).is_none()
            && self.region_at(address).is_none_or(Region::is_anonymous);
        let mut word = [0; 8];
        (is_new && self.target.read_memory(address, &mut word))
            .then(|| Address(u64::from_le_bytes(word)))
    }

    /// Reads a 32-bit number.
    #[inline]
    pub fn u32(&self, address: Address) -> Option<u32> {
        self.memory.array(address).map(u32::from_le_bytes)
    }

    /// Reads a 16-bit number.
    #[inline]
    pub fn u16(&self, address: Address) -> Option<u16> {
        self.memory.array(address).map(u16::from_le_bytes)
    }

    /// Reads a byte.
    #[inline]
    pub fn u8(&self, address: Address) -> Option<u8> {
        self.memory.array(address).map(u8::from_le_bytes)
    }

    /// Shows `look` the bytes from `address` to the next 4 KiB boundary, if they were just read.
    /// This is for the innermost loop of a walk; `look` must not read from the process.
    #[inline]
    pub fn look_at_cached(&self, address: Address, look: impl FnOnce(&[u8])) {
        if let Some(bytes) = self.memory.cached_from(address) {
            look(&bytes);
        }
    }

    /// Reads a C string that ends within `limit` bytes.
    pub fn c_string(&self, address: Address, limit: u64) -> Option<String> {
        let mut text = Vec::new();
        for at in (address..address.checked_add(limit)?).every(1) {
            match self.u8(at)? {
                0 => return Some(String::from_utf8_lossy(&text).into_owned()),
                byte => text.push(byte),
            }
        }
        None
    }

    /// How often the cache has had to ask the target, for a walk that watches its own cost.
    pub fn fetches(&self) -> u64 {
        self.memory.fetches()
    }

    /// The target, for what it tells beside its memory, which only [`Self::read`] reads safely.
    pub fn target(&self) -> &'a dyn Target {
        self.target
    }

    /// Drops the cache, so that a torn structure can be read again.
    pub fn refresh(&self) {
        self.memory.clear();
    }

    /// Records that something which was read twice differed.
    pub fn saw_change(&self) {
        self.memory.saw_change();
    }

    /// Starts a source's reading, for [`Self::obstacle`].
    pub fn forget_obstacles(&self) {
        self.memory.obstacles.take();
    }

    /// Why the current source could not read something: what its reads met, or else `otherwise`.
    /// A note gives no cause but this one, since no other was checked.
    pub fn obstacle<'t>(&self, otherwise: &'t str) -> &'t str {
        let met = self.memory.obstacles.get();
        match (met.swapped, met.changed) {
            (true, _) if self.snapshot.is_core => "the core has lost some of the pages to read",
            (false, _) if self.snapshot.is_core => otherwise,
            (true, true) => "some of the pages to read are in swap, and others were changing",
            (true, false) => "some of the pages to read are in swap",
            (false, true) => {
                "the process was changing its memory, and `explain --pause` holds it still"
            }
            (false, false) => otherwise,
        }
    }
}

pub(crate) fn region_at(regions: &[Region], address: Address) -> Option<&Region> {
    let region = regions.get(regions.partition_point(|region| region.end <= address))?;
    (region.start <= address).then_some(region)
}

/// The resident pages, cut so that no region has more than the kernel charges it. The page table
/// is read after the map, and a running process may have grown in between.
fn charged_pages(snapshot: &Snapshot) -> Runs {
    let mut charged = Runs::default();
    let Some(pages) = &snapshot.pages else {
        return charged;
    };
    for region in &snapshot.regions {
        let mut allowed = region.resident - region.resident % snapshot.page_size;
        for run in pages.resident.within(region.range()) {
            let length = allowed.min(run.size());
            charged.push(run.start..run.start + length);
            allowed -= length;
        }
    }
    charged
}

fn shared_pages(snapshot: &Snapshot, resident: &Runs) -> Runs {
    let mut shared = Runs::default();
    let Some(pages) = &snapshot.pages else {
        return shared;
    };
    for region in &snapshot.regions {
        let mut allowed = region.shared() - region.shared() % snapshot.page_size;
        let mut candidates: Vec<_> = pages.shared.within(region.range()).collect();
        if candidates.is_empty() {
            candidates.push(region.range());
        }
        for run in candidates.into_iter().flat_map(|run| resident.within(run)) {
            let length = allowed.min(run.size());
            shared.push(run.start..run.start + length);
            allowed -= length;
        }
    }
    shared
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::FakeTarget;
    use std::cell::Cell;

    const PRESENT: u64 = 0x1_0000;
    const SWAPPED: u64 = 0x1_1000;

    /// Its memory is all one byte, which the test sets.
    struct Filled(FakeTarget, Cell<u8>);

    impl Target for Filled {
        fn snapshot(&self) -> &Snapshot {
            self.0.snapshot()
        }

        fn read_memory(&self, _: Address, buffer: &mut [u8]) -> bool {
            buffer.fill(self.1.get());
            true
        }
    }

    #[test]
    fn only_an_obstacle_that_a_read_met_is_named() {
        let mut fake = FakeTarget::default();
        fake.map(PRESENT..SWAPPED + 4096, "")
            .touch(PRESENT..SWAPPED);
        let pages = fake.snapshot.pages.as_mut().unwrap();
        pages.swapped.push(Range::of(SWAPPED..SWAPPED + 4096));
        let target = Filled(fake, Cell::new(1));
        let process = Process::new(&target, true);
        let after_reading = |address| {
            process.forget_obstacles();
            process.refresh();
            process.u64(Address(address));
            process.obstacle("none")
        };
        assert_eq!([PRESENT; 2].map(after_reading), ["none"; 2]);
        target.1.set(2);
        assert!(after_reading(PRESENT).starts_with("the process was changing"));
        assert_eq!(after_reading(PRESENT), "none");
        assert!(after_reading(SWAPPED).ends_with("in swap"));
    }
}
