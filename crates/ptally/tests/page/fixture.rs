//! Recordings whose every figure is known by construction.

use ptally_base::{Language, Origin, Provenance};
use ptally_ledger::{Entry, Explanation, Finding, MapRegion, PagePicture, SiteId, StackBytes};
use ptally_process::{Address, How, Pid, Protection, Region, Tid};
use ptally_store::{
    Batch, Blocks, Callsite, CallsiteId, Frame, FrameId, HeapChange, Ledger, Mapping, MappingId,
    Metric, MetricChange, Note, PerfSample, Process, Reason, Site, Symbol, Thread, Upid, Utid,
    Value, Writer, key,
};
use std::collections::HashMap;
use std::path::Path;

pub const MIB: i64 = 1 << 20;
const SECOND: u64 = 1_000_000_000;
/// Would close the page's script, run one of its own, fetch an image and clear a terminal.
const HOSTILE: &str =
    "</script><img src=x onerror=\"document.title='run'\"><!--\x1b[2J\u{202e}&amp;";

#[derive(Default)]
pub struct Fixture {
    pub batch: Batch,
    is_unfinished: bool,
    frames: HashMap<String, u32>,
    callsites: HashMap<(Option<u32>, u32), u32>,
}

impl Fixture {
    /// A recording of one process, with a snapshot at each of `seconds`.
    pub fn new(seconds: u64, peak: u64) -> Self {
        let mut fixture = Self::default();
        fixture.batch.snapshots = (1..=seconds).map(|second| second * SECOND).collect();
        fixture.batch.metadata = vec![
            (key::EVENTS, Value::Text("heap,cpu".into())),
            (key::INTERVAL, Value::Number(0)),
            (key::END, Value::Number(seconds * SECOND)),
            (key::HEAP_PEAK, Value::Number(peak * SECOND)),
        ];
        fixture.process(1, "server", seconds * SECOND, peak);
        fixture.thread(1, 1, "main");
        fixture
    }

    fn process(&mut self, upid: u32, name: &str, end: u64, peak: u64) {
        self.batch.processes.push(Process {
            upid: Upid(upid),
            pid: Pid(upid * 100),
            name: name.into(),
            end_ts: Some(end),
            heap_peak_ts: Some(peak * SECOND),
            ..Process::default()
        });
    }

    fn thread(&mut self, upid: u32, utid: u32, name: &str) {
        self.batch.threads.push(Thread {
            utid: Utid(utid),
            tid: Tid(100 + utid),
            name: name.into(),
            upid: Upid(upid),
            ..Thread::default()
        });
    }

    fn frame(&mut self, name: &str) -> u32 {
        let frames = &mut self.batch.frames;
        *self.frames.entry(name.into()).or_insert_with(|| {
            let id = frames.len() as u32;
            frames.push(Frame {
                id: FrameId(id),
                name: name.into(),
                ..Frame::default()
            });
            id
        })
    }

    /// Gives the frame `name` its functions, innermost first, with their lines in `file`.
    fn symbolize(&mut self, name: &str, file: &str, lines: &[(&str, u32)]) {
        let symbol = |&(name, line): &(&str, u32)| Symbol {
            name: name.into(),
            file: Some(file.into()),
            line: Some(line),
            provenance: None,
        };
        let frame = self.frame(name);
        self.batch.frames[frame as usize].symbols = lines.iter().map(symbol).collect();
    }

    pub fn site(&mut self, utid: u32, stack: &[impl AsRef<str>]) -> u32 {
        let mut parent = None;
        for (name, depth) in stack.iter().zip(0..) {
            let (frame, callsites) = (self.frame(name.as_ref()), &mut self.batch.callsites);
            parent = Some(*self.callsites.entry((parent, frame)).or_insert_with(|| {
                let id = callsites.len() as u32;
                callsites.push(Callsite {
                    id: CallsiteId(id),
                    depth,
                    parent: parent.map(CallsiteId),
                    frame: FrameId(frame),
                });
                id
            }));
        }
        let id = self.batch.sites.len() as u32;
        let upid = self.batch.threads[utid as usize - 1].upid;
        self.batch.sites.push(Site {
            id: SiteId(id),
            upid,
            utid: Utid(utid),
            callsite: CallsiteId(parent.unwrap()),
            ..Site::default()
        });
        id
    }

    /// Allocates `bytes`, or frees them if they are negative.
    pub fn heap(&mut self, second: u64, site: u32, bytes: i64) -> &mut HeapChange {
        let blocks = |size: i64| Blocks {
            size: size.max(0),
            count: (size > 0).into(),
            variance: 0.0,
        };
        let (allocated, freed) = (blocks(bytes), blocks(-bytes));
        let changes = &mut self.batch.heap_changes;
        changes.push(HeapChange {
            ts: second * SECOND,
            site: SiteId(site),
            allocated,
            freed,
            ..HeapChange::default()
        });
        changes.last_mut().unwrap()
    }

