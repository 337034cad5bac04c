//! The edges between blocks. Nodes are the blocks by number, and after them the roots.

use crate::steps::Step;
use ptally_process::WORD;
use std::ops::Range;

/// Stands for no node.
pub(crate) const NONE: u32 = u32::MAX;
/// Set in the target of a [weak](Hold::Weak) edge.
pub(crate) const WEAK: u32 = 1 << 31;
/// The most nodes, and the most edges.
pub(crate) const MOST: usize = WEAK as usize - 2;

/// How surely a word holds the block that it points into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Hold {
    /// It may well be stale or no pointer at all, so it counts only if nothing else holds the block.
    Weak,
    Strong,
}

/// Where an edge starts and ends, or else the name that its runtime gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Via(u32);

impl Via {
    pub const UNKNOWN: Self = Self(Self::NAMED - 1);
    const NAMED: u32 = 1 << 31;
    const FAR_SOURCE: u64 = (1 << 23) - 1;
    const FAR_TARGET: u64 = u8::MAX as u64;

    /// From a word at `source` bytes into its node, to `target` bytes into a block.
    #[inline]
    pub fn between(source: u64, target: u64) -> Self {
        let target = match target % WORD {
            0 => (target / WORD).min(Self::FAR_TARGET),
            _ => Self::FAR_TARGET,
        };
        Self(((source / WORD).min(Self::FAR_SOURCE) << 8 | target) as u32)
    }

    pub fn named(step: Step) -> Self {
        Self(Self::NAMED | step.0)
    }

    pub fn name(self) -> Option<Step> {
        (self.0 & Self::NAMED != 0).then_some(Step(self.0 & !Self::NAMED))
    }

    /// The offset of the word, unless it is 64 MiB or more.
    pub fn source(self) -> Option<u64> {
        let words = u64::from(self.0 >> 8);
        (words < Self::FAR_SOURCE).then_some(words * WORD)
    }

    /// The offset that it points to, if that is small and aligned.
    pub fn target(self) -> Option<u64> {
        let words = u64::from(self.0 as u8);
        (words < Self::FAR_TARGET && self.name().is_none()).then_some(words * WORD)
    }
}

/// The targets of each node's edges.
pub(crate) struct Edges {
    /// Where each node's edges start, and where the last one's end.
    firsts: Vec<u32>,
    pub targets: Vec<u32>,
}

impl Edges {
    pub fn nodes(&self) -> u32 {
        self.firsts.len() as u32 - 1
    }

    #[inline]
    pub fn span(&self, node: u32) -> Range<u32> {
        self.firsts[node as usize]..self.firsts[node as usize + 1]
    }

    #[inline]
    pub fn of(&self, node: u32) -> &[u32] {
        let span = self.span(node);
        &self.targets[span.start as usize..span.end as usize]
    }
}

/// Edges, and how each came about. They are added node by node.
pub(crate) struct Graph {
    pub edges: Edges,
    pub vias: Vec<Via>,
}

impl Graph {
    pub fn with_nodes(nodes: usize) -> Self {
        let mut firsts = Vec::with_capacity(nodes + 1);
        firsts.push(0);
        Self {
            edges: Edges {
                firsts,
                targets: Vec::new(),
            },
            vias: Vec::new(),
        }
    }

    /// Adds an edge of the current node, and returns its index. Of several in a row to one block,
    /// one is enough.
    #[inline]
    pub fn add(&mut self, target: u32, hold: Hold, via: Via) -> u32 {
        let Edges { firsts, targets } = &mut self.edges;
        let stored = target | if hold == Hold::Weak { WEAK } else { 0 };
        let is_first = firsts.last() == Some(&(targets.len() as u32));
        let last = targets.len().wrapping_sub(1);
        if !is_first && targets[last] & !WEAK == target {
            if stored < targets[last] {
                (targets[last], self.vias[last]) = (stored, via);
            }
        } else if targets.len() < MOST {
            targets.push(stored);
            self.vias.push(via);
        }
        targets.len() as u32 - 1
    }

    #[inline]
    pub fn end_node(&mut self) {
        self.edges.firsts.push(self.edges.targets.len() as u32);
    }

    /// Whether edges may have been left out.
    pub fn is_full(&self) -> bool {
        self.edges.targets.len() >= MOST
    }
}
