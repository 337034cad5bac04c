//! Fetches a file, following redirects without giving secrets away.

use crate::{Url, agent, explain};
use ptally_base::Diagnostic;
use std::time::{Duration, Instant};
use ureq::http::header::{AUTHORIZATION, LOCATION};
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Response};
use ureq::{Agent, Body, Proxy};

const MOST_REDIRECTS: usize = 10;
const REDIRECTS: [u16; 5] = [301, 302, 303, 307, 308];
/// More than any server takes.
const MOST_HEADERS: usize = 1000;

/// Headers of a request. `Debug` does not show their values.
#[derive(Debug, Default)]
pub struct Headers(HeaderMap);

impl Headers {
    /// Reads lines of `Name: value`. Also returns the numbers of those that are neither that, nor
    /// empty, nor a comment.
    pub fn parse(text: &str) -> (Self, Vec<usize>) {
        let (mut headers, mut bad) = (HeaderMap::new(), Vec::new());
        let header = |line: &str| {
            let (name, value) = line.split_once(':')?;
            let mut value = HeaderValue::try_from(value.trim()).ok()?;
            value.set_sensitive(true);
            Some((HeaderName::try_from(name.trim()).ok()?, value))
        };
        let lines = text.lines().flat_map(|line| line.split('\r'));
        for (line, number) in lines.map(str::trim).zip(1..) {
            match header(line).filter(|_| headers.len() < MOST_HEADERS) {
                _ if line.is_empty() || line.starts_with('#') => {}
                Some((name, value)) if !value.is_empty() => _ = headers.append(name, value),
                _ => bad.push(number),
            }
        }
        (Self(headers), bad)
    }
}

/// The settings of one GET.
pub struct Download<'a> {
    /// Like the URL's credentials, these go only to the server that it names.
    pub private: &'a Headers,
    /// These go wherever it redirects to.
    pub public: &'a Headers,
    /// The longest wait for a connection, and for the start of the answer.
    pub first_wait: Duration,
    /// The longest silence after that.
    pub silence: Duration,
    /// When all of it must be over, the body included.
    pub deadline: Instant,
}

impl Download<'_> {
    /// The first answer that is no redirect, through the proxy that the environment names.
    pub fn get(&self, named: &Url) -> Result<Response<Body>, Diagnostic> {
        let (mut url, mut is_trusted) = (named.clone(), true);
        for _ in 0..=MOST_REDIRECTS {
            let mut headers = self.public.0.clone();
            let credentials =
                (url.authorization()).or(named.authorization().filter(|_| is_trusted));
            headers.extend(credentials.map(|value| (AUTHORIZATION, value.clone())));
            if is_trusted {
                headers.extend(self.private.0.clone());
            }
            let response = self.ask(&url, &headers).map_err(|error| match is_trusted {
                true => error,
                // The rest of the URL may be a signature.
                false => error.context(format!("at {}", url.uri().host().unwrap_or_default())),
            })?;
            if !REDIRECTS.contains(&response.status().as_u16()) {
                return Ok(response);
            }
            let next = (response.headers().get(LOCATION))
                .and_then(|location| url.join(location.to_str().ok()?))
                .ok_or_else(|| Diagnostic::new("it redirects to no http or https URL"))?;
            if url.is_tls() && !next.is_tls() {
                let fact = "it redirects from https to http, which is not followed";
                return Err(Diagnostic::new(fact));
            }
            is_trusted &= url.shares_secrets_with(&next);
            url = next;
        }
        Err(Diagnostic::new(format!(
            "it redirects more than {MOST_REDIRECTS} times"
        )))
    }

    fn ask(&self, url: &Url, headers: &HeaderMap) -> Result<Response<Body>, Diagnostic> {
        let settings = Agent::config_builder()
            .timeout_connect(Some(self.first_wait))
            .timeout_recv_response(Some(self.first_wait))
            .timeout_per_read(Some(self.silence))
            .timeout_global(Some(
                self.deadline.saturating_duration_since(Instant::now()),
            ));
        let request = agent(url, Proxy::try_from_env(), settings)?.get(url.uri());
        let request =
            (headers.iter()).fold(request, |so_far, (name, value)| so_far.header(name, value));
        request.call().map_err(|error| explain(&error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_read_however_their_lines_end() {
        let text = "# mine\r\nA: b:c \r\n\r\n  Key :v\rkey: w\nno colon\nEmpty:\n: x";
        let (headers, bad) = Headers::parse(text);
        let pairs =
            (headers.0.iter()).map(|(name, value)| (name.as_str(), value.to_str().unwrap()));
        assert_eq!(
            pairs.collect::<Vec<_>>(),
            [("a", "b:c"), ("key", "v"), ("key", "w")]
        );
        assert_eq!(bad, [6, 7, 8]);
        assert!(!format!("{headers:?}").contains("b:c"));
    }
}
