//! Blocks are counted in their true order, whichever way they took to the recorder.

use crate::*;

/// Records `scenario` with the usual buffer and with the smallest, and checks each recording.
fn in_both_buffers(scenario: &str, check_recording: impl Fn(&Scratch)) {
    let scratch = with_program("order");
    let tiny = "shmem_size_bytes: 8192 sampling_interval_bytes: 1";
    std::fs::write(scratch.path("tiny"), tiny).unwrap();
    for flags in [EXACT, "-q -e heap --config tiny"] {
        output(&mut recorder(&scratch, flags, &["./order", scenario]));
        assert_eq!(sql(&scratch, "select text from note"), "");
        check_recording(&scratch);
    }
}

#[test]
fn threads_that_take_turns_never_seem_to_hold_their_blocks_at_once() {
    in_both_buffers("relay", |scratch| {
        check(scratch, "peak", &[("refill", 3000 * 1000)]);
        check(scratch, "live", &[("refill", 3000 * 1000)]);
        check(scratch, "allocated", &[("refill", 12 * 5 * 3000 * 1400)]);
    });
}

#[test]
fn threads_that_break_into_each_others_runs_lose_nothing() {
    in_both_buffers("race", |scratch| {
        check(scratch, "live", &[("run_race", 48)]);
        check(scratch, "allocated", &[("run_race", 3 * 400 * 1000 * 48)]);
    });
}

#[test]
fn busy_threads_that_hand_one_block_on_never_seem_to_have_two() {
    in_both_buffers("busy", |scratch| {
        let halves =
            "select sum(peak), sum(live) from heap_by_function where function like '%_half'";
        assert_eq!(sql(scratch, halves), "65536,65536");
        let own = "select allocations from heap_by_function where function = 'run_busily'";
        assert_eq!(number(scratch, own), 300_000);
    });
}

#[test]
fn threads_that_alternate_at_every_block_keep_their_order_without_the_shared_counter() {
    const EVENTS: u64 = 3 * 5000 * 2;
    let scratch = with_program("order");
    let head_at = std::mem::offset_of!(ptally_wire::Header, head).to_string();
    let places =
        silently(recorder(&scratch, EXACT, &["./order", "in_step"]).env("HEAD_AT", head_at));
    check(
        &scratch,
        "live",
        &[("first_half", 0), ("second_half", 1 << 16)],
    );
    let halves = "select sum(peak) from heap_by_function where function like '%_half'";
    assert_eq!(number(&scratch, halves), 1 << 16);
    let places: u64 = places.parse().unwrap();
    let clock = std::fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    if clock.is_ok_and(|name| name == b"tsc\n") {
        assert!(places < EVENTS / 4, "{places} events took a place");
    }
}

#[test]
fn threads_that_forbid_themselves_the_clock_run_on() {
    let scratch = with_program("order");
    record(&scratch, &["./order", "without_clock"]);
    let own = "select allocations from heap_by_function where function = 'run_without_clock'";
    assert_eq!(number(&scratch, own), 300_000);
}

#[test]
fn a_run_ends_with_a_raw_fork_and_is_read_to_its_end_after_a_kill() {
    in_both_buffers("raw_fork_and_kill", |scratch| {
        let by_process = "select sum(live) from heap_by_stack where function = 'leak' group by upid order by upid";
        assert_eq!(sql(scratch, by_process), "130000\n110000");
    });
}
