//! `record --push`: sends the recording's profiles to a Pyroscope server while it is made.

use super::plan::Plan;
use anyhow::Result;
use ptally_base::printable;
use ptally_formats::pyroscope::{self, Server};
use std::io::{self, Write};
use std::time::Duration;

const USUAL_PERIOD: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(id = "pushing")]
#[command(next_help_heading = "Pyroscope")]
pub struct Args {
    /// Also send heap and CPU profiles to this Pyroscope server, such as http://localhost:4040
    #[arg(long, value_name = "URL")]
    push: Option<String>,

    /// Time between uploads [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = super::positive_time, requires = "push")]
    push_every: Option<Duration>,

    /// The service's name there [default: the program's]
    #[arg(long, value_name = "NAME", requires = "push")]
    push_name: Option<String>,

    /// A label for every upload; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pyroscope::parse_label, requires = "push")]
    push_label: Vec<String>,

    /// The tenant, sent as X-Scope-OrgID
    #[arg(long, value_name = "ID", requires = "push")]
    push_tenant: Option<String>,
}

/// Where to push and how often.
#[derive(Clone)]
pub struct Destination {
    server: Server,
    period: Duration,
}

impl Args {
    /// `None` without `--push`. Nothing is sent yet.
    pub fn destination(&self, program: &str) -> Result<Option<Destination>> {
        let Some(url) = &self.push else {
            return Ok(None);
        };
        let name = self.push_name.as_deref().unwrap_or(program);
        Ok(Some(Destination {
            server: Server::new(url, name, &self.push_label, self.push_tenant.as_deref())?,
            period: self.push_every.unwrap_or(USUAL_PERIOD),
        }))
    }
}

/// Tells of a failure on stderr. None ends the recording.
fn tell(text: &str) {
    let _ = io::stderr().write_all(format!("note: {}\n", printable(text)).as_bytes());
}

pub struct Pusher(pyroscope::Pusher);

impl Pusher {
    /// Starts a thread if `plan` pushes, so signals must be blocked and every fork be over.
    pub fn start(plan: &Plan) -> Option<Self> {
        let Destination { server, period } = plan.push.clone()?;
        let on_failure = (!plan.args.quiet).then_some(tell as fn(&str));
        pyroscope::Pusher::start(server, period, plan.options.path.clone(), on_failure)
            .inspect_err(|error| {
                tell(&format!(
                    "nothing is pushed: cannot start a thread: {error}"
                ))
            })
            .ok()
            .map(Self)
    }

    /// Lets `complete` end the recording, then sends what is left and tells what was not sent.
    pub fn finish<T>(self, complete: impl FnOnce() -> T) -> T {
        let (completed, lost) = self.0.finish(complete);
        if let Some(lost) = lost {
            tell(&format!("{lost}; the recording is not affected"));
        }
        completed
    }
}
