//! What a walker writes to: its blocks go on to the sink, and the rest into a report.

use crate::{EntryPoint, Finding, Overhead, Report, Sink};
use ptally_process::{Address, Counter, Module, Process, Remedy};
use std::ops::{Deref, DerefMut, Range};

/// A sink, and the report on the allocator that is being walked.
pub(crate) struct Heap<'a, S> {
    process: &'a Process<'a>,
    sink: S,
    report: Report,
    has_spans: bool,
    /// The bytes given to [`Self::unknown`] and not yet reported.
    unknown: u64,
}

impl<S> Deref for Heap<'_, S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.sink
    }
}

impl<S> DerefMut for Heap<'_, S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.sink
    }
}

impl<'a, S: Sink> Heap<'a, S> {
    pub fn new(process: &'a Process<'a>, sink: S) -> Self {
        Self {
            process,
            sink,
            report: Report::default(),
            has_spans: false,
            unknown: 0,
        }
    }

    pub fn into_sink(self) -> S {
        self.sink
    }

    /// Runs one walker. A walker that finds several copies runs one more for each.
    pub fn run(&mut self, walker: impl FnOnce(&Process, &mut Self)) {
        self.process.forget_obstacles();
        walker(self.process, self);
        if std::mem::take(&mut self.has_spans) && self.process.has_swap() {
            self.allow_for_swap();
        }
        self.sink.finish(std::mem::take(&mut self.report));
    }

    fn allow_for_swap(&mut self) {
        if self.process.met_swap() && self.process.wants_blocks() {
            // A counter is of all blocks, so those that were read do not add up to it.
            self.report.counter.take_if(|_| self.report.has_gaps);
            self.note(format!(
                "{}: pages in swap are not read, so the blocks that they describe are missing, and \
                 a freed block in a cache may count as live",
                self.report.name
            ));
        }
    }

    /// Says whether blocks may be missing that lie in no span, and so cannot be counted.
    pub fn report_gaps_if(&mut self, may_have_gaps: bool) {
        self.report.has_gaps |= may_have_gaps;
    }

    /// Leaves `range` unsplit. [`Self::skipped`] then counts it too.
    pub fn unknown(&mut self, range: Range<Address>) {
        self.unknown += range.end - range.start;
    }

    /// As [`Sink::span`], unless `range` is empty.
    pub fn span(&mut self, range: Range<Address>, label: &str) {
        if !range.is_empty() {
            self.has_spans = true;
            self.sink.span(range, label);
        }
    }

    /// Names the allocator, such as `jemalloc 5.3`.
    pub fn identify(&mut self, name: &str) {
        self.report.name = name.to_owned();
    }

    /// Says that no recording can see its blocks.
    pub fn eludes_hooks(&mut self) {
        self.report.eludes_hooks = true;
    }

    /// Names a function of the allocator's own, for [`EntryPoint::Beside`].
    pub fn entry_point(&mut self, name: &'static str) {
        self.report.entry_point = EntryPoint::Beside(name);
    }

    /// The same for an allocator whose own module is known.
    pub fn lives_in(&mut self, module: Option<&Module>) {
        let malloc = module.and_then(|module| self.process.symbol_in(module, "malloc"));
        self.report.entry_point = malloc.map_or(EntryPoint::Own, |_| EntryPoint::Malloc);
    }

    /// Says how many bytes the walk could not tell the use of, if any.
    pub fn skipped(&mut self, bytes: u64) {
        let bytes = bytes + std::mem::take(&mut self.unknown);
        if bytes > 0 {
            self.report.has_gaps = true;
            let cause = self.process.obstacle("its records of them do not add up");
            self.note(format!(
                "{}: {bytes} bytes could not be split into blocks, so their resident part is \
                 heap/unsplit: {cause}",
                self.report.name
            ));
        }
    }

    /// Says that `allocator` is there, but not its tables, which would be found in `known`.
    /// Its spans, if it has any, are declared first.
    pub fn note_no_tables(&mut self, allocator: &str, known: &str) {
        let unknown = format!("nothing is laid out as in {known}");
        let cause = self.process.obstacle(&unknown);
        let fact = format!("the tables of {allocator} were not found");
        match self.has_spans {
            true => self.note(format!("{fact}, so its pages are heap/unsplit: {cause}")),
            false => (self.report.notes_if_unexplained).push(format!("{fact}: {cause}")),
        }
    }

    pub fn note(&mut self, text: String) {
        self.report.notes.push(text);
    }

    /// Whether enough is free or cached to look for the cause. Most heaps are spared the cost.
    pub fn is_worth_advice(&self) -> bool {
        let totals = self.sink.totals();
        totals.resident_free.saturating_add(totals.cached) >= self.sink.least_finding() / 2
    }

    pub fn finding(&mut self, kind: Overhead, bytes: u64, text: impl Into<String>, remedy: Remedy) {
        if bytes > 0 {
            self.report.findings.push(Finding {
                kind,
                bytes,
                text: text.into(),
                remedy,
            });
        }
    }

    pub fn counter(&mut self, counter: Counter) {
        self.report.counter = Some(counter);
    }

    pub fn predict_release(&mut self, bytes: u64) {
        self.report.predicted_release = Some(bytes);
    }

    /// Predicts that a purge returns `bytes`, and gives the way to one.
    pub fn releasable(&mut self, bytes: u64, remedy: Remedy) {
        self.predict_release(bytes);
        let text = format!(
            "is free in {} and could go back to the kernel",
            self.report.name
        );
        self.finding(Overhead::Releasable, bytes, text, remedy.saving(bytes));
    }

    /// Says that only whole chunks go back, and that `bytes` are resident in the empty ones.
    pub fn in_empty_chunks(&mut self, bytes: u64) {
        self.report.in_empty_chunks = Some(bytes);
    }

    pub fn without_huge_pages(&mut self, setting: Option<Remedy>) {
        self.report.without_huge_pages = setting;
    }
}
