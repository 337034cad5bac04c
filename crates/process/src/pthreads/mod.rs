//! glibc's thread descriptors (`struct pthread`), found by shape in any release and static builds.
//!
//! glibc links every descriptor into one of three lists: stacks in use, stacks that the program
//! supplied, and cached stacks. Their heads lie in the data of the loader (2.34 and later), of
//! libpthread, or of a static executable. From its link on, a descriptor has kept its layout.

mod musl;

use crate::{Address, AddressRange, Module, Process, Tid};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// Offsets from a descriptor's link.
const ID: u64 = 16;
const CANCEL_STATE: u64 = 72;
/// The stack's base and size lie somewhere in here.
const TAIL: Range<u64> = 800..1400;
const EXITING: u32 = 0x10;
const TERMINATED: u32 = 0x20;
/// More than any release's descriptor takes on either side of its link.
const BEFORE_LINK: u64 = 704;
const AFTER_LINK: u64 = 1600;
/// Static TLS has room to spare for libraries that are loaded later.
const TLS_SURPLUS: u64 = 2048;
const LARGEST_TLS: u64 = 16 << 20;
const MOST_THREADS: usize = 1 << 20;

/// One thread, alive or not.
pub struct Descriptor {
    /// The address of its list link.
    pub link: Address,
    /// Whether it runs.
    pub state: State,
    /// The mapping with its guard, stack, TLS and descriptor. The main thread has none.
    pub stack: Option<Range<Address>>,
    before_link: u64,
    after_link: u64,
}

impl Descriptor {
    /// Its addresses, or a little more.
    pub fn extent(&self) -> Range<Address> {
        self.link.saturating_sub(self.before_link)..self.link.saturating_add(self.after_link)
    }
}

/// What has become of a thread.
#[derive(Clone, Copy, PartialEq)]
pub enum State {
    /// It runs, with this id.
    Alive(Tid),
    /// It has ended, and waits for a `pthread_join` that may never come.
    Unjoined,
    /// Its stack is kept for the next thread.
    Cached,
}

/// Where a thread's static TLS and descriptor lie, as offsets from the descriptor's link.
pub fn thread_area(process: &Process) -> Range<i64> {
    let sizes = process.modules().iter().map(|module| module.tls_size);
    let tls = sizes
        .fold(TLS_SURPLUS, u64::saturating_add)
        .min(LARGEST_TLS)
        .next_multiple_of(8);
    // x86-64 puts TLS below the descriptor, aarch64 above it.
    match cfg!(target_arch = "x86_64") {
        true => -(BEFORE_LINK + tls).cast_signed()..AFTER_LINK.cast_signed(),
        false => -BEFORE_LINK.cast_signed()..(AFTER_LINK + tls).cast_signed(),
    }
}

/// Where `thread` has the variables of the modules that were loaded at the start, or a little more.
/// On x86-64 they end exactly where the program's own do.
pub fn static_tls(process: &Process, thread: &Descriptor) -> Range<Address> {
    let area = thread_area(process);
    let size = area.end.abs_diff(area.start) - (BEFORE_LINK + AFTER_LINK + TLS_SURPLUS);
    let descriptor = thread.extent();
    match cfg!(target_arch = "x86_64") {
        true => descriptor.start.saturating_sub(size)..descriptor.start,
        false => thread.link..descriptor.end.saturating_add(size),
    }
}

/// Where `thread` has the variables of libraries that were loaded too late for its static TLS.
/// The second word of an x86-64 descriptor points to a vector of pairs, whose length precedes it:
/// each block's address, and what to free if malloc gave it.
pub fn late_tls_blocks(process: &Process, thread: &Descriptor) -> Vec<Address> {
    const PAIR: u64 = 16;
    const MOST_MODULES: u64 = 4096;
    let pairs = || {
        cfg!(target_arch = "x86_64").then_some(())?;
        let vector = process.address(thread.link.checked_sub(BEFORE_LINK)? + 8)?;
        let length = process.u64(vector.checked_sub(PAIR)?)?.min(MOST_MODULES);
        process.words(vector.checked_add(PAIR)?..vector.checked_add(PAIR * (length + 1))?)
    };
    let words = pairs().unwrap_or_default();
    let late = words
        .as_chunks()
        .0
        .iter()
        .filter(|[_, to_free]| *to_free != 0);
    late.map(|&[block, _]| Address(block)).collect()
}

/// The module that holds malloc's state: libc, or the executable if it is static.
pub fn libc<'p>(process: &'p Process) -> Option<&'p Module> {
    let shared = process
        .module("libc.so.6")
        .or_else(|| process.module("libc-2."));
    shared.or_else(|| {
        process
            .modules()
            .first()
            .filter(|_| process.module("ld-").is_none())
    })
}

/// The module that may be musl: by one of its names, or a static executable.
pub fn musl_libc<'p>(process: &'p Process) -> Option<&'p Module> {
    let modules = process.modules();
    let is_musl = |name: &str| {
        name == "libc.so" || name.starts_with("ld-musl") || name.starts_with("libc.musl")
    };
    (modules.iter().find(|module| is_musl(&module.name)))
        .or(modules.first().filter(|_| modules.len() == 1))
}

