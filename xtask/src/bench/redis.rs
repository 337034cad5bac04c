//! What the default recording does to a server's latency.

use super::heap::DEFAULT;
use super::{Bench, measure};
use anyhow::{Context, Result, ensure};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// The machine's speed drifts, so many short rounds say more than a few long ones.
const ROUNDS_PER_RUN: usize = 30;
/// These fill the keys, and do not count.
const FILLING_ROUNDS: usize = 10;
/// Reads and writes of 100,000 keys, from 20 clients.
const LOAD: &str = "--csv -n 20000 -c 20 -r 100000 -d 200 -t set,get";

/// A server that listens only on its socket in the scratch folder. It is shut down on drop.
struct Server<'b> {
    bench: &'b Bench,
    socket: String,
    child: Child,
}

impl<'b> Server<'b> {
    fn start(bench: &'b Bench, name: &str, mut wrapper: Command) -> Result<Self> {
        let socket = format!("{name}.sock");
        wrapper.args([
            "redis-server",
            "--port",
            "0",
            "--save",
            "",
            "--unixsocket",
            &socket,
        ]);
        let child = wrapper.stdout(Stdio::null()).spawn()?;
        let server = Self {
            bench,
            socket,
            child,
        };
        let is_up = (0..100).any(|_| {
            std::thread::sleep(Duration::from_millis(50));
            bench.path(&server.socket).exists()
        });
        ensure!(
            is_up,
            "redis-server did not start; scripts/setup installs it"
        );
        Ok(server)
    }

    /// Requests a second, and the median and 99th percentile in milliseconds, of SET and GET.
    fn load(&self) -> Result<[f64; 3]> {
        let mut client = self.bench.command(&["redis-benchmark", "-s", &self.socket]);
        let table = String::from_utf8(client.args(LOAD.split(' ')).output()?.stdout)?;
        let rows: Vec<Vec<_>> = table
            .lines()
            .map(|line| line.split(',').map(|cell| cell.trim_matches('"')).collect())
            .collect();
        let (names, tests) = rows.split_first().context("redis-benchmark said nothing")?;
        let mean = |name| {
            let column = names.iter().position(|found| *found == name)?;
            let figures = tests.iter().map(|row| row.get(column)?.parse::<f64>().ok());
            Some(figures.sum::<Option<f64>>()? / tests.len() as f64)
        };
        match ["rps", "p50_latency_ms", "p99_latency_ms"].map(mean) {
            [Some(rate), Some(median), Some(tail)] => Ok([rate, median, tail]),
            _ => anyhow::bail!("cannot read redis-benchmark's table:\n{table}"),
        }
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let words = ["redis-cli", "-s", &self.socket, "shutdown", "nosave"];
        if measure::run(&mut self.bench.command(&words)).is_err() {
            let _ = self.child.kill();
        }
        let _ = self.child.wait();
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let servers = [
        Server::start(bench, "bare", bench.command(&["env"]))?,
        Server::start(bench, "control", bench.command(&["env"]))?,
        Server::start(bench, "recorded", bench.record(DEFAULT, "redis.ptally"))?,
    ];
    // The servers take turns to go first.
    let mut rounds = Vec::new();
    for round in 0..FILLING_ROUNDS + bench.runs * ROUNDS_PER_RUN {
        let mut figures = [[0.0; 3]; 3];
        for server in (0..servers.len()).map(|turn| (turn + round) % servers.len()) {
            figures[server] = servers[server].load()?;
        }
        rounds.extend((round >= FILLING_ROUNDS).then_some(figures));
    }
    let bare = measure::median(rounds.iter().map(|round| round[0][2]));
    println!(
        "Medians of {} rounds against the bare server, whose p99 is {bare:.2} ms.\n",
        rounds.len()
    );
    println!(
        "| Server | Requests a second | p50 | p99 | Its 95% interval |\n|---|--:|--:|--:|--:|"
    );
    for (server, name) in [(1, "A second bare one"), (2, "Recorded")] {
        let ratios = |figure: usize| {
            let ratio = move |round: &[[f64; 3]; 3]| round[server][figure] / round[0][figure];
            rounds.iter().map(ratio)
        };
        let [rate, median, tail] = [0, 1, 2].map(|figure| measure::median(ratios(figure)));
        let (low, high) = measure::median_interval(ratios(2));
        println!("| {name} | {rate:.2}x | {median:.2}x | {tail:.2}x | {low:.2}x to {high:.2}x |");
    }
    Ok(())
}
