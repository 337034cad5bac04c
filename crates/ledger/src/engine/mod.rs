//! The one engine: runs the sources, settles their claims, and adds up the rows.

mod attribution;
mod conclusions;
mod origins;
mod rows;

pub(crate) use rows::Rows;

use crate::{Claims, Entry, Explanation, PageTally, Recorded, stacks};
use attribution::Attribution;
use ptally_process::{Process, Region, Target};

/// Accounts for every resident byte of `target`.
pub fn explain(target: &dyn Target, recorded: &Recorded) -> Explanation {
    of_target(target, recorded, true)
}

/// Labels the regions of `target` without walking any blocks. Its heap is all `heap/unsplit`.
pub fn map(target: &dyn Target) -> Explanation {
    of_target(target, &Recorded::default(), false)
}

fn of_target(target: &dyn Target, recorded: &Recorded, wants_blocks: bool) -> Explanation {
    let guessed = target.snapshot().is_memory_denied.then(|| {
        let mut snapshot = target.snapshot().clone();
        crate::regions::guess_owners(&mut snapshot.regions);
        snapshot
    });
    let target = guessed.as_ref().map_or(target, |snapshot| snapshot);
    let process = &Process::new(target, wants_blocks);
    run(
        process,
        recorded,
        |claims| ptally_runtimes::claim_areas(process, claims),
        |tally| ptally_allocators::walk(process, tally),
    )
}

/// The runtimes come before the allocators, so an area that one took from malloc is its own.
pub(crate) fn run<'a>(
    process: &'a Process<'a>,
    recorded: &Recorded<'a>,
    runtimes: impl FnOnce(&mut Claims),
    allocators: impl FnOnce(PageTally<'a>) -> PageTally<'a>,
) -> Explanation {
    let mut explanation = totals(process);
    let mut claims = Claims::default();
    let is_32_bit = process
        .modules()
        .first()
        .is_some_and(|module| module.is_32_bit);
    let is_readable = process.snapshot().pages.is_some() && !is_32_bit;
    if is_32_bit {
        claims.note("this is a 32-bit process, whose heap and threads are not read");
    }
    origins::claim_profiler(process, recorded, &mut claims);
    if is_readable {
        stacks::claim(process, &mut claims);
        runtimes(&mut claims);
    }
    origins::claim_bss(process, &mut claims);
    origins::claim_mappings(process, recorded, &mut claims);

    let mut heap = PageTally::new(process, claims, recorded);
    if is_readable {
        heap = allocators(heap);
    }
    heap.add_unwalked_blocks();

    let mut rows = Attribution::new(process, &mut heap).attribute(&mut explanation);
    let mut claims = heap.add_rows(&mut rows, &mut explanation);
    let knows_private = |region: &Region| region.private.is_some() || region.resident == 0;
    explanation.entries = rows.into_entries(process.regions().iter().all(knows_private));
    explanation.private = Entry::private_of(&explanation.entries);
    let (objects, by_stack) = (recorded.each_small_object(), &mut explanation.stacks);
    crate::small_objects::add_stacks(process, objects, &mut claims, by_stack);
    crate::owners::add(process, &claims, recorded, &mut explanation);
    // A process that waits for us is ending, and its teardown has written all over its pages.
    if process.wants_blocks() && !recorded.is_waiting {
        (claims.findings).extend(crate::forks::findings(process, &explanation.entries));
    }
    crate::advice::add(process, &mut claims, &mut explanation);
    crate::touched::add_stacks(process, recorded, &claims, &mut explanation);
    conclusions::draw(claims, &mut explanation);
    explanation
}

fn totals(process: &Process) -> Explanation {
    let snapshot = process.snapshot();
    let sum = |of: fn(&Region) -> u64| snapshot.regions.iter().map(of).fold(0, u64::saturating_add);
    Explanation {
        pid: snapshot.pid,
        name: snapshot.name.clone(),
        rss: sum(|region| region.resident),
        pss: sum(|region| region.proportional),
        swapped: sum(|region| region.swapped),
        anonymous: sum(|region| region.anonymous),
        huge: sum(|region| region.huge),
        hugetlb: sum(|region| region.hugetlb),
        lazy_free: sum(|region| region.lazy_free),
        peak_rss: snapshot.peak_rss,
        page_tables: snapshot.page_tables,
        notes: snapshot.notes.clone(),
        ..Explanation::default()
    }
}
