//! Turns the model's frames and call sites into rows with names, files and lines.

use crate::modules::{ModuleFile, ModuleId};
use crate::stacks::{Callsite, Frame};
use ptally_binary::{Detail, FrameFunction, Module, NamedFrame, is_allocator_entry};
use ptally_runtimes::frames::RUNTIMES;
use ptally_store::{self as store, Batch, CallsiteId, FrameId, FrameKind, MappingId, Symbol};
use std::path::Path;

/// What the model has gained since the last snapshot.
#[derive(Default)]
pub(crate) struct Additions {
    pub modules: Vec<ModuleFile>,
    pub frames: Vec<Frame>,
    pub callsites: Vec<Callsite>,
}

#[derive(Default)]
pub(crate) struct Symbolizer {
    /// Whether the [platform's](is_platform) frames get files and lines. They tell little, and reading
    /// that debug information takes longer than all the rest of a short recording.
    lines_in_platform: bool,
    modules: Vec<ModuleFile>,
    /// By frame.
    is_entry_point: Vec<bool>,
    /// By call site: its depth, and itself without the entry points at its leaf end.
    callsites: Vec<(u32, CallsiteId)>,
}

impl Symbolizer {
    pub fn new(lines_in_platform: bool) -> Self {
        Self {
            lines_in_platform,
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
            let row = self.frame_row(self.is_entry_point.len() as u32, frame);
            let is_own_code = matches!(frame, Frame::Runtime(_));
            (self.is_entry_point).push(!is_own_code && is_allocator_entry(&row.name));
            batch.frames.push(row);
        }
        batch.frames.append(&mut renamed);
        for callsite in additions.callsites {
            let id = CallsiteId(self.callsites.len() as u32);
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
                parent: callsite.parent,
                frame: callsite.frame,
            });
        }
        for site in batch
            .sites
            .iter_mut()
            .filter(|site| site.heap_name.is_some())
        {
            site.callsite = self.callsites[site.callsite.index()].1;
        }
    }

    fn frame_row(&self, id: u32, frame: &Frame) -> store::Frame {
        let (kind, mapping, rel_pc) = match *frame {
            Frame::Native { module, address } => (FrameKind::Native, Some(module.0), address),
            Frame::Jit { address } => (FrameKind::Jit, None, address),
            Frame::NamedJit(_) => (FrameKind::Jit, None, 0),
            Frame::Runtime(ref frame) if frame.is_compiled => (FrameKind::Jit, None, 0),
            Frame::Runtime(_) => (FrameKind::Interpreted, None, 0),
            Frame::Kernel(_) => (FrameKind::Kernel, None, 0),
            Frame::Profiler => (FrameKind::Native, None, 0),
            Frame::Truncated => (FrameKind::Truncated, None, 0),
        };
        let in_platform = mapping.is_some_and(|id| is_platform(&self.modules[id as usize].path));
        let detail = match !self.lines_in_platform && in_platform {
            true => Detail::SymbolTables,
            false => Detail::DebugInfo,
        };
        let named = name_frame(frame, detail, |id| &self.modules[id.0 as usize]);
        store::Frame {
            id: FrameId(id),
            kind,
            mapping: mapping.map(MappingId),
            rel_pc,
            ..named_row(named)
        }
    }
}

/// Whether `path` is libc, its loader, or a runtime that holds no code of the program's.
fn is_platform(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let libraries = RUNTIMES.iter().flat_map(|runtime| runtime.libraries);
    let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    ["libc.so", "python", "node"].contains(&unversioned)
        || (libraries.chain(&["ld-linux"])).any(|start| name.starts_with(start))
}

fn mapping_row(id: u32, module: &ModuleFile) -> store::Mapping {
    let segments = module
        .object
        .as_deref()
        .map(Module::segments)
        .unwrap_or_default();
    store::Mapping {
        id: MappingId(id),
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

/// The names of a frame of any kind. `module_at` gives the file of a native one.
pub fn name_frame<'a>(
    frame: &Frame,
    detail: Detail,
    module_at: impl FnOnce(ModuleId) -> &'a ModuleFile,
) -> NamedFrame {
    match frame {
        Frame::Native { module, address } => module_at(*module).name_frame(*address, detail),
        Frame::Jit { .. } => NamedFrame::labelled("[jit]"),
        Frame::NamedJit(name) | Frame::Kernel(name) => NamedFrame::labelled(name),
        Frame::Runtime(frame) => NamedFrame {
            label: frame.function.clone(),
            functions: vec![FrameFunction {
                name: Some(frame.function.clone()),
                file: frame.file.clone(),
                line: frame.line,
                inlined: false,
                provenance: Some(frame.provenance),
            }],
        },
        Frame::Profiler => NamedFrame::labelled("[ptally]"),
        Frame::Truncated => NamedFrame::labelled("[truncated]"),
    }
}

/// A row that has only its names.
pub(crate) fn named_row(named: NamedFrame) -> store::Frame {
    let name = named.name().to_owned();
    let symbol = |function: FrameFunction| Symbol {
        name: function.name.unwrap_or_else(|| named.label.clone()),
        file: function.file,
        line: function.line,
        provenance: function.provenance,
    };
    store::Frame {
        name,
        symbols: named.functions.into_iter().map(symbol).collect(),
        ..store::Frame::default()
    }
}
