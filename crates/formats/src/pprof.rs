//! pprof's gzipped `Profile` message. The heap's and the CPU's types are named as Go names them.

use crate::export::{cpu_period, program_name};
use crate::protobuf::{Interner, Message, gzip, message};
use anyhow::Result;
use ptally_store::{
    CallsiteId, EventKind, Filter, Frame, FrameId, Mapping, MappingId, Metric, Recording, Sample,
    StackTable, Upid, Utid, key,
};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;

/// Field numbers of `Profile`. Those of the small messages stand where they are written.
mod field {
    pub const SAMPLE_TYPE: u32 = 1;
    pub const SAMPLE: u32 = 2;
    pub const MAPPING: u32 = 3;
    pub const LOCATION: u32 = 4;
    pub const FUNCTION: u32 = 5;
    pub const STRING_TABLE: u32 = 6;
    pub const TIME_NANOS: u32 = 9;
    pub const DURATION_NANOS: u32 = 10;
    pub const PERIOD_TYPE: u32 = 11;
    pub const PERIOD: u32 = 12;
    pub const COMMENT: u32 = 13;
    pub const DEFAULT_SAMPLE_TYPE: u32 = 14;
}

/// What a profile holds.
pub(crate) struct Content<'a> {
    /// Each metric with its figures.
    pub metrics: &'a [(Metric, Vec<Sample>)],
    /// The one that viewers open with.
    pub shown: Metric,
    /// The time that it covers, on the recording's clock.
    pub times: Range<u64>,
    /// Whether it has pids, threads, unused mappings and a comment, which are not for a server: it
    /// would make a series of each.
    pub is_detailed: bool,
    /// Names and paths are cut to this many bytes.
    pub longest_text: usize,
}

/// One of a profile's samples.
#[derive(Clone)]
pub(crate) struct Row<'a> {
    pub callsite: CallsiteId,
    /// So many frames are kept, from the leaf on. One called `[truncated]` stands for any others.
    pub depth: usize,
    /// Keys and their values.
    pub labels: Vec<[&'a str; 2]>,
    /// One for each of the profile's types.
    pub values: Vec<i64>,
}

impl Row<'_> {
    /// Its frames, leaf first. The one for those that were cut has the first id that is not in `table`.
    pub fn frames(&self, table: &StackTable) -> impl Iterator<Item = FrameId> {
        let (depth, cut) = (self.depth, FrameId(table.frames.len() as u32));
        let frames = table
            .leaf_first(self.callsite)
            .take(depth.saturating_add(1));
        (frames.enumerate()).map(move |(at, frame)| if at < depth { frame.id } else { cut })
    }
}

/// A sample's figure in one of the profile's types.
#[derive(Clone, Copy)]
enum Figure {
    Value,
    Blocks,
    CpuTime,
}

/// The names and units of a metric's types, its main one last.
fn types(metric: Metric) -> &'static [(&'static str, &'static str, Figure)] {
    use Figure::{Blocks, CpuTime, Value};
    match metric {
        Metric::Allocated => &[
            ("alloc_objects", "count", Blocks),
            ("alloc_space", "bytes", Value),
        ],
        Metric::Live => &[
            ("inuse_objects", "count", Blocks),
            ("inuse_space", "bytes", Value),
        ],
        Metric::Peak => &[
            ("peak_objects", "count", Blocks),
            ("peak_space", "bytes", Value),
        ],
        Metric::Resident => &[("resident", "bytes", Value)],
        Metric::Pinned => &[("pinned", "bytes", Value)],
        Metric::Mapped => &[("mapped", "bytes", Value)],
        Metric::Cpu => &[("samples", "count", Value), ("cpu", "nanoseconds", CpuTime)],
        Metric::Wait => &[("wait", "nanoseconds", Value)],
        Metric::Running => &[("running", "nanoseconds", Value)],
        Metric::Syscalls => &[("syscalls", "count", Value)],
        Metric::SyscallTime => &[("syscall_time", "nanoseconds", Value)],
        Metric::SyscallErrors => &[("syscall_errors", "count", Value)],
        Metric::Faults => &[("faults", "count", Value)],
    }
}

