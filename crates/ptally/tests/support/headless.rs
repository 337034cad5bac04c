//! A browser that shows `targets/browsers/page.html`, held still beside its own memory reports.

use crate::support::{Running, target_source};
use serde_json::Value;
use std::process::Command;

/// Ended on drop.
pub struct Browser {
    driver: Running,
    pub processes: Vec<Reported>,
}

/// A process, and what it said of itself just before it was stopped.
pub struct Reported {
    pub kind: String,
    pub pid: u32,
    figures: Value,
}

impl Browser {
    /// Starts `chromium` or `firefox`.
    pub fn start(name: &str) -> Self {
        let files = [&format!("browsers/{name}.py"), "browsers/page.html"].map(target_source);
        let mut driver = Running::start(Command::new("python3").arg("-B").args(files));
        let told: Vec<Value> = serde_json::from_str(&driver.line()).unwrap();
        let reported = |mut one: Value| Reported {
            kind: one["kind"].as_str().unwrap().to_owned(),
            pid: one["pid"].as_u64().unwrap().try_into().unwrap(),
            figures: one["figures"].take(),
        };
        // An idle helper may have ended since it reported.
        let is_alive = |process: &Reported| {
            let sizes = std::fs::read_to_string(format!("/proc/{}/statm", process.pid));
            sizes.is_ok_and(|sizes| !sizes.starts_with("0 "))
        };
        let processes = told.into_iter().map(reported).filter(is_alive).collect();
        Self { driver, processes }
    }

    /// Of the processes of this `kind`, the one that has allocated the most.
    pub fn largest(&self, kind: &str) -> &Reported {
        let of_kind = self.processes.iter().filter(|process| process.kind == kind);
        of_kind.max_by_key(|process| process.allocated()).unwrap()
    }
}

impl Drop for Browser {
    /// The driver ends the browser when its input ends, which it could not if it were killed.
    fn drop(&mut self) {
        drop(self.driver.child.stdin.take());
        let _ = self.driver.child.wait();
    }
}

impl Reported {
    /// The sum of the figures whose names have this start and this end.
    pub fn sum(&self, start: &str, end: &str) -> u64 {
        let figures = self.figures.as_object().unwrap().iter();
        figures
            .filter(|(name, _)| name.starts_with(start) && name.ends_with(end))
            .map(|(_, figure)| figure.as_u64().unwrap())
            .sum()
    }

    /// Its allocator's counter: Firefox's `heap-allocated`, or that of all Chromium's partitions.
    pub fn allocated(&self) -> u64 {
        let partitions = ["malloc/partitions/", "partition_alloc/partitions/"];
        let of_chromium = partitions.map(|start| self.sum(start, ":allocated_size"));
        self.sum("heap-allocated", "") + of_chromium.iter().sum::<u64>()
    }
}
