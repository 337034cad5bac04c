//! Pyroscope's `/ingest` endpoint.

mod intervals;
mod limits;
mod pusher;

pub use pusher::Pusher;

use anyhow::{Context, Result, ensure};
use intervals::Upload;
use ptally_base::Diagnostic;
use ptally_http::Url;
use std::io::{ErrorKind, Read};
use std::time::Duration;
use ureq::Timeout;
use ureq::http::header::AUTHORIZATION;
use ureq::http::{HeaderValue, StatusCode};

const TIME_FOR_AN_UPLOAD: Duration = Duration::from_secs(10);
const LONGEST_ANSWER: u64 = 16 << 10;
const LONGEST_REASON: usize = 400;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// An upload that was not taken.
struct Failure {
    kind: FailureKind,
    why: String,
}

#[derive(Clone, Copy, PartialEq)]
enum FailureKind {
    /// Sending the same again would not help, or might have it counted twice.
    Refused,
    /// The server cannot take this one now.
    Busy,
    /// It cannot be reached, so no other upload would fare better.
    Away,
}

/// A server, and the name under which it files the uploads.
#[derive(Clone)]
pub struct Server {
    agent: ureq::Agent,
    url: Url,
    /// `service{key=value,...}`.
    name: String,
    tenant: Option<HeaderValue>,
}

/// Checks `KEY=VALUE` against the syntax of `name`, which has no escapes.
pub fn parse_label(text: &str) -> Result<String, String> {
    let (key, value) = text.split_once('=').unwrap_or_default();
    if key.len() > limits::LONGEST_LABEL_NAME || value.len() > limits::LONGEST_LABEL_VALUE {
        return Err(format!(
            "Pyroscope takes keys of up to {} bytes, and values of up to {}",
            limits::LONGEST_LABEL_NAME,
            limits::LONGEST_LABEL_VALUE
        ));
    }
    let is_label = key.starts_with(|first: char| first.is_ascii_alphabetic())
        && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !value.is_empty()
        && !value.contains(['{', '}', ',', '=']);
    let advice = "write it like region=eu, with letters, digits and _ in the key and none of {},= in the value";
    is_label
        .then(|| text.to_owned())
        .ok_or_else(|| advice.to_owned())
}

/// Whether the server surely has nothing of a request that failed so.
fn never_arrived(error: &ureq::Error) -> bool {
    use ErrorKind::{ConnectionAborted, ConnectionReset, InvalidData, TimedOut, UnexpectedEof};
    match error {
        _ if ptally_http::is_certificate_error(error) => true,
        ureq::Error::Timeout(stage) => matches!(stage, Timeout::Resolve | Timeout::Connect),
        ureq::Error::Io(error) => !matches!(
            error.kind(),
            ConnectionAborted | ConnectionReset | InvalidData | TimedOut | UnexpectedEof
        ),
        other => matches!(
            other,
            ureq::Error::HostNotFound | ureq::Error::ConnectionFailed
        ),
    }
}

/// Whether the server has stored nothing of an upload that got this answer, and may do so later.
fn is_passing(status: StatusCode, answer: &str) -> bool {
    // These codes stand in the message. After a deadline, the profile may have been stored.
    const FINAL: [&str; 6] = [
        "invalidargument",
        "unauthenticated",
        "permissiondenied",
        "deadline",
        "canceled",
        "parsing ingestinput",
    ];
    const OUTAGE: [&str; 2] = ["unavailable", "pushing ingestinput"];
    let answer = answer.to_lowercase().replace('_', "");
    let has = |words: &[&str]| words.iter().any(|word| answer.contains(word));
    match status {
        // It is the answer both to a bad profile and when what stores the profiles is down.
        StatusCode::UNPROCESSABLE_ENTITY => has(&OUTAGE) && !has(&FINAL),
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => true,
        StatusCode::GATEWAY_TIMEOUT => false,
        _ => status.is_server_error(),
    }
}

impl Server {
    /// Checks the settings. Nothing is sent yet.
    pub fn new(url: &str, service: &str, labels: &[String], tenant: Option<&str>) -> Result<Self> {
        let base = url.trim_end_matches('/').trim_end_matches("/ingest");
        let url = Url::parse(&format!("{base}/ingest"))
            .and_then(
                |url| match url.uri().query().is_none() && !base.contains('#') {
                    true => Ok(url),
                    false => Err(Diagnostic::new("it has a ? or a #")),
                },
            )
            .map_err(|error| {
                (error.context("--push needs a server's URL"))
                    .help("write it like http://localhost:4040")
            })?;
        ensure!(
            labels.len() <= limits::MOST_LABELS,
            "Pyroscope has room for {} of --push-label, not {}",
            limits::MOST_LABELS,
            labels.len()
        );
        ensure!(
            !service.is_empty(),
            Diagnostic::new("--push-name is empty").help("leave it out to use the program's name")
        );
        let tenant = tenant.map(HeaderValue::from_str).transpose();
        let mut service = service.replace(
            |c: char| !c.is_ascii_alphanumeric() && !"_.-".contains(c),
            "_",
        );
        service.truncate(limits::LONGEST_LABEL_VALUE);
        let settings = ureq::Agent::config_builder()
            .timeout_global(Some(TIME_FOR_AN_UPLOAD))
            .timeout_connect(Some(TIME_FOR_AN_UPLOAD / 2))
            .timeout_resolve(Some(TIME_FOR_AN_UPLOAD / 2))
            // A connection that the server has closed meanwhile would fail like a lost answer.
            .max_idle_connections(0);
        Ok(Self {
            // The environment is the program's, and so is any proxy in it.
            agent: ptally_http::agent(&url, None, settings)
                .map_err(|error| error.context("--push cannot use https"))?,
            url,
            name: format!("{service}{{{}}}", labels.join(",")),
            tenant: tenant.context("--push-tenant cannot be sent as a header")?,
        })
    }

    /// Sends `upload` once.
    fn send(&self, upload: &Upload) -> Result<(), Failure> {
        let mut request = self
            .agent
            .post(self.url.uri())
            .query("name", &self.name)
            .query("from", (upload.times.start / NANOS_PER_SECOND).to_string())
            .query(
                "until",
                upload.times.end.div_ceil(NANOS_PER_SECOND).to_string(),
            )
            .query("format", "pprof")
            .query("spyName", "ptally")
            .content_type("application/octet-stream");
        if let Some(tenant) = &self.tenant {
            request = request.header("X-Scope-OrgID", tenant);
        }
        if let Some(credentials) = self.url.authorization() {
            request = request.header(AUTHORIZATION, credentials);
        }
        let response = request.send(&upload.pprof[..]).map_err(|error| Failure {
            kind: match never_arrived(&error) {
                true => FailureKind::Away,
                false => FailureKind::Refused,
            },
            why: ptally_http::explain(&error).one_line(),
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let (body, mut answer) = (response.into_body().into_reader(), Vec::new());
        let _ = body.take(LONGEST_ANSWER).read_to_end(&mut answer);
        let answer = String::from_utf8_lossy(&answer);
        let json: serde_json::Value = serde_json::from_str(&answer).unwrap_or_default();
        let reason = json["message"].as_str().unwrap_or(&answer);
        let reason = &reason[..reason.floor_char_boundary(LONGEST_REASON)];
        Err(Failure {
            kind: match is_passing(status, &answer) {
                true => FailureKind::Busy,
                false => FailureKind::Refused,
            },
            why: format!("the server answered {status} {reason}")
                .trim_end()
                .to_owned(),
        })
    }
}
