//! Turns the model's frames and call sites into rows with names, files and lines.

use crate::modules::ModuleFile;
use crate::stacks::{Callsite, Frame};
use ptally_binary::Module;
use ptally_store::{self as store, Batch, FrameKind, Symbol};

/// Functions that only pass a request on to the allocator. Their callers are to blame.
const ENTRY_POINTS: [&str; 20] = [
    "operator new",
    "operator new[]",
    "malloc",
    "calloc",
    "realloc",
    "reallocarray",
    "memalign",
    "aligned_alloc",
    "posix_memalign",
    "__rust_alloc",
    "__rust_alloc_zeroed",
    "__rust_realloc",
    "__rdl_alloc",
    "__rdl_alloc_zeroed",
    "__rdl_realloc",
    "__rustc::__rust_alloc",
    "__rustc::__rust_realloc",
    "__rustc::__rdl_alloc",
    "__rustc::__rdl_alloc_zeroed",
    "__rustc::__rdl_realloc",
];

/// How the names start of our own functions that are inlined into a custom allocator.
const INLINED_HOOKS: [&str; 3] = [
    "ptally_allocated",
    "ptally_reporter::agent::",
    "ptally_reporter::allocator::",
];

/// What the model has gained since the last snapshot.
#[derive(Default)]
pub(crate) struct Additions {
    pub modules: Vec<ModuleFile>,
    pub frames: Vec<Frame>,
    pub callsites: Vec<Callsite>,
}

#[derive(Default)]
pub(crate) struct Symbolizer {
    /// Whether libc's frames get files and lines. They tell little, and inflating its debug
    /// file takes longer than all the rest of a short recording.
    lines_in_libc: bool,
    modules: Vec<ModuleFile>,
    /// By frame.
    is_entry_point: Vec<bool>,
    /// By call site: its depth, and itself without the entry points at its leaf end.
    callsites: Vec<(u32, u32)>,
}

impl Symbolizer {
    pub fn new(lines_in_libc: bool) -> Self {
        Self {
            lines_in_libc,
            ..Self::default()
        }
    }

    /// Adds the rows for `additions` to `batch`, and takes entry points off its heap sites.
    pub fn complete(&mut self, additions: Additions, batch: &mut Batch) {
        for module in additions.modules {
            batch
                .mappings
                .push(mapping_row(self.modules.len() as u32, &module));
            self.modules.push(module);
        }
        // Rows that rename frames must come after the rows that they replace.
        let mut renamed = std::mem::take(&mut batch.frames);
        for frame in &additions.frames {
            let row = store::Frame {
                id: self.is_entry_point.len() as u32,
                ..frame_row(frame, self.lines_in_libc, |id| &self.modules[id])
            };
            self.is_entry_point
                .push(ENTRY_POINTS.contains(&row.name.as_str()));
            batch.frames.push(row);
        }
        batch.frames.append(&mut renamed);
        for callsite in additions.callsites {
            let id = self.callsites.len() as u32;
            let parent = callsite
                .parent
                .map(|parent| self.callsites[parent.0 as usize]);
            let depth = parent.map_or(0, |(depth, _)| depth + 1);
            let blamed = parent
                .filter(|_| self.is_entry_point[callsite.frame.0 as usize])
                .map_or(id, |(_, blamed)| blamed);
            self.callsites.push((depth, blamed));
            batch.callsites.push(store::Callsite {
                id,
                depth,
                parent: callsite.parent.map(|parent| parent.0),
                frame: callsite.frame.0,
            });
        }
        for site in batch
            .sites
            .iter_mut()
            .filter(|site| site.heap_name.is_some())
        {
            site.callsite = self.callsites[site.callsite as usize].1;
        }
    }
}

fn mapping_row(id: u32, module: &ModuleFile) -> store::Mapping {
    let segments = module
        .object
        .as_deref()
        .map(Module::segments)
        .unwrap_or_default();
    store::Mapping {
        id,
        name: module.path.to_string_lossy().into_owned(),
        build_id: module
            .build_id
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect(),
        start: segments
            .iter()
            .map(|segment| segment.address)
            .min()
            .unwrap_or(0),
        end: segments
            .iter()
            .map(|segment| segment.address.saturating_add(segment.memory_size))
            .max()
            .unwrap_or(0),
    }
}

fn frame_row<'a>(
    frame: &Frame,
    lines_in_libc: bool,
    module_at: impl Fn(usize) -> &'a ModuleFile,
) -> store::Frame {
    let plain = |kind, name: &str| store::Frame {
        name: name.to_owned(),
        kind,
        ..store::Frame::default()
    };
    match frame {
        Frame::Native { module, address } => {
            let file = module_at(module.0 as usize);
            store::Frame {
                mapping: Some(module.0),
                ..native_frame(
                    file,
                    *address,
                    lines_in_libc || !file.path.ends_with("libc.so.6"),
                )
            }
        }
        Frame::Jit { address } => store::Frame {
            rel_pc: *address,
            ..plain(FrameKind::Jit, "[jit]")
        },
        Frame::NamedJit(name) => plain(FrameKind::Jit, name),
        Frame::Kernel(name) => plain(FrameKind::Kernel, name),
        Frame::Truncated => plain(FrameKind::Truncated, "[truncated]"),
    }
}

/// The row for `address` in `module`, without its ids. Debug information is read only `with_lines`.
pub(crate) fn native_frame(module: &ModuleFile, address: u64, with_lines: bool) -> store::Frame {
    let (object, path) = (module.object.as_deref(), &module.path);
    let by_offset = || {
        format!(
            "{}+{address:#x}",
            path.file_name().unwrap_or(path.as_os_str()).display()
        )
    };
    let found = object
        .map(|object| {
            if with_lines {
                object.symbolize(address)
            } else {
                object.name_only(address)
            }
        })
        .unwrap_or_default();
    let symbol = |frame: ptally_binary::Frame| Symbol {
        name: frame.name.unwrap_or_else(by_offset),
        file: frame.file,
        line: frame.line,
    };
    let mut symbols: Vec<_> = found.into_iter().map(symbol).collect();
    let is_hook = |symbol: &&Symbol| {
        ENTRY_POINTS.contains(&symbol.name.as_str())
            || INLINED_HOOKS
                .iter()
                .any(|hook| symbol.name.trim_start_matches('<').starts_with(hook))
    };
    let hooks = symbols.iter().take_while(is_hook).count();
    symbols.drain(..hooks.min(symbols.len().saturating_sub(1)));
    let name = symbols
        .last()
        .map_or_else(by_offset, |outermost| outermost.name.clone());
    store::Frame {
        name,
        rel_pc: address,
        symbols,
        ..store::Frame::default()
    }
}
