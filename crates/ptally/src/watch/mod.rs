//! `ptally watch`: the ledger of a running process, again and again.

mod lines;
mod screen;

use crate::failure;
use crate::progress::{self, Progress};
use anyhow::{Result, ensure};
use ptally_analysis::rollup::BoundedRows;
use ptally_analysis::watch::fleet::{Fleet, Settings};
use ptally_analysis::watch::{History, Poll, Poller, metrics};
use ptally_analysis::{Expected, open, open_cgroup};
use ptally_base::printable;
use ptally_base::units::parse_duration;
use ptally_formats::{json_line, prometheus};
use ptally_http::server::{self, Server};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

const USUAL_PERIOD: Duration = Duration::from_secs(1);
/// Of one core.
const USUAL_SHARE: f64 = 0.05;

/// Show a process's ledger as it changes, or serve it to Prometheus
///
/// The process is read from outside and never stopped. On a terminal each row has its history and
/// growth; into a pipe goes one line for each poll. Of several processes the largest is followed,
/// and when it ends, the next. With --listen, every container and service below a cgroup is served.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ptally watch 4182                                 until it ends, or Ctrl-C
  ptally watch postgres --every 1m >> memory.log    a line a minute
  ptally watch --cgroup db.service --listen 9847 -q metrics at http://127.0.0.1:9847/metrics
  ptally watch --cgroup / --listen 9847 -q          those of every container and service")]
pub struct Args {
    /// A pid or a process name
    #[arg(required_unless_present = "cgroup", conflicts_with = "cgroup")]
    target: Option<String>,
    /// The processes of a cgroup: its path, a systemd unit or a container's id
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// Of several processes, the one to follow [default: the largest]
    #[arg(long, value_name = "PID|NAME")]
    process: Option<String>,
    /// Time between polls [default: 1s, or longer to stay within the CPU budget]
    #[arg(long, value_name = "TIME", value_parser = period)]
    every: Option<Duration>,
    /// The share of one core to stay within [default: 5%; with --every, only for a parent cgroup]
    #[arg(long, value_name = "PERCENT", value_parser = share)]
    cpu_budget: Option<f64>,
    /// Of the containers and services below a cgroup, serve this many apart and sum the rest
    #[arg(long, value_name = "N", default_value_t = 200, requires = "listen")]
    max_workloads: usize,
    /// Where the host's files are mounted, for the names of containers
    #[arg(long, value_name = "DIR", default_value = "/", requires = "listen")]
    host_root: PathBuf,
    /// Stop after this many polls
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this time
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Serve Prometheus metrics at PORT on loopback, or at HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = server::parse_address)]
    listen: Option<SocketAddr>,
    /// Print a line of JSON for each poll, with every row
    #[arg(long)]
    json: bool,
    /// Print no ledgers; only serve them
    #[arg(short, long, requires = "listen", conflicts_with = "json")]
    quiet: bool,
}

fn period(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|time| time.as_millis() >= 10)
        .ok_or_else(|| "it must be at least 10ms".to_owned())
}

fn share(text: &str) -> Result<f64, String> {
    (text
        .strip_suffix('%')
        .and_then(|number| number.trim().parse::<f64>().ok()))
    .filter(|percent| (0.001..=100.0).contains(percent))
    .map(|percent| percent / 100.0)
    .ok_or_else(|| "write it like 5%, from 0.001% to 100%".to_owned())
}

/// What is polled.
enum Subject {
    Processes(Poller),
    Fleet(Box<Fleet>),
}

/// Where the polls go, besides the server.
enum View {
    Screen(Box<History>),
    Lines,
    Json,
    Nothing,
}

impl Args {
    /// Takes the first poll.
    fn start(&self) -> Result<(Subject, Option<Poll>)> {
        let _progress = Progress::start("reading the memory");
        let process = self.process.as_deref();
        let root = &self.host_root;
        ensure!(root.is_dir(), "--host-root {} is no folder", root.display());
        let settings = Settings {
            period: self.every.unwrap_or(USUAL_PERIOD),
            share: self.cpu_budget.unwrap_or(USUAL_SHARE),
            most_served: self.max_workloads,
            host_root: root.clone(),
        };
        let source = match &self.cgroup {
            Some(name) => {
                let serves_all = self.listen.is_some() && process.is_none();
                if let Some(mut fleet) = serves_all.then(|| Fleet::below(name, settings)).flatten()
                {
                    let mut first = None;
                    fleet.poll(&mut first);
                    return Ok((Subject::Fleet(Box::new(fleet)), first));
                }
                open_cgroup(name, process)?
            }
            None => open(
                self.target.as_deref().unwrap_or_default(),
                process,
                Expected::Running,
            )?,
        };
        let (poller, first) = Poller::start(source.require_running()?, self.process.clone())?;
        Ok((Subject::Processes(poller), Some(first)))
    }

