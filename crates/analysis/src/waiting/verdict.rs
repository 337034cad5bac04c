//! The wait that matters most, in one sentence.

use super::{DEPTH, Times, idle, sum, time};
use crate::stacks::{Ranking, Stack};
use ptally_base::units::count;
use ptally_ledger::SiteId;
use ptally_store::WaitReason::{self, *};

/// The answer about a recording's waits. It holds the target's text as it is.
pub struct Verdict {
    /// Who waited, for how long, for what and where.
    pub text: String,
    /// What may shorten that wait.
    pub remedy: Option<&'static str>,
    /// Whether the busy threads ran for longer than that.
    pub is_mostly_running: bool,
}

/// How much a wait of `nanos` at `stack` is likely to matter. A server waits far longer for its
/// next request than for any lock, and a parent's wait says only what its child's does.
pub(super) fn weight(stack: &Stack, nanos: u64) -> u64 {
    match stack.reason() {
        Lock | Disk | Throttled => nanos,
        _ if idle::is_for_work(stack) => nanos / 32,
        Child | Unknown => nanos / 16,
        Sleep => nanos / 4,
        _ => nanos / 2,
    }
}

fn phrase(reason: WaitReason) -> &'static str {
    match reason {
        Lock => " for a lock",
        Condition => " on a condition or a queue",
        Socket => " on a socket",
        Pipe => " on a pipe",
        Disk => " for the disk",
        Sleep => " in a sleep",
        Child => " for a child to end",
        Cpu => " for a CPU",
        Throttled => ", throttled by the cgroup's CPU quota",
        Other => "",
        Unknown => " unseen",
    }
}

fn remedy(reason: WaitReason) -> Option<&'static str> {
    Some(match reason {
        Lock => {
            "hold that lock for less time; what its holder ran or waited for meanwhile is the cause"
        }
        Disk => "read and sync less often, or let the page cache keep the data",
        Cpu => "run fewer threads at once, or give them more CPUs",
        Throttled => {
            "raise the quota (cpu.max, or the container's CPU limit), or run fewer threads at once"
        }
        _ => return None,
    })
}

impl Verdict {
    /// `ranking` has the waits of the `busy` threads, and `thread_of` gives that of a site.
    pub(super) fn of<'a>(
        ranking: &Ranking,
        busy: &[Times],
        idle: &[Times],
        thread_of: impl Fn(SiteId) -> Option<&'a Times>,
    ) -> Self {
        // Where a thread was when it lost its CPU says nothing of why.
        let (queued, mut rows): (Vec<_>, Vec<_>) = (ranking.stacks(DEPTH).into_iter())
            .partition(|row| matches!(row.stack.reason(), Cpu | Throttled));
        for row in queued {
            match rows
                .iter_mut()
                .find(|it| it.stack.reason() == row.stack.reason())
            {
                Some(same) => {
                    same.amount += row.amount;
                    same.sites.extend(row.sites);
                }
                None => rows.push(row),
            }
        }
        let lead =
            (rows.iter()).max_by_key(|row| weight(&row.stack, row.amount.value.unsigned_abs()));
        let running = sum(busy.iter().map(|times| times.running));
        let Some(lead) = lead.filter(|row| row.amount.value >= 1_000_000) else {
            let text = match (busy, idle) {
                ([], [_, ..]) => "All threads were idle.".to_owned(),
                _ => format!("The program ran for {}, and hardly waited.", time(running)),
            };
            return Self {
                text,
                remedy: None,
                is_mostly_running: running > 0,
            };
        };
        let (reason, nanos) = (lead.stack.reason(), lead.amount.value.unsigned_abs());
        let sites = lead
            .sites
            .iter()
            .filter(|site| site.1 >= nanos / 20 / lead.sites.len() as u64);
        let mut threads: Vec<_> = sites.filter_map(|&(site, _)| thread_of(site)).collect();
        threads.sort_by_key(|times| times.threads[0]);
        threads.dedup_by_key(|times| times.threads[0]);
        let who = match threads[..] {
            [only] => format!("{} waited {}", only.label, time(nanos)),
            _ => {
                let threads = count(sum(threads.iter().map(|times| times.count)));
                format!("{threads} threads together waited {}", time(nanos))
            }
        };
        let place = match reason {
            Cpu | Throttled | Unknown => String::new(),
            _ => format!(", in {}", lead.stack.without_reason()),
        };
        let is_mostly_running = running > nanos;
        let ran = match is_mostly_running {
            true => format!("The busy threads ran for {}; ", time(running)),
            false => String::new(),
        };
        let stop = if place.ends_with('…') { "" } else { "." };
        Self {
            text: format!("{ran}{who}{}{place}{stop}", phrase(reason)),
            remedy: remedy(reason).filter(|_| nanos > running / 10),
            is_mostly_running,
        }
    }
}
