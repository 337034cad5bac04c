//! The ledger's fixed paths, and how a name becomes part of a path.

/// Blocks in use. A leaf only where no recording splits it.
pub const LIVE: &str = "heap/live";
/// The bytes of live blocks that the program asked for.
pub const REQUESTED: &str = "heap/live/requested";
/// The bytes of live blocks beyond what was asked for.
pub const ROUNDING: &str = "heap/live/rounding";
/// Live blocks that a parent allocated before `fork`.
pub const INHERITED: &str = "heap/live/inherited";
/// Live blocks from before ptally attached.
pub const EARLIER: &str = "heap/live/earlier";
/// Live blocks that the recorder's hooks did not see being allocated.
pub const UNRECORDED: &str = "heap/live/unrecorded";
/// Wholly free pages, which a purge could return.
pub const RELEASABLE: &str = "heap/free/releasable";
/// Free bytes on pages that something else keeps resident.
pub const FRAGMENTED: &str = "heap/free/fragmented";
/// Blocks in thread caches and fast lists.
pub const CACHED: &str = "heap/free/cached";
/// Headers, bitmaps and the allocator's tables.
pub const METADATA: &str = "heap/metadata";
/// The allocator's pages whose blocks could not be read.
pub const UNSPLIT: &str = "heap/unsplit";
/// Pages that the kernel maps into every process.
pub const KERNEL: &str = "kernel";
/// Our own pages in the target.
pub const PROFILER: &str = "profiler";
/// What no source has evidence for.
pub const UNEXPLAINED: &str = "unexplained";

/// Makes `name` one component of a path: `/` becomes `\`, as in `about:memory`.
pub fn escape(name: &str) -> String {
    match name {
        "" => "(unnamed)".to_owned(),
        _ => name.replace('/', "\\"),
    }
}

/// Whether `path` is `ancestor` or lies below it. The empty path is the root.
pub fn is_under(path: &str, ancestor: &str) -> bool {
    path.strip_prefix(ancestor)
        .is_some_and(|rest| rest.is_empty() || ancestor.is_empty() || rest.starts_with('/'))
}

/// Whether `path` is the zero-initialized variables of a file.
pub fn is_bss(path: &str) -> bool {
    is_under(path, "files") && path.ends_with("/bss")
}

/// Whether `path` is those, or the pages of a file's data that the process wrote to.
pub fn is_written(path: &str) -> bool {
    is_bss(path) || (is_under(path, "files") && path.ends_with("/data/dirty"))
}

/// The paths above `path`, from the top.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(end, _)| &path[..end])
}

/// Why a path that was read from a file cannot be shown: the views walk trees by recursion.
pub fn check_depth(path: &str) -> Result<(), String> {
    /// An owner's path, which is the deepest that ptally makes, has at most 512 levels.
    const DEEPEST: usize = 600;
    match path.split('/').nth(DEEPEST) {
        Some(_) => Err(format!(
            "the path `{path:.40}...` is deeper than {DEEPEST} levels"
        )),
        None => Ok(()),
    }
}
