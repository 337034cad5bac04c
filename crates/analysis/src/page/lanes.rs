//! Threads over time: for each, the share of each step in time that it ran or waited for each reason.

use super::part::Part;
use crate::waiting::{Times, Waiting};
use ptally_store::{Error, Metric, Recording, Utid, WaitReason};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use std::collections::VecDeque;

const MOST_BUSY_LANES: usize = 40;
const MOST_IDLE_LANES: usize = 8;
const MOST_STEPS: usize = 200;
/// The reasons, and then running.
const STATES: usize = WaitReason::ALL.len() + 1;

type Amounts = [f64; STATES];

/// `threads` gives the page's number for each.
pub fn part(
    recording: &Recording,
    waiting: &Waiting,
    threads: &FxHashMap<Utid, u32>,
) -> Result<Part, Error> {
    let mut lanes = waiting.rows(MOST_BUSY_LANES);
    let busy = lanes.len();
    let (pools, rest) = waiting
        .idle
        .split_at(waiting.idle.len().min(MOST_IDLE_LANES));
    lanes.extend_from_slice(pools);
    lanes.extend((!rest.is_empty()).then(|| Times::together("elsewhere".to_owned(), rest)));
    let lane_of: FxHashMap<_, _> = (lanes.iter().enumerate())
        .flat_map(|(lane, times)| times.threads.iter().map(move |&utid| (utid, lane)))
        .collect();

    let (start, snapshots, sites) = (
        recording.start()?,
        recording.snapshots()?,
        recording.sites()?,
    );
    let groups = snapshots.chunks(snapshots.len().div_ceil(MOST_STEPS).max(1));
    let steps: Vec<_> = groups.filter_map(|group| group.last().copied()).collect();
    let mut amounts = vec![vec![Amounts::default(); steps.len()]; lanes.len()];
    for metric in [Metric::Wait, Metric::Running] {
        recording.each_change(metric, 0..=u64::MAX, None, |change| {
            let lane = (sites.get(change.site)).and_then(|site| lane_of.get(&site.utid));
            let step = steps.partition_point(|&end| end < change.ts);
            let state = waiting
                .reasons
                .get(&change.site)
                .map_or(STATES - 1, |&it| it as usize);
            if let Some(amounts) = lane.and_then(|&lane| amounts[lane].get_mut(step)) {
                amounts[state] += change.value as f64;
            }
        })?;
    }
    let starts = [start].into_iter().chain(steps.iter().copied());
    let lengths: Vec<_> = (starts.zip(&steps))
        .map(|(from, to)| to.saturating_sub(from) as f64)
        .collect();
    let describe = |(index, (times, amounts)): (usize, (&Times, Vec<Amounts>))| {
        let room: Vec<_> = lengths
            .iter()
            .map(|length| length * times.count as f64)
            .collect();
        json!({
            "label": times.label,
            "count": times.count,
            "isIdle": index >= busy,
            "threads": times.threads.iter().filter_map(|utid| threads.get(utid)).collect::<Vec<_>>(),
            "totals": times.waits.into_iter().chain([times.running]).collect::<Vec<_>>(),
            "percents": percents(&amounts, &room),
        })
    };
    let document = json!({
        "states": WaitReason::ALL.map(WaitReason::name).into_iter().chain(["running"]).collect::<Vec<_>>(),
        "steps": steps.iter().map(|ts| ts.saturating_sub(start) as f64 / 1e6).collect::<Vec<_>>(),
        "lanes": lanes.iter().zip(amounts).enumerate().map(describe).collect::<Value>(),
    });
    Ok(Part::new("lanes", document, &[]))
}

/// Time is recorded after it has passed, and sometimes long after. So what a step has no `room`
/// for moves to those before it.
fn percents(amounts: &[Amounts], room: &[f64]) -> Vec<[u8; STATES]> {
    let (mut later, mut percents) = (VecDeque::<Amounts>::new(), Vec::new());
    for (own, &room) in amounts.iter().zip(room).rev() {
        later.push_back(*own);
        let (mut left, mut placed) = (room, Amounts::default());
        while left > 0.0
            && let Some(next) = later.front_mut()
        {
            let all: f64 = next.iter().sum();
            let share = if all > left { left / all } else { 1.0 };
            for (placed, nanos) in placed.iter_mut().zip(next) {
                *placed += *nanos * share;
                *nanos -= *nanos * share;
            }
            left -= all;
            if left >= 0.0 {
                later.pop_front();
            }
        }
        percents.push(placed.map(|nanos| (nanos * 100.0 / room).round() as u8));
    }
    percents.reverse();
    percents
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_that_is_recorded_late_fills_the_steps_that_it_took() {
        let mut amounts = [Amounts::default(); 4];
        (amounts[0][1], amounts[3][0]) = (5.0, 35.0);
        let firsts = percents(&amounts, &[10.0; 4])
            .into_iter()
            .map(|step| [step[0], step[1]]);
        assert_eq!(
            firsts.collect::<Vec<_>>(),
            [[50, 50], [100, 0], [100, 0], [100, 0]]
        );
    }
}
