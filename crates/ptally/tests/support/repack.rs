//! Writes all that a recording holds anew, in today's format.

use ptally_store::{Batch, Cell, Ledger, Metric, Recording, Value, Writer};
use std::path::Path;

pub fn repack(old: &Path, new: &Path) {
    let old = Recording::open(old).unwrap();
    let metadata = old.query("SELECT * FROM metadata").unwrap().remove(0).rows;
    let entry = |row: Vec<Cell>| match &row[..] {
        [Cell::Text(name), Cell::Integer(number), _] => {
            (&*name.clone().leak(), Value::Number(number.cast_unsigned()))
        }
        [Cell::Text(name), _, Cell::Text(text)] => {
            (&*name.clone().leak(), Value::Text(text.clone()))
        }
        _ => panic!("{row:?}"),
    };
    let (processes, stacks) = (old.processes().unwrap(), old.stack_table().unwrap());
    let peaks = old.own_peaks(&processes).unwrap().into_iter();
    let peaks = peaks.map(|(site, peak)| {
        let (size, count, variance) = (peak.value, peak.count, peak.variance);
        (
            site,
            ptally_store::Blocks {
                size,
                count,
                variance,
            },
        )
    });
    let metrics = Metric::ALL.into_iter();
    let metrics = metrics.filter(|metric| ![Metric::Live, Metric::Allocated].contains(metric));
    let mut ledgers = old.ledgers().unwrap();
    ledgers.sort_by_key(|info| info.id);
    let ledgers = ledgers.into_iter().map(|info| Ledger {
        upid: info.upid,
        ts: info.ts,
        reason: info.reason,
        explanation: old.explanation(info.id).unwrap(),
    });
    let batch = Batch {
        metadata: metadata.into_iter().map(entry).collect(),
        notes: old.notes().unwrap(),
        processes,
        threads: old.threads().unwrap(),
        mappings: old.mappings().unwrap(),
        frames: stacks.frames,
        callsites: stacks.callsites,
        sites: old.sites().unwrap().all().to_vec(),
        snapshots: old.snapshots().unwrap(),
        heap_changes: old.heap_changes().unwrap(),
        process_peaks: peaks.collect(),
        metric_changes: metrics
            .flat_map(|metric| old.changes_over_time(metric).unwrap())
            .collect(),
        perf_samples: old.perf_samples().unwrap(),
        ledgers: ledgers.collect(),
    };
    Writer::reserve(new, true).unwrap();
    let mut writer = Writer::start(new).unwrap();
    writer.write(&batch).unwrap();
    writer.finish().unwrap();
}
