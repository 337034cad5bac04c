//! What is written is read back, also after thinning, and other files are refused.

use ptally_base::{Language, Origin, Provenance};
use ptally_ledger::SiteId;
use ptally_store::*;
use std::path::{Path, PathBuf};

const PERFETTO_PEAK: &str = "select a.ts - min(b.ts) time, round(sum(size) / 1024.0 / 1024.0, 2) space_size, \"MiB\" units
    from (select distinct ts from heap_profile_allocation) a join (select ts, size from heap_profile_allocation) b
    ON (b.ts <= a.ts) group by a.ts order by 2 desc limit 1";
const MIB: i64 = 1 << 20;

/// One site gains a MiB in each of 301 snapshots, then loses one in each of 299.
fn write_sample(folder: &Path) -> (PathBuf, Writer) {
    let path = folder.join("a?b.ptally");
    Writer::reserve(&path, false).unwrap();
    let mut writer = Writer::start(&path).unwrap();
    let symbol = |name: &str| Symbol {
        name: name.to_owned(),
        ..Symbol::default()
    };
    let mib = Blocks {
        size: MIB,
        count: 1,
        variance: 0.0,
    };
    let change = |ts| match ts {
        ..=301 => HeapChange {
            ts,
            allocated: mib,
            ..HeapChange::default()
        },
        _ => HeapChange {
            ts,
            freed: mib,
            ..HeapChange::default()
        },
    };
    let batch = Batch {
        metadata: vec![
            (key::EVENTS, Value::Text("heap".into())),
            (key::HEAP_PEAK, Value::Number(301)),
        ],
        processes: vec![Process::default()],
        frames: vec![
            Frame {
                id: FrameId(0),
                name: "a.so+0x10".into(),
                ..Frame::default()
            },
            Frame {
                id: FrameId(1),
                name: "outer".into(),
                symbols: vec![symbol("inner"), symbol("outer")],
                ..Frame::default()
            },
        ],
        callsites: vec![
            Callsite::default(),
            Callsite {
                id: CallsiteId(1),
                depth: 1,
                parent: Some(CallsiteId(0)),
                frame: FrameId(1),
            },
        ],
        sites: vec![Site {
            callsite: CallsiteId(1),
            ..Site::default()
        }],
        snapshots: (1..=600).collect(),
        heap_changes: (1..=600).map(change).collect(),
        ..Batch::default()
    };
    writer.write(&batch).unwrap();
    (path, writer)
}

fn first_row(recording: &Recording, sql: &str) -> Vec<Cell> {
    recording.query(sql).unwrap().remove(0).rows.remove(0)
}

#[test]
fn thinning_keeps_totals_and_the_peak() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut writer) = write_sample(folder.path());
    writer.thin(true).unwrap();
    writer.finish().unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);

    let recording = Recording::open(&path).unwrap();
    assert!(recording.snapshots().unwrap().len() < 140);
    let total = |metric| {
        recording.profile(metric, &Filter::default()).unwrap()[0]
            .amount
            .value
            / MIB
    };
    assert_eq!(
        [Metric::Peak, Metric::Live, Metric::Allocated].map(total),
        [301, 2, 301]
    );
    assert_eq!(
        first_row(&recording, PERFETTO_PEAK)[..2],
        first_row(&recording, "SELECT time, mib FROM heap_peak")
    );
    let by_stack = first_row(&recording, "SELECT stack, peak FROM heap_by_stack");
    assert_eq!(
        by_stack,
        [
            Cell::Text("a.so+0x10;outer;inner".into()),
            Cell::Integer(301 * MIB)
        ]
    );
    assert_eq!(
        recording.stack_table().unwrap().names(CallsiteId(1)),
        ["a.so+0x10", "outer", "inner"]
    );
}

#[test]
fn few_snapshots_of_many_stacks_are_thinned_too() {
    const SITES: u32 = 10_000;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("wide");
    Writer::reserve(&path, false).unwrap();
    let mut writer = Writer::start(&path).unwrap();
    let site = |id| Site {
        id: SiteId(id),
        ..Site::default()
    };
    let (snapshots, metric) = ((1..=80).map(|second| second * 1000), Metric::Cpu);
    let changes = |ts| {
        (0..SITES).map(move |site| MetricChange {
            ts,
            site: SiteId(site),
            metric,
            value: site.into(),
        })
    };
    let batch = Batch {
        sites: (0..SITES).map(site).collect(),
        snapshots: snapshots.clone().collect(),
        metric_changes: snapshots.flat_map(changes).collect(),
        ..Batch::default()
    };
    writer.write(&batch).unwrap();
    writer.thin(true).unwrap();
    writer.finish().unwrap();

    let recording = Recording::open(&path).unwrap();
    let kept = recording.snapshots().unwrap();
    assert!(
        (16..=41).contains(&kept.len()) && kept.last() == Some(&80_000),
        "{kept:?}"
    );
    let wrong = "SELECT count(*) FROM (SELECT sum(value) AS total, site_id, max(ts NOT IN snapshot) AS stray
        FROM metric_change GROUP BY site_id) WHERE total != 80 * site_id OR stray";
    assert_eq!(first_row(&recording, wrong), [Cell::Integer(0)]);
}

