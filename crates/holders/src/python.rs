//! Which words of CPython's objects are references, and what they are called.
//!
//! Taken word by word, every object would hold every other, through the collector's lists and
//! through its class, that class's functions and their module. So an object that a module's global
//! names is pinned to that name: no other pointer to it counts.

use crate::blocks::{Blocks, Hit};
use crate::classes::Label;
use crate::graph::{Graph, Hold, Via, WEAK};
use crate::reader::{Reader, Word};
use crate::roots::{Rank, Root, Roots};
use crate::steps::{Sort, Step, Steps};
use ptally_ledger::holders::PYTHON;
use ptally_process::{Address, WORD};
use ptally_runtimes::{Family, Part, PythonHeap};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// An object's type lies within this of its block's start.
const HEAD: u64 = 48;
const MODULE_ITSELF: &str = "(module)";
const MAIN: &str = "__main__";

/// What a block is. Of two claims, the later in this list is the better known.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    #[default]
    Unknown,
    /// An object on a free list, whose words are stale but for its link.
    Spare,
    Buffer,
    Object,
    References,
    Attributes,
    Values,
}

/// Offsets are in words.
#[derive(Clone, Copy, Default)]
struct Block {
    role: Role,
    is_pinned: bool,
    /// Whether it is an instance's dictionary.
    is_hidden: bool,
    /// Of an object: where its references start, and how many to it have yet to be found. The most
    /// that the latter can hold stands for any more.
    start: u8,
    missing: u8,
    class: u32,
    /// One more than the index of its values' names, or 0.
    names: u32,
    /// Where its references or values start; in a buffer, where its owner points.
    first: u32,
    /// Where its references end, or `u32::MAX`.
    end: u32,
}

fn in_words(bytes: u64) -> u32 {
    u32::try_from(bytes / WORD).unwrap_or(u32::MAX)
}

struct Module {
    name: String,
    /// The module object and its dictionary.
    objects: [Address; 2],
    items: Vec<[Address; 2]>,
}

pub(crate) struct Python<'p> {
    pub heap: PythonHeap<'p>,
    blocks: Vec<Block>,
    modules: Vec<Module>,
    /// The strings in each set of shared keys, and the index of each set by its address.
    shared_keys: Vec<Vec<Address>>,
    known_keys: FxHashMap<Address, u32>,
    /// The strings that some code uses as names. Any other key is data, even in a `__dict__`.
    in_code: FxHashSet<Address>,
    attributes: FxHashMap<Address, Option<Step>>,
    /// By class, and by class and offset.
    labels: Vec<Option<Step>>,
    members: FxHashMap<(u32, u64), Option<Step>>,
    /// The edges to objects from words that may be no references, each after its source.
    suspects: Vec<(u32, u32)>,
    last_certain: Option<u32>,
}

impl<'p> Python<'p> {
    /// Finds the objects among `blocks`. Without the module `sys`, they are not laid out as we know.
    pub fn survey(
        heap: PythonHeap<'p>,
        blocks: &Blocks,
        reader: &mut Reader,
        notes: &mut Vec<String>,
    ) -> Option<Self> {
        let mut python = Self {
            heap,
            blocks: vec![Block::default(); blocks.len() as usize],
            modules: Vec::new(),
            shared_keys: Vec::new(),
            known_keys: FxHashMap::default(),
            in_code: FxHashSet::default(),
            attributes: FxHashMap::default(),
            labels: Vec::new(),
            members: FxHashMap::default(),
            suspects: Vec::new(),
            last_certain: None,
        };
        for (index, block) in (0..).zip(&mut python.blocks) {
            let range = blocks.range(index);
            let mut head = [Word::default(); (HEAD / WORD) as usize];
            let wanted = range.start..range.end.min(range.start + HEAD);
            reader.pieces(wanted, |start, words| {
                head[in_words(start - range.start) as usize..][..words.len()]
                    .copy_from_slice(words);
            });
            if let Some(class) = python.heap.class_in(head.as_flattened()) {
                (block.role, block.class) = (Role::Object, class);
                let count = head[in_words(python.heap.class(class).prefix) as usize];
                block.missing = u8::try_from(u64::from_le_bytes(count)).unwrap_or(u8::MAX);
            } else if python.heap.is_spare(head.as_flattened()) {
                block.role = Role::Spare;
            }
        }
        let modules = python.find_parts(blocks);
        python.read_modules(&modules);
        if python.modules.is_empty() {
            notes.push(
                "CPython's modules were not found, so its objects are named by size alone: it may \
                 be a free-threaded or a debug build"
                    .to_owned(),
            );
            return None;
        }
        Some(python)
    }

