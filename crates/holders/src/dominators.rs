//! Immediate dominators: semidominators as Lengauer and Tarjan find them, and from those the
//! nearest common ancestors. All is by the search's numbers.

use crate::graph::{Edges, NONE};
use crate::search::Forest;

/// The dominator of each number: 0 for a root, and for a block that several roots hold or none.
/// A weakly held block gets its holder as dominator, and in the forest as parent.
pub(crate) fn find(mut forest: Forest, edges: &Edges) -> (Forest, Vec<u32>) {
    let semis = semidominators(&forest, edges);
    let mut dominators = common_ancestors(&forest.parents, semis);
    for (held, holder) in std::mem::take(&mut forest.weakly_held) {
        forest.parents[held as usize] = holder;
        dominators[held as usize] = holder;
    }
    (forest, dominators)
}

fn each_edge(forest: &Forest, edges: &Edges, mut take: impl FnMut(u32, usize)) {
    for (source, &node) in (0..).zip(&forest.nodes).skip(1) {
        for &target in edges.of(node).iter().filter(|&&target| target != NONE) {
            take(source, target as usize);
        }
    }
}

fn semidominators(forest: &Forest, edges: &Edges) -> Vec<u32> {
    let mut semis = forest.parents.clone();
    // Until a number's turn comes, this is where its sources start in `later`. From then on it is
    // the least semidominator on the way from it to its entry in `ancestors`.
    let mut least = vec![0_u32; semis.len()];
    each_edge(forest, edges, |source, target| {
        semis[target] = semis[target].min(source);
        least[target] += u32::from(source as usize > target);
    });
    let mut end = 0;
    for count in &mut least {
        end += *count;
        *count = end;
    }
    if end == 0 {
        return semis;
    }
    // The sources of the edges that lead to a lower number, by target.
    let mut later = vec![0; end as usize];
    each_edge(forest, edges, |source, target| {
        if source as usize > target {
            least[target] -= 1;
            later[least[target] as usize] = source;
        }
    });
    let mut ancestors = forest.parents.clone();
    let mut path = Vec::new();
    for number in (1..semis.len()).rev() {
        let start = least[number];
        for &source in &later[start as usize..end as usize] {
            let mut top = source as usize;
            while ancestors[top] as usize > number {
                path.push(top as u32);
                top = ancestors[top] as usize;
            }
            while let Some(below) = path.pop() {
                let below = below as usize;
                least[below] = least[below].min(least[top]);
                ancestors[below] = ancestors[top];
                top = below;
            }
            semis[number] = semis[number].min(least[source as usize]);
        }
        (least[number], end) = (semis[number], start);
    }
    semis
}

/// A dominator is the nearest of the parent's dominators that is not below the semidominator.
/// Climbing one by one would be quadratic for a long list whose items also have an index, so each
/// number keeps a jump, of the lengths of a skew-binary list.
fn common_ancestors(parents: &[u32], mut semis: Vec<u32>) -> Vec<u32> {
    let mut dominators = vec![0; parents.len()];
    let mut jumps = vec![0_u32; parents.len()];
    for number in 1..parents.len() {
        let (semi, mut found) = (semis[number], parents[number]);
        while found > semi {
            found = match jumps[found as usize] {
                jump if jump > semi => jump,
                _ => dominators[found as usize],
            };
        }
        dominators[number] = found;
        // A semidominator is not needed again, so its place takes the depth.
        let depth = |number: u32| semis[number as usize];
        let first = jumps[found as usize];
        let second = jumps[first as usize];
        jumps[number] = match depth(found) - depth(first) == depth(first) - depth(second) {
            true => second,
            false => found,
        };
        semis[number] = depth(found) + 1;
    }
    dominators
}
