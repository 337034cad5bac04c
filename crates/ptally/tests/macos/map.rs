//! `map` against construction and `vmmap`.

use crate::{PTALLY, built, stdout_of};
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

const MIB: u64 = 1 << 20;

/// The sum of `key` over the regions of `map` that are `wanted`.
fn sum(map: &Value, key: &str, wanted: impl Fn(&Value) -> bool) -> u64 {
    let regions = map["regions"].as_array().unwrap().iter();
    let values = regions.filter(|it| wanted(it)).map(|it| it[key].as_u64());
    values.sum::<Option<u64>>().unwrap()
}

fn assert_map_agrees(flags: &[&str]) {
    let folder = built(flags);
    let folder = folder.path();
    let mut target = (Command::new(folder.join("target")).arg("hold"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(target.stdout.take().unwrap()).lines();
    let start: u64 = lines.next().unwrap().unwrap().parse().unwrap();
    let pid = target.id().to_string();
    let map_of = |source: &str| -> Value {
        let text = stdout_of(folder, &[PTALLY, "map", "--json", "--no-fold", source]);
        serde_json::from_str(&text).unwrap()
    };
    let ours = map_of(&pid);
    let saved = stdout_of(folder, &["vmmap", "-interleaved", "-noCoalesce", &pid]);
    std::fs::write(folder.join("vmmap.txt"), saved).unwrap();
    let theirs = map_of("vmmap.txt");
    assert!(target.wait().unwrap().success());

    let is_held = |it: &Value| (start..start + 64 * MIB).contains(&it["start"].as_u64().unwrap());
    for map in [&ours, &theirs] {
        let in_memory = sum(map, "resident", is_held) + sum(map, "swapped", is_held);
        assert_eq!(in_memory, 24 * MIB, "{map}");
    }
    for kind in ["MALLOC_", "stack"] {
        let is_kind = |it: &Value| it["label"].as_str().unwrap().starts_with(kind);
        let [a, b] = [&ours, &theirs].map(|map| sum(map, "resident", is_kind));
        assert!(b > 0 && a.abs_diff(b) <= b / 10, "{kind}: {a}, vmmap {b}");
    }
    assert!(ours["notes"].to_string().contains("all processes share"));
}

#[test]
fn a_native_process_has_vmmaps_figures() {
    assert_map_agrees(&[]);
}

/// On Apple silicon this needs Rosetta, whose pages are smaller than ours.
#[test]
fn an_x86_process_has_vmmaps_figures() {
    assert_map_agrees(&["-arch", "x86_64"]);
}
