//! Why glibc's malloc keeps free memory, and what gets it back.

use super::arenas::Malloc;
use super::chunks::{ALIGNMENT, FLAGS, SIZE_FIELD, SMALLEST_CHUNK};
use super::tuning::{DEFAULT_THRESHOLD, Tunable, Tuning};
use super::walk::Sums;
use crate::{Heap, Host, Overhead, Sink};
use ptally_base::units::size;
use ptally_process::{Address, AddressRange, Process, Remedy};
use std::ops::Range;

/// From this many arenas on, their number can be the cause.
const MANY_ARENAS: usize = 4;
const FEW_ARENAS: u64 = 2;
const HOLES_EXAMINED: usize = 16;

/// `free_by_arena` has each arena's resident free bytes, without its top.
pub(super) fn advise(
    process: &Process,
    heap: &mut Heap<impl Sink>,
    malloc: &Malloc,
    sums: &Sums,
    free_by_arena: Vec<u64>,
) {
    heap.predict_release(sums.trimmable);
    if !heap.is_worth_advice() {
        return;
    }
    let mut advice = Advice {
        process,
        heap,
        sums,
        tuning: malloc.tuning,
        trimmable: sums.trimmable,
    };
    advice.on_thresholds();
    advice.on_fastbins();
    advice.on_alignment();
    advice.on_arenas_and_trim(free_by_arena);
}

struct Advice<'a, 'h, S> {
    process: &'a Process<'a>,
    heap: &'a mut Heap<'h, S>,
    sums: &'a Sums,
    tuning: Option<Tuning>,
    /// What a trim would return, unless a setting has been advised that returns most of that.
    trimmable: u64,
}

impl<S: Sink> Advice<'_, '_, S> {
    /// Takes `bytes` for a setting, if they are most of what a trim would return. Two remedies for
    /// parts of the same pages would each save more than they said.
    fn in_place_of_trim(&mut self, bytes: u64) -> u64 {
        if bytes < self.trimmable / 4 * 3 || self.trimmable == 0 {
            return 0;
        }
        self.trimmable = 0;
        bytes
    }

    fn on_thresholds(&mut self) {
        let (process, sums) = (self.process, self.sums);
        let Some(tuning) = self.tuning else { return };
        if tuning.has_grown() {
            let holes = left_by_large_blocks(process, &sums.holes);
            let bytes = sums.thread_tops + self.in_place_of_trim(sums.main_top + holes);
            let text = format!(
                "is free in glibc malloc because its mmap threshold has grown to {}: freed blocks \
                 up to that size stay in the arenas",
                size(tuning.mmap_threshold)
            );
            let remedy = Tunable::set(process, &[Tunable::MMAP_THRESHOLD], DEFAULT_THRESHOLD)
                .then(", at the cost of an mmap for each larger block");
            return (self.heap).finding(Overhead::MmapThreshold, bytes, text, remedy.saving(bytes));
        }
        let raised = [
            (
                Tunable::TRIM_THRESHOLD,
                "M_TRIM_THRESHOLD",
                tuning.trim_threshold,
            ),
            (Tunable::TOP_PAD, "M_TOP_PAD", tuning.top_pad),
        ];
        let raised: Vec<_> = (raised.into_iter())
            .filter(|&(.., value)| value > DEFAULT_THRESHOLD)
            .collect();
        let Some(&(_, name, value)) = raised.iter().max_by_key(|&&(.., value)| value) else {
            return;
        };
        let tunables: Vec<_> = raised.iter().map(|&(tunable, ..)| tunable).collect();
        let is_from_environment = |tunable: &Tunable| {
            (tunable.in_environment(process))
                .is_some_and(|set| set != DEFAULT_THRESHOLD.to_string())
        };
        let remedy = match tunables.iter().all(is_from_environment) {
            true => Tunable::set(process, &tunables, DEFAULT_THRESHOLD),
            false => Remedy::new(format!(
                "remove the program's `mallopt({name}, ...)`, which overrides any variable"
            )),
        };
        let value = match i64::try_from(value) {
            Ok(_) => size(value),
            Err(_) => "no limit".to_owned(),
        };
        let text = format!("is free at the ends of glibc's arenas, since {name} is set to {value}");
        let bytes = sums.thread_tops + self.in_place_of_trim(sums.main_top);
        (self.heap).finding(Overhead::ArenaTops, bytes, text, remedy.saving(bytes));
    }

