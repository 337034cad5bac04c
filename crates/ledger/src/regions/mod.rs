//! What the kernel's map alone says about a region: the owner of the bytes that no source claims.

mod darwin;
mod shapes;

pub use darwin::macos_owner;
pub use shapes::guess_owners;

use crate::path;
use ptally_process::{How, Region, RegionOwner, Share};

/// The label of memory that nothing is known about.
const ANONYMOUS: &str = "anonymous";

/// A region's owner by its name.
pub(crate) struct Fallback {
    pub owner: RegionOwner,
    /// Set for a file: its row has `clean` and `dirty` below it, and this many bytes are dirty.
    pub dirty: Option<u64>,
}

/// What else is known when a region is named.
pub(crate) struct Context {
    /// The region is part of a loaded executable or library.
    pub is_program: bool,
    /// An allocator has declared its spans, so what it left of `[heap]` is someone else's.
    pub knows_allocator: bool,
}

/// The row of the bytes of `region` that nothing claims.
pub(crate) fn row_of(region: &Region) -> String {
    let context = Context {
        is_program: false,
        knows_allocator: true,
    };
    fallback(region, context).owner.path
}

pub(crate) fn fallback(region: &Region, context: Context) -> Fallback {
    let plain = |path: &str, label: &str| Fallback {
        owner: RegionOwner {
            path: path.to_owned(),
            label: label.to_owned(),
            how: How::Counted,
        },
        dirty: None,
    };
    let by_tag = || macos_owner(region.tag.as_deref()?, "");
    if let Some(owner) = region.owner.clone().or_else(by_tag) {
        return Fallback {
            owner: *owner,
            dirty: None,
        };
    }
    if let Some((path, label)) = shared_memory(region) {
        return plain(&path, &label);
    }
    if region.is_file() {
        return file(region, context.is_program);
    }
    let name = region.name.as_str();
    if let Some(given) = name
        .strip_prefix("[anon:")
        .and_then(|rest| rest.strip_suffix(']'))
    {
        return plain(&format!("mmap/{}", path::escape(given)), given);
    }
    match name {
        "" => plain(path::UNEXPLAINED, ANONYMOUS),
        "[heap]" if context.knows_allocator => plain(path::UNEXPLAINED, "brk"),
        "[heap]" => plain(path::UNSPLIT, "heap (brk)"),
        "[stack]" => plain("stacks/main", "stack: main"),
        _ if name.starts_with("[stack:") => plain("stacks/threads", "stack"),
        _ if name.starts_with('[') => plain(path::KERNEL, name),
        _ => plain(&format!("mmap/{}", path::escape(name)), name),
    }
}

/// Shared memory in its several guises, most of which look like deleted files: its row and
/// its label.
pub fn shared_memory(region: &Region) -> Option<(String, String)> {
    let name = region
        .name
        .strip_suffix(" (deleted)")
        .unwrap_or(&region.name);
    let named = |kind: &str, label: &str, name: &str| {
        Some((
            format!("shared/{kind}/{}", path::escape(name)),
            format!("{label}: {name}"),
        ))
    };
    let unnamed = |kind: &str, label: &str| Some((format!("shared/{kind}"), label.to_owned()));
    if let Some(name) = name.strip_prefix("/memfd:") {
        named("memfd", "memfd", name)
    } else if let Some(name) = name.strip_prefix("/dev/shm/") {
        named("posix", "POSIX shared memory", name)
    } else if let Some(name) = name.strip_prefix("/dev/ashmem/") {
        named("ashmem", "ashmem", name)
    } else if let Some(name) = name.strip_prefix("[anon_shmem:") {
        named("named", "shared memory", name.trim_end_matches(']'))
    } else if name.starts_with("/SYSV") {
        unnamed("sysv", "System V shared memory")
    } else if name == "/anon_hugepage" {
        unnamed("hugetlb", "hugetlb")
    } else if name == "/dev/zero" && region.share != Share::Shared {
        Some((path::UNEXPLAINED.to_owned(), ANONYMOUS.to_owned()))
    } else if region.share == Share::Shared && (name.is_empty() || name == "/dev/zero") {
        unnamed("anonymous", "shared anonymous memory")
    } else {
        None
    }
}

/// Whether a region of this name is the agent or one of its rings. They are ours also when a
/// recorded process is seen from outside.
pub fn is_profilers(name: &str) -> bool {
    name.contains("/memfd:ptally-")
}

/// The row of a file, which its code, data and bss lie under.
pub fn file_row(region: &Region) -> String {
    let deleted = if region.name.ends_with(" (deleted)") {
        " (deleted)"
    } else {
        ""
    };
    format!("files/{}{deleted}", path::escape(region.file_name()))
}

fn file(region: &Region, is_program: bool) -> Fallback {
    let part = if region.protection.execute {
        "code"
    } else {
        "data"
    };
    let label = match is_program || region.protection.execute {
        true => format!("{part}: {}", region.name),
        false => format!("file: {}", region.name),
    };
    // In a private mapping only our own copies are ours to answer for. The page cache of a file
    // that was just written is dirty too, but it cleans itself.
    let dirty = match region.share {
        Share::Private => region.anonymous,
        _ => region.dirty,
    };
    let path = format!("{}/{part}", file_row(region));
    Fallback {
        owner: RegionOwner {
            path,
            label,
            how: How::Counted,
        },
        dirty: Some(dirty),
    }
}
