//! Numbers the nodes in the order of a depth-first search.
//!
//! The search goes in waves: the roots of each rank, then each block that only a weak edge holds,
//! then each group of blocks that nothing holds. An edge into an earlier wave is dropped, which is
//! how a global outranks a stack. Number 0 stands above all that begin a wave.

use crate::graph::{Edges, Graph, NONE, Via, WEAK};
use crate::roots::{Rank, Root};
use std::collections::VecDeque;
use std::ops::Range;

/// The search's tree. All is by number.
pub(crate) struct Forest {
    /// The node that has each number.
    pub nodes: Vec<u32>,
    /// From which each was first reached. This is 0 for one that begins a wave.
    pub parents: Vec<u32>,
    /// The edge from that parent.
    pub vias: Vec<Via>,
    /// Those that a weak edge holds, each with that edge's source.
    pub weakly_held: Vec<(u32, u32)>,
    /// No root holds this one or any after it.
    pub first_unheld: u32,
}

struct Search {
    graph: Graph,
    /// By node.
    numbers: Vec<u32>,
    forest: Forest,
    /// Numbers, each with the edges that it has left.
    stack: Vec<(u32, Range<u32>)>,
    /// Weak edges to blocks that had not been reached: the source's number and the target.
    weak: VecDeque<(u32, u32, Via)>,
}

/// Searches `graph`, whose last nodes are `roots`. Its edges come back with numbers for targets,
/// or [`NONE`] if they were dropped. A block that `is_part` does not lead a cycle if another can.
pub(crate) fn run(graph: Graph, roots: &[Root], is_part: impl Fn(u32) -> bool) -> (Forest, Edges) {
    let nodes = graph.edges.nodes();
    let blocks = nodes - roots.len() as u32;
    let mut search = Search {
        graph,
        numbers: vec![NONE; nodes as usize],
        forest: Forest {
            nodes: Vec::new(),
            parents: Vec::with_capacity(nodes as usize + 1),
            vias: Vec::with_capacity(nodes as usize + 1),
            weakly_held: Vec::new(),
            first_unheld: 0,
        },
        stack: Vec::new(),
        weak: VecDeque::new(),
    };
    search.forest.parents.push(0);
    search.forest.vias.push(Via::UNKNOWN);
    let mut ranked: Vec<_> = roots.iter().map(|root| root.rank).zip(blocks..).collect();
    ranked.sort_unstable();
    for equals in ranked.chunk_by(|a, b| a.0 == b.0) {
        if equals[0].0 == Rank::Doubtful {
            search.follow_weak_edges();
        }
        let wave = search.next();
        for &(_, root) in equals {
            search.visit(root, Via::UNKNOWN, wave);
        }
    }
    search.follow_weak_edges();
    search.forest.first_unheld = search.next();
    for leader in search.leaders(blocks, is_part).into_iter().rev() {
        if search.numbers[leader as usize] == NONE {
            search.visit(leader, Via::UNKNOWN, search.next());
        }
    }
    let Search {
        graph: Graph { edges, vias },
        numbers,
        mut forest,
        stack,
        ..
    } = search;
    drop((vias, stack));
    forest.nodes = vec![NONE; numbers.len() + 1];
    for (node, number) in (0..).zip(numbers) {
        forest.nodes[number as usize] = node;
    }
    (forest, edges)
}

impl Search {
    fn next(&self) -> u32 {
        self.forest.parents.len() as u32
    }

    #[inline]
    fn number(&mut self, node: u32, parent: u32, via: Via) -> u32 {
        let number = self.next();
        self.numbers[node as usize] = number;
        self.forest.parents.push(parent);
        self.forest.vias.push(via);
        number
    }

    /// Numbers `start` and all that it leads to, in the wave that began with the number `wave`.
    fn visit(&mut self, start: u32, via: Via, wave: u32) {
        let mut source = self.number(start, 0, via);
        let mut left = self.graph.edges.span(start);
        loop {
            let Some(edge) = left.next() else {
                match self.stack.pop() {
                    Some(outer) => (source, left) = outer,
                    None => return,
                }
                continue;
            };
            let edge = edge as usize;
            let (stored, via) = (self.graph.edges.targets[edge], self.graph.vias[edge]);
            let target = stored & !WEAK;
            self.graph.edges.targets[edge] = match (self.numbers[target as usize], stored & WEAK) {
                (NONE, 0) => {
                    let number = self.number(target, source, via);
                    if !left.is_empty() {
                        self.stack.push((source, left));
                    }
                    (source, left) = (number, self.graph.edges.span(target));
                    number
                }
                (NONE, _) => {
                    self.weak.push_back((source, target, via));
                    NONE
                }
                (number, 0) if number >= wave => number,
                _ => NONE,
            };
        }
    }

    fn follow_weak_edges(&mut self) {
        while let Some((source, target, via)) = self.weak.pop_front() {
            if self.numbers[target as usize] == NONE {
                self.forest.weakly_held.push((self.next(), source));
                self.visit(target, via, self.next());
            }
        }
    }

    /// Where a search of the blocks without a number has to start afresh. Taken from the last, each
    /// that is still unreached is held by nothing, or only by a cycle that it is part of.
    fn leaders(&self, blocks: u32, is_part: impl Fn(u32) -> bool) -> Vec<u32> {
        if self.next() > self.graph.edges.nodes() {
            return Vec::new();
        }
        let mut is_seen: Vec<bool> = self.numbers.iter().map(|&number| number != NONE).collect();
        let (mut leaders, mut waiting) = (Vec::new(), Vec::new());
        for leader in (0..blocks)
            .filter(|&block| !is_part(block))
            .chain(0..blocks)
        {
            if std::mem::replace(&mut is_seen[leader as usize], true) {
                continue;
            }
            leaders.push(leader);
            waiting.push(leader);
            while let Some(node) = waiting.pop() {
                let strong = self
                    .graph
                    .edges
                    .of(node)
                    .iter()
                    .filter(|&to| to & WEAK == 0);
                waiting.extend(
                    strong.filter(|&&to| !std::mem::replace(&mut is_seen[to as usize], true)),
                );
            }
        }
        leaders
    }
}