    fn on_fastbins(&mut self) {
        let sums = self.sums;
        let bytes = sums.before_thread_tops.min(sums.fast)
            + self.in_place_of_trim(sums.before_main_top.min(sums.fast));
        // Releases before 2.31 do not read the tunable.
        let remedy = match Tunable::MXFAST.in_environment(self.process).as_deref() {
            Some("0") => Remedy::new("call `mallopt(M_MXFAST, 0)` at the start"),
            _ => Tunable::set(self.process, &[Tunable::MXFAST], 0),
        };
        let text = "is in glibc's fastbins, whose small chunks are not merged, so the arenas \
                    cannot shrink";
        (self.heap).finding(Overhead::Fastbins, bytes, text, remedy.saving(bytes));
    }

    /// Any block is aligned by chance now and then, so the gaps must be most of what is pinned.
    fn on_alignment(&mut self) {
        let gaps = &self.sums.gaps;
        let bytes: u64 = gaps.iter().sum();
        let free = self.heap.totals().resident_free;
        let whole_pages = self.sums.trimmable + self.sums.thread_tops;
        if bytes < free.saturating_sub(whole_pages) / 4 * 3 {
            return;
        }
        // Half of the blocks with one alignment have twice that too.
        let Some(bits) = gaps.iter().position(|&part| part > bytes / 4) else {
            return;
        };
        let text = format!(
            "is gaps that glibc malloc left before blocks aligned to {}",
            size(1 << bits)
        );
        let remedy = "ask `posix_memalign` or `aligned_alloc` for less alignment, or cut these \
                      blocks from one aligned slab";
        (self.heap).finding(
            Overhead::Alignment,
            bytes,
            text,
            Remedy::new(remedy).saving(bytes),
        );
    }

    /// What fewer arenas save depends on how many threads are busy at once, which no snapshot
    /// shows. A trim's saving is known, so it is the remedy unless it would leave most.
    fn on_arenas_and_trim(&mut self, mut free_by_arena: Vec<u64>) {
        let (sums, trimmable, count) = (self.sums, self.trimmable, free_by_arena.len());
        free_by_arena.sort_unstable();
        let free: u64 = free_by_arena.iter().sum();
        let spread: u64 = free_by_arena.iter().rev().skip(FEW_ARENAS as usize).sum();
        let pinned = free.saturating_sub(sums.trimmable.saturating_sub(sums.main_top));
        let is_limited = |tuning: Tuning| (1..=FEW_ARENAS).contains(&tuning.arena_max);
        let are_many =
            count >= MANY_ARENAS && spread >= free / 4 && !self.tuning.is_some_and(is_limited);

        let trim = Remedy::new(Host::of(self.process).trim()).saving(trimmable);
        let limit = || Tunable::set(self.process, &[Tunable::ARENA_MAX], FEW_ARENAS);
        let in_arenas = format!("{count} arenas of glibc malloc, and one cannot reuse another's");
        let doubt = "saves less the more threads are busy at once; `ptally try` measures it";
        if are_many && trimmable >= pinned {
            let trim = trim.then(&format!(" (or {}, but that {doubt})", limit().text));
            let text = format!("is free in {in_arenas}");
            return self.heap.finding(Overhead::Arenas, trimmable, text, trim);
        }
        let text = "is free in glibc malloc and could go back to the kernel";
        (self.heap).finding(Overhead::Releasable, trimmable, text, trim);
        if are_many {
            let text = format!("is free between the blocks of {in_arenas}");
            let limit = limit().then(&format!(", which {doubt}"));
            self.heap.finding(Overhead::Arenas, pinned, text, limit);
        }
    }
}

/// The resident bytes of `holes` that were large blocks, which a lower threshold would have mapped.
/// Small blocks that were merged leave their headers behind, and a sample is searched for those.
fn left_by_large_blocks(process: &Process, holes: &[Range<Address>]) -> u64 {
    let was_large = |hole: &Range<Address>| {
        let window = hole.start + 2 * SMALLEST_CHUNK..hole.start + DEFAULT_THRESHOLD;
        !window.every(ALIGNMENT).any(|chunk| {
            let size = process.u64(chunk + SIZE_FIELD).unwrap_or(0) & !FLAGS;
            size.is_multiple_of(ALIGNMENT) && (SMALLEST_CHUNK..=hole.end - chunk).contains(&size)
        })
    };
    let resident = |hole: &Range<Address>| process.resident_bytes(hole.clone());
    let sample = || {
        holes
            .iter()
            .step_by(holes.len().div_ceil(HOLES_EXAMINED).max(1))
    };
    let large: u64 = sample().filter(|hole| was_large(hole)).map(resident).sum();
    let share = large as f64 / sample().map(resident).sum::<u64>().max(1) as f64;
    (holes.iter().map(resident).sum::<u64>() as f64 * share) as u64
}