    fn period(&self, subject: &Subject, cost: Duration) -> Duration {
        match (subject, self.every, self.cpu_budget) {
            (Subject::Fleet(fleet), ..) => fleet.period(),
            (_, Some(every), None) => every,
            (_, every, share) => {
                (every.unwrap_or(USUAL_PERIOD)).max(cost.div_f64(share.unwrap_or(USUAL_SHARE)))
            }
        }
    }

    pub fn run(self) -> Result<ExitCode> {
        let (mut subject, mut poll) = self.start()?;
        let (mut rows, mut server, mut shown) = (BoundedRows::default(), None::<Server>, None);
        let mut view = match () {
            () if self.quiet => View::Nothing,
            () if self.json => View::Json,
            () if progress::is_screen(&io::stdout()) => View::Screen(Box::default()),
            () => View::Lines,
        };
        let started = Instant::now();
        let mut due = started;
        for taken in 1.. {
            let totals = poll
                .as_ref()
                .map(|poll| rows.of(&poll.ledger.entries))
                .unwrap_or_default();
            if let Some(address) = self.listen {
                let mut page = metrics::page(poll.as_ref(), &totals);
                if let Subject::Fleet(fleet) = &subject {
                    page += fleet.page();
                }
                if let Some(server) = &server {
                    server.publish(&page);
                } else {
                    let url = server
                        .insert(Server::start(address, prometheus::CONTENT_TYPE, &page)?)
                        .url();
                    let _ = writeln!(io::stderr(), "Serving {url}");
                }
            }
            let cost = poll.as_ref().map_or(Duration::ZERO, |poll| poll.cost);
            let period = self.period(&subject, cost);
            // In a fleet, not every poll has a new ledger.
            if let Some(poll) = &poll
                && shown.replace(poll.unix_time) != Some(poll.unix_time)
            {
                let mut text = Vec::new();
                match &mut view {
                    View::Screen(history) => {
                        history.add(started.elapsed(), &poll.ledger);
                        let url = server.as_ref().map(Server::url);
                        text = screen::draw(poll, history, period, url).into();
                    }
                    View::Lines => text = lines::plain(poll, started.elapsed(), &totals).into(),
                    View::Json => {
                        json_line::write(&mut text, &lines::json(poll, started.elapsed()))?
                    }
                    View::Nothing => {}
                }
                io::stdout().write_all(&text)?;
                io::stdout().flush()?;
            }
            due = (due + period).max(Instant::now());
            if self.count == Some(taken) {
                break;
            }
            if let Some(end) = self
                .duration
                .map(|duration| started + duration)
                .filter(|&end| end < due)
            {
                std::thread::sleep(end.saturating_duration_since(Instant::now()));
                break;
            }
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            match &mut subject {
                Subject::Fleet(fleet) => fleet.poll(&mut poll),
                Subject::Processes(poller) => {
                    poll = self.poll_again(poller, poll.is_some())?;
                    if poll.is_none() && !self.waits_for(poller) {
                        break;
                    }
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    /// An exporter outlives the restarts of its service.
    fn waits_for(&self, poller: &Poller) -> bool {
        self.listen.is_some() && poller.selection.is_group()
    }

    fn poll_again(&self, poller: &mut Poller, was_there: bool) -> Result<Option<Poll>> {
        let (poll, why) = match poller.poll() {
            Ok(poll) => (poll, "has ended".to_owned()),
            Err(error) if self.waits_for(poller) => (
                None,
                format!("cannot be read: {}", failure::diagnostic(&error).one_line()),
            ),
            Err(error) => return Err(error),
        };
        if poll.is_none() && was_there {
            let then = if self.waits_for(poller) {
                "; waiting for it"
            } else {
                ""
            };
            let note = format!("{} {why}{then}", poller.selection);
            let _ = writeln!(io::stderr(), "note: {}", printable(&note));
        }
        Ok(poll)
    }
}
