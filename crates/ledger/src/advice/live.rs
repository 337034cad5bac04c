//! What the memory in use is, where no stack tells, and the next step towards its owner.

use crate::{Claims, Entry, Explanation, Finding, FindingKind, path};
use ptally_allocators::Host;
use ptally_base::units::{count, size};
use ptally_process::{Census, CensusRow, Process, Remedy};

/// Every program has memory in use. It is worth a finding from this size and share of RSS.
const LEAST_BYTES: u64 = 16 << 20;
const LEAST_PERCENT: u64 = 25;

pub(super) fn advise(process: &Process, claims: &mut Claims, explanation: &Explanation) {
    let least = LEAST_BYTES.max(explanation.rss / 100 * LEAST_PERCENT);
    if explanation.rss < least {
        return;
    }
    let (pid, host) = (explanation.pid, Host::of(process));
    let is_fork = process.snapshot().is_fork;
    // Those are private bytes too, and the rows would give shared ones in their place.
    let of_fork = [FindingKind::CopyOnWrite, FindingKind::LoadedAfterFork];
    let copied = (claims.findings.iter()).filter(|found| of_fork.contains(&found.kind));
    let copied: u64 = copied.map(|found| found.bytes).sum();
    let mut add = |is_its: &dyn Fn(&str) -> bool, what: &str, next: String| {
        let entries = || {
            explanation
                .entries
                .iter()
                .filter(|entry| is_its(&entry.path))
        };
        // What a worker inherited and still shares is for its parent to answer for.
        let own = |entry: &Entry| (entry.private.filter(|_| is_fork)).unwrap_or(entry.resident);
        let bytes = entries().map(own).sum::<u64>().saturating_sub(copied);
        if bytes >= least {
            let rows: Vec<_> = entries().map(|entry| &*entry.path).collect();
            let censuses = claims.censuses.iter().filter(|(row, _)| is_its(row));
            let censuses = censuses.map(|(_, census)| census);
            let text = format!("is {what}{}", largest_group(censuses, bytes));
            let found = Finding::new(FindingKind::Live, bytes, &rows, text, Remedy::new(next));
            claims.findings.push(found);
        }
    };
    // In a recording, the rows that stacks account for have other names.
    let is_block = |row: &str| [path::LIVE, path::UNRECORDED, path::INHERITED].contains(&row);
    let is_recorded = explanation.hooks.is_some();
    let source = if process.snapshot().is_core {
        "CORE".to_owned()
    } else {
        pid.to_string()
    };
    let holders = format!("`ptally holders {source}` names the variables that hold it");
    let record = match process.snapshot().is_core || !cfg!(target_os = "linux") {
        true => "`ptally record -- COMMAND` the code that allocates it".to_owned(),
        false => format!("`ptally record -e heap -p {pid}` the code that allocates more"),
    };
    let next = host.on_live_blocks(pid).unwrap_or_else(|| match host {
        Host::Jvm(_) => format!(
            "if direct buffers hold it, -XX:MaxDirectMemorySize bounds them; with \
             -XX:NativeMemoryTracking=summary, `jcmd {pid} VM.native_memory` names the JVM's part"
        ),
        Host::Node => {
            "`process.memoryUsage().arrayBuffers` tells how much of it is in Buffers".into()
        }
        Host::Php => {
            "`memory_get_usage()` before and after a step tells what that step keeps".into()
        }
        _ if is_recorded => "record the process that allocated it from its start".into(),
        _ => format!("{holders}, and {record}"),
    });
    match explanation.resident_under(PYTHON_OBJECTS) {
        0 => add(&is_block, "in live blocks", next),
        _ if is_recorded => add(&is_block, "in live blocks", next),
        _ => add(
            &|row| is_block(row) || row == PYTHON_OBJECTS,
            "in Python objects and live blocks",
            next,
        ),
    }
    add(
        &|row| row == "runtime/jvm/heap/used",
        "in Java objects, some of which may be garbage",
        format!("`jcmd {pid} GC.class_histogram` collects it and lists the rest by class"),
    );
    add(
        &|row| row == "runtime/ruby/heap/used",
        "in Ruby objects, some of which may be garbage",
        "`require 'objspace'; ObjectSpace.dump_all(output: :file)` shows what holds them".into(),
    );
    add(
        &|row| row == "runtime/go/heap/used",
        "in Go objects, some of which may be garbage",
        format!(
            "{holders}, and `go tool pprof -inuse_space` on a heap profile the code that allocates it"
        ),
    );
    let snapshot = match host {
        Host::Chromium | Host::Firefox => {
            "a heap snapshot in the Memory panel of its developer tools"
        }
        _ => "`v8.writeHeapSnapshot()` or `node --heapsnapshot-signal=SIGUSR2`",
    };
    let is_object = |space: &str| {
        (space.ends_with("/used") && space != "wasm-code/used") || space.starts_with("large")
    };
    add(
        &|row| engine_row(row).is_some_and(is_object),
        "in JavaScript objects, some of which may be garbage",
        format!("{snapshot} shows what holds them"),
    );
    add(
        &|row| engine_row(row) == Some("wasm-memory"),
        "in WebAssembly memories, which keep what their modules have freed",
        "they never shrink, so drop an instance after a large job and make a new one".into(),
    );
}

