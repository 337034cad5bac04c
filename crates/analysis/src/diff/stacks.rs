//! Matches the stacks of two recordings by their functions' names, so that builds may differ.

use crate::stacks::Stack;
use anyhow::Result;
use ptally_store::{Amount, CallsiteId, Frame, Mapping, MappingId, Metric, Recording, StackTable};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;

/// What compilers append to the copies and pieces that they make of a function.
const CLONE_SUFFIXES: [&str; 8] = [
    ".constprop.",
    ".isra.",
    ".part.",
    ".cold.",
    ".lto_priv.",
    ".llvm.",
    ".__uniq.",
    " [clone ",
];

/// A function and its callers, as both sides know them.
struct Node {
    /// Always below the node's own index.
    parent: Option<u32>,
    /// An index into `MatchedStacks::names`.
    name: u32,
}

/// The stacks of both sides as one tree of names.
pub struct MatchedStacks {
    names: Vec<String>,
    nodes: Vec<Node>,
    /// Each side's own stacks, which have the files and lines.
    tables: [StackTable; 2],
    /// For each side, the node of each call site.
    node_of: [Vec<u32>; 2],
}

/// One stack's figure on both sides.
pub struct StackChange {
    /// An index into `MatchedStacks::nodes`.
    node: u32,
    /// Before and after.
    pub amounts: [Amount; 2],
    /// The side and the call site that stand for it: the largest, of the later side if it has one.
    example: (usize, CallsiteId),
}

impl StackChange {
    /// By how much the figure rose.
    pub fn change(&self) -> i64 {
        self.amounts[1].value.saturating_sub(self.amounts[0].value)
    }
}

/// The figure of the stacks that read the same, on both sides.
pub struct ReadChange {
    /// How they read, with the lines of the one that changed most.
    pub stack: Stack,
    /// Before and after.
    pub amounts: [Amount; 2],
    /// How many they are.
    pub stacks: u64,
}

/// One metric on both sides.
pub struct ProfileChange {
    /// What is counted.
    pub metric: Metric,
    /// Before and after.
    pub totals: [Amount; 2],
    /// Every stack of either side, the largest change first.
    pub stacks: Vec<StackChange>,
}

impl MatchedStacks {
    pub(super) fn of([before, after]: [&Recording; 2]) -> Result<Self> {
        let tables = [before.stack_table()?, after.stack_table()?];
        let mappings = [before.mappings()?, after.mappings()?];
        let mut tree = NameTree::default();
        let node_of = [0, 1].map(|side| {
            tree.add(
                &tables[side],
                &rebuilt(&mappings[side], &mappings[1 - side]),
            )
        });
        Ok(Self {
            names: tree.names,
            nodes: tree.nodes,
            tables,
            node_of,
        })
    }

    /// Sets the figures of two sides, each by call site and largest first, against each other.
    pub(super) fn compare(
        &self,
        metric: Metric,
        sides: [Vec<(CallsiteId, Amount)>; 2],
    ) -> ProfileChange {
        let mut stacks = FxHashMap::<u32, StackChange>::default();
        let mut totals = [Amount::default(); 2];
        for side in [1, 0] {
            for &(callsite, amount) in &sides[side] {
                totals[side] += amount;
                let Some(&node) = self.node_of[side].get(callsite.index()) else {
                    continue;
                };
                let new = || StackChange {
                    node,
                    amounts: Default::default(),
                    example: (side, callsite),
                };
                stacks.entry(node).or_insert_with(new).amounts[side] += amount;
            }
        }
        let mut stacks: Vec<_> = stacks.into_values().collect();
        stacks.sort_unstable_by_key(|stack| (Reverse(stack.change().unsigned_abs()), stack.node));
        ProfileChange {
            metric,
            totals,
            stacks,
        }
    }

    /// The names by which a stack was matched, root first.
    pub fn path(&self, stack: &StackChange) -> Vec<&str> {
        let at = |index: u32| &self.nodes[index as usize];
        let up = std::iter::successors(Some(at(stack.node)), |node| node.parent.map(at));
        let mut names: Vec<_> = up.map(|node| &*self.names[node.name as usize]).collect();
        names.reverse();
        names
    }

