//! The rules for crates that docs/architecture.md states.

#[path = "support/sources.rs"]
mod sources;

use sources::sources;
use std::fs;
use std::path::{Path, PathBuf};

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// The crates in the page's table, from the top, each with its rule.
fn layers() -> Vec<(String, String)> {
    let page = fs::read_to_string(in_project("docs/architecture.md")).unwrap();
    let rows = page.lines().skip_while(|line| !line.starts_with("| `"));
    let layer = |row: &str| {
        let cells: Vec<_> = row.split(" | ").collect();
        let name = cells[0].trim_matches(['|', ' ', '`']);
        (name.to_owned(), cells[2].to_owned())
    };
    rows.take_while(|row| !row.is_empty()).map(layer).collect()
}

/// The crates of ours that `name` is built with. Its tests may use more.
fn dependencies(name: &str) -> Vec<String> {
    let manifest = fs::read_to_string(in_project(&format!("crates/{name}/Cargo.toml"))).unwrap();
    let tables = manifest.split("\n[");
    let needed = tables.filter(|table| !table.lines().next().unwrap().contains("dev-dependencies"));
    let ours = |line: &str| {
        Some(
            line.strip_prefix("ptally-")?
                .split(['.', ' '])
                .next()?
                .to_owned(),
        )
    };
    needed.flat_map(str::lines).filter_map(ours).collect()
}

#[test]
fn a_crate_uses_only_those_below_it() {
    let names: Vec<_> = layers().into_iter().map(|(name, _)| name).collect();
    assert_eq!(
        names.len(),
        fs::read_dir(in_project("crates")).unwrap().count()
    );
    for (index, name) in names.iter().enumerate() {
        for used in dependencies(name) {
            assert!(names[index + 1..].contains(&used), "{name} uses {used}");
        }
    }
    assert_eq!(dependencies("os"), ["base", "process", "wire"]);
    assert_eq!(dependencies("binary"), ["base", "http"]);
}

#[test]
fn a_crate_keeps_its_rule() {
    for (name, rule) in layers() {
        let files = sources(&in_project(&format!("crates/{name}/src")));
        let mut barred = Vec::new();
        if rule.contains("The only crate that prints") {
            let lines: usize = files.iter().map(|file| file.lines().count()).sum();
            assert!(lines <= 9000, "{name} has {lines} lines");
        } else {
            barred.extend(["println!", "print!", "io::stdout", "io::stderr"]);
        }
        if rule.contains("No I/O") {
            barred.extend(["std::fs", "std::net", "process::Command", "ptally_os"]);
        }
        for file in &files {
            let code = file.split("#[cfg(test)]").next().unwrap();
            let found = barred.iter().find(|word| code.contains(**word));
            assert_eq!(found, None, "in {name}: {code:.80}");
        }
    }
}
