//! Stacks as text or JSON. Each address is symbolized once, however often it appears.

use crate::text::printable;
use ptally_recorder::modules::{ModuleFile, Modules};
use ptally_recorder::stacks::{CallsiteId, Frame};
use ptally_recorder::syscalls::CallStacks;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::fmt::Write;

/// One function of a stack.
#[derive(Default, Serialize)]
struct Entry {
    function: Option<String>,
    module: Option<String>,
    /// The return address: the file's own if there is a module, and otherwise the process's.
    address: Option<u64>,
    /// From the start of the function to that address.
    offset: Option<u64>,
    file: Option<String>,
    line: Option<u32>,
    inlined: bool,
}

const RECENT_STACKS: usize = 1024;

pub struct StackText {
    json: bool,
    frames: FxHashMap<Frame, String>,
    recent: FxHashMap<CallsiteId, String>,
}

impl StackText {
    pub fn new(json: bool) -> Self {
        Self {
            json,
            frames: FxHashMap::default(),
            recent: FxHashMap::default(),
        }
    }

    /// The stack `leaf`, leaf first: as lines, or as a JSON array.
    pub fn of(&mut self, taken: &CallStacks, leaf: CallsiteId) -> &str {
        if self.recent.len() > RECENT_STACKS {
            self.recent.clear();
        }
        self.recent.entry(leaf).or_insert_with(|| {
            let render = if self.json { Entry::json } else { Entry::text };
            let mut stack = String::new();
            for frame in taken.stacks.leaf_first(leaf) {
                let text = || entries(frame, &taken.modules).iter().map(render).collect();
                stack.push_str(self.frames.entry(frame.clone()).or_insert_with(text));
            }
            if self.json {
                format!("[{}]", stack.trim_end_matches(','))
            } else {
                stack
            }
        })
    }
}

fn entries(frame: &Frame, modules: &Modules) -> Vec<Entry> {
    let (function, address) = match frame {
        Frame::Native { module, address } => return native_entries(modules.get(*module), *address),
        Frame::Jit { address } => (None, Some(address.wrapping_add(1))),
        Frame::NamedJit(name) | Frame::Kernel(name) => (Some(name.to_string()), None),
        Frame::Truncated => (Some("[truncated]".to_owned()), None),
    };
    vec![Entry {
        function,
        address,
        ..Entry::default()
    }]
}

fn native_entries(module: &ModuleFile, address: u64) -> Vec<Entry> {
    let object = module.object.as_deref();
    let mut functions = object
        .map(|object| object.symbolize(address))
        .unwrap_or_default();
    if functions.is_empty() {
        functions.push(ptally_binary::Frame::default());
    }
    let start = object.and_then(|object| Some(object.symbols_at(address).first()?.symbol.address));
    let return_address = address.wrapping_add(1);
    let entry = |function: ptally_binary::Frame| Entry {
        function: function.name,
        module: Some(module.path.to_string_lossy().into_owned()),
        address: Some(return_address),
        offset: start
            .filter(|_| !function.inlined)
            .map(|start| return_address.wrapping_sub(start)),
        file: function.file,
        line: function.line,
        inlined: function.inlined,
    };
    functions.into_iter().map(entry).collect()
}

impl Entry {
    fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default() + ","
    }

    fn text(&self) -> String {
        let mut function = self.function.clone().unwrap_or_default();
        if let Some(offset) = self.offset {
            let _ = write!(function, "+{offset:#x}");
        }
        let mut text = match (&self.module, self.address) {
            (Some(module), Some(address)) => format!("{module}({function}) [{address:#x}]"),
            (None, Some(address)) => format!("[jit] [{address:#x}]"),
            (_, None) => function,
        };
        if let (Some(file), Some(line)) = (&self.file, self.line) {
            let _ = write!(text, " {file}:{line}");
        }
        format!(
            " > {}{}\n",
            printable(&text),
            if self.inlined { " (inlined)" } else { "" }
        )
    }
}
