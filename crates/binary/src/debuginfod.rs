//! Fetches debug files by build id from debuginfod servers.
//!
//! elfutils checks a file's signature only as it downloads it, and trusts whatever is in its cache.
//! We check none. So we read its cache but keep our own, and ask no server whose files must be signed.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

/// The default of elfutils.
const TIMEOUT: Duration = Duration::from_secs(90);
/// A download may take this many timeouts in all.
const TIMEOUTS_PER_DOWNLOAD: u32 = 10;
const NOT_FOUND: u16 = 404;

/// The servers to ask, and where their answers are kept.
#[derive(Clone, Debug)]
pub struct Debuginfod {
    urls: Vec<String>,
    /// Those after `ima:enforcing`.
    signing_urls: Vec<String>,
    cache: PathBuf,
    elfutils_cache: PathBuf,
    timeout: Duration,
}

impl Debuginfod {
    /// Follows `DEBUGINFOD_URLS`, `DEBUGINFOD_CACHE_PATH` and `DEBUGINFOD_TIMEOUT`.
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
        let seconds = env::var("DEBUGINFOD_TIMEOUT")
            .ok()
            .and_then(|text| text.parse::<u32>().ok());
        let timeout = seconds
            .filter(|&seconds| seconds > 0)
            .map_or(TIMEOUT, |seconds| Duration::from_secs(seconds.into()));
        (!urls.is_empty() || !signing_urls.is_empty()).then_some(Self {
            urls,
            signing_urls,
            cache,
            elfutils_cache,
            timeout,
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
        let download = |server: &String| {
            let url = format!("{}/buildid/{id}/debuginfo", server.trim_end_matches('/'));
            self.download(&url, &path, &is_right)
                .unwrap_or_else(|error| {
                    warn(format!(
                        "cannot fetch a debug file from {}: {error}",
                        without_credentials(server)
                    ));
                    false
                })
        };
        // Our cache holds unchecked files, so it serves only while some server's would.
        if !self.urls.is_empty() && (is_right(&path) || self.urls.iter().any(download)) {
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

    /// Returns whether the server had the file. It enters the cache only whole and confirmed.
    fn download(
        &self,
        url: &str,
        path: &Path,
        is_right: impl Fn(&Path) -> bool,
    ) -> io::Result<bool> {
        fs::create_dir_all(&self.cache)?;
        let mut partial = tempfile::NamedTempFile::new_in(&self.cache)?;
        let found = match url.strip_prefix("file://") {
            Some(local) => fs::copy(local, partial.path()).is_ok(),
            None => self
                .get(url)?
                .map(|mut body| io::copy(&mut body, &mut partial))
                .transpose()?
                .is_some(),
        };
        if found {
            if !is_right(partial.path()) {
                return Err(io::Error::other(
                    "it sent a file with another build id, or no object file",
                ));
            }
            fs::create_dir_all(path.parent().unwrap_or(&self.cache))?;
            partial.persist(path)?;
        }
        Ok(found)
    }

    fn get(&self, url: &str) -> io::Result<Option<impl Read>> {
        let config = ureq::Agent::config_builder()
            .tls_config(ptally_http::tls())
            .timeout_connect(Some(self.timeout))
            .timeout_recv_response(Some(self.timeout))
            .timeout_global(Some(self.timeout * TIMEOUTS_PER_DOWNLOAD));
        match config.build().new_agent().get(url).call() {
            Ok(response) => Ok(Some(response.into_body().into_reader())),
            Err(ureq::Error::StatusCode(NOT_FOUND)) => Ok(None),
            Err(error) => Err(io::Error::other(error)),
        }
    }
}

fn without_credentials(url: &str) -> &str {
    url.rsplit_once('@').map_or(url, |(_, host)| host)
}