/// The rest of a path under a JavaScript engine's row.
fn engine_row(row: &str) -> Option<&str> {
    (row.strip_prefix("runtime/v8/")).or_else(|| row.strip_prefix("runtime/spidermonkey/"))
}

const PYTHON_OBJECTS: &str = "runtime/python/arenas/used";

/// Names the largest group of a census, if it is a fair part of `bytes`.
fn largest_group<'a>(censuses: impl IntoIterator<Item = &'a Census>, bytes: u64) -> String {
    let groups = censuses.into_iter().filter_map(|census| {
        let row = census.rows.iter().max_by_key(|row| row.bytes)?;
        (bytes / 10..=bytes * 2)
            .contains(&row.bytes)
            .then_some((census, row))
    });
    // Of groups that are alike in size the last wins, which is a class rather than its size.
    let Some((census, row)) = groups.max_by_key(|(_, row)| row.bytes.ilog2()) else {
        return String::new();
    };
    // A census counts whole blocks, also where they are not resident, shared or in another finding.
    let part = match row.bytes.saturating_sub(bytes) {
        0 => format!(", with {}", size(row.bytes)),
        more if more <= bytes / 100 => String::new(),
        _ => ", of which only a part counts here".to_owned(),
    };
    let (group, title) = (in_words(row), &census.title);
    format!("; the largest group is {group}{part} (see \"{title}\")")
}

/// Such as `204 blocks of 1.0 MiB`, or `40,000 × str`.
fn in_words(row: &CensusRow) -> String {
    let (name, number) = (&row.name, count(row.count));
    let blocks = if row.count == 1 { "block" } else { "blocks" };
    match name.strip_suffix(" B").and_then(|bytes| bytes.parse().ok()) {
        Some(bytes) => format!("{number} {blocks} of {}", size(bytes)),
        None if name.starts_with("over ") || name.starts_with("up to ") => {
            format!("{number} {blocks} of {name}")
        }
        None if name.starts_with('(') => format!("{number} {blocks} {name}"),
        None => format!("{number} × {name}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_named_in_words_and_is_never_larger_than_its_whole() {
        for (name, mib, words) in [
            ("1052656 B", 205, "204 blocks of 1.0 MiB (see"),
            (
                "up to 32 B",
                100,
                "204 blocks of up to 32 B, with 100.0 MiB",
            ),
            ("(no object)", 100, "204 blocks (no object), with"),
            ("1310720 B", 255, "MiB, of which only a part counts here"),
            ("str", 100, "204 × str, with"),
        ] {
            let rows = vec![CensusRow {
                name: name.to_owned(),
                count: 204,
                bytes: mib << 20,
            }];
            let title = String::new();
            let text = largest_group([&Census { title, rows }], 203 << 20);
            assert!(text.contains(words), "{text}");
        }
    }
}
