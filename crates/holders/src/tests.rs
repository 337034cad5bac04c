//! The graph's algorithms against their definitions.

use crate::dominators;
use crate::graph::{Graph, Hold, Via};
use crate::roots::{Rank, Root};
use crate::{search, sharing};
use std::collections::BTreeSet;

/// What the steps give for a graph whose last nodes are roots of `ranks`, by node.
struct Found {
    dominators: Vec<Option<u32>>,
    is_held: Vec<bool>,
    /// For a held block without a dominator.
    sharers: Vec<Vec<u32>>,
}

fn find(edges: &[Vec<(u32, Hold)>], ranks: &[Rank]) -> Found {
    let mut graph = Graph::with_nodes(edges.len());
    for targets in edges {
        targets
            .iter()
            .for_each(|&(to, hold)| _ = graph.add(to, hold, Via::UNKNOWN));
        graph.end_node();
    }
    let roots: Vec<_> = ranks
        .iter()
        .map(|&rank| Root::named(rank, &["root"]))
        .collect();
    let (forest, numbered) = search::run(graph, &roots, |block| block % 3 == 0);
    let (forest, dominators) = dominators::find(forest, &numbered);
    let sharing = sharing::find(&forest, &dominators, numbered, &roots);
    let mut found = Found {
        dominators: vec![None; edges.len()],
        is_held: vec![false; edges.len()],
        sharers: vec![Vec::new(); edges.len()],
    };
    for (number, &node) in (0..).zip(&forest.nodes).skip(1) {
        let (node, dominator) = (node as usize, dominators[number as usize]);
        found.dominators[node] = (dominator != 0).then(|| forest.nodes[dominator as usize]);
        found.is_held[node] = number < forest.first_unheld;
        if found.is_held[node] && dominator == 0 && node < edges.len() - ranks.len() {
            found.sharers[node] = sharing.roots_of(number).to_vec();
        }
    }
    found
}

fn strong(edges: &[Vec<u32>]) -> Vec<Vec<(u32, Hold)>> {
    let of_node = |targets: &Vec<u32>| targets.iter().map(|&to| (to, Hold::Strong)).collect();
    edges.iter().map(of_node).collect()
}

fn reached(
    edges: &[Vec<u32>],
    from: impl Iterator<Item = u32>,
    without: Option<u32>,
) -> BTreeSet<u32> {
    let (mut seen, mut waiting) = (BTreeSet::new(), from.collect::<Vec<_>>());
    while let Some(node) = waiting.pop() {
        if Some(node) != without && seen.insert(node) {
            waiting.extend(&edges[node as usize]);
        }
    }
    seen
}

#[test]
fn fuzz_a_block_is_dominated_by_all_whose_removal_frees_it() {
    ptally_fuzz::run(400, |random| {
        let (blocks, roots) = (1 + random.below(40) as u32, 1 + random.below(4) as u32);
        let (all, most_edges) = (blocks + roots, 2 + random.below(3));
        let mut targets = |_| {
            (0..random.below(most_edges))
                .map(|_| random.below(blocks.into()) as u32)
                .collect()
        };
        let edges: Vec<Vec<u32>> = (0..all).map(&mut targets).collect();
        let found = find(&strong(&edges), &vec![Rank::Variables; roots as usize]);
        let held = reached(&edges, blocks..all, None);
        let without: Vec<_> = (0..all)
            .map(|node| reached(&edges, blocks..all, Some(node)))
            .collect();
        for block in 0..blocks {
            assert_eq!(found.is_held[block as usize], held.contains(&block));
            let above = |&node: &u32| found.dominators[node as usize];
            let chain: BTreeSet<_> = std::iter::successors(Some(block), above).collect();
            if held.contains(&block) {
                let truth = (0..all).filter(|&node| !without[node as usize].contains(&block));
                assert_eq!(chain, truth.collect(), "{block} in {edges:?}");
            }
            if chain.len() > 1 {
                continue;
            }
            let leads_here = |node: &u32| reached(&edges, *node..node + 1, None).contains(&block);
            if held.contains(&block) {
                let truth: Vec<_> = (blocks..all)
                    .filter(leads_here)
                    .map(|root| root - blocks)
                    .collect();
                assert_eq!(found.sharers[block as usize], truth, "{block} in {edges:?}");
            } else {
                // Only its own cycle may point to the first of a group that nothing holds.
                let below = reached(&edges, block..block + 1, None);
                assert!(
                    (0..blocks)
                        .filter(leads_here)
                        .all(|node| below.contains(&node))
                );
            }
        }
    });
}

#[test]
fn a_stack_shares_nothing_with_a_global_and_a_weak_edge_counts_last() {
    use Hold::{Strong, Weak};
    let (stack, global) = (4, 5);
    let edges = [
        vec![(1, Strong), (2, Weak), (3, Weak)],
        vec![(0, Strong)],
        vec![],
        vec![],
        vec![(1, Strong), (2, Strong)],
        vec![(0, Strong)],
    ];
    let found = find(&edges, &[Rank::Stacks, Rank::Variables]);
    assert_eq!(found.dominators[..4], [global, 0, stack, 0].map(Some));
}

/// Recursion would overflow the stack here, and climbing one dominator at a time would take hours.
#[test]
fn a_long_list_whose_items_also_have_an_index_takes_no_time() {
    const LENGTH: u32 = 200_000;
    let (index, root) = (2 * LENGTH, 2 * LENGTH + 1);
    let node = |at: u32| vec![LENGTH + at, (at + 1) % LENGTH, at.saturating_sub(1)];
    let mut edges: Vec<_> = (0..LENGTH).map(node).collect();
    edges.resize(index as usize, Vec::new());
    edges.extend([(LENGTH..index).collect(), vec![0, index]]);
    let found = find(&strong(&edges), &[Rank::Variables]);
    assert!((1..LENGTH).all(|at| found.dominators[at as usize] == Some(at - 1)));
    assert!((LENGTH..=index).all(|item| found.dominators[item as usize] == Some(root)));
}
