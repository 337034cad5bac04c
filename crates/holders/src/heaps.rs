//! Gathers the live blocks of every allocator and runtime, and what else their walks tell.

use crate::blocks::{Blocks, Unsorted};
use crate::graph::MOST;
use ptally_allocators::{Report, Sink, Totals};
use ptally_base::Diagnostic;
use ptally_base::units::size;
use ptally_process::{Address, AddressRange, Process, Runs, Target};
use ptally_runtimes::{GoHeap, PythonHeap};
use std::ops::Range;

const LEAST_NOTED: u64 = 2 << 20;

#[derive(Default)]
pub(crate) struct Heaps<'p> {
    /// The memory of the allocators that were walked. Only its live blocks hold anything.
    pub areas: Runs,
    /// Parts of that memory which other code took.
    pub foreign: Vec<Range<Address>>,
    /// The allocators that have blocks which were not found.
    pub incomplete: Vec<String>,
    pub notes: Vec<String>,
    pub go: Option<GoHeap>,
    pub python: Option<PythonHeap<'p>>,
}

#[derive(Default)]
struct Collector<'p> {
    heaps: Heaps<'p>,
    blocks: Unsorted,
    spans: Vec<Range<Address>>,
    of_runtimes: Runs,
    /// Of the current allocator: whether it gave a span, whether it split any, and its sums.
    has_spans: bool,
    has_blocks: bool,
    totals: Totals,
}

impl<'p> Heaps<'p> {
    pub fn walk(
        target: &dyn Target,
        process: &'p Process<'p>,
    ) -> Result<(Blocks, Self), Diagnostic> {
        let collector = Collector {
            of_runtimes: ptally_runtimes::areas(&Process::new(target, false)),
            ..Collector::default()
        };
        let Collector {
            mut heaps,
            mut blocks,
            mut spans,
            of_runtimes,
            ..
        } = ptally_allocators::walk(process, collector);
        heaps.go = GoHeap::read(process, |object| blocks.add(object));
        if let Some(go) = &heaps.go {
            spans.extend(go.areas.iter());
            heaps
                .incomplete
                .extend(go.has_gaps.then(|| "Go".to_owned()));
        }
        heaps.python = PythonHeap::read(process, |block| blocks.add(block));
        if let Some(python) = &heaps.python {
            spans.extend(python.areas().iter());
            (heaps.incomplete).extend(python.has_gaps.then(|| "CPython".to_owned()));
        }
        if spans.is_empty() || (blocks.len() == 0 && !heaps.incomplete.is_empty()) {
            let fact = Diagnostic::new(format!(
                "found no heap in {} whose blocks can be read",
                process.snapshot().name
            ));
            let notes = process.snapshot().notes.first();
            return Err(
                fact.help(notes.map_or("`ptally explain` shows where its memory is", |note| note))
            );
        }
        if blocks.len() > MOST / 2 {
            return Err(Diagnostic::new(format!(
                "the heap has more than {} blocks",
                MOST / 2
            )));
        }
        heaps.areas = spans.into_iter().collect();
        let unread = of_runtimes.iter().flat_map(|area| heaps.areas.gaps(area));
        let unread: u64 = unread.map(|area| process.resident_bytes(area)).sum();
        if unread >= LEAST_NOTED {
            heaps.notes.push(format!(
                "{} is a runtime's whose objects are not followed, such as the JVM or V8, and is not \
                 counted here; what it points to is under globals/[anonymous memory]",
                size(unread)
            ));
        }
        Ok((blocks.sorted(), heaps))
    }
}

impl Sink for Collector<'_> {
    fn span(&mut self, range: Range<Address>, _label: &str) {
        self.has_spans = true;
        self.spans.push(range);
    }

    #[inline]
    fn live(&mut self, block: Range<Address>) {
        self.has_blocks = true;
        self.totals.live = self.totals.live.saturating_add(block.size());
        self.blocks.add(block);
    }

    #[inline]
    fn cached(&mut self, _range: Range<Address>) {
        self.has_blocks = true;
    }

    #[inline]
    fn free(&mut self, _range: Range<Address>) {
        self.has_blocks = true;
    }

    #[inline]
    fn metadata(&mut self, _range: Range<Address>) {}

    fn totals(&self) -> Totals {
        self.totals
    }

    fn finish(&mut self, mut report: Report) {
        // An allocator that was never used has only its tables, and nothing to remark on.
        let is_unsplit = self.has_spans && !self.has_blocks && !report.notes.is_empty();
        if report.has_gaps || is_unsplit {
            self.heaps.incomplete.push(report.name);
        }
        self.heaps.notes.append(&mut report.notes);
        (self.has_spans, self.has_blocks, self.totals) = Default::default();
    }

    fn foreign(&mut self, range: Range<Address>, _label: &str) {
        self.heaps.foreign.push(range);
    }

    fn taken_until(&self, address: Address) -> Option<Address> {
        Some(self.of_runtimes.run_at(address)?.end)
    }
}
