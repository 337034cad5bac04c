//! Takes the ledger of real programs, and prints how much of each it explains. `scripts/survey`
//! runs it. The programs are those of the tests, which hold the bounds.

#[path = "../../tests/support/mod.rs"]
mod support;

#[path = "../../tests/support/headless.rs"]
mod headless;
#[path = "../../tests/support/allocators.rs"]
mod libraries;
#[path = "../../tests/support/scripts.rs"]
mod scripts;
#[path = "../../tests/support/servers.rs"]
mod servers;

mod allocators;
mod browsers;
mod runtimes;
mod services;

use ptally_base::units::{count, size};
use ptally_ledger::Explanation;
use std::process::{Command, ExitCode};
use support::{PTALLY, Running, stdout_of};

/// The words that select a program, and what runs each of its releases.
type Program = (&'static str, fn() -> Vec<Row>);

const SECTIONS: &[&[Program]] = &[
    services::PROGRAMS,
    runtimes::PROGRAMS,
    browsers::PROGRAMS,
    allocators::PROGRAMS,
];

const HEADING: &str = "\
| Program | RSS | Unexplained | Unsplit | In use, by ptally | Off its own count by | Its own count |
|---|--:|--:|--:|--:|--:|---|";

struct Row {
    of_ledger: String,
    of_counter: String,
}

impl Row {
    fn new(title: String, ledger: &Explanation) -> Self {
        let is_unsplit = |path: &str| path.contains("/unsplit") || path == "runtime/v8/other";
        let unsplit = (ledger.entries.iter()).filter(|entry| is_unsplit(&entry.path));
        let unsplit: u64 = unsplit.map(|entry| entry.resident).sum();
        let [unexplained, unsplit] =
            [ledger.unexplained(), unsplit].map(|bytes| percent(bytes as f64, ledger.rss));
        let rss = size(ledger.rss);
        Self {
            of_ledger: format!("{title} | {rss} | {unexplained:.1}% | {unsplit:.1}%"),
            of_counter: "| | none".to_owned(),
        }
    }

    /// Sets `our` bytes in use against the program's `own`, which it has from `counter`.
    fn against(self, counter: &str, our: u64, own: u64) -> Self {
        self.compared(counter, &size(our), our, own)
    }

    /// The same for a program that counts only its blocks.
    fn against_blocks(self, counter: &str, our: u64, own: u64) -> Self {
        self.compared(counter, &format!("{} blocks", count(our)), our, own)
    }

    fn compared(self, counter: &str, amount: &str, our: u64, own: u64) -> Self {
        let off = percent(our as f64 - own as f64, own);
        Self {
            of_counter: format!("{amount} | {off:+.2}% | {counter}"),
            ..self
        }
    }
}

fn percent(part: f64, whole: u64) -> f64 {
    100.0 * part / whole as f64
}

fn ledger_of(pid: &str) -> Explanation {
    let printed = stdout_of(Command::new(PTALLY).args(["explain", "--json", pid]));
    ptally_formats::json::read_ledger(&printed).unwrap()
}

/// The first number with a dot in it that `command` prints.
fn version_in(command: &mut Command) -> String {
    let printed = stdout_of(command);
    let mut numbers = printed.split(|c: char| !c.is_ascii_digit() && c != '.');
    let version = numbers.find(|number| number.trim_matches('.').contains('.'));
    version.unwrap().trim_matches('.').to_owned()
}

/// The ledger of a program that prints a line of JSON and waits, and that line.
fn run(command: &mut Command) -> (Explanation, serde_json::Value) {
    let mut running = Running::start(command);
    let figures = serde_json::from_str(&running.line()).unwrap();
    let pid = running.pid();
    (support::at_rest(&pid, || ledger_of(&pid)), figures)
}

fn number(value: &serde_json::Value) -> u64 {
    value.as_u64().unwrap()
}

/// The summary of the allocator whose name has `word` in it.
fn heap<'l>(ledger: &'l Explanation, word: &str) -> &'l ptally_ledger::HeapSummary {
    let heaps = (ledger.heaps.iter()).filter(|heap| heap.allocator.contains(word));
    let largest = heaps.max_by_key(|heap| heap.resident);
    largest.unwrap_or_else(|| panic!("{word} was not found: {:?}", ledger.notes))
}

fn main() -> ExitCode {
    let words: Vec<_> = (std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-')))
    .collect();
    let is_wanted = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));
    let programs = SECTIONS.concat();
    if !programs.iter().any(|(name, _)| is_wanted(name)) {
        let names: Vec<_> = programs.iter().map(|(name, _)| *name).collect();
        eprintln!(
            "error: no such program\nhelp: there are {}",
            names.join(", ")
        );
        return ExitCode::FAILURE;
    }
    println!("{HEADING}");
    let mut status = ExitCode::SUCCESS;
    for (name, survey) in programs.into_iter().filter(|(name, _)| is_wanted(name)) {
        let Ok(rows) = std::panic::catch_unwind(survey) else {
            println!("| {name} | failed | | | | | |");
            status = ExitCode::FAILURE;
            continue;
        };
        for row in rows {
            println!("| {} | {} |", row.of_ledger, row.of_counter);
        }
    }
    status
}
