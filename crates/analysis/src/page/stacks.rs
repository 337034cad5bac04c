//! The page's call stacks: one tree of source locations, with inlined calls as nodes of their own.

use super::part::{Column, Part};
use crate::stacks::{is_machinery, nearness};
use ptally_store::{CallsiteId, Frame, MappingId, Recording, StackTable, Symbol};
use rustc_hash::FxHashMap;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};

const ROOT: u32 = 0;

/// Numbers strings in the order in which they first appear.
#[derive(Default)]
struct Names {
    ids: FxHashMap<String, u32>,
    list: Vec<String>,
}

impl Names {
    fn id(&mut self, name: &str) -> u32 {
        if let Some(&id) = self.ids.get(name) {
            return id;
        }
        self.ids.insert(name.to_owned(), self.list.len() as u32);
        self.list.push(name.to_owned());
        self.list.len() as u32 - 1
    }
}

/// What a function is to a stack that has source frames.
#[derive(Clone, Copy)]
enum Level {
    Native,
    /// The page hides it there, unless all frames are asked for.
    Machinery,
    Source,
}

/// A line of a function. Line 0 and the file without a name mean that it is unknown.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Location {
    function: u32,
    file: u32,
    line: u32,
}

/// One recording's stacks, and what each has become in the tree.
pub struct RecordedStacks {
    table: StackTable,
    modules: FxHashMap<MappingId, String>,
    locations_of_frame: Vec<Vec<u32>>,
    node_of_callsite: Vec<u32>,
}

impl RecordedStacks {
    pub fn read(recording: &Recording) -> anyhow::Result<Self> {
        let table = recording.stack_table()?;
        let mappings = recording.mappings()?.into_iter();
        Ok(Self {
            modules: mappings.map(|mapping| (mapping.id, mapping.name)).collect(),
            locations_of_frame: vec![Vec::new(); table.frames.len()],
            node_of_callsite: vec![ROOT; table.callsites.len()],
            table,
        })
    }
}

/// The tree, and its sites: the pairs of a node and a thread that figures belong to.
#[derive(Default)]
pub struct Stacks {
    functions: Vec<String>,
    /// By name and, for a source frame, by file: every script has a `main`.
    function_ids: Names,
    function_levels: Column,
    function_nearness: Column,
    modules: Names,
    files: Names,
    function_modules: Column,
    function_kinds: Column,
    location_ids: FxHashMap<Location, u32>,
    locations: Vec<Location>,
    /// By parent and location. Nodes count up from 1, each after its parent.
    node_ids: FxHashMap<(u32, u32), u32>,
    distances_to_parent: Column,
    node_locations: Column,
    site_ids: FxHashMap<(u32, u32), u32>,
    last_site_node: u32,
    site_node_steps: Column,
    site_threads: Column,
}

impl Stacks {
    /// The page's number for a stack of `source` on `thread`.
    pub fn site(&mut self, source: &mut RecordedStacks, callsite: CallsiteId, thread: u32) -> u32 {
        let node = self.node(source, callsite);
        self.site_at(node, thread)
    }

    /// The page's number for a stack of which only the names are known, root first.
    pub fn site_of_names(&mut self, names: &[&str]) -> u32 {
        let node = names.iter().fold(ROOT, |node, name| {
            let location = self.location(name, "", &Frame::default(), None);
            self.child(node, location)
        });
        self.site_at(node, 0)
    }

    fn site_at(&mut self, node: u32, thread: u32) -> u32 {
        let next = self.site_ids.len() as u32;
        *self.site_ids.entry((node, thread)).or_insert_with(|| {
            self.site_node_steps
                .push(i64::from(node) - i64::from(self.last_site_node));
            self.last_site_node = node;
            self.site_threads.push(thread);
            next
        })
    }

    fn node(&mut self, source: &mut RecordedStacks, leaf: CallsiteId) -> u32 {
        let (mut node, mut missing, mut next) = (ROOT, Vec::new(), Some(leaf));
        while let Some(callsite) = next.and_then(|id| source.table.callsites.get(id.index())) {
            node = source.node_of_callsite[callsite.id.index()];
            if node != ROOT {
                break;
            }
            missing.push(callsite);
            next = callsite.parent;
        }
        for callsite in missing.into_iter().rev() {
            let locations = &mut source.locations_of_frame[callsite.frame.index()];
            if locations.is_empty() {
                let frame = &source.table.frames[callsite.frame.index()];
                let module = frame.mapping.and_then(|id| source.modules.get(&id));
                *locations = self.locate(frame, module.map_or("", String::as_str));
            }
            node = locations
                .iter()
                .fold(node, |node, &at| self.child(node, at));
            source.node_of_callsite[callsite.id.index()] = node;
        }
        node
    }

    fn child(&mut self, parent: u32, location: u32) -> u32 {
        let next = self.node_ids.len() as u32 + 1;
        *self.node_ids.entry((parent, location)).or_insert_with(|| {
            self.distances_to_parent.push(next - parent);
            self.node_locations.push(location);
            next
        })
    }

    /// The locations of a frame, outermost first.
    fn locate(&mut self, frame: &Frame, module: &str) -> Vec<u32> {
        let mut symbols = frame.symbols.iter().rev();
        let locate = |name| self.location(name, module, frame, symbols.next());
        frame.names().map(locate).collect()
    }

    fn location(
        &mut self,
        name: &str,
        module: &str,
        frame: &Frame,
        symbol: Option<&Symbol>,
    ) -> u32 {
        let file = symbol.and_then(|symbol| symbol.file.as_deref());
        let is_source = symbol.is_some_and(|symbol| symbol.provenance.is_some());
        let (function, module) = match file.filter(|_| is_source) {
            Some(file) => (self.function_ids.id(&format!("{name}\0{file}")), file),
            None => (self.function_ids.id(name), module),
        };
        if function as usize == self.functions.len() {
            self.functions.push(name.to_owned());
            self.function_modules.push(self.modules.id(module));
            self.function_kinds.push(frame.kind as u8);
            self.function_levels.push(match is_source {
                true => Level::Source,
                false if is_machinery(frame, symbol, module) => Level::Machinery,
                false => Level::Native,
            } as u8);
            self.function_nearness.push(nearness(frame, symbol, module));
        }
        let location = Location {
            function,
            file: self.files.id(file.unwrap_or_default()),
            line: symbol.and_then(|symbol| symbol.line).unwrap_or(0),
        };
        *self.location_ids.entry(location).or_insert_with(|| {
            self.locations.push(location);
            self.locations.len() as u32 - 1
        })
    }

    /// The lines that the stacks pass through, by the number and the path of their file.
    pub fn lines_by_file(&self) -> BTreeMap<(u32, &str), BTreeSet<u32>> {
        let mut lines: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for location in self.locations.iter().filter(|location| location.line > 0) {
            let path = self.files.list[location.file as usize].as_str();
            lines
                .entry((location.file, path))
                .or_default()
                .insert(location.line);
        }
        lines
    }

    pub fn part(&self) -> Part {
        let [mut functions, mut files, mut lines] = <[Column; 3]>::default();
        for location in &self.locations {
            functions.push(location.function);
            files.push(location.file);
            lines.push(location.line);
        }
        let names = json!({
            "functions": self.functions,
            "modules": self.modules.list,
            "files": self.files.list,
        });
        let columns = [
            &self.function_modules,
            &self.function_kinds,
            &functions,
            &files,
            &lines,
            &self.distances_to_parent,
            &self.node_locations,
            &self.site_node_steps,
            &self.site_threads,
            &self.function_levels,
            &self.function_nearness,
        ];
        Part::new("stacks", names, &columns)
    }
}
