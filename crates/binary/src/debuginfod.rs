//! Fetches debug files by build id from debuginfod servers.
//!
//! elfutils checks a file's signature only as it downloads it, and trusts whatever is in its cache.
//! We check none. So we read its cache but keep our own, and ask no server whose files must be signed.

use ptally_base::Diagnostic;
use ptally_http::{Download, Headers, Url};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs};

/// The default of elfutils.
const TIMEOUT: Duration = Duration::from_secs(90);
/// A download may take this many timeouts in all.
const TIMEOUTS_PER_DOWNLOAD: u32 = 10;
const LARGEST_HEADERS_FILE: u64 = 64 << 10;
const NOT_FOUND: u16 = 404;
/// A server's answer when the file is larger than the request allows.
const NOT_ACCEPTABLE: u16 = 406;

/// The servers to ask, and where their answers are kept.
#[derive(Clone, Debug)]
pub struct Debuginfod {
    urls: Vec<String>,
    /// Those after `ima:enforcing`.
    signing_urls: Vec<String>,
    cache: PathBuf,
    elfutils_cache: PathBuf,
}

/// How the servers are asked for one file.
struct Query {
    headers: Headers,
    timeout: Duration,
    most_bytes: Option<u64>,
    /// For all the servers together.
    deadline: Option<Instant>,
}

impl Debuginfod {
    /// Follows `DEBUGINFOD_URLS` and `DEBUGINFOD_CACHE_PATH`. The other variables are read when a
    /// server is asked.
    pub fn from_environment() -> Option<Self> {
        let (mut urls, mut signing_urls, mut is_enforcing) = (Vec::new(), Vec::new(), false);
        for word in env::var("DEBUGINFOD_URLS").ok()?.split_whitespace() {
            match word.strip_prefix("ima:") {
                // A policy that we do not know may ask for a check too.
                Some(policy) => is_enforcing = policy != "ignore",
                None if !word.contains("://") => {}
                None if is_enforcing => signing_urls.push(word.to_owned()),
                None => urls.push(word.to_owned()),
            }
        }
        let path = |name| {
            env::var_os(name)
                .filter(|path| !path.is_empty())
                .map(PathBuf::from)
        };
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let within_caches = |name| Some(caches.as_ref()?.join(name));
        let elfutils_cache =
            path("DEBUGINFOD_CACHE_PATH").or_else(|| within_caches("debuginfod_client"))?;
        // elfutils looks only in folders that are named by a build id.
        let cache = within_caches("ptally/debuginfod").unwrap_or(elfutils_cache.join("ptally"));
        (!urls.is_empty() || !signing_urls.is_empty()).then_some(Self {
            urls,
            signing_urls,
            cache,
            elfutils_cache,
        })
    }

    /// The path of the debug file with this build id, which `is_right` must confirm.
    pub(crate) fn fetch(
        &self,
        id: &str,
        is_right: impl Fn(&Path) -> bool,
        warn: impl Fn(String),
    ) -> Option<PathBuf> {
        let [theirs, path] =
            [&self.elfutils_cache, &self.cache].map(|cache| cache.join(id).join("debuginfo"));
        if is_right(&theirs) {
            return Some(theirs);
        }
        let download = || {
            let query = Query::from_environment(&warn);
            self.urls.iter().enumerate().any(|(asked, server)| {
                let url = format!("{}/buildid/{id}/debuginfo", server.trim_end_matches('/'));
                let kept = (query.open(&url, self.urls.len() - asked)).and_then(|found| {
                    let keep = |body| self.keep(&query, body, &path, &is_right);
                    found.map(keep).transpose()
                });
                let kept = kept.inspect_err(|error| {
                    warn(format!(
                        "cannot fetch a debug file from {}: {}",
                        without_credentials(server),
                        Diagnostic::from(error).one_line()
                    ));
                });
                matches!(kept, Ok(Some(())))
            })
        };
        // Our cache holds unchecked files, so it serves only while some server's would.
        if !self.urls.is_empty() && (is_right(&path) || download()) {
            return Some(path);
        }
        for server in &self.signing_urls {
            warn(format!(
                "{} is not asked, since it follows ima:enforcing and ptally checks no signatures; \
                 `debuginfod-find debuginfo {id}` checks and fetches the file for it",
                without_credentials(server)
            ));
        }
        None
    }

    /// A file enters the cache only whole and confirmed.
    fn keep(
        &self,
        query: &Query,
        body: impl Read,
        path: &Path,
        is_right: impl Fn(&Path) -> bool,
    ) -> io::Result<()> {
        fs::create_dir_all(&self.cache)?;
        let mut partial = tempfile::NamedTempFile::new_in(&self.cache)?;
        let too_many = query.most_bytes.map_or(u64::MAX, |most| most + 1);
        let copied = io::copy(&mut body.take(too_many), &mut partial);
        query.admit(copied.map_err(|error| query.or_late(error))?)?;
        if !is_right(partial.path()) {
            return Err(io::Error::other(
                "it sent a file with another build id, or no object file",
            ));
        }
        fs::create_dir_all(path.parent().unwrap_or(&self.cache))?;
        partial.persist(path)?;
        Ok(())
    }
}

