//! Recordings of earlier formats. Each fixture recorded `blocks brief_peak` and then
//! `blocks mappings`, with every event. None may be made anew: a later format gets one of its own.

#[path = "../support/repack.rs"]
mod repack;

use crate::*;

fn with_fixture(format: u32) -> Scratch {
    let scratch = Scratch::new();
    let fixture = format!("crates/ptally/tests/fixtures/format-{format}.ptally");
    std::fs::copy(support::in_project(&fixture), scratch.path(RECORDING)).unwrap();
    scratch
}

fn opens_whole(format: u32) {
    let scratch = with_fixture(format);
    check(&scratch, "peak", &[("main;brief_peak;spike", 30 << 20)]);
    check(
        &scratch,
        "live",
        &[("brief_peak;leak", 3 << 20), ("mappings;leak", 16 << 20)],
    );
    check(&scratch, "mapped", &[("stretch", 3 << 20)]);
    check(&scratch, "syscalls", &[("stretch;mremap;mremap", 1)]);
    assert!(report(&scratch).contains("Ledger at the end"));
    for reader in ["explain", "map"] {
        assert!(stdout_of(&mut scratch.ptally(&[reader, RECORDING])).contains("libc.so.6"));
    }
}

#[test]
fn a_recording_of_format_1_opens_whole() {
    opens_whole(1);
}

#[test]
fn a_recording_of_format_2_opens_whole() {
    opens_whole(2);
}

#[test]
fn the_same_rows_read_the_same_in_every_format_and_client() {
    const QUERIES: &str = "
        select ts, upid, heap_name, callsite_id, count, size, utid, owner
            from heap_profile_allocation order by 1, 2, 4, 5, 6, 7;
        select count(*) = count(distinct id) from heap_profile_allocation;
        select * from stack_profile_callsite order by id;
        select * from heap_peak; select * from heap_timeline;
        select * from heap_by_stack order by 1, 2; select * from heap_by_function order by 1;
        select * from metric_by_stack order by 1, 2, 3; select * from stack order by 1;";
    for format in [1, 2] {
        let (old, new) = (with_fixture(format), Scratch::new());
        repack::repack(&old.path(RECORDING), &new.path(RECORDING));
        let [old, new] = [old, new].map(|scratch| {
            let ptally = |arguments: &[&str]| stdout_of(&mut scratch.ptally(arguments));
            [
                report(&scratch),
                ptally(&["report", RECORDING, "--process", "blocks"]),
                ptally(&["explain", RECORDING, "--json"]),
                ptally(&["map", RECORDING]),
                ptally(&["sql", RECORDING, QUERIES]),
                ptally(&["sql", RECORDING, "--process", "blocks", QUERIES]),
                stdout_of(&mut scratch.command("sqlite3", &[RECORDING, QUERIES])),
            ]
        });
        for (old, new) in old.iter().zip(&new) {
            assert_eq!(old, new, "format {format}");
        }
    }
}