    /// The stacks of `profile` as they read when cut to `depth` lines, the largest change first.
    /// Those that read the same are one. Unless it `shows_all`, frames are left out as in a report,
    /// and so are the stacks that changed least.
    pub fn as_read(
        &self,
        profile: &ProfileChange,
        depth: usize,
        shows_all: bool,
    ) -> Vec<ReadChange> {
        const MOST_READ: usize = 2000;
        let most = if shows_all { usize::MAX } else { MOST_READ };
        let (mut rows, mut known) = (Vec::new(), FxHashMap::default());
        for change in profile.stacks.iter().take(most) {
            let (side, callsite) = change.example;
            let frames = self.tables[side].leaf_first(callsite);
            let stack = Stack::of_frames(frames, (!shows_all).then_some(profile.metric)).cut(depth);
            // Lines move from build to build.
            let names = stack
                .via
                .iter()
                .chain(&stack.lines)
                .map(|line| line.name.clone());
            let at = *known.entry(names.collect::<Vec<_>>()).or_insert(rows.len());
            rows.extend((at == rows.len()).then_some(ReadChange {
                stack,
                amounts: Default::default(),
                stacks: 0,
            }));
            rows[at].amounts[0] += change.amounts[0];
            rows[at].amounts[1] += change.amounts[1];
            rows[at].stacks += 1;
        }
        rows.sort_by_key(|row| Reverse(row.amounts[1].value.abs_diff(row.amounts[0].value)));
        rows
    }
}

/// The ids of the modules in `own` of which `other` does not have the same build.
fn rebuilt(own: &[Mapping], other: &[Mapping]) -> FxHashSet<MappingId> {
    fn identity(module: &Mapping) -> (&str, u64) {
        match module.build_id.as_str() {
            "" => (&module.name, module.end),
            build_id => (build_id, 0),
        }
    }
    let shared: FxHashSet<_> = other.iter().map(identity).collect();
    let differs = |module: &&Mapping| !shared.contains(&identity(module));
    own.iter().filter(differs).map(|module| module.id).collect()
}

/// The name that `name` is matched by, if it would not be the same in another build.
fn lasting_name(name: &str, is_rebuilt: bool) -> Option<String> {
    if let Some((module, _offset)) = name.rsplit_once("+0x") {
        return is_rebuilt.then(|| format!("[{module}]"));
    }
    let suffixes = CLONE_SUFFIXES.iter().filter_map(|suffix| name.find(suffix));
    let whole = suffixes.min().map(|end| &name[..end]);
    whole.or(name.strip_suffix(".cold")).map(str::to_owned)
}

#[derive(Default)]
struct NameTree {
    names: Vec<String>,
    name_ids: FxHashMap<String, u32>,
    nodes: Vec<Node>,
    node_ids: FxHashMap<(Option<u32>, u32), u32>,
}

impl NameTree {
    /// Returns the node of each call site of `table`.
    fn add(&mut self, table: &StackTable, rebuilt: &FxHashSet<MappingId>) -> Vec<u32> {
        let names_of = |frame: &Frame| {
            let is_rebuilt = frame.mapping.is_some_and(|id| rebuilt.contains(&id));
            let id_of = |name| match lasting_name(name, is_rebuilt) {
                Some(lasting) => (self.name(&lasting), true),
                None => (self.name(name), false),
            };
            frame.names().map(id_of).collect()
        };
        let frames: Vec<Vec<(u32, bool)>> = table.frames.iter().map(names_of).collect();
        let mut node_of = Vec::<u32>::with_capacity(table.callsites.len());
        for callsite in &table.callsites {
            let mut node = callsite.parent.map(|parent| node_of[parent.index()]);
            for &(name, is_piece) in &frames[callsite.frame.index()] {
                // How many pieces a function or a nameless module has depends on the build.
                if !is_piece || node.is_none_or(|node| self.nodes[node as usize].name != name) {
                    node = Some(self.node(node, name));
                }
            }
            node_of.push(node.expect("every frame has a name"));
        }
        node_of
    }

    fn name(&mut self, name: &str) -> u32 {
        *self.name_ids.entry(name.to_owned()).or_insert_with(|| {
            self.names.push(name.to_owned());
            self.names.len() as u32 - 1
        })
    }

    fn node(&mut self, parent: Option<u32>, name: u32) -> u32 {
        *self.node_ids.entry((parent, name)).or_insert_with(|| {
            self.nodes.push(Node { parent, name });
            self.nodes.len() as u32 - 1
        })
    }
}

#[cfg(test)]
mod tests {
    use super::lasting_name;

    #[test]
    fn clones_and_offsets_lose_what_a_rebuild_changes() {
        for (name, is_rebuilt, lasting) in [
            ("parse.part.0.isra.3", false, Some("parse")),
            ("a::b [clone .cold]", false, Some("a::b")),
            ("libz.so.1+0x4f10", true, Some("[libz.so.1]")),
            ("libz.so.1+0x4f10", false, None),
            ("main.coldStart", true, None),
        ] {
            assert_eq!(lasting_name(name, is_rebuilt).as_deref(), lasting);
        }
    }
}
