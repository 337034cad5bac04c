//! Which roots hold the blocks that no single root dominates.

use crate::graph::{Edges, NONE};
use crate::roots::Root;
use crate::search::Forest;
use rustc_hash::FxHashMap;

/// Beyond this, roots are just many. So no block's set changes more often.
const MOST_NAMED: usize = 4;
const EMPTY: u32 = 0;
const MANY: u32 = 1;

#[derive(Default)]
pub(crate) struct Sharing {
    /// By number. It is empty if nothing is shared.
    set_of: Vec<u32>,
    /// Ascending indices of roots.
    sets: Vec<Vec<u32>>,
    known: FxHashMap<Vec<u32>, u32>,
    /// By root: whether it dominates any block.
    has_own: Vec<bool>,
    /// A set and a root, to the set with that root.
    unions: FxHashMap<(u32, u32), u32>,
}

/// `edges` are by node, and lead to numbers.
pub(crate) fn find(forest: &Forest, dominators: &[u32], edges: Edges, roots: &[Root]) -> Sharing {
    let blocks = edges.nodes() - roots.len() as u32;
    let held = 1..forest.first_unheld as usize;
    let mut sharing = Sharing::default();
    if !(held.clone()).any(|number| dominators[number] == 0 && forest.nodes[number] < blocks) {
        return sharing;
    }
    sharing.sets = vec![Vec::new(); 2];
    sharing.set_of = vec![EMPTY; held.end];
    sharing.has_own = vec![false; roots.len()];
    for &dominator in dominators[held.clone()].iter().filter(|&&above| above != 0) {
        if let Some(root) = forest.nodes[dominator as usize].checked_sub(blocks) {
            sharing.has_own[root as usize] = true;
        }
    }
    for number in held.clone() {
        sharing.set_of[number] = match forest.nodes[number].checked_sub(blocks) {
            Some(root) => sharing.with(EMPTY, root, roots),
            None => sharing.set_of[dominators[number] as usize],
        };
    }
    let is_shared: Vec<bool> = sharing.set_of.iter().map(|&set| set == EMPTY).collect();
    let mut waiting = Vec::new();
    for start in held.filter(|&number| !is_shared[number]) {
        waiting.push(start as u32);
        while let Some(source) = waiting.pop() {
            let set = sharing.set_of[source as usize];
            for &target in edges.of(forest.nodes[source as usize]) {
                if target != NONE && is_shared[target as usize] {
                    let before = sharing.set_of[target as usize];
                    let after = sharing.union(before, set, roots);
                    if after != before {
                        sharing.set_of[target as usize] = after;
                        waiting.push(target);
                    }
                }
            }
        }
    }
    sharing
}

impl Sharing {
    /// The roots that hold a block whose dominator is 0; none if they are many.
    pub fn roots_of(&self, number: u32) -> &[u32] {
        &self.sets[self.set_of[number as usize] as usize]
    }

    fn union(&mut self, mut set: u32, other: u32, roots: &[Root]) -> u32 {
        if set == EMPTY || set == other || other == MANY {
            return other;
        }
        for index in 0..self.sets[other as usize].len() {
            set = self.with(set, self.sets[other as usize][index], roots);
        }
        set
    }

    fn with(&mut self, set: u32, root: u32, roots: &[Root]) -> u32 {
        if set == MANY {
            return MANY;
        }
        if let Some(&known) = self.unions.get(&(set, root)) {
            return known;
        }
        let mut members = self.sets[set as usize].clone();
        members.push(root);
        members.sort_unstable();
        // Without a symbol, a container's first and last pointers are roots of their own. Two
        // neighbours that each have blocks to themselves are more likely two variables.
        members.dedup_by(|later, kept| {
            let [later, kept] = [*later as usize, *kept as usize];
            later == kept
                || roots[later].continues(&roots[kept])
                    && !(self.has_own[later] && self.has_own[kept])
        });
        let union = match members.len() {
            ..=MOST_NAMED => *self.known.entry(members).or_insert_with_key(|members| {
                self.sets.push(members.clone());
                self.sets.len() as u32 - 1
            }),
            _ => MANY,
        };
        self.unions.insert((set, root), union);
        union
    }
}