    /// Returns the module objects.
    fn find_parts(&mut self, blocks: &Blocks) -> Vec<Address> {
        let (mut modules, mut parts) = (Vec::new(), Vec::new());
        for index in 0..blocks.len() {
            let block = &mut self.blocks[index as usize];
            if block.role != Role::Object {
                continue;
            }
            let (range, class) = (blocks.range(index), self.heap.class(block.class));
            let references = self.heap.references(&range, class);
            block.start = in_words(references.start - range.start) as u8;
            block.end = in_words(references.end - range.start);
            self.heap.parts(&range, class, |part| parts.push(part));
            match class.family {
                Family::Module => modules.push(range.start + class.prefix),
                Family::Code => {
                    (self.heap).names_in_code(&range, class, |name| _ = self.in_code.insert(name))
                }
                _ => {}
            }
            parts.drain(..).for_each(|part| _ = self.mark(blocks, part));
        }
        modules
    }

    fn mark(&mut self, blocks: &Blocks, part: Part) -> Option<()> {
        let (role, range, keys) = match part {
            Part::References(range) => (Role::References, range, None),
            Part::Attributes(range) => (Role::Attributes, range, None),
            Part::Values(range, keys) => (Role::Values, range, Some(keys)),
            Part::Buffer(address) => (Role::Buffer, address..Address::MAX, None),
            Part::Dictionary(address) => {
                self.blocks[blocks.find(address.0)?.block as usize].is_hidden = true;
                return Some(());
            }
        };
        let hit = blocks.find(range.start.0)?;
        let names = keys.map_or(0, |keys| {
            *self.known_keys.entry(keys).or_insert_with(|| {
                let pairs = self.heap.pairs(keys).into_iter();
                self.shared_keys.push(pairs.map(|[key, _]| key).collect());
                self.shared_keys.len() as u32
            })
        });
        let block = &mut self.blocks[hit.block as usize];
        let first = in_words(hit.offset);
        match (block.role, role) {
            // The values lie in the instance itself.
            (Role::Object, Role::Values) => (block.names, block.first) = (names, first),
            // A view points into the middle of what its base points to.
            (Role::Buffer, Role::Buffer) => block.first = block.first.min(first),
            (before, _) if before < role => {
                let end = in_words(range.end - (range.start - hit.offset));
                *block = Block {
                    role,
                    names,
                    first,
                    end,
                    ..Block::default()
                };
            }
            _ => {}
        }
        Some(())
    }

    /// Keeps those of `objects` that `sys.modules` lists, in its order: a module comes after those
    /// that it imports.
    fn read_modules(&mut self, objects: &[Address]) {
        let heap = &mut self.heap;
        let mut all = FxHashMap::default();
        let mut tables = Vec::new();
        for &object in objects {
            let Some(globals) = heap.globals(object) else {
                continue;
            };
            let items = heap.items(globals);
            let value_of = |heap: &mut PythonHeap, wanted: &str| {
                let mut items = items.iter();
                Some(items.find(|item| heap.name(item[0]).is_some_and(|name| name.0 == wanted))?[1])
            };
            let Some((name, _)) = value_of(heap, "__name__").and_then(|name| heap.name(name))
            else {
                continue;
            };
            if name == "sys" {
                tables.extend(value_of(heap, "modules"));
            }
            let objects = [object, globals];
            all.insert(
                object,
                Module {
                    name,
                    objects,
                    items,
                },
            );
        }
        for table in tables {
            let listed = heap.items(table).into_iter();
            self.modules
                .extend(listed.filter_map(|[_, module]| all.remove(&module)));
        }
        self.modules.sort_by_key(|module| module.name == MAIN);
    }