/// Writes `metric`. The three main figures of the heap always go together.
pub fn write(
    out: &mut dyn Write,
    recording: &Recording,
    metric: Metric,
    filter: &Filter,
) -> Result<()> {
    const HEAP: [Metric; 3] = [Metric::Peak, Metric::Allocated, Metric::Live];
    let included = if HEAP.contains(&metric) {
        &HEAP[..]
    } else {
        &[metric]
    };
    let figures = |&metric: &Metric| Ok((metric, recording.profile(metric, filter)?));
    let end = recording.number(key::END)?.unwrap_or(0);
    let content = Content {
        metrics: &included.iter().map(figures).collect::<Result<Vec<_>>>()?,
        shown: metric,
        times: recording.start()?..end.min(recording.time_of(filter.at)?),
        is_detailed: true,
        longest_text: usize::MAX,
    };
    let table = recording.stack_table()?;
    let profile = Profile::new(recording, &table, content)?;
    Ok(out.write_all(&gzip(&profile.encode(&profile.rows())))?)
}

/// Some [`Content`], with all else that its profile needs of the recording.
pub(crate) struct Profile<'a> {
    content: Content<'a>,
    table: &'a StackTable,
    /// Their names and pids.
    processes: FxHashMap<Upid, [String; 2]>,
    threads: FxHashMap<Utid, String>,
    mappings: Vec<Mapping>,
    program: Option<String>,
    cpu_period: u64,
    interval: Option<u64>,
    unix_start: u64,
}

impl<'a> Profile<'a> {
    pub fn new(recording: &Recording, table: &'a StackTable, content: Content<'a>) -> Result<Self> {
        let (processes, threads) = (recording.processes()?, recording.threads()?);
        Ok(Self {
            table,
            processes: (processes.into_iter())
                .map(|row| (row.upid, [row.name, row.pid.to_string()]))
                .collect(),
            threads: (threads.into_iter())
                .map(|row| (row.utid, row.name))
                .collect(),
            mappings: recording.mappings()?,
            program: program_name(recording)?,
            cpu_period: cpu_period(recording)?,
            interval: recording.number(key::INTERVAL)?,
            unix_start: recording.unix_time_of(content.times.start)?,
            content,
        })
    }

    fn types(&self) -> impl Iterator<Item = &(&'static str, &'static str, Figure)> {
        (self.content.metrics.iter()).flat_map(|(metric, _)| types(*metric))
    }

