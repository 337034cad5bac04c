//! Memory that a process holds outside its RSS: page tables, files in memory, socket buffers.

use crate::{Claims, Explanation, Finding, FindingKind, OutsideRss};
use ptally_base::units::{count, size};
use ptally_process::{MemoryFile, MemoryFileKind, Process, Remedy, WORD};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;

const NAMES_LISTED: usize = 8;

pub(super) fn measure(process: &Process, claims: &mut Claims, explanation: &mut Explanation) {
    claims.findings.extend(on_page_tables(process, explanation));
    let held = process.target().held_by_descriptors();
    let mut mapped = FxHashMap::<_, u64>::default();
    for region in process.regions().iter().filter(|region| region.is_file()) {
        let in_rss = region.resident.saturating_sub(region.anonymous);
        *mapped.entry((region.device, region.inode)).or_default() += in_rss + region.hugetlb;
    }
    let (in_use, only_open): (Vec<_>, Vec<_>) =
        (held.files.iter()).partition(|file| mapped.contains_key(&(file.device, file.inode)));

    let open = by_name(only_open.iter().map(|file| (*file, file.bytes)));
    if let Some(largest) = open.first() {
        let bytes = open.iter().map(|group| group.bytes).sum();
        let text = format!(
            "is outside RSS, in open files that exist only in memory: {} with {}",
            largest.name,
            size(largest.bytes)
        );
        let remedy = Remedy::new("close them once they have been used").saving(bytes);
        (claims.findings).push(Finding::new(
            FindingKind::OpenFiles,
            bytes,
            &[],
            text,
            remedy,
        ));
    }
    explanation.outside = open;
    // Closing a file that is mapped frees nothing, and other processes may use the rest of it.
    let not_in_rss = |file: &MemoryFile| {
        file.bytes
            .saturating_sub(mapped[&(file.device, file.inode)])
    };
    for mut group in by_name(in_use.iter().map(|file| (*file, not_in_rss(file)))) {
        group.name += ", mapped in part";
        explanation.outside.push(group);
    }
    if held.queued > 0 {
        let name = format!("the queues of {}", counted(held.sockets, "socket"));
        let text = format!("is outside RSS, in {name}");
        let remedy = "read what has arrived, and close connections whose peers do not read";
        let remedy = Remedy::new(remedy).saving(held.queued);
        let kind = FindingKind::SocketBuffers;
        (claims.findings).push(Finding::new(kind, held.queued, &[], text, remedy));
        explanation.outside.push(OutsideRss {
            kind,
            name,
            count: held.sockets,
            bytes: held.queued,
        });
    }
    if held.skipped > 0 {
        claims.note(format!(
            "{} descriptors were too many to look at, so more may be held outside RSS",
            count(held.skipped)
        ));
    }
}

fn counted(number: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        count(number),
        if number == 1 { "" } else { "s" }
    )
}

/// Sums files, the largest group first. Memfds go by their name, and others by their folder.
fn by_name<'f>(files: impl Iterator<Item = (&'f MemoryFile, u64)>) -> Vec<OutsideRss> {
    let mut groups = BTreeMap::<_, (u64, u64)>::new();
    for (file, bytes) in files.filter(|&(_, bytes)| bytes > 0) {
        let name = match file.kind {
            MemoryFileKind::Memfd => file.name.trim_end_matches(|c: char| c.is_ascii_digit()),
            MemoryFileKind::Deleted => file.name.rsplit_once('/').unwrap_or_default().0,
        };
        let group = groups.entry((file.kind, name)).or_default();
        *group = (group.0 + 1, group.1.saturating_add(bytes));
    }
    let group = |name, (count, bytes)| OutsideRss {
        kind: FindingKind::OpenFiles,
        name,
        count,
        bytes,
    };
    let named = groups.into_iter().map(|((kind, name), sums)| match kind {
        MemoryFileKind::Memfd => group(format!("{} \"{name}\"", counted(sums.0, "memfd")), sums),
        MemoryFileKind::Deleted => group(
            format!("{} in {name}", counted(sums.0, "deleted file")),
            sums,
        ),
    });
    let mut named: Vec<_> = named.collect();
    named.sort_by_key(|group| Reverse(group.bytes));
    if named.len() > NAMES_LISTED {
        let rest = named.split_off(NAMES_LISTED - 1);
        let sums = (rest.iter()).fold((0, 0), |sums, g| (sums.0 + g.count, sums.1 + g.bytes));
        named.push(group(counted(sums.0, "other file"), sums));
    }
    named
}

/// Densely used memory needs a word for each page, and a table or so for each mapping.
fn on_page_tables(process: &Process, explanation: &Explanation) -> Option<Finding> {
    let (tables, page) = (explanation.page_tables?, process.page_size());
    let pages = explanation.rss.saturating_add(explanation.swapped) / page;
    let needed = pages * WORD + process.regions().len() as u64 * page;
    let spare = tables.checked_sub(needed).filter(|&spare| spare > needed)?;
    let text = format!(
        "is outside RSS, in page tables that map little: each {} of address space that was ever \
         touched keeps one",
        size(page / WORD * page)
    );
    let remedy = "munmap large ranges once they are free, since MADV_DONTNEED on a part keeps its \
                  table; or place the data closer together";
    let remedy = Remedy::new(remedy).saving(spare);
    Some(Finding::new(
        FindingKind::PageTables,
        spare,
        &[],
        text,
        remedy,
    ))
}
