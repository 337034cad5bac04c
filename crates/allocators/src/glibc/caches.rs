//! The freed chunks that still look used: those in thread caches and in fastbins.

use super::arenas::Malloc;
use super::chunk_set::{ChunkSet, PageOfChunks};
use super::chunks::{ALIGNMENT, HEADER, SMALLEST_CHUNK, size_of_chunk};
use super::fastbins;
use super::survey::Rows;
use ptally_process::pthreads::{self, State};
use ptally_process::{Address, Process, Runs};
use rustc_hash::{FxHashMap, FxHashSet};

/// A release's `tcache_perthread_struct`: a count for each bin, then each bin's first block.
struct TableLayout {
    chunk_size: u64,
    bins: u64,
    count_size: u64,
    /// From 2.42 the count is of free slots, so it does not tell whether a bin is empty.
    counts_blocks: bool,
}

const TABLE_LAYOUTS: [TableLayout; 3] = [
    TableLayout {
        chunk_size: 0x250,
        bins: 64,
        count_size: 1,
        counts_blocks: true,
    },
    TableLayout {
        chunk_size: 0x290,
        bins: 64,
        count_size: 2,
        counts_blocks: true,
    },
    TableLayout {
        chunk_size: 0x300,
        bins: 76,
        count_size: 2,
        counts_blocks: false,
    },
];
/// The bins of one size each. Later ones hold ranges of sizes.
const EXACT_BINS: u64 = 64;
/// So many threads vote on where in their TLS the table's address is kept.
const VOTERS: usize = 8;

pub(super) struct Caches {
    /// The chunks that were seen on the way, and need not be read again.
    pub rows: Rows,
    fast: ChunkSet,
    tcache: ChunkSet,
    /// The chunks that hold the thread caches' tables, and their size.
    tables: (FxHashSet<Address>, u64),
}

impl Caches {
    pub fn read(process: &Process, malloc: &Malloc) -> Self {
        let chunks: Runs = malloc
            .segments()
            .map(|segment| segment.chunks.clone())
            .collect();
        let mut links = Links {
            process,
            chunks,
            are_masked: true,
        };
        let tables = find_tables(&links);
        let tcache_heads = || tables.iter().flat_map(|table| &table.heads).copied();
        let fast_heads = malloc
            .arenas
            .iter()
            .flat_map(|arena| &arena.fastbins)
            .copied();
        links.detect_masking(
            tcache_heads()
                .map(|c| (c, HEADER))
                .chain(fast_heads.map(|c| (c, 0))),
        );

        let mut tcache = ChunkSet::default();
        for head in tcache_heads() {
            let mut chunk = Some(head);
            while let Some(at) = chunk.filter(|&at| tcache.insert(at)) {
                chunk = links.next(at, HEADER).flatten();
            }
        }
        let (mut fast, mut rows) = (ChunkSet::default(), Rows::default());
        malloc
            .arenas
            .iter()
            .for_each(|arena| fastbins::mark(&links, arena, &mut fast, &mut rows));
        let table_size = tables.first().map_or(0, |table| table.size);
        Self {
            rows,
            fast,
            tcache,
            tables: (tables.iter().map(|table| table.chunk).collect(), table_size),
        }
    }

    #[inline]
    pub fn on_page(&self, address: Address) -> CachedOnPage {
        CachedOnPage {
            fast: self.fast.page(address),
            tcache: self.tcache.page(address),
            table_size: self.tables.1,
        }
    }

    #[inline]
    pub fn is_fast(&self, chunk: Address) -> bool {
        self.fast.contains(chunk)
    }

    #[inline]
    pub fn is_in_tcache(&self, chunk: Address) -> bool {
        self.tcache.contains(chunk)
    }

    #[inline]
    pub fn is_table(&self, chunk: Address, size: u64) -> bool {
        size == self.tables.1 && self.tables.0.contains(&chunk)
    }
}

/// What the caches hold on one page.
pub(super) struct CachedOnPage {
    fast: PageOfChunks,
    tcache: PageOfChunks,
    table_size: u64,
}

impl CachedOnPage {
    #[inline]
    pub fn is_fast(&self, chunk: Address) -> bool {
        self.fast.contains(chunk)
    }

    /// Those in fastbins, unless a thread cache has any.
    #[inline]
    pub fn only_fast(&self) -> Option<PageOfChunks> {
        (self.tcache.0 == [0; 4]).then_some(self.fast)
    }

    /// Whether the chunk is in a thread cache, or may be the table of one.
    #[inline]
    pub fn is_special(&self, chunk: Address, size: u64) -> bool {
        (size == self.table_size) | self.tcache.contains(chunk)
    }
}

/// Follows the singly linked lists.
pub(super) struct Links<'a> {
    pub process: &'a Process<'a>,
    chunks: Runs,
    /// From 2.32 a link is stored XORed with the page number of its own address.
    are_masked: bool,
}

