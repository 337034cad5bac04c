//! One poll as one line, for a pipe or a log.

use ptally_analysis::rollup::Rows;
use ptally_analysis::watch::Poll;
use ptally_base::Mirror;
use ptally_formats::json;
use serde_json::json;
use std::time::Duration;

/// `key=value` words, with sizes in bytes.
pub fn plain(poll: &Poll, elapsed: Duration, rows: &Rows) -> String {
    let ledger = &poll.ledger;
    let mut line = format!(
        "time={:.3} elapsed={:.3} pid={} rss={} pss={} swap={}",
        poll.unix_time,
        elapsed.as_secs_f64(),
        ledger.pid,
        ledger.rss,
        ledger.pss,
        ledger.swapped
    );
    if let Some(group) = &poll.group {
        line += &format!(" processes={} total-pss={}", group.processes, group.pss);
        if group.unreadable > 0 {
            line += &format!(" unreadable={}", group.unreadable);
        }
    }
    line.extend(
        rows.iter()
            .map(|(row, bytes)| format!(" {row}={}", bytes.resident)),
    );
    line + "\n"
}

/// The main keys of `explain --json`, so that `diff` and `check` read a saved line.
pub fn json(poll: &Poll, elapsed: Duration) -> serde_json::Value {
    let ledger = &poll.ledger;
    let mut line = json!({
        "version": json::VERSION,
        "time": poll.unix_time,
        "elapsed": elapsed.as_secs_f64(),
        "pid": ledger.pid,
        "name": ledger.name,
        "rss": ledger.rss,
        "pss": ledger.pss,
        "swapped": ledger.swapped,
        "entries": Vec::<json::Entry>::of(&ledger.entries),
        "findings": Vec::<json::Finding>::of(&ledger.findings),
        "notes": ledger.notes,
    });
    if let Some(group) = &poll.group {
        line["group"] = json!({
            "process_count": group.processes,
            "unreadable_count": group.unreadable,
            "pss_by_kind": group.pss_by_kind,
        });
    }
    line
}