    /// One for each stack and set of labels.
    pub fn rows(&self) -> Vec<Row<'_>> {
        let (width, mut first) = (self.types().count(), 0);
        let mut rows = BTreeMap::<(CallsiteId, Vec<[&str; 2]>), Vec<i64>>::new();
        for (metric, samples) in self.content.metrics {
            for Sample { site, amount } in samples {
                let process = self.processes.get(&site.upid);
                let detailed = |label: Option<_>| label.filter(|_| self.content.is_detailed);
                let labels = [
                    ("process", process.map(|[name, _]| &**name)),
                    ("pid", detailed(process.map(|[_, pid]| &**pid))),
                    (
                        "thread",
                        detailed(self.threads.get(&site.utid).map(|name| &**name)),
                    ),
                    ("heap", site.heap_name.as_deref()),
                    ("owner", site.owner.as_deref()),
                ];
                let known = labels
                    .into_iter()
                    .filter_map(|(key, text)| Some([key, text?]));
                let values = rows
                    .entry((site.callsite, known.collect()))
                    .or_insert_with(|| vec![0; width]);
                for (sum, (.., figure)) in values[first..].iter_mut().zip(types(*metric)) {
                    *sum = sum.saturating_add(match figure {
                        Figure::Value => amount.value,
                        Figure::Blocks => amount.count,
                        Figure::CpuTime => {
                            amount.value.saturating_mul(self.cpu_period.cast_signed())
                        }
                    });
                }
            }
            first += types(*metric).len();
        }
        let row = |((callsite, labels), values)| Row {
            callsite,
            depth: usize::MAX,
            labels,
            values,
        };
        rows.into_iter().map(row).collect()
    }

    /// The message with these samples, not yet gzipped.
    pub fn encode(&self, rows: &[Row]) -> Vec<u8> {
        let (content, table) = (&self.content, self.table);
        let cut = Frame {
            name: "[truncated]".to_owned(),
            ..Frame::default()
        };
        let (mut names, mut frames) = (Names::new(content.longest_text), Interner::default());
        let named = |&(name, unit, _): &_| names.value_type(name, unit);
        let mut profile = message().each(field::SAMPLE_TYPE, self.types().map(named));
        for row in rows {
            let labels = (row.labels.iter()).map(|&[key, text]| {
                message()
                    .number(1, names.string(key))
                    .number(2, names.string(text))
            });
            let sample = message()
                .packed(1, row.frames(table).map(|frame| frames.id(frame)))
                .packed(2, row.values.iter().copied().map(i64::cast_unsigned))
                .each(3, labels);
            profile = profile.bytes(field::SAMPLE, sample);
        }
        let used = (frames.values.iter()).map(|&id| table.frames.get(id.index()).unwrap_or(&cut));
        profile = names.describe_code(profile, used, &self.mappings, content.is_detailed);

        let &(main_type, main_unit, _) = types(content.shown)
            .last()
            .expect("every metric has a type");
        let (period_type, period) = match content.shown.event() {
            EventKind::Heap => ("space", self.interval.unwrap_or(0).max(1)),
            EventKind::Cpu => (main_type, self.cpu_period),
            _ => (main_type, 1),
        };
        let comments = self.program.iter().filter(|_| content.is_detailed);
        profile
            .number(field::TIME_NANOS, self.unix_start)
            .number(
                field::DURATION_NANOS,
                content.times.end.saturating_sub(content.times.start),
            )
            .bytes(field::PERIOD_TYPE, names.value_type(period_type, main_unit))
            .number(field::PERIOD, period)
            .numbers(field::COMMENT, comments.map(|text| names.string(text)))
            .number(field::DEFAULT_SAMPLE_TYPE, names.string(main_type))
            .each(field::STRING_TABLE, &names.strings.values)
            .0
    }
}

/// A profile of live blocks and bytes, for stacks that are only names, the outermost first.
pub(crate) fn encode_live<'a>(stacks: impl Iterator<Item = (Vec<&'a str>, [u64; 2])>) -> Vec<u8> {
    let (mut names, mut locations) = (Names::new(usize::MAX), Interner::default());
    let sample = |(stack, values): (Vec<&'a str>, [u64; 2])| {
        let leaf_first = stack.into_iter().rev().map(|name| locations.id(name));
        message().packed(1, leaf_first).packed(2, values)
    };
    let types = types(Metric::Live).iter();
    let profile = message()
        .each(
            field::SAMPLE_TYPE,
            types.map(|&(name, unit, _)| names.value_type(name, unit)),
        )
        .each(field::SAMPLE, stacks.map(sample));
    let location = |(name, id): (&'a str, u64)| {
        message()
            .number(1, id)
            .bytes(4, names.line(name, None, None))
    };
    let profile = profile.each(
        field::LOCATION,
        locations.values.into_iter().zip(1..).map(location),
    );
    gzip(
        &names
            .describe_functions(profile)
            .each(field::STRING_TABLE, &names.strings.values)
            .0,
    )
}

/// The profile's tables of strings and functions.
struct Names<'a> {
    strings: Interner<&'a str>,
    /// By name and source file.
    functions: Interner<[u64; 2]>,
    /// Strings are cut to this many bytes.
    longest: usize,
}