    fn ledger(&mut self, upid: u32, second: u64, rows: &[(&str, u64, How)]) -> &mut Explanation {
        let entry = |&(path, mib, how): &(&str, u64, How)| Entry {
            path: path.into(),
            resident: mib << 20,
            how,
            private: None,
            swapped: 0,
        };
        let entries: Vec<_> = rows.iter().map(entry).collect();
        let rss = entries.iter().map(|entry| entry.resident).sum();
        let explanation = Explanation {
            rss,
            entries,
            ..Explanation::default()
        };
        let ledgers = &mut self.batch.ledgers;
        ledgers.push(Ledger {
            upid: Upid(upid),
            ts: second * SECOND,
            reason: Reason::Periodic,
            explanation,
        });
        &mut ledgers.last_mut().unwrap().explanation
    }

    pub fn write(&self, path: &Path) {
        Writer::reserve(path, false).unwrap();
        let mut writer = Writer::start(path).unwrap();
        writer.write(&self.batch).unwrap();
        if !self.is_unfinished {
            writer.finish().unwrap();
        }
    }
}

fn region(start: u64, mib: u64, label: &str) -> MapRegion {
    let (resident, protection) = (mib << 20, Protection::from_letters("rw"));
    let region = Region {
        start: Address(start),
        end: Address(start + resident),
        resident,
        protection,
        ..Region::default()
    };
    MapRegion {
        region,
        label: label.into(),
        parts: Vec::new(),
    }
}

/// A server and a child that ends after 1.5 s. In MiB:
///
/// | second                    |  1 |  2 |  3 |  4 |
/// |---------------------------|----|----|----|----|
/// | main;load                 | 40 | 40 | 10 | 10 |
/// | main;serve;parse;reserve  |  0 | 20 | 20 |  0 |
/// | main;serve;leak           |  4 |  8 | 12 | 16 | times `leak_rate`
/// | the child                 |  1 |    |    |    |
/// | pinned, all by `leak`     |  0 |  2 | 10 | 30 |
/// | RSS                       | 64 | 90 | 72 | 76 |
pub fn server(source: &Path, leak_rate: i64) -> Fixture {
    let source = source.to_str().unwrap();
    let mut fixture = Fixture::new(4, 2);
    fixture.process(2, HOSTILE, SECOND * 3 / 2, 1);
    fixture.thread(1, 2, "worker");
    fixture.thread(1, 3, "worker");
    fixture.thread(2, 4, HOSTILE);
    fixture.symbolize("parse", source, &[("reserve", 2), ("parse", 9)]);
    fixture.symbolize("leak", source, &[("leak", 14)]);
    fixture.symbolize(HOSTILE, HOSTILE, &[(HOSTILE, 1)]);
    let load = fixture.site(1, &["main", "load"]);
    let parse = fixture.site(2, &["main", "serve", "parse"]);
    let leak = fixture.site(3, &["main", "serve", "leak"]);
    let walk = fixture.site(1, &["main", "walk", "walk", "walk"]);
    let child = fixture.site(4, &["main", HOSTILE]);
    for (second, site, mib) in [
        (1, load, 40),
        (3, load, -30),
        (2, parse, 20),
        (4, parse, -20),
    ] {
        fixture.heap(second, site, mib * MIB);
    }
    let blocks = fixture.heap(1, child, MIB).allocated;
    fixture.heap(2, child, 0).ended = blocks;
    for (site, mib, count) in [
        (load, 40, 1),
        (parse, 20, 1),
        (leak, 8 * leak_rate, 2),
        (child, 1, 1),
    ] {
        let (size, batch) = (mib * MIB, &mut fixture.batch);
        batch.process_peaks.push((
            SiteId(site),
            Blocks {
                size,
                count,
                ..blocks
            },
        ));
        let upid = batch.sites[site as usize].upid;
        batch.processes[upid.index() - 1].heap_peak += size.cast_unsigned();
    }

    for (second, others, pinned) in [(1, 40, 0), (2, 60, 2), (3, 30, 10), (4, 10, 30)] {
        fixture.heap(second, leak, 4 * leak_rate * MIB);
        let (ts, metric) = (second * SECOND, Metric::Cpu);
        fixture.batch.metric_changes.push(MetricChange {
            ts,
            site: SiteId(walk),
            metric,
            value: 100,
        });
        let live = others + 4 * second * leak_rate.cast_unsigned();
        let ledger = fixture.ledger(
            1,
            second,
            &[
                ("files/server/code/clean", 14, How::Counted),
                ("heap/free/fragmented", pinned, How::Counted),
                ("heap/live/requested", live, How::Estimated),
                ("mmap/pool", 5, How::Guessed),
                ("unexplained", 1, How::Counted),
            ],
        );
        ledger.stacks = vec![StackBytes {
            stack: SiteId(leak),
            resident: second << 22,
            pinned: pinned << 20,
            ..StackBytes::default()
        }];
        ledger.regions = vec![
            region(1 << 32, live + pinned, "malloc arena"),
            region(0xffff << 48, 14, "code"),
        ];
        ledger.picture = Some(PagePicture {
            page_size: 4096,
            pages_per_tile: 1,
            row_starts: vec![Address(1 << 32)],
            live: "z".repeat(second as usize),
            pinned: "0".repeat(second as usize),
            releasable: "0".repeat(second as usize),
        });
        let (text, remedy) = ("is free but pinned".into(), "use a `pool`".into());
        ledger.findings = vec![Finding {
            kind: Default::default(),
            bytes: pinned << 20,
            text,
            remedy,
            ..Finding::default()
        }];
    }
    add_hostile_text(&mut fixture);
    fixture
}

