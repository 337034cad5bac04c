//! Seeded damage for the tests of parsers and walkers.
//!
//! A test whose name has `fuzz` in it calls [`run`]. Under `cargo test` that tries a few fixed
//! seeds, and `scripts/fuzz` makes it try others for as long as is asked.
#![forbid(unsafe_code)]

mod bytes;
mod core_sample;
mod memory;
mod random;
mod text;

pub use core_sample::CoreSample;
pub use memory::{Distorted, garble, garbled};
pub use random::Random;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

/// A case that takes longer hangs. This is far beyond what a loaded machine needs.
const PATIENCE: Duration = Duration::from_secs(100);
const MOST_FAILURES: usize = 20;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a number")),
    )
}

/// Calls `case` with the seeds `0..quick_cases`, and fails with those for which it panics or hangs.
///
/// `PTALLY_FUZZ_SEED` replaces them with one seed. With `PTALLY_FUZZ_SECONDS` too, the seeds after
/// it follow for that long.
pub fn run(quick_cases: u64, mut case: impl FnMut(&mut Random)) {
    let span = setting("PTALLY_FUZZ_SECONDS").map(Duration::from_secs);
    let seeds = match (setting("PTALLY_FUZZ_SEED"), span) {
        (first, Some(_)) => first.unwrap_or(0)..u64::MAX,
        (Some(only), None) => only..only + 1,
        (None, None) => 0..quick_cases,
    };
    let (started, starts) = channel();
    std::thread::spawn(move || watch(&starts));
    let (start, mut failed, mut count) = (Instant::now(), Vec::new(), 0);
    for seed in seeds {
        started.send(seed).unwrap();
        if span.is_some() {
            // An overflowed stack or a failed allocation aborts, and this is then all that tells.
            println!("seed {seed}");
        }
        if catch_unwind(AssertUnwindSafe(|| case(&mut Random::new(seed)))).is_err() {
            println!("that was PTALLY_FUZZ_SEED={seed}");
            failed.push(seed);
        }
        count += 1;
        if failed.len() == MOST_FAILURES || span.is_some_and(|span| start.elapsed() >= span) {
            break;
        }
    }
    println!("{count} cases");
    assert!(
        failed.is_empty(),
        "PTALLY_FUZZ_SEED repeats each of {failed:?}"
    );
}

fn watch(starts: &Receiver<u64>) {
    let mut current = 0;
    loop {
        match starts.recv_timeout(PATIENCE) {
            Ok(seed) => current = seed,
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                // `eprintln` would be captured, and lost in the abort.
                let _ = writeln!(std::io::stderr(), "PTALLY_FUZZ_SEED={current} hangs");
                std::process::abort();
            }
        }
    }
}
