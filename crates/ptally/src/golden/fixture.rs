//! A made-up run of a server, in which every figure is known by construction.

use ptally_ledger::{
    Entry, Explanation, Finding, FindingKind, MapRegion, Reconciliation, SiteId, StackBytes, path,
};
use ptally_process::{Address, How, Pid, Protection, Region, Term};
use ptally_store::{
    Batch, Blocks, Callsite, CallsiteId, Frame, FrameId, HeapChange, Ledger, Metric, MetricChange,
    Process, Reason, Site, Symbol, Thread, Upid, Utid, Value, key,
};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const SECOND: u64 = 1_000_000_000;
const SECONDS: u64 = 10;
/// Each with its caller. A function's index is the id of its frame, its call site and its site.
const FUNCTIONS: [(&str, Option<u32>); 5] = [
    ("main", None),
    ("load_index", Some(0)),
    ("serve", Some(0)),
    ("parse<Request>", Some(2)),
    ("open_session", Some(2)),
];
const LOAD: u32 = 1;
const PARSE: u32 = 3;
const SESSION: u32 = 4;

/// The server loads 40 MiB and keeps it. In each of ten seconds it parses 8 MiB, which it frees,
/// and keeps `leak` times 2 MiB of sessions.
pub fn server(leak: u64) -> Batch {
    let live = |second: u64| (40 + 2 * leak * second) * MIB;
    let end = SECONDS * SECOND;
    let mut batch = Batch {
        metadata: vec![
            (key::COMMAND, Value::Text("./server --port 80".into())),
            (key::OUTCOME, Value::Text("exited with 0".into())),
            (key::EVENTS, Value::Text("heap,cpu,syscalls".into())),
            (key::CPU_ENGINE, Value::Text("perf events".into())),
            (key::CPU_PERIOD, Value::Number(SECOND / 100)),
            (key::INTERVAL, Value::Number(0)),
            (key::START_UNIX, Value::Number(leak * end)),
            (key::END, Value::Number(end)),
            (key::HEAP_PEAK, Value::Number(end)),
        ],
        threads: vec![Thread {
            utid: Utid(1),
            upid: Upid(1),
            ..Thread::default()
        }],
        ..Batch::default()
    };
    add_stacks(&mut batch);
    for second in 1..=SECONDS {
        let ts = second * SECOND;
        let loaded = if second == 1 { 40 } else { 0 };
        for (site, allocated, freed) in [(LOAD, loaded, 0), (PARSE, 8, 8), (SESSION, 2 * leak, 0)] {
            let [allocated, freed] = [allocated, freed].map(|mib| Blocks {
                size: (mib * MIB).cast_signed(),
                count: mib.cast_signed(),
                variance: 0.0,
            });
            batch.heap_changes.push(HeapChange {
                ts,
                site: SiteId(site),
                allocated,
                freed,
                ..HeapChange::default()
            });
        }
        for (site, metric, value) in [
            (PARSE, Metric::Cpu, 30),
            (SESSION, Metric::Cpu, 5 + 10 * leak.cast_signed()),
            (PARSE, Metric::Syscalls, 200),
            (PARSE, Metric::SyscallTime, 3_000_000),
        ] {
            batch.metric_changes.push(MetricChange {
                ts,
                site: SiteId(site),
                metric,
                value,
            });
        }
        batch.snapshots.push(ts);
        batch.ledgers.push(Ledger {
            upid: Upid(1),
            ts,
            reason: if ts == end {
                Reason::End
            } else {
                Reason::Periodic
            },
            explanation: ledger(live(second), leak * second * MIB),
        });
    }
    batch.processes.push(Process {
        upid: Upid(1),
        pid: Pid(4182),
        name: "server".into(),
        end_ts: Some(end),
        heap_peak: live(SECONDS),
        heap_peak_ts: Some(end),
        peak_rss: ledger(live(SECONDS), leak * SECONDS * MIB).rss,
        peak_rss_final: true,
        ..Process::default()
    });
    batch
}

