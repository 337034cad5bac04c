//! Carries the types of variables and classes along their pointers.
//!
//! That also tells stale words from pointers. A block's padding and unused capacity keep what was
//! there before, and one such word could make a whole container `shared`. So where a typed pointer
//! leads to a block, a word that by its own block's type is no pointer becomes a weak edge.

use crate::blocks::Sizes;
use crate::classes::{Class, Classes};
use crate::fields::{Fields, Kind};
use crate::graph::{Graph, WEAK};
use crate::roots::Root;
use crate::steps::Steps;

/// Gives the blocks that have no class one by their pointers, and returns the kinds of `roots`.
pub(crate) fn run(
    graph: &mut Graph,
    roots: &[Root],
    sizes: &Sizes,
    classes: &mut Classes,
    fields: &mut Fields,
    steps: &mut Steps,
) -> Vec<Kind> {
    let blocks = classes.blocks();
    let kind_of = |root: &Root| fields.of_variable(root.variable?, steps);
    let of_roots: Vec<_> = roots
        .iter()
        .map(kind_of)
        .map(|kind| kind.unwrap_or(Kind::UNKNOWN))
        .collect();
    let mut is_seen = vec![false; graph.edges.nodes() as usize];
    let mut has_pointer = vec![false; blocks as usize];
    let (mut waiting, mut suspects) = (Vec::new(), Vec::new());
    for start in (blocks..graph.edges.nodes()).chain(0..blocks) {
        let kind = match start.checked_sub(blocks) {
            Some(root) => of_roots[root as usize],
            None => classes.of(start).kind,
        };
        if !kind.is_typed() || std::mem::replace(&mut is_seen[start as usize], true) {
            continue;
        }
        waiting.push((start, kind));
        while let Some((source, kind)) = waiting.pop() {
            let is_whole = fields.is_whole(kind);
            for edge in graph.edges.span(source) {
                let target = graph.edges.targets[edge as usize];
                if target & WEAK != 0 {
                    continue;
                }
                let Some(link) = fields.link(kind, graph.vias[edge as usize], steps) else {
                    suspects.extend(is_whole.then_some(edge));
                    continue;
                };
                if std::mem::replace(&mut has_pointer[target as usize], true)
                    && is_seen[target as usize]
                {
                    continue;
                }
                let kind = link.target(sizes.get(target).unwrap_or(0));
                if kind.is_typed() && classes.of(target) == Class::UNKNOWN {
                    classes.set(
                        target,
                        Class {
                            label: fields.label(kind),
                            kind,
                        },
                    );
                    is_seen[target as usize] = true;
                    waiting.push((target, kind));
                }
            }
        }
    }
    for edge in suspects {
        let target = &mut graph.edges.targets[edge as usize];
        if has_pointer[*target as usize] {
            *target |= WEAK;
        }
    }
    of_roots
}
