//! Each allocator's walker on a real heap, some of whose pages are taken for swapped.
//! scripts/boot has trials in which a kernel swaps them.

use crate::Allocator;
use crate::support::{Running, Scratch, at_rest, stdout_of, target_source};
use ptally_process::fake::Swapped;
use ptally_process::{Address, AddressRange, Pid, Region, Runs, Target};
use std::ops::Range;
use std::path::Path;

/// The blocks of libc and libstdc++ themselves.
const OTHER_BLOCKS: u64 = 100 << 10;

/// `most_lost` is in percent of the resident live bytes, for each choice of pages.
fn check(scratch: &Scratch, name: &str, library: &Path, most_lost: [u64; 3]) {
    let mut command = scratch.command("./program", &[]);
    let mut running = Running::start(command.env("LD_PRELOAD", library));
    let blocks: Vec<(u64, u64)> = serde_json::from_str(&running.line()).unwrap();
    let pid = Pid(running.child.id());
    let process = at_rest(&running.pid(), || ptally_os::open(pid).unwrap());
    let (snapshot, page) = (process.snapshot(), process.snapshot().page_size);
    let resident = &snapshot.pages.as_ref().unwrap().resident;
    let blocks: Runs = (blocks.iter().map(|&(at, size)| Range::of(at..at + size))).collect();
    let pages_where = |is_chosen: &dyn Fn(&Region, Address) -> bool| -> Runs {
        let written = snapshot.regions.iter().filter(|r| r.anonymous > 0);
        let pages = written.flat_map(|region| {
            let all = resident
                .within(region.range())
                .flat_map(|run| run.every(page));
            all.filter(move |&at| is_chosen(region, at))
        });
        pages.map(|at| at..at + page).collect()
    };
    let has_blocks = |at: Address| blocks.bytes_in(at..at + page) > 0;
    // The kernel merges a bss with any mapping that chances to follow it.
    let view = ptally_process::Process::new(&process, false);
    let variables: Runs = view.modules().iter().flat_map(|m| m.data.clone()).collect();
    let is_variables = |_: &Region, at: Address| variables.bytes_in(at..at + page) > 0;
    let choices = [
        (
            "one page of blocks in 16",
            pages_where(&|_, at| has_blocks(at) && at / page % 16 == 5),
        ),
        ("all variables", pages_where(&is_variables)),
        (
            "the first page of each huge one",
            // The break and the variables start at random pages, which only chance would choose.
            pages_where(&|region, at| {
                at.is_aligned(2 << 20) && region.name != "[heap]" && !is_variables(region, at)
            }),
        ),
    ];
    let mut report = String::new();
    let mut is_right = true;
    for ((what, pages), most_lost) in choices.iter().zip(most_lost) {
        let ledger = ptally_ledger::explain(&Swapped::new(&process, pages), &Default::default());
        let truth: u64 = (blocks.iter())
            .map(|run| resident.bytes_in(run.clone()) - pages.bytes_in(run))
            .sum();
        let live = ledger.resident_under("heap/live");
        let lost = ledger.unexplained() + ledger.resident_under("heap/unsplit");
        // Some allocators' malloc_usable_size leaves out their rounding.
        let rounding = if ["scudo", "musl"].contains(&name) {
            truth / 5
        } else {
            0
        };
        is_right &= (truth.saturating_sub(lost)..=truth + rounding + OTHER_BLOCKS).contains(&live)
            && lost * 100 <= truth * most_lost
            && ledger.overlaps.is_empty()
            && ledger
                .heaps
                .iter()
                .any(|heap| heap.allocator.starts_with(name));
        report += &format!(
            "{what}: {live} of {truth} found, {lost} lost: {:?}\n",
            ledger.notes
        );
    }
    assert!(is_right, "{report}");
}

fn check_preloaded(allocator: Allocator, most_lost: [u64; 3]) {
    let scratch = Scratch::new();
    scratch.compile("systems/listed_heap.c", "program", &[]);
    let name = allocator.name.split(' ').next().unwrap();
    check(&scratch, name, &allocator.library, most_lost);
}

#[test]
fn glibc() {
    check_preloaded(Allocator::glibc(), [5, 5, 5]);
}

#[test]
fn jemalloc() {
    check_preloaded(Allocator::jemalloc(), [5, 5, 5]);
}

#[test]
fn mimalloc() {
    // The first page of each thread's segment describes 3 MiB of it.
    check_preloaded(Allocator::mimalloc(), [5, 5, 70]);
}

#[test]
fn tcmalloc() {
    // Its caches hold 1.3 MB, and their lists run through the blocks.
    check_preloaded(Allocator::tcmalloc(), [20, 20, 5]);
}

#[test]
fn scudo() {
    check_preloaded(Allocator::scudo(), [5, 5, 5]);
}

#[test]
fn musl() {
    let scratch = Scratch::new();
    let mut compiler = scratch.command("musl-gcc", &["-fno-builtin", "-o", "program"]);
    stdout_of(compiler.arg(target_source("systems/listed_heap.c")));
    check(&scratch, "musl", Path::new(""), [5, 5, 5]);
}