/// The variable `name`, if it is above 0.
fn limit(name: &str, unit: &str, warn: impl Fn(String)) -> Option<u64> {
    let text = env::var(name).ok().filter(|text| !text.is_empty())?;
    let number = (text.trim().parse::<i64>()).inspect_err(|_| {
        warn(format!(
            "{name} is ignored: it is not a whole number of {unit}"
        ))
    });
    u64::try_from(number.ok()?).ok().filter(|&limit| limit > 0)
}

/// Its lines hold secrets, so no warning quotes one.
fn headers_file(path: &Path, warn: impl Fn(String)) -> Headers {
    let (mut bytes, name) = (Vec::new(), path.display());
    let read = File::open(path)
        .and_then(|file| file.take(LARGEST_HEADERS_FILE + 1).read_to_end(&mut bytes));
    let problem = match read {
        Ok(length) if length as u64 > LARGEST_HEADERS_FILE => "it is over 64 KiB".to_owned(),
        Err(error) => error.to_string(),
        Ok(_) => {
            let (headers, bad) = Headers::parse(&ptally_base::decode(&bytes));
            if let [first, others @ ..] = &bad[..] {
                let more = match others.len() {
                    0 => String::new(),
                    count => format!(", nor are {count} more"),
                };
                warn(format!(
                    "{name}:{first}: this line is not sent{more}; write a header as `Name: value`"
                ));
            }
            return headers;
        }
    };
    warn(format!(
        "cannot read DEBUGINFOD_HEADERS_FILE, {name}: {problem}"
    ));
    Headers::default()
}

impl Query {
    fn from_environment(warn: &impl Fn(String)) -> Self {
        let time = |name| {
            Some(Duration::from_secs(
                limit(name, "seconds", warn)?.min(u32::MAX.into()),
            ))
        };
        let file = env::var_os("DEBUGINFOD_HEADERS_FILE").filter(|path| !path.is_empty());
        Self {
            headers: (file.map(|path| headers_file(path.as_ref(), warn))).unwrap_or_default(),
            timeout: time("DEBUGINFOD_TIMEOUT").unwrap_or(TIMEOUT),
            most_bytes: limit("DEBUGINFOD_MAXSIZE", "bytes", warn),
            deadline: time("DEBUGINFOD_MAXTIME").map(|time| Instant::now() + time),
        }
    }

    /// The file at `url`, if it is there. This is the first of `servers` that are still to be asked.
    fn open(&self, url: &str, servers: usize) -> io::Result<Option<Box<dyn Read>>> {
        if let Some(local) = url.strip_prefix("file://") {
            let file = ptally_base::open_ordinary(local.as_ref(), |_| true);
            return Ok(file.ok().map(|file| Box::new(file) as _));
        }
        let now = Instant::now();
        let deadline = (self.deadline).unwrap_or(now + self.timeout * TIMEOUTS_PER_DOWNLOAD);
        // elfutils asks all at once, so there too a silent server does not keep the others out.
        let share = (self.deadline).map(|end| end.saturating_duration_since(now) / servers as u32);
        let announced = (self.most_bytes).map(|most| format!("X-DEBUGINFOD-MAXSIZE: {most}"));
        let download = Download {
            private: &self.headers,
            public: &Headers::parse(&announced.unwrap_or_default()).0,
            first_wait: share.map_or(self.timeout, |share| share.min(self.timeout)),
            silence: self.timeout,
            deadline,
        };
        let response = (Url::parse(url).and_then(|url| download.get(&url)))
            .map_err(|error| self.or_late(io::Error::other(error)))?;
        let status = response.status();
        if status.is_success() {
            self.admit(response.body().content_length().unwrap_or(0))?;
            return Ok(Some(Box::new(response.into_body().into_reader())));
        }
        match status.as_u16() {
            NOT_FOUND => return Ok(None),
            NOT_ACCEPTABLE => self.admit(u64::MAX)?,
            _ => {}
        }
        Err(io::Error::other(format!("it answered {status}")))
    }

    fn admit(&self, size: u64) -> io::Result<()> {
        match self.most_bytes {
            Some(most) if size > most => Err(io::Error::other(format!(
                "the file is larger than DEBUGINFOD_MAXSIZE, {most} bytes"
            ))),
            _ => Ok(()),
        }
    }

    /// `error`, unless the time has run out.
    fn or_late(&self, error: io::Error) -> io::Error {
        /// A socket's timeout may end a tick early.
        const TICK: Duration = Duration::from_millis(20);
        match self
            .deadline
            .is_some_and(|end| Instant::now() + TICK >= end)
        {
            true => io::Error::other("the time that DEBUGINFOD_MAXTIME allows has passed"),
            false => error,
        }
    }
}

fn without_credentials(url: &str) -> &str {
    url.rsplit_once('@').map_or(url, |(_, host)| host)
}