/// The C library's variables in `module`. A static executable's own may be huge, but the library
/// is linked last, so only the ends of the data and of the bss are given.
pub fn libc_data(module: &Module) -> impl Iterator<Item = Range<Address>> {
    const LARGEST: u64 = 256 << 10;
    let parts = module.data.last().map(|data| {
        let bss = module
            .bss
            .last()
            .map_or(data.end, |bss| bss.start.max(data.start));
        [data.start..bss, bss..data.end]
    });
    parts
        .into_iter()
        .flatten()
        .map(|part| part.start.max(part.end.saturating_sub(LARGEST))..part.end)
}

pub(crate) fn find(process: &Process) -> Vec<Descriptor> {
    let keeps_lists = |m: &&Module| m.name.starts_with("ld-") || m.name.starts_with("libpthread");
    let mut modules: Vec<_> = process.modules().iter().filter(keeps_lists).collect();
    if modules.is_empty() {
        modules.extend(libc(process));
    }
    let alive: FxHashSet<Tid> = process.threads().iter().map(|thread| thread.id).collect();
    let mut seen = FxHashSet::default();
    let mut found = Vec::new();
    let data = modules.iter().flat_map(|module| libc_data(module));
    for run in data.flat_map(|data| process.resident().within(data)) {
        let start = run.start.align_up(8);
        let words = process.addresses(start..run.end).unwrap_or_default();
        for (head, pair) in (start..run.end).every(8).zip(words.windows(2)) {
            let is_link =
                |at: Address| at.is_aligned(16) && at != head && process.region_at(at).is_some();
            if !is_link(pair[0]) || !is_link(pair[1]) || process.address(pair[0] + 8) != Some(head)
            {
                continue;
            }
            let mut link = pair[0];
            while is_link(link) && seen.len() < MOST_THREADS && seen.insert(link) {
                let Some(descriptor) = read(process, link, &alive) else {
                    break;
                };
                found.push(descriptor);
                link = process.address(link).unwrap_or(head);
            }
        }
    }
    if found.is_empty() {
        found.extend(lone_main_thread(process));
    }
    if found.is_empty()
        && let Some(libc) = musl_libc(process)
    {
        found = musl::find(process, libc_data(libc));
    }
    found
}

fn read(process: &Process, link: Address, alive: &FxHashSet<Tid>) -> Option<Descriptor> {
    let id = Tid(process.u32(link + ID)?);
    let tail = process.words(link + TAIL.start..link + TAIL.end)?;
    // The guard's size follows the stack's base and size.
    let stack = tail.windows(3).find_map(|fields| {
        let stack = Range::of(fields[0]..fields[0].checked_add(fields[1])?);
        let has_guard = fields[2] < fields[1] && fields[2].is_multiple_of(process.page_size());
        let is_near_top = stack.contains(&link) && stack.end - link < LARGEST_TLS;
        (has_guard && is_near_top && process.is_mapped(stack.clone())).then_some(stack)
    });
    let state = match process.u32(link + CANCEL_STATE)? & (EXITING | TERMINATED) {
        _ if alive.contains(&id) => State::Alive(id),
        _ if stack.is_none() => return None,
        EXITING => State::Unjoined,
        // It was started after the threads were listed.
        0 if id.0.cast_signed() > 0 => State::Alive(id),
        _ => State::Cached,
    };
    Some(Descriptor {
        link,
        state,
        stack,
        before_link: BEFORE_LINK,
        after_link: AFTER_LINK,
    })
}

/// Before 2.34 a program without libpthread has no lists. Its one descriptor begins with a pointer
/// to itself, repeated two words on, and the loader keeps the address of the vector in between.
fn lone_main_thread(process: &Process) -> Option<Descriptor> {
    const LARGEST_LOADER_MAPPING: u64 = 256 << 10;
    let loader = process
        .module("ld-2.")
        .or_else(|| process.module("ld-linux"))?;
    let pointers = loader
        .data
        .iter()
        .filter_map(|data| process.addresses(data.clone()))
        .flatten();
    let mut regions: Vec<_> = pointers
        .filter_map(|word| process.region_at(word))
        .collect();
    regions.retain(|region| region.is_anonymous() && region.name.is_empty());
    regions.sort_by_key(|region| region.start);
    regions.dedup_by_key(|region| region.start);
    let last_pages =
        |end: Address, start: Address| end.saturating_sub(LARGEST_LOADER_MAPPING).max(start)..end;
    let runs = regions
        .iter()
        .flat_map(|r| process.resident().within(last_pages(r.end, r.start)));
    let is_own =
        |&at: &Address| process.address(at) == Some(at) && process.address(at + 16) == Some(at);
    let descriptor = runs.flat_map(|run| run.every(64)).find(is_own)?;
    let state = State::Alive(process.threads().first()?.id);
    Some(Descriptor {
        link: descriptor + BEFORE_LINK,
        state,
        stack: None,
        before_link: BEFORE_LINK,
        after_link: AFTER_LINK,
    })
}
