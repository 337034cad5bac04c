//! The tests for a Mac, with Xcode's tools and as root. **They have not run on one.** Those of CPU
//! time need nothing of macOS, and run on Linux too.

#[cfg(target_os = "macos")]
mod map;

use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

const PTALLY: &str = env!("CARGO_BIN_EXE_ptally");

fn stdout_of(folder: &Path, command: &[&str]) -> String {
    let mut program = Command::new(command[0]);
    let output = program.args(&command[1..]).current_dir(folder).output();
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A folder with the program `target` in it.
fn built(flags: &[&str]) -> TempDir {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/targets/three_to_one.c");
    let folder = TempDir::new().unwrap();
    let compiler = ["cc", "-O1", "-g", "-o", "target", source];
    stdout_of(folder.path(), &[&compiler, flags].concat());
    folder
}

fn assert_three_to_one(mode: &str) {
    let folder = built(&[]);
    let ptally = |line: &str| {
        let command: Vec<_> = [PTALLY].into_iter().chain(line.split(' ')).collect();
        stdout_of(folder.path(), &command)
    };
    ptally(&format!(
        "record -q -e cpu --hz 1000 -o r.ptally -- ./target {mode}"
    ));
    let folded = ptally("export r.ptally --format folded --metric cpu");
    let seconds = |frames: &str| {
        let lines = folded.lines().filter(|line| line.contains(frames));
        let values = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.sum::<f64>() / 1000.0
    };
    for (frames, truth) in [("main;three_parts", 1.5), ("main;one_part", 0.5)] {
        assert!((seconds(frames) / truth - 1.0).abs() < 0.1, "{folded}");
    }
}

mod cpu {
    #[test]
    fn alone_time_is_split_three_to_one() {
        super::assert_three_to_one("spin");
    }

    #[test]
    fn alone_sampling_goes_on_after_an_exec() {
        super::assert_three_to_one("exec");
    }
}
