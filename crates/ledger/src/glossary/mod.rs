//! What each row of the ledger means, and what makes it smaller.

mod browsers;
mod runtimes;
mod scripting;

use crate::path;

/// The explanation of the rows that a pattern matches, and of those below them.
#[derive(Debug)]
pub struct RowHelp {
    /// A path in which `*` stands for any one component.
    pub pattern: &'static str,
    /// What the bytes are.
    pub meaning: &'static str,
    /// What to do if they are too many.
    pub remedy: &'static str,
}

/// The index in [`rows`] of the most specific explanation of `path`.
pub fn find(path: &str) -> Option<usize> {
    let specificity = |row: &RowHelp| {
        let mut names = path.split('/');
        let (mut depth, mut named) = (0, 0);
        for wanted in row.pattern.split('/') {
            names
                .next()
                .filter(|&name| wanted == "*" || wanted == name)?;
            depth += 1;
            named += usize::from(wanted != "*");
        }
        Some((depth, named))
    };
    let matches = rows().enumerate();
    let best = matches.filter_map(|(index, row)| Some((specificity(row)?, index)));
    best.max().map(|(_, index)| index)
}

const fn row(pattern: &'static str, meaning: &'static str, remedy: &'static str) -> RowHelp {
    RowHelp {
        pattern,
        meaning,
        remedy,
    }
}

/// Every explanation.
pub fn rows() -> impl Iterator<Item = &'static RowHelp> {
    ROWS.iter()
        .chain(runtimes::ROWS)
        .chain(scripting::ROWS)
        .chain(browsers::ROWS)
}

const ROWS: &[RowHelp] = &[
    row(
        "heap",
        "Pages that belong to malloc or another allocator, whether their blocks are in use or free.",
        "Compare `live` with `free`: the first is the program's doing, the second the allocator's.",
    ),
    row(
        path::LIVE,
        "Blocks that were allocated and not yet freed, as far as their pages are resident.",
        "The `live` and `resident` metrics name the stacks that hold them. A stack that only grows is a leak or an unbounded cache.",
    ),
    row(
        path::REQUESTED,
        "The bytes of live blocks that the program asked for.",
        "The `live` and `resident` metrics name the stacks that hold them. Free them sooner, or keep fewer.",
    ),
    row(
        path::ROUNDING,
        "What the allocator added to live blocks to reach a size class or an alignment.",
        "Ask for sizes that fit the allocator's classes, or join many tiny blocks into one array.",
    ),
    row(
        path::INHERITED,
        "Live blocks that the parent allocated before fork. Their pages are shared until one side writes.",
        "Look at the parent's stacks. Use PSS for totals, or fork before the parent grows.",
    ),
    row(
        path::EARLIER,
        "Live blocks that were allocated before ptally attached, so they have no stacks.",
        "What keeps growing shows in the stacks since. For the rest, record the program from its start.",
    ),
    row(
        path::UNRECORDED,
        "Live blocks whose allocation the hooks did not see: made before they started, through an entry point of the allocator's own, or while this ledger was taken.",
        "If it is large at the end too, the program calls an allocator directly, and stacks cover only the rest.",
    ),
    row(
        "heap/free",
        "Bytes that the program has freed, which the allocator keeps resident.",
        "A purge returns `releasable`. Only a change in what is allocated side by side helps `fragmented`.",
    ),
    row(
        path::RELEASABLE,
        "Wholly free pages. The allocator keeps them for reuse, and could give them back.",
        "With glibc call `malloc_trim(0)` or lower `MALLOC_ARENA_MAX`; with jemalloc shorten `dirty_decay_ms`. `ptally record --purge` measures the gain.",
    ),
    row(
        path::FRAGMENTED,
        "Free bytes on pages that also hold a live block. No purge can return such a page.",
        "The `pinned` metric names the stacks whose blocks hold these pages. Allocate long-lived blocks together, or from a pool of their own.",
    ),
    row(
        path::CACHED,
        "Freed blocks that thread caches and fast lists keep for quick reuse.",
        "Run fewer threads, or shrink the caches: `glibc.malloc.tcache_count` in GLIBC_TUNABLES, `tcache_max` in jemalloc.",
    ),
    row(
        path::METADATA,
        "The allocator's own bytes: block headers, bitmaps and tables.",
        "It grows with the number of blocks and arenas. Use fewer, larger blocks.",
    ),
    row(
        path::UNSPLIT,
        "Pages known to be the allocator's, whose blocks could not be read.",
        "If the heap changed during the walk, `ptally explain --pause` reads it at rest.",
    ),
    row(
        "stacks",
        "The pages of thread stacks that were ever touched. They stay resident after the calls return.",
        "Run fewer threads, and keep large buffers and deep recursion off the stack.",
    ),
    row(
        "stacks/(cached)",
        "Stacks of threads that have ended, which the C library keeps for new ones.",
        "Lower `glibc.pthread.stack_cache_size` in GLIBC_TUNABLES.",
    ),
    row(
        "stacks/(ended, not joined)",
        "Stacks of threads that have ended but were neither joined nor detached.",
        "Call `pthread_join` or `pthread_detach` for every thread.",
    ),
    row(
        "mmap",
        "Anonymous mappings made outside the allocator, by their name or the code that made them.",
        "The `mapped` metric names the stacks. Unmap them, or give idle pages back with `MADV_DONTNEED`.",
    ),
    row(
        "files",
        "Resident pages of the program, its libraries and other mapped files.",
        "Clean pages are shared and the kernel can drop them. Only dirty pages and bss are this process's own cost.",
    ),
    row(
        "files/*/*/clean",
        "Pages that equal the file. Every process that maps it shares them.",
        "Rarely worth any work: the kernel drops them when memory is short.",
    ),
    row(
        "files/*/*/dirty",
        "Pages of a file that were written to, by relocations or by the program.",
        "Make tables constant and free of pointers, so that their pages stay clean.",
    ),
    row(
        "files/*/bss",
        "Zero-initialized static variables that have been touched.",
        "`ptally nm --size-sort` on the file lists the largest. Allocate such buffers when they are needed.",
    ),
    row(
        "shared",
        "Shared memory. Each process that has touched a page counts it in its own RSS.",
        "Use PSS for totals. The memory is freed only when its last user lets go and its name is removed.",
    ),
    row(
        path::KERNEL,
        "Pages that the kernel maps into every process, such as the vdso.",
        "Nothing to do.",
    ),
    row(
        path::PROFILER,
        "ptally's own pages in the process: its agent and the buffer for events.",
        "They are absent when the program runs alone.",
    ),
    row(
        path::UNEXPLAINED,
        "Resident pages for which no source has evidence.",
        "Recording the heap names the code that maps them. So does `prctl(PR_SET_VMA_ANON_NAME)` in the program.",
    ),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_pattern_wins() {
        for (path, pattern) in [
            ("heap/live/rounding", Some(path::ROUNDING)),
            ("stacks/worker", Some("stacks")),
            ("files/libc.so.6/code", Some("files")),
            ("files/libc.so.6/data/dirty", Some("files/*/*/dirty")),
            (
                "runtime/go/heap/free/idle",
                Some("runtime/go/heap/free/idle"),
            ),
            ("heaps", None),
        ] {
            let found = find(path).and_then(|index| rows().nth(index));
            assert_eq!(found.map(|row| row.pattern), pattern);
        }
    }
}