#[test]
fn the_main_file_alone_is_whole_while_it_is_written() {
    let folder = tempfile::tempdir().unwrap();
    let (path, _writer) = write_sample(folder.path());
    let copy = folder.path().join("copy");
    std::fs::copy(&path, &copy).unwrap();
    for file in [path, copy] {
        let recording = Recording::open(&file).unwrap();
        assert_eq!(recording.number(key::COMPLETE).unwrap(), Some(0));
        assert_eq!(recording.snapshots().unwrap().len(), 600);
    }
}

#[test]
fn other_files_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let (path, writer) = write_sample(folder.path());
    writer.finish().unwrap();
    assert!(matches!(
        Writer::reserve(&path, false),
        Err(Error::Exists(_))
    ));
    let whole = std::fs::read(&path).unwrap();
    let with_byte = |at: usize, byte| [&whole[..at], &[byte], &whole[at + 1..]].concat();
    for (content, complaint) in [
        (Vec::new(), "it is empty"),
        (b"hello".to_vec(), "not an SQLite file"),
        (whole[..whole.len() / 2].to_vec(), "truncated"),
        (with_byte(68, 0), "another program's"),
        (with_byte(63, 99), "format version 99"),
    ] {
        std::fs::write(&path, content).unwrap();
        let error = Recording::open(&path).err().unwrap().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn a_reader_that_stays_keeps_nothing_out_of_the_main_file() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut writer) = write_sample(folder.path());
    let reader = Recording::open_own(&path).unwrap();
    let batch = Batch {
        snapshots: vec![u64::from(u32::MAX) << 20],
        ..Batch::default()
    };
    writer.write(&batch).unwrap();
    let elsewhere = tempfile::tempdir().unwrap();
    let copy = elsewhere.path().join("copy");
    std::fs::copy(&path, &copy).unwrap();
    let copied = Recording::open(&copy).unwrap();
    assert_eq!(copied.snapshots().unwrap().len(), 601);
    assert_eq!(reader.snapshots().unwrap().len(), 600);

    let _another = Recording::open_own(&path).unwrap();
    writer.finish().unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    let finished = Recording::open(&path).unwrap();
    assert_eq!(finished.number(key::COMPLETE).unwrap(), Some(1));
}

#[test]
fn a_commit_that_was_cut_short_is_not_seen() {
    let folder = tempfile::tempdir().unwrap();
    let (path, writer) = write_sample(folder.path());
    writer.finish().unwrap();
    let db = rusqlite::Connection::open(&path).unwrap();
    (db.execute_batch("PRAGMA synchronous = OFF; BEGIN; DELETE FROM snapshot")).unwrap();
    db.cache_flush().unwrap();
    let killed = folder.path().join("killed");
    for side in ["", "-journal"] {
        let [from, to] = [&path, &killed].map(|path| format!("{}{side}", path.display()));
        std::fs::copy(from, to).unwrap();
    }
    let recording = Recording::open(&killed).unwrap();
    assert_eq!(recording.snapshots().unwrap().len(), 600);
}

/// Many rows with numbers of every length, in runs and in branches, and what was written.
fn write_varied(path: &Path) -> (Batch, Writer) {
    const COUNT: u32 = 3000;
    const FRAMES: u32 = 70_000;
    let number = |seed: u32| i64::from(seed).wrapping_mul(0x1e37_79b9_7f4a_7c15) >> (8 + seed % 56);
    let mut callsites = vec![Callsite::default()];
    for id in 1..COUNT {
        let parent = (id % 97 != 0).then(|| if id % 5 == 0 { id / 3 } else { id - 1 });
        callsites.push(Callsite {
            id: CallsiteId(id),
            depth: parent.map_or(0, |parent| callsites[parent as usize].depth + 1),
            parent: parent.map(CallsiteId),
            frame: FrameId(id * 7919 % FRAMES),
        });
    }
    let site = |id: u32| Site {
        id: SiteId(id),
        upid: Upid(id / 1000),
        utid: Utid(id % 7),
        heap_name: (!id.is_multiple_of(11)).then(|| "heap".into()),
        owner: id.is_multiple_of(13).then(|| "owner".into()),
        callsite: CallsiteId(id * 31 % COUNT),
    };
    let blocks = |seed: u32| Blocks {
        size: number(seed),
        count: number(seed + 30),
        variance: f64::from(seed % 3) / 7.0,
    };
    let change = |id: u32| HeapChange {
        ts: (id / 2000).into(),
        site: SiteId(id % 2000 * 3 / 2),
        allocated: blocks(id),
        freed: blocks(id + 1),
        ended: if id % 256 < 9 {
            blocks(id + 2)
        } else {
            Blocks::default()
        },
        samples: (id % 4).into(),
    };
    let symbol = |seed: u32| Symbol {
        name: format!("f{}", seed % 500),
        file: (!seed.is_multiple_of(3)).then(|| format!("é{}.c", seed % 7)),
        line: (!seed.is_multiple_of(4)).then_some(seed),
        provenance: seed.is_multiple_of(5).then_some(Provenance {
            language: Language::Python,
            origin: Origin::Client,
        }),
    };
    let frame = |id: u32| Frame {
        id: FrameId(id),
        name: format!("+{}", id % 900),
        mapping: (!id.is_multiple_of(9)).then_some(MappingId(id % 4)),
        symbols: (id..id + id % 8 / 6 * (1 + id % 3)).map(symbol).collect(),
        ..Frame::default()
    };
    let sample = |id: u32| MetricChange {
        ts: 1,
        site: SiteId(id * 7),
        metric: Metric::Cpu,
        value: number(id),
    };
    let batch = Batch {
        metadata: vec![(key::HEAP_PEAK, Value::Number(0))],
        frames: (0..FRAMES).map(frame).collect(),
        metric_changes: (0..COUNT / 7).map(sample).collect(),
        callsites,
        sites: (0..COUNT).map(site).collect(),
        heap_changes: (0..COUNT).map(change).collect(),
        ..Batch::default()
    };
    Writer::reserve(path, false).unwrap();
    let mut writer = Writer::start(path).unwrap();
    writer.write(&batch).unwrap();
    (batch, writer)
}