impl<'a> Names<'a> {
    fn new(longest: usize) -> Self {
        let mut strings = Interner::default();
        strings.index("");
        Self {
            strings,
            functions: Interner::default(),
            longest,
        }
    }

    fn string(&mut self, text: &'a str) -> u64 {
        self.strings
            .index(&text[..text.floor_char_boundary(self.longest)]) as u64
    }

    fn value_type(&mut self, name: &'a str, unit: &'a str) -> Message {
        message()
            .number(1, self.string(name))
            .number(2, self.string(unit))
    }

    fn line(&mut self, name: &'a str, file: Option<&'a str>, line: Option<u32>) -> Message {
        let function = [name, file.unwrap_or_default()].map(|text| self.string(text));
        message()
            .number(1, self.functions.id(function))
            .numbers(2, line.map(u64::from))
    }

    /// Adds a location for each of `frames`, numbered from 1, with their functions and mappings.
    fn describe_code(
        &mut self,
        mut profile: Message,
        frames: impl Iterator<Item = &'a Frame> + Clone,
        mappings: &'a [Mapping],
        keeps_unused: bool,
    ) -> Message {
        let mut mappings: Vec<_> = mappings.iter().collect();
        let mut uses = FxHashMap::<Option<MappingId>, usize>::default();
        frames
            .clone()
            .for_each(|frame| *uses.entry(frame.mapping).or_default() += 1);
        mappings.retain(|mapping| keeps_unused || uses.contains_key(&Some(mapping.id)));
        // pprof takes the first for the program.
        mappings.sort_by_key(|mapping| {
            let is_library = mapping.name.contains(".so") || mapping.name.starts_with('[');
            (is_library, std::cmp::Reverse(uses.get(&Some(mapping.id))))
        });
        let ids: FxHashMap<MappingId, u64> =
            mappings.iter().map(|mapping| mapping.id).zip(1..).collect();
        for (mapping, id) in mappings.into_iter().zip(1_u64..) {
            // These say that the names are all there, so pprof does not look for the file.
            const HAS_NAMES: [u32; 4] = [7, 8, 9, 10];
            let described = message()
                .number(1, id)
                .number(2, mapping.start)
                .number(3, mapping.end)
                .number(5, self.string(&mapping.name))
                .number(6, self.string(&mapping.build_id));
            let flagged = HAS_NAMES
                .into_iter()
                .fold(described, |so_far, flag| so_far.number(flag, true));
            profile = profile.bytes(field::MAPPING, flagged);
        }
        for (frame, id) in frames.zip(1_u64..) {
            let unnamed = frame
                .symbols
                .is_empty()
                .then(|| self.line(&frame.name, None, None));
            let symbols = frame.symbols.iter();
            let location = message()
                .number(1, id)
                .numbers(
                    2,
                    frame.mapping.and_then(|mapping| ids.get(&mapping).copied()),
                )
                .number(3, frame.rel_pc)
                .each(4, unnamed)
                .each(
                    4,
                    symbols
                        .map(|symbol| self.line(&symbol.name, symbol.file.as_deref(), symbol.line)),
                );
            profile = profile.bytes(field::LOCATION, location);
        }
        self.describe_functions(profile)
    }

    fn describe_functions(&self, profile: Message) -> Message {
        let function = |(&[name, file], id): (&[u64; 2], u64)| {
            // If both names are the same, pprof cuts out what looks like a template's arguments.
            let text = self.strings.values[name as usize];
            let is_kept_whole = text.starts_with('<') || text.contains(".<");
            message()
                .number(1, id)
                .number(2, name)
                .number(3, if is_kept_whole { 0 } else { name })
                .number(4, file)
        };
        profile.each(
            field::FUNCTION,
            self.functions.values.iter().zip(1..).map(function),
        )
    }
}