/// [`server`] as a recording that was killed near its limit. Its RSS reached 416 MiB between two
/// ledgers, and half of the CPU samples that its last snapshot stored were taken at 2.5 s.
pub fn cut_short(source: &Path) -> Fixture {
    let mut fixture = server(source, 1);
    fixture.is_unfinished = true;
    let batch = &mut fixture.batch;
    batch.processes[0].peak_rss = 416 << 20;
    batch.metadata.extend([
        (key::MEMORY_LIMIT, Value::Number(512 << 20)),
        (key::MEMORY_USED, Value::Number(500 << 20)),
    ]);
    let site = &batch.sites[batch.metric_changes[0].site.index()];
    for ts in [SECOND * 5 / 2, SECOND * 7 / 2] {
        let sample = PerfSample {
            ts,
            utid: site.utid,
            callsite: site.callsite,
            ..PerfSample::default()
        };
        batch.perf_samples.extend(std::iter::repeat_n(sample, 50));
    }
    fixture
}

/// One line leaks 1 MiB a second from `start` to 20 s, and its code is compiled again after 10.
pub fn recompiled(start: u64) -> Fixture {
    let mut fixture = Fixture::new(20, 20);
    for (code, seconds) in [("interpreted", start + 1..=10), ("compiled", 11..=20)] {
        fixture.symbolize(code, "/srv/app.js", &[("remember", 2)]);
        let site = fixture.site(1, &["main", code]);
        seconds.for_each(|second| _ = fixture.heap(second, site, MIB));
    }
    fixture
}

/// A Python script that has 10 MiB, ± 2, from `load` in each of two files, and `drift` more in one.
/// It has reserved 64 GiB, and its interpreter has 1 MiB of its own.
pub fn script(drift: i64) -> Fixture {
    let mut fixture = Fixture::new(1, 1);
    fixture.batch.metadata[1].1 = Value::Number(32 << 10);
    fixture.batch.mappings.push(Mapping {
        name: "/usr/bin/python3.11".into(),
        ..Mapping::default()
    });
    for name in ["Py_Main", "eval"] {
        let frame = fixture.frame(name);
        fixture.batch.frames[frame as usize].mapping = Some(MappingId(0));
    }
    for (frame, function) in [("job", "<module>"), ("users", "load"), ("orders", "load")] {
        fixture.symbolize(frame, &format!("/srv/{frame}.py"), &[(function, 3)]);
        let frame = fixture.batch.frames.last_mut().unwrap();
        frame.symbols[0].provenance = Some(Provenance {
            language: Language::Python,
            origin: Origin::Client,
        });
    }
    for (file, mib) in [("users", 10 + drift), ("orders", 10)] {
        let site = fixture.site(1, &["Py_Main", "eval", "job", "eval", file]);
        fixture.heap(1, site, mib * MIB).allocated.variance = (2 * MIB).pow(2) as f64;
    }
    let own = fixture.site(1, &["Py_Main", "eval"]);
    fixture.heap(1, own, MIB);
    let reserve = fixture.site(1, &["Py_Main", "reserve"]);
    fixture.batch.metric_changes.push(MetricChange {
        ts: SECOND,
        site: SiteId(reserve),
        metric: Metric::Mapped,
        value: 64 << 30,
    });
    let holds = |change: &HeapChange| StackBytes {
        stack: change.site,
        resident: change.allocated.size.cast_unsigned(),
        ..StackBytes::default()
    };
    let stacks = fixture.batch.heap_changes.iter().map(holds).collect();
    let ledger = fixture.ledger(1, 1, &[("heap/live", 21, How::Counted)]);
    ledger.stacks = stacks;
    fixture
}

fn add_hostile_text(fixture: &mut Fixture) {
    let text = || HOSTILE.to_owned();
    let path = format!("stacks/{}", ptally_ledger::path::escape(HOSTILE));
    let ledger = fixture.ledger(2, 1, &[(&path, 2, How::Counted)]);
    ledger.regions = vec![region(1 << 32, 2, HOSTILE)];
    ledger.findings = vec![Finding {
        kind: Default::default(),
        bytes: 1,
        text: text(),
        remedy: text(),
        ..Finding::default()
    }];
    ledger.notes = vec![text()];
    fixture
        .batch
        .metadata
        .push((key::COMMAND, Value::Text(text())));
    fixture.batch.notes.push(Note {
        ts: 0,
        upid: None,
        text: text(),
    });
}