#[test]
fn packed_rows_come_back_alike_to_us_and_to_plain_sql() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("varied");
    let (mut batch, mut writer) = write_varied(&path);
    (batch.sites.iter_mut().step_by(700)).for_each(|site| site.callsite = CallsiteId(1));
    let revision = Batch {
        sites: batch.sites[..2500]
            .iter()
            .chain([&batch.sites[2800]])
            .cloned()
            .collect(),
        ..Batch::default()
    };
    writer.revise(&revision).unwrap();
    writer.finish().unwrap();

    let recording = Recording::open(&path).unwrap();
    assert!(recording.callsites().unwrap() == batch.callsites);
    assert!(recording.sites().unwrap().all() == batch.sites);
    assert!(recording.heap_changes().unwrap() == batch.heap_changes);
    let plain = rusqlite::Connection::open(&path).unwrap();
    let count_alike = |sql: &str| {
        let ours = recording.query(sql).unwrap().remove(0);
        let cells = |row: &rusqlite::Row| (0..ours.columns.len()).map(|at| row.get(at)).collect();
        let mut statement = plain.prepare(sql).unwrap();
        let rows = statement.query_map([], cells).unwrap();
        let rows: Vec<Vec<Cell>> = rows.map(Result::unwrap).collect();
        let columns = statement.column_names().map(str::to_owned).collect();
        assert!(Rows { columns, rows } == ours, "{sql}");
        ours.rows.len()
    };
    for sql in [
        "SELECT * FROM stack_profile_callsite ORDER BY id",
        "SELECT * FROM site ORDER BY id",
        "SELECT ts, site_id, allocated, allocated_count, freed, freed_count, ended, ended_count
         FROM heap_change ORDER BY 1, 2",
        "SELECT * FROM stack ORDER BY 1",
    ] {
        assert_eq!(count_alike(sql), 3000, "{sql}");
    }
    for sql in [
        "SELECT * FROM heap_by_stack ORDER BY 1, 2",
        "SELECT * FROM heap_by_function ORDER BY 1",
        "SELECT * FROM metric_by_stack ORDER BY 1, 2, 3",
        "SELECT * FROM heap_timeline",
        "SELECT * FROM heap_peak",
        "SELECT id % 2, ts, upid, heap_name, callsite_id, count, size, utid, owner
         FROM heap_profile_allocation ORDER BY 1, 2, 3, 5, 6, 7, 8",
    ] {
        assert!(count_alike(sql) > 0, "{sql}");
    }
    let unpacked = "SELECT sum(samples) FROM heap_change";
    assert_eq!(first_row(&recording, unpacked), [Cell::Integer(4500)]);
}

#[test]
fn the_tree_has_the_stacks_that_were_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("varied");
    let (batch, writer) = write_varied(&path);
    writer.finish().unwrap();
    let recording = Recording::open(&path).unwrap();
    let tree = recording.stack_tree().unwrap();
    let written = batch.callsites.iter().map(|one| (one.frame, one.parent));
    assert!(tree.callsites().eq(written));
    let ids: Vec<_> = (tree.leaf_first(CallsiteId(100)).map(|(id, _)| id.0)).collect();
    assert_eq!(ids, [100, 33, 32, 31, 30, 10, 3, 2, 1, 0]);
    assert_eq!(tree.leaf_first(CallsiteId(3000)).count(), 0);
    for frame in &batch.frames {
        let names: Vec<_> = tree.functions(frame.id).map(|it| tree.name(&it)).collect();
        assert!(names.into_iter().eq(frame.names().rev()));
        assert!(
            tree.functions(frame.id)
                .all(|it| it.mapping == frame.mapping)
        );
        let symbols = tree.functions(frame.id).filter(|it| it.is_symbol);
        assert!(symbols.map(|it| tree.symbol(&it)).eq(frame.symbols.clone()));
    }
}