    /// Adds a root for each module and each of its globals, and pins their objects.
    pub fn add_globals(&mut self, blocks: &Blocks, roots: &mut Roots) {
        let modules = std::mem::take(&mut self.modules);
        let mut add = |module: &Module, name: &str, block: u32| {
            let root = roots.index(Root::named(Rank::Modules, &[PYTHON, &module.name, name]));
            roots.add(root, block, Hold::Strong, Via::UNKNOWN);
        };
        for module in &modules {
            for hit in module
                .objects
                .iter()
                .filter_map(|object| blocks.find(object.0))
            {
                self.pin(hit.block);
                add(module, MODULE_ITSELF, hit.block);
            }
        }
        let mut named = FxHashSet::default();
        let mut pinned = Vec::new();
        for module in &modules {
            for &[key, value] in &module.items {
                let Some((Hit { block, .. }, (name, true))) =
                    blocks.find(value.0).zip(self.heap.name(key))
                else {
                    continue;
                };
                let own = self.blocks[block as usize];
                let is_definition = own.role == Role::Object
                    && self.heap.class(own.class).family == Family::Definition;
                // What a later module has under the same name, it has imported.
                if !own.is_pinned && named.insert((block, (!is_definition).then_some(key))) {
                    add(module, &name, block);
                    pinned.push(block);
                }
            }
        }
        pinned.into_iter().for_each(|block| self.pin(block));
    }

    /// Leaves `block` to the roots that it has been given.
    pub fn pin(&mut self, block: u32) {
        self.blocks[block as usize].is_pinned = true;
    }

    /// The part of a block's `range` that may have references.
    pub fn references_in(&self, block: u32, range: Range<Address>) -> Range<Address> {
        let Block {
            role,
            start,
            first,
            end,
            ..
        } = self.blocks[block as usize];
        let at = |words: u32| match words {
            u32::MAX => range.end,
            _ => range.end.min(range.start + u64::from(words) * WORD),
        };
        match role {
            Role::Unknown | Role::Spare | Role::Buffer => range,
            Role::Object => at(start.into())..at(end),
            Role::References | Role::Attributes | Role::Values => at(first)..at(end),
        }
    }

    /// What an object or a part of one is called.
    pub fn label(&mut self, block: u32, steps: &mut Steps) -> Option<Label> {
        let block = self.blocks[block as usize];
        match block.role {
            Role::Unknown | Role::Spare | Role::Buffer => return None,
            Role::Object if !block.is_hidden => {}
            _ => return Some(Label::Part),
        }
        let index = block.class as usize;
        self.labels.resize(self.labels.len().max(index + 1), None);
        Some(Label::Named(*self.labels[index].get_or_insert_with(|| {
            let class = self.heap.class(block.class);
            steps.add(
                if class.is_built_in {
                    Sort::Plain
                } else {
                    Sort::Class
                },
                &class.name,
            )
        })))
    }

    /// How surely any word that points to `hit` can hold that block.
    pub fn hold_on(&self, hit: Hit) -> Option<Hold> {
        let target = &self.blocks[hit.block as usize];
        let start = match target.role {
            _ if target.is_pinned => return None,
            Role::Unknown | Role::Spare => return Some(Hold::Strong),
            Role::Object => self.heap.class(target.class).prefix,
            Role::References | Role::Attributes => 0,
            Role::Values | Role::Buffer => {
                hit.offset.min(u64::from(target.first) * WORD + WORD - 1)
            }
        };
        match hit.offset.cmp(&start) {
            // The collector's lists link the words before objects.
            std::cmp::Ordering::Less => None,
            std::cmp::Ordering::Equal => Some(Hold::Strong),
            std::cmp::Ordering::Greater => Some(Hold::Weak),
        }
    }

