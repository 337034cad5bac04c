//! The default mode's estimates, and its cost in memory.

use crate::support::Running;
use crate::*;

#[test]
fn estimates_are_unbiased_and_their_stated_error_holds() {
    const RUNS: usize = 200;
    let scratch = with_program("blocks");
    let many = format!("for run in $(seq {RUNS}); do ./blocks mixture; done");
    silently(&mut recorder(&scratch, "-q -e heap", &["sh", "-c", &many]));
    for (function, truth) in [("small_blocks", 4e6), ("leak", 6e6)] {
        let scores = sql(
            &scratch,
            &format!(
                "select sum(allocated), sum(allocated_variance) from heap_change join site on site.id = site_id
                 join stack using (callsite_id) where function = '{function}' group by upid"
            ),
        );
        let runs: Vec<_> = scores
            .lines()
            .map(|line| line.split_once(',').unwrap())
            .map(|pair| <[_; 2]>::from(pair).map(|text| text.parse::<f64>().unwrap()))
            .collect();
        assert_eq!(runs.len(), RUNS);
        let mean = |of: &dyn Fn(&[f64; 2]) -> f64| runs.iter().map(of).sum::<f64>() / RUNS as f64;
        let (bias, spread, stated) = (
            mean(&|run| run[0] - truth),
            mean(&|run| (run[0] - truth).powi(2)),
            mean(&|run| run[1]),
        );
        // Both bounds are five standard errors wide, so chance breaks them once in a million.
        assert!(
            bias.abs() < 5.0 * (stated / RUNS as f64).sqrt(),
            "{function} is off by {bias}"
        );
        assert!(
            (0.55..1.6).contains(&(spread / stated)),
            "{function} spreads {spread}, not {stated}"
        );
    }
    assert!(report(&scratch).contains(" ± "));
}

#[test]
fn a_freed_sample_is_not_live() {
    let scratch = with_program("blocks");
    silently(&mut recorder(
        &scratch,
        "-q -e heap --interval 64",
        &["./blocks", "mixture"],
    ));
    check(
        &scratch,
        "live",
        &[("small_blocks", 0), ("middling_blocks;leak", 6_000_000)],
    );
}

#[test]
fn the_agent_adds_at_most_two_mebibytes_and_64_kibibytes_a_thread() {
    let scratch = with_program("processes");
    let resident = |command: &mut Command| {
        let mut program = Running::start(command);
        let pid = program.line();
        let sizes = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
        proceed(&mut program);
        program.child.wait().unwrap();
        sizes
            .split_once("Rss:")
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let bare = resident(&mut scratch.command("./processes", &["sixteen_threads"]));
    let recorded = resident(&mut recorder(
        &scratch,
        "-q",
        &["./processes", "sixteen_threads"],
    ));
    assert!(
        recorded <= bare + 2048 + 17 * 64,
        "{recorded} kB against {bare} kB"
    );
}
