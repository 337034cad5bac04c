//! The way from one process's RSS to the charge of its cgroup, which is what a limit applies to.

use crate::{Explanation, Finding, FindingKind};
use ptally_process::Term;
use ptally_process::cgroup::{Charge, Limit};

/// From RSS to a cgroup's charge. The terms sum exactly.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bridge {
    /// The cgroup's folder.
    pub path: String,
    /// What it is charged.
    pub charge: u64,
    /// Its own hard limit, if it has one.
    pub limit: Option<u64>,
    /// An ancestor's limit that leaves less room than its own.
    pub ancestor: Option<Limit>,
    /// What leads from RSS to `charge`.
    pub terms: Vec<Term>,
}

/// Adds the bridge to `charge`, and a finding if a limit is near.
pub fn relate(explanation: &mut Explanation, charge: &Charge) {
    explanation.findings.extend(near_limit(charge));
    explanation.cgroup = Some(Bridge {
        path: charge.path.clone(),
        charge: charge.total,
        limit: charge.limit,
        ancestor: charge.ancestor.clone(),
        terms: terms(explanation, charge),
    });
}

fn terms(explanation: &Explanation, charge: &Charge) -> Vec<Term> {
    let others = match charge.anonymous >= explanation.anonymous {
        true => "anonymous memory of its other processes",
        false => "anonymous memory in RSS that is not charged here",
    };
    let cache = charge.cache.saturating_sub(charge.shared_memory);
    let file_lists = charge.inactive_file.saturating_add(charge.active_file);
    // `MADV_FREE` moves pages to the inactive file list, but they still count as anonymous.
    let lazy_free = file_lists.saturating_sub(cache).max(explanation.lazy_free);
    let inactive = charge.inactive_file.saturating_sub(lazy_free).min(cache);
    let unmapped = (file_lists.saturating_add(charge.other_lists))
        .saturating_sub(charge.anonymous.saturating_add(charge.cache));
    let mut terms = vec![
        Term::between(
            "file and shared pages in RSS, which are charged as cache to their first user",
            explanation.rss,
            explanation.anonymous,
        ),
        Term::between(others, explanation.anonymous, charge.anonymous),
        Term::plus(
            "anonymous pages that nothing maps: swap cache, or parts of huge pages",
            if unmapped > charge.batches {
                unmapped
            } else {
                0
            },
        ),
        Term::plus("hugetlb pages", charge.hugetlb),
        Term::plus("tmpfs and shared memory", charge.shared_memory),
        Term::plus("page cache in recent use", cache - inactive),
        Term::plus("inactive page cache, reclaimed first", inactive),
        Term::plus("kernel memory: page tables, stacks, slabs", charge.kernel),
        Term::plus("socket buffers", charge.sockets),
    ];
    let reached = terms.iter().fold(explanation.rss, |sum, term| {
        sum.wrapping_add_signed(term.bytes)
    });
    let rest = match reached.abs_diff(charge.total) <= charge.batches {
        true => "not itemised: the kernel charges in batches",
        false => "unexplained",
    };
    terms.push(Term::between(rest, reached, charge.total));
    terms.retain(|term| term.bytes != 0);
    terms
}

/// Its bytes are the room that is left, since those in use belong to the other findings.
fn near_limit(charge: &Charge) -> Option<Finding> {
    const NEAR_PERCENT: u64 = 90;
    let own = charge.limit.map(|bytes| Limit {
        bytes,
        usage: charge.total,
        inactive_file: charge.inactive_file,
        path: charge.path.clone(),
        is_out_of_view: false,
    });
    let is_near = |limit: &&Limit| limit.working_set() >= limit.bytes / 100 * NEAR_PERCENT;
    let limit = charge.ancestor.iter().chain(&own).find(is_near)?;
    let percent = limit.working_set() as f64 * 100.0 / limit.bytes.max(1) as f64;
    let whose = match limit.path == charge.path {
        true => "the cgroup's working set".to_owned(),
        false => format!("the working set of the enclosing cgroup {}", limit.path),
    };
    let shared = match limit.is_out_of_view {
        true => ", which is set further up and may be shared",
        false => "",
    };
    Some(Finding {
        kind: FindingKind::NearLimit,
        bytes: limit.bytes.saturating_sub(limit.working_set()),
        text: format!("of room is left: {whose} is {percent:.0}% of its limit{shared}"),
        remedy: "raise the limit or shrink what is charged, before the kernel kills a process"
            .to_owned(),
        ..Finding::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The bridge from 200 MiB of anonymous RSS, in MiB by the first word of each term.
    fn bridge(lazy_free: u64, charge: Charge) -> String {
        let explanation = Explanation {
            rss: 200 * MIB,
            anonymous: 200 * MIB,
            lazy_free,
            ..Explanation::default()
        };
        let charge = Charge {
            anonymous: 200 * MIB,
            batches: MIB,
            ..charge
        };
        let terms = terms(&explanation, &charge).into_iter().map(|term| {
            let word = term.name.split(' ').next().unwrap();
            format!("{word} {}", term.bytes / MIB.cast_signed())
        });
        terms.collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn pages_given_up_lazily_count_once_whichever_process_has_them() {
        let charge = Charge {
            total: 230 * MIB,
            cache: 30 * MIB,
            active_file: 20 * MIB,
            inactive_file: (190 + 10) * MIB,
            other_lists: 10 * MIB,
            ..Charge::default()
        };
        for own in [190 * MIB, 0] {
            assert_eq!(bridge(own, charge.clone()), "page 20, inactive 10");
        }
    }

    #[test]
    fn only_what_batches_can_hold_is_put_down_to_them() {
        let charged = |mib: u64| Charge {
            total: mib * MIB,
            ..Charge::default()
        };
        assert_eq!(bridge(0, charged(201)), "not 1");
        assert_eq!(bridge(0, charged(202)), "unexplained 2");
        assert_eq!(bridge(0, charged(100)), "unexplained -100");
        let itemised = Charge {
            hugetlb: 2048 * MIB,
            other_lists: 250 * MIB,
            ..charged(2298)
        };
        assert_eq!(bridge(0, itemised), "anonymous 50, hugetlb 2048");
    }
}
