//! `-c`: how often each call was made, how often it failed and how long it took.

use super::json;
use super::stack_text::StackText;
use ptally_recorder::syscalls::{Call, CallStacks, Outcome};
use ptally_store::CallsiteId;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::borrow::Cow;
use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::Duration;

/// How many stacks the text shows by count, and if that is not all, by time. JSON has them all.
const STACKS_SHOWN: [usize; 2] = [10, 5];
const RULE: &str = "------ ----------- ----------- --------- --------- ----------------";

#[derive(Clone, Default, Serialize)]
struct Row {
    name: Cow<'static, str>,
    calls: u64,
    errors: u64,
    time_ns: u64,
}

impl Row {
    fn add(&mut self, other: &Self) {
        self.calls += other.calls;
        self.errors += other.errors;
        self.time_ns += other.time_ns;
    }

    fn write(&self, out: &mut Vec<u8>, total: &Self) -> io::Result<()> {
        let percent = self.time_ns as f64 * 100.0 / total.time_ns.max(1) as f64;
        let (seconds, each) = (
            self.time_ns as f64 / 1e9,
            self.time_ns / 1000 / self.calls.max(1),
        );
        let errors = if self.errors > 0 {
            self.errors.to_string()
        } else {
            String::new()
        };
        writeln!(
            out,
            "{percent:6.2} {seconds:11.6} {each:11} {:9} {errors:>9} {}",
            self.calls, self.name
        )
    }
}

#[derive(Default)]
pub struct Summary(FxHashMap<(Cow<'static, str>, Option<CallsiteId>), Row>);

impl Summary {
    /// As in strace's table, a call counts when it returns, so `exit_group` never does.
    pub fn count(
        &mut self,
        call: &Call,
        stack: Option<CallsiteId>,
        outcome: Outcome,
        time: Duration,
    ) {
        let errors = match outcome {
            Outcome::Value(_) => 0,
            Outcome::Error(_) => 1,
            Outcome::NeverReturned | Outcome::Detached => return,
        };
        let row = self.0.entry((call.name(), stack)).or_insert_with(|| Row {
            name: call.name(),
            ..Row::default()
        });
        row.calls += 1;
        row.errors += errors;
        row.time_ns += time.as_nanos() as u64;
    }

    pub fn write(
        self,
        out: &mut Vec<u8>,
        json: bool,
        stacks: Option<(&CallStacks, &mut StackText)>,
    ) -> io::Result<()> {
        let by_name = self.by_name();
        if json {
            let summary = serde_json::json!({"version": json::VERSION, "type": "summary", "syscalls": by_name});
            writeln!(out, "{summary}")?;
        } else {
            write_table(out, &by_name)?;
        }
        let Some((taken, text)) = stacks else {
            return Ok(());
        };
        let mut rows: Vec<_> = self
            .0
            .into_iter()
            .filter_map(|((_, leaf), row)| Some((leaf?, row)))
            .collect();
        rows.sort_by_key(|(leaf, row)| (Reverse(row.calls), *leaf));
        if !json && rows.len() > STACKS_SHOWN[0] {
            let mut slowest = rows.clone();
            slowest.sort_by_key(|(_, row)| Reverse(row.time_ns));
            rows.splice(STACKS_SHOWN[0].., slowest.into_iter().take(STACKS_SHOWN[1]));
        }
        for (index, (leaf, row)) in rows.iter().enumerate() {
            if !json && index == STACKS_SHOWN[0] {
                writeln!(out, "\nThe stacks that took the most time:")?;
            }
            let stack = text.of(taken, *leaf);
            if json {
                let mut line = serde_json::to_value(row)?;
                (line["version"], line["type"]) = (json::VERSION.into(), "stack".into());
                write!(out, "{line}")?;
                json::append_stack(out, stack)?;
                writeln!(out)?;
            } else {
                let (calls, errors, seconds) = (row.calls, row.errors, row.time_ns as f64 / 1e9);
                write!(
                    out,
                    "\n{calls} x {}, {errors} failed, {seconds:.6} s\n{stack}",
                    row.name
                )?;
            }
        }
        Ok(())
    }

    /// One row for each call, the slowest first.
    fn by_name(&self) -> Vec<Row> {
        let mut rows = FxHashMap::<&str, Row>::default();
        for row in self.0.values() {
            rows.entry(&row.name)
                .and_modify(|sum| sum.add(row))
                .or_insert_with(|| row.clone());
        }
        let mut rows: Vec<_> = rows.into_values().collect();
        rows.sort_by_key(|row| Reverse(row.time_ns));
        rows
    }
}

fn write_table(out: &mut Vec<u8>, rows: &[Row]) -> io::Result<()> {
    let mut total = Row {
        name: "total".into(),
        ..Row::default()
    };
    rows.iter().for_each(|row| total.add(row));
    writeln!(
        out,
        "% time     seconds  usecs/call     calls    errors syscall\n{RULE}"
    )?;
    rows.iter().try_for_each(|row| row.write(out, &total))?;
    writeln!(out, "{RULE}")?;
    total.write(out, &total)
}
