//! Owners that a region's name gives away. Android names nearly all of its anonymous memory, and
//! so do recent versions of glibc and Go.

use super::table::named;
use crate::{Region, RegionOwner, kernel_rows, path};

pub(super) fn name_owners(regions: &mut [Region]) {
    let mut last_file = None;
    for region in regions {
        let name = region
            .name
            .strip_suffix(" (deleted)")
            .unwrap_or(&region.name);
        // Before Android 10, ART's memory was ashmem.
        let given = (name
            .strip_prefix("[anon:")
            .and_then(|name| name.strip_suffix(']')))
        .or(name
            .strip_prefix("/dev/ashmem/")
            .filter(|name| name.starts_with("dalvik-")));
        let owner = match (given.map(str::trim), &last_file) {
            (Some(".bss"), Some((row, file, end))) if *end == region.start => {
                named(format!("{row}/bss"), format!("bss: {file}"))
            }
            (Some(given), _) => owner_named(given),
            (None, _) => None,
        };
        if region.is_file() {
            last_file = Some((
                kernel_rows::file_row(region),
                region.name.clone(),
                region.end,
            ));
        }
        region.owner = region.owner.take().or(owner);
    }
}

fn owner_named(name: &str) -> Option<Box<RegionOwner>> {
    if let Some(part) = name.strip_prefix("scudo:") {
        let row = format!("{}/scudo/{}", path::UNSPLIT, path::escape(part));
        return named(row, format!("scudo {part}"));
    }
    if let Some(part) = name.strip_prefix("dalvik-") {
        return named(
            format!("runtime/art/{}", art_area(part)),
            format!("ART {part}"),
        );
    }
    if let Some(thread) = name.strip_prefix("stack_and_tls:") {
        return match thread {
            "main" => named("stacks/main", "stack: main"),
            _ => named("stacks/threads", format!("stack: thread {thread}")),
        };
    }
    if let Some(part) = name.strip_prefix("Go: ") {
        let row = if part.starts_with("heap") && part != "heap index" && part != "heap metadata" {
            "heap/unsplit"
        } else {
            "metadata"
        };
        return named(format!("runtime/go/{row}"), format!("Go {part}"));
    }
    match name {
        // Android's malloc was jemalloc from 5 to 10, and still is on devices with little memory.
        "libc_malloc" => named(
            format!("{}/jemalloc", path::UNSPLIT),
            "jemalloc (libc_malloc)",
        ),
        "thread signal stack" => named("stacks/(signal stacks)", "signal stack"),
        _ if name.starts_with("glibc: malloc") => named(path::UNSPLIT, name),
        _ if name.starts_with("glibc: pthread") => named("stacks/threads", "stack"),
        _ => None,
    }
}

fn art_area(name: &str) -> &'static str {
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    if has(&[".art"]) {
        "images"
    } else if has(&["jit"]) {
        "jit"
    } else if has(&["bitmap", "card table", "stack", "table"]) {
        "gc"
    } else if has(&[" space"]) {
        "heap"
    } else {
        "other"
    }
}
