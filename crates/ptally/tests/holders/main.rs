//! `ptally holders` on programs whose holders are known, and beside other leak checkers.
#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

#[path = "../support/servers.rs"]
mod servers;

mod cores;
mod damaged;
mod leaks;
mod native;
mod runtimes;
mod saved;

use ptally_base::Mirror;
use ptally_ledger::holders::Holders;
use serde_json::Value;
use std::process::Command;
use support::{PTALLY, Running, assert_near, eventually, is_asleep, stdout_of};

/// Each program has this in its strings or its keys, and no output may.
const SECRET: &str = "swordfish";

fn ptally(args: &[&str]) -> String {
    stdout_of(Command::new(PTALLY).args(args))
}

fn holders_of(args: &[&str]) -> Holders {
    let json = ptally(&[&["holders", "--json"], args].concat());
    assert!(!json.contains(SECRET), "{json}");
    let holders: ptally_formats::json::Holders = serde_json::from_str(&json).unwrap();
    let holders: Holders = holders.into_model();
    for pair in holders.entries.windows(2) {
        assert!(
            !ptally_ledger::path::is_under(&pair[1].path, &pair[0].path),
            "{pair:?}"
        );
    }
    holders
}

/// How many objects the row `path` has.
#[track_caller]
fn objects(holders: &Holders, path: &str) -> u64 {
    let found = holders.entries.iter().find(|entry| entry.row() == path);
    found
        .unwrap_or_else(|| panic!("no {path} in {holders:#?}"))
        .objects
}

/// A waiting program, and the bytes that it says each of its paths holds.
struct Known {
    running: Running,
    truth: Value,
}

impl Known {
    fn start(command: &mut Command) -> Self {
        let mut running = Running::start(command);
        let truth = serde_json::from_str(&running.line()).unwrap();
        eventually("the program sleeps", || is_asleep(&running.pid()));
        Self { running, truth }
    }

    fn paths(&self) -> impl Iterator<Item = (&str, u64)> {
        let all = self.truth.as_object().unwrap().iter();
        all.filter_map(|(path, bytes)| Some((path.as_str(), bytes.as_u64()?)))
    }

    /// Its holders, which must agree with it within 2%.
    #[track_caller]
    fn check(&self, flags: &[&str]) -> Holders {
        let pid = self.running.pid();
        let holders = holders_of(&[&[&*pid], flags].concat());
        for (path, bytes) in self.paths() {
            if holders.retained_under(path).abs_diff(bytes) > bytes / 50 {
                eprintln!("{}", ptally(&[&["holders", &*pid], flags].concat()));
            }
            assert_near(path, holders.retained_under(path), bytes, 2.0);
        }
        holders
    }

    /// The live bytes by its ledger.
    fn live_in_ledger(&self) -> u64 {
        let json = ptally(&["explain", "--json", &self.running.pid()]);
        let ledger = ptally_formats::json::read_ledger(&json).unwrap();
        let arenas = ledger
            .censuses
            .iter()
            .filter(|census| census.title.contains("CPython") || census.title.contains("Go "));
        let managed = arenas.flat_map(|census| &census.rows).map(|row| row.bytes);
        ledger
            .heaps
            .iter()
            .map(|heap| heap.live)
            .chain(managed)
            .sum()
    }
}
