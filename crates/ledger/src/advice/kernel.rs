//! Findings that the kernel's map gives: pages given up lazily, deleted files, swap.

use crate::fold::share_of;
use crate::{Claims, Explanation, Finding, FindingKind, findings, path};
use ptally_base::units::size;
use ptally_process::{Process, Remedy};
use std::collections::BTreeMap;

pub(super) fn advise(process: &Process, claims: &mut Claims, explanation: &Explanation) {
    let least = findings::least(explanation.rss);
    if explanation.lazy_free >= least {
        on_lazy_free(process, claims);
    }
    on_deleted_files(claims, explanation, least);
    if explanation.swapped >= least {
        claims.note(format!(
            "{} is in swap, so RSS understates this process; add it when sizing a limit",
            size(explanation.swapped)
        ));
    }
}

/// An allocator's lazy pages are among its free ones, and it has had its say on those.
fn on_lazy_free(process: &Process, claims: &mut Claims) {
    let segments = claims.settle();
    let mut by_row = BTreeMap::<String, u64>::new();
    for region in process.regions().iter().filter(|r| r.lazy_free > 0) {
        let first = segments.partition_point(|segment| segment.range.end <= region.start);
        let inside = segments[first..].iter();
        let mut unclaimed = region.lazy_free;
        for segment in inside.take_while(|segment| segment.range.start < region.end) {
            let range = segment.range.start.max(region.start)..segment.range.end.min(region.end);
            let bytes = share_of(
                region.lazy_free,
                process.resident_bytes(range),
                region.resident,
            );
            unclaimed = unclaimed.saturating_sub(bytes);
            let owner = claims.info(segment.owner);
            let row = owner.heap.map_or(&*owner.path, |_| path::RELEASABLE);
            *by_row.entry(row.to_owned()).or_default() += bytes;
        }
        *by_row.entry(crate::regions::row_of(region)).or_default() += unclaimed;
    }
    let in_heap = by_row.remove(path::RELEASABLE).unwrap_or(0);
    let text = "was given up with MADV_FREE, and counts as resident until the kernel needs it";
    let lazy = |bytes, rows: &[&str], remedy: Remedy| {
        Finding::new(
            FindingKind::LazyFree,
            bytes,
            rows,
            text,
            remedy.saving(bytes),
        )
    };
    let remedy = "nothing is lost; make the allocator use MADV_DONTNEED if RSS has to show it";
    (claims.findings).push(lazy(in_heap, &[path::RELEASABLE], Remedy::new(remedy)));

    let rows: Vec<_> = by_row.keys().map(String::as_str).collect();
    let debug = process.options("GODEBUG", ",", '=');
    let is_go = rows.iter().any(|row| path::is_under(row, "runtime/go"));
    let remedy = match is_go && debug.get("madvdontneed") != Some("1") {
        true => Remedy::setting([debug.with(&[("madvdontneed", "1")])]),
        false => Remedy::new("nothing is lost; use MADV_DONTNEED if RSS has to show it"),
    };
    // This is why a runtime's free pages are still there, so it comes before their finding.
    (claims.findings).insert(0, lazy(by_row.values().sum(), &rows, remedy));
}

fn on_deleted_files(claims: &mut Claims, explanation: &Explanation, least: u64) {
    let mut files = BTreeMap::<&str, (u64, bool)>::new();
    for entry in &explanation.entries {
        let is_deleted = |row: &&str| row.starts_with("files/") && row.ends_with(" (deleted)");
        if let Some(file) = path::ancestors(&entry.path).find(is_deleted) {
            let (bytes, has_code) = files.entry(file).or_default();
            *bytes += entry.resident;
            *has_code |= entry.path[file.len()..].starts_with("/code");
        }
    }
    let (programs, data): (Vec<_>, Vec<_>) = files.into_iter().partition(|(_, file)| file.1);
    let sum = |files: &[(&str, (u64, bool))]| files.iter().map(|(_, file)| file.0).sum::<u64>();
    if sum(&programs) >= least {
        claims.note(format!(
            "{} belongs to programs or libraries that were deleted or replaced, so newer processes \
             cannot share it",
            size(sum(&programs))
        ));
    }
    if let Some((largest, _)) = data.iter().max_by_key(|(_, file)| file.0) {
        let name = largest
            .trim_start_matches("files/")
            .trim_end_matches(" (deleted)");
        let text = format!("is mapped from files that were deleted or replaced, such as {name}");
        let remedy = Remedy::new("unmap them if they are no longer read").saving(sum(&data));
        let rows: Vec<_> = data.iter().map(|&(row, _)| row).collect();
        let found = Finding::new(FindingKind::DeletedFiles, sum(&data), &rows, text, remedy);
        claims.findings.push(found);
    }
}
