//! The way from one process's RSS to the charge of its cgroup, which is what a limit applies to.

use crate::{Explanation, Finding, Term};
use serde::{Deserialize, Serialize};

/// What a cgroup is charged, in the terms that both versions share. Sizes are bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Charge {
    /// The cgroup's folder.
    pub path: String,
    /// `memory.current`, or `memory.usage_in_bytes`.
    pub total: u64,
    /// The hard limit, if there is one.
    pub limit: Option<u64>,
    /// Anonymous pages.
    pub anonymous: u64,
    /// The page cache, shared memory included.
    pub cache: u64,
    /// The part of `cache` that is tmpfs or shared memory.
    pub shared_memory: u64,
    /// The part of `cache` that the kernel would take back first.
    pub inactive_cache: u64,
    /// Page tables, kernel stacks and slabs.
    pub kernel: u64,
    /// Socket buffers.
    pub sockets: u64,
}

/// From RSS to a cgroup's charge. The terms sum exactly.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bridge {
    /// The cgroup's folder.
    pub path: String,
    /// What it is charged.
    pub charge: u64,
    /// Its hard limit, if it has one.
    pub limit: Option<u64>,
    /// What leads from RSS to `charge`.
    pub terms: Vec<Term>,
}

/// Adds the bridge to `charge`, and a finding if its limit is near.
pub fn relate(explanation: &mut Explanation, charge: &Charge) {
    const NEAR_LIMIT_PERCENT: u64 = 90;
    let others = match charge.anonymous >= explanation.anonymous {
        true => "anonymous memory of its other processes",
        false => "anonymous memory charged before the process came here",
    };
    let active = charge
        .cache
        .saturating_sub(charge.shared_memory)
        .saturating_sub(charge.inactive_cache);
    let mut terms = vec![
        Term::between(
            "file and shared pages in RSS, which are charged as cache to their first user",
            explanation.rss,
            explanation.anonymous,
        ),
        Term::between(others, explanation.anonymous, charge.anonymous),
        Term::plus("tmpfs and shared memory", charge.shared_memory),
        Term::plus("page cache in recent use", active),
        Term::plus(
            "inactive page cache, reclaimed first",
            charge.inactive_cache,
        ),
        Term::plus("kernel memory: page tables, stacks, slabs", charge.kernel),
        Term::plus("socket buffers", charge.sockets),
    ];
    let reached = terms.iter().fold(explanation.rss, |sum, term| {
        sum.wrapping_add_signed(term.bytes)
    });
    terms.push(Term::between(
        "not itemised: the kernel charges in batches",
        reached,
        charge.total,
    ));
    terms.retain(|term| term.bytes != 0);

    let working_set = charge.total.saturating_sub(charge.inactive_cache);
    if let Some(limit) = charge
        .limit
        .filter(|limit| working_set >= limit / 100 * NEAR_LIMIT_PERCENT)
    {
        let percent = working_set as f64 * 100.0 / limit.max(1) as f64;
        let finding = Finding {
            bytes: working_set,
            text: format!("is the cgroup's working set, {percent:.0}% of its limit"),
            remedy: "raise the limit or shrink the rows above, before the kernel kills a process"
                .to_owned(),
        };
        explanation.findings.insert(0, finding);
    }
    let (path, limit) = (charge.path.clone(), charge.limit);
    explanation.cgroup = Some(Bridge {
        path,
        charge: charge.total,
        limit,
        terms,
    });
}