impl Links<'_> {
    #[inline]
    pub fn is_chunk(&self, address: Address) -> bool {
        address.is_aligned(ALIGNMENT) && self.chunks.run_at(address).is_some()
    }

    /// The link that `word` stands for, where it lies at `address`.
    #[inline]
    pub fn unmask(&self, address: Address, word: u64) -> Address {
        Address(word ^ if self.are_masked { address.0 >> 12 } else { 0 })
    }

    /// The chunk after `chunk`, in a list whose links point `bias` bytes into their chunks.
    /// `Some(None)` is the list's end and `None` a word that is no link.
    #[inline]
    pub fn next(&self, chunk: Address, bias: u64) -> Option<Option<Address>> {
        let field = chunk.checked_add(HEADER)?;
        match self.unmask(field, self.process.u64(field)?) {
            Address::NULL => Some(None),
            link => link
                .checked_sub(bias)
                .filter(|&next| self.is_chunk(next))
                .map(Some),
        }
    }

    /// Chooses the reading under which more of the lists' first links are sound.
    fn detect_masking(&mut self, heads: impl Iterator<Item = (Address, u64)>) {
        const LISTS_ASKED: usize = 64;
        let heads: Vec<_> = heads.take(LISTS_ASKED).collect();
        let [plain, masked] = [false, true].map(|are_masked| {
            self.are_masked = are_masked;
            let size = |chunk| size_of_chunk(self.process, chunk);
            let is_sound = |&&(chunk, bias): &&(Address, u64)| {
                self.next(chunk, bias)
                    .is_some_and(|next| next.is_none_or(|n| size(n) == size(chunk)))
            };
            heads.iter().filter(is_sound).count()
        });
        self.are_masked = masked >= plain;
    }
}

/// One thread's cache.
struct Table {
    chunk: Address,
    size: u64,
    /// The first chunk of each bin that has any.
    heads: Vec<Address>,
    /// How many of those have their bin's size.
    evidence: usize,
}

/// The tables of all threads. The pointer to its table lies at the same place in each thread's
/// TLS, but that place depends on the program.
fn find_tables(links: &Links) -> Vec<Table> {
    let process = links.process;
    let alive = process
        .thread_descriptors()
        .iter()
        .filter(|d| matches!(d.state, State::Alive(_)));
    let threads: Vec<Address> = alive.map(|descriptor| descriptor.link).collect();
    let table_at = |thread: Address, offset: i64| {
        read_table(
            links,
            process
                .address(thread.saturating_add_signed(offset))?
                .checked_sub(HEADER)?,
        )
    };
    let mut votes: FxHashMap<i64, usize> = FxHashMap::default();
    let mut voters = 0;
    // A thread that never allocated has no table, and no vote.
    for &thread in &threads {
        let before: usize = votes.values().sum();
        for offset in pthreads::thread_area(process).step_by(8) {
            if let Some(table) = table_at(thread, offset) {
                *votes.entry(offset).or_default() += 1 + table.evidence;
            }
        }
        voters += usize::from(votes.values().sum::<usize>() > before);
        if voters == VOTERS {
            break;
        }
    }
    let winner = votes
        .into_iter()
        .max_by_key(|&(offset, votes)| (votes, offset));
    threads
        .iter()
        .filter_map(|&thread| table_at(thread, winner?.0))
        .collect()
}

fn read_table(links: &Links, chunk: Address) -> Option<Table> {
    /// A running thread may be caught between changing a count and a link.
    const BINS_IN_FLUX: usize = 2;
    let process = links.process;
    let size = size_of_chunk(process, Some(chunk).filter(|&chunk| links.is_chunk(chunk))?)?;
    // The allocator hands out a chunk one step larger rather than leave a sliver.
    let layout = TABLE_LAYOUTS
        .iter()
        .find(|l| (l.chunk_size..=l.chunk_size + ALIGNMENT).contains(&size))?;
    let counts = chunk + HEADER;
    let first_head = counts + layout.bins * layout.count_size;
    let mut table = Table {
        chunk,
        size,
        heads: Vec::new(),
        evidence: 0,
    };
    let mut mismatches = 0;
    for (bin, head) in (0..).zip(process.addresses(first_head..first_head + layout.bins * 8)?) {
        let count = process
            .bytes(counts + bin * layout.count_size..counts + (bin + 1) * layout.count_size)?;
        let is_empty = count.iter().all(|&byte| byte == 0);
        mismatches += usize::from(layout.counts_blocks && is_empty != head.is_null());
        // The heads of the bins of large blocks are not needed to recognise a table.
        match head
            .checked_sub(HEADER)
            .filter(|&first| links.is_chunk(first))
        {
            Some(first) if bin >= EXACT_BINS => table.heads.push(first),
            Some(first)
                if size_of_chunk(process, first) == Some(SMALLEST_CHUNK + bin * ALIGNMENT) =>
            {
                table.heads.push(first);
                table.evidence += 1;
            }
            _ => mismatches += usize::from(!head.is_null() && bin < EXACT_BINS),
        }
    }
    (mismatches <= BINS_IN_FLUX.min(table.evidence)).then_some(table)
}