    /// The same for the word at `offset` in `block`.
    pub fn hold(&self, block: u32, offset: u64, hit: Hit) -> Option<Hold> {
        let (source, hold) = (&self.blocks[block as usize], self.hold_on(hit)?);
        let target = self.blocks[hit.block as usize].role;
        let to_object = target == Role::Object;
        match source.role {
            // Only its own object holds a list's items or an instance's values.
            Role::Spare | Role::Buffer if target > Role::Object => None,
            Role::Unknown if target > Role::Object => Some(Hold::Weak),
            Role::Spare => Some(Hold::Weak),
            Role::Unknown => Some(hold),
            Role::Object => {
                let links = &self.heap.class(source.class).weak_links;
                (!links.contains(&offset)).then_some(hold)
            }
            // An array of objects has references, but numbers are more usual.
            Role::Buffer => (hold == Hold::Strong || !to_object).then_some(Hold::Weak),
            // A hash may look like an address.
            Role::References | Role::Attributes | Role::Values => {
                Some(if to_object { hold } else { Hold::Weak })
            }
        }
    }

    /// Notes the `edge` that the word at `offset` in `source` has become.
    pub fn count(&mut self, source: u32, offset: u64, hit: Hit, edge: u32) {
        let Block {
            role,
            missing,
            class,
            ..
        } = self.blocks[hit.block as usize];
        if role != Role::Object || missing == u8::MAX {
            return;
        }
        match hit.offset == self.heap.class(class).prefix && self.is_reference(source, offset) {
            true => {
                self.blocks[hit.block as usize].missing = missing.saturating_sub(1);
                // Neighbouring words that point to one block make one edge.
                self.suspects.pop_if(|last| last.1 == edge);
                self.last_certain = Some(edge);
            }
            false
                if self.last_certain == Some(edge)
                    || self.suspects.last() == Some(&(source, edge)) => {}
            false => self.suspects.push((source, edge)),
        }
    }

    /// Whether the word at `offset` in `block` is sure to be counted by the object that it points to.
    fn is_reference(&self, block: u32, offset: u64) -> bool {
        let block = &self.blocks[block as usize];
        if block.role != Role::Object {
            return block.role > Role::Object;
        }
        let class = self.heap.class(block.class);
        let is_item =
            class.family == Family::Tuple && class.is_built_in && offset > class.prefix + WORD;
        let is_value = block.names != 0 && in_words(offset) >= block.first;
        is_item
            || is_value
            || class
                .members
                .binary_search_by_key(&offset, |member| member.0)
                .is_ok()
    }

    /// Whether as many references to the object in `block` were found as it counts. Any other word
    /// that points to it is then stale, or borrowed.
    pub fn is_accounted_for(&self, block: u32) -> bool {
        let block = &self.blocks[block as usize];
        block.role == Role::Object && block.missing == 0
    }

    pub fn cut_stale_edges(&mut self, graph: &mut Graph) {
        for (source, edge) in std::mem::take(&mut self.suspects) {
            let target = &mut graph.edges.targets[edge as usize];
            if self.is_accounted_for(*target & !WEAK) {
                // An edge to its own source leads nowhere.
                *target = source;
            }
        }
    }

    /// The name of the attribute at `offset` in `block`, which follows the word `previous`.
    pub fn attribute(
        &mut self,
        block: u32,
        offset: u64,
        previous: u64,
        steps: &mut Steps,
    ) -> Option<Step> {
        let Block {
            role,
            class,
            names,
            first,
            ..
        } = self.blocks[block as usize];
        let key = match (
            role,
            names.checked_sub(1),
            in_words(offset).checked_sub(first),
        ) {
            (Role::Attributes, ..) => Address(previous),
            (_, Some(names), Some(index)) => {
                *self.shared_keys[names as usize].get(index as usize)?
            }
            (Role::Object, ..) => {
                let members = &self.heap.class(class).members;
                let member = members
                    .binary_search_by_key(&offset, |member| member.0)
                    .ok()?;
                let name = || Some(steps.add(Sort::Field, &members[member].1));
                return *self.members.entry((class, offset)).or_insert_with(name);
            }
            _ => return None,
        };
        self.in_code.contains(&key).then_some(())?;
        let name = || Some(steps.add(Sort::Field, &self.heap.name(key)?.0));
        *self.attributes.entry(key).or_insert_with(name)
    }
}
