//! `map` against the kernel's own list.

use crate::support::stdout_of;
use crate::{MIB, Target, error_of, json, list, number, ptally};
use serde_json::Value;

fn total(map: &Value, key: &str) -> u64 {
    list(&map["regions"])
        .iter()
        .map(|region| number(&region[key]))
        .sum()
}

fn region_at(target: &Target, address: u64) -> Value {
    json(
        "map",
        &[&target.pid(), "--address", &format!("{address:#x}")],
    )["regions"][0]
        .take()
}

#[test]
fn no_fold_gives_the_kernels_rows_and_folding_loses_nothing() {
    let target = Target::start("odd_mappings.c", &[], &["table", "2000"]).settled();
    let kernel = std::fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap();
    let kernel: Vec<_> = kernel
        .lines()
        .map(|line| line.splitn(4, ' ').take(3).collect::<Vec<_>>().join(" "))
        .collect();
    let unfolded = json("map", &[&target.pid(), "--no-fold"]);
    let row = |region: &Value| {
        let [start, end, offset] = ["start", "end", "offset"].map(|key| number(&region[key]));
        format!(
            "{start:08x}-{end:08x} {} {offset:08x}",
            region["perms"].as_str().unwrap()
        )
    };
    assert_eq!(
        list(&unfolded["regions"])
            .iter()
            .map(row)
            .collect::<Vec<_>>(),
        kernel
    );

    let folded = json("map", &[&target.pid()]);
    for key in [
        "reserved",
        "committed",
        "resident",
        "dirty",
        "swapped",
        "huge",
    ] {
        assert_eq!(total(&folded, key), total(&unfolded, key), "{key}");
    }
    assert_eq!(
        total(&folded, "resident"),
        target.kernel("smaps_rollup", "Rss")
    );

    let pieces = region_at(&target, target.truth("pieces") + 5 * MIB);
    let sizes = ["start", "reserved", "resident", "pieces"].map(|key| number(&pieces[key]));
    assert_eq!(sizes, [target.truth("pieces"), 8 * MIB, 4 * MIB, 8]);
    assert_eq!([&pieces["perms"], &pieces["max_perms"]], ["rw-p", "rwx"]);
}

#[test]
fn a_merged_mapping_is_split_between_its_owners() {
    let target = Target::start("known_heap.c", &[], &["1", "1000"]).settled();
    let (start, size) = (target.truth("raw_address"), target.truth("raw"));
    let raw = region_at(&target, start);
    assert_eq!(
        ["start", "end", "resident"].map(|key| number(&raw[key])),
        [start, start + size, size]
    );
    assert_eq!(raw["label"], "anonymous");
    assert_eq!(
        region_at(&target, start + size)["label"],
        "malloc large block"
    );

    // A thread arena is one reservation, of which the start is committed.
    let map = json("map", &[&target.pid()]);
    let arena = list(&map["totals"])
        .iter()
        .find(|total| total["label"] == "malloc arena 1")
        .unwrap();
    assert_eq!(number(&arena["reserved"]), 64 * MIB);
    assert!(number(&arena["committed"]) < 2 * MIB);
    let text = stdout_of(&mut ptally(&["map", &target.pid()]));
    assert!(
        text.lines()
            .any(|line| line.contains(" group ") && line.ends_with("malloc arena 1"))
    );
}

#[test]
fn an_unmapped_address_is_an_error() {
    let target = Target::start("known_heap.c", &[], &["0", "10"]);
    assert!(
        error_of(&mut ptally(&["map", &target.pid(), "--address", "10"]))
            .contains("nothing is mapped at 0x10")
    );
}