fn add_stacks(batch: &mut Batch) {
    for (id, (name, parent)) in (0..).zip(FUNCTIONS) {
        let symbol = Symbol {
            name: name.into(),
            file: Some("/src/server.cc".into()),
            line: Some(10 * (id + 1)),
            provenance: None,
        };
        let depth = parent.map_or(0, |parent| batch.callsites[parent as usize].depth + 1);
        batch.frames.push(Frame {
            id: FrameId(id),
            name: name.into(),
            symbols: vec![symbol],
            ..Frame::default()
        });
        batch.callsites.push(Callsite {
            id: CallsiteId(id),
            depth,
            parent: parent.map(CallsiteId),
            frame: FrameId(id),
        });
        batch.sites.push(Site {
            id: SiteId(id),
            upid: Upid(1),
            utid: Utid(1),
            callsite: CallsiteId(id),
            ..Site::default()
        });
    }
}

/// A ledger with `live` bytes asked for, and free bytes that the sessions keep `pinned`.
fn ledger(live: u64, pinned: u64) -> Explanation {
    let rows = [
        ("files/libc.so.6/code", 1536 * KIB, How::Counted),
        ("files/libm.so.6/code", 64 * KIB, How::Counted),
        ("files/libz.so.1/code", 32 * KIB, How::Counted),
        ("files/server/code", 4 * MIB, How::Counted),
        (path::FRAGMENTED, pinned, How::Counted),
        (path::RELEASABLE, 8 * MIB, How::Counted),
        (path::REQUESTED, live, How::Counted),
        (path::ROUNDING, MIB, How::Estimated),
        (path::METADATA, 96 * KIB, How::Counted),
        ("mmap/ring", 2 * MIB, How::Guessed),
        ("stacks/\x1b[2Jworker", 768 * KIB, How::Counted),
        (path::UNEXPLAINED, 64 * KIB, How::Counted),
    ];
    let entry = |(path, resident, how): (&str, _, _)| Entry {
        swapped: if path == "mmap/ring" { MIB } else { 0 },
        path: path.into(),
        resident,
        private: None,
        how,
    };
    let entries = Vec::from(rows.map(entry));
    let rss = entries.iter().map(|entry| entry.resident).sum();
    let finding = (pinned > 0).then(|| Finding {
        kind: FindingKind::Fragmentation,
        bytes: pinned,
        text: "is free, on pages that live blocks pin".into(),
        remedy: "use a pool".into(),
        ..Finding::default()
    });
    Explanation {
        pid: Pid(4182),
        name: "server".into(),
        rss,
        pss: rss - MIB,
        swapped: MIB,
        entries,
        regions: regions(rss - 4 * MIB),
        reconciliation: Some(Reconciliation {
            requested: Some(live),
            to_live: vec![Term::plus("rounding", MIB)],
            live: live + MIB,
            to_rss: vec![Term::between("the other rows", live + MIB, rss)],
            ..Reconciliation::default()
        }),
        stacks: vec![
            StackBytes {
                stack: SiteId(LOAD),
                resident: 40 * MIB,
                ..StackBytes::default()
            },
            StackBytes {
                stack: SiteId(SESSION),
                resident: 2 * pinned,
                pinned,
                ..StackBytes::default()
            },
        ],
        findings: Vec::from_iter(finding),
        ..Explanation::default()
    }
}

/// The program's code, and an arena of 128 MiB in three pieces, of which `resident` bytes are.
fn regions(resident: u64) -> Vec<MapRegion> {
    const ARENA: u64 = 0x7f00_0000_0000;
    let region = |(start, mib, letters, resident, label): (u64, u64, _, _, &str)| MapRegion {
        region: Region {
            start: Address(start),
            end: Address(start + mib * MIB),
            protection: Protection::from_letters(letters),
            resident,
            ..Region::default()
        },
        label: label.into(),
        parts: Vec::new(),
    };
    let rows = [
        (0x40_0000, 4, "rx", 4 * MIB, "server code"),
        (ARENA, 32, "rw", 32 * MIB, "malloc arena"),
        (
            ARENA + 32 * MIB,
            64,
            "rw",
            resident - 32 * MIB,
            "malloc arena",
        ),
        (ARENA + 96 * MIB, 32, "", 0, "malloc arena"),
    ];
    rows.map(region).into()
}
