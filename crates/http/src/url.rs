//! A server's URL, with its credentials kept apart so that no message shows them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;
use ptally_base::Diagnostic;
use std::fmt;
use ureq::http::{HeaderValue, Uri};

/// An `http` or `https` URL. It displays without its credentials.
#[derive(Clone)]
pub struct Url {
    uri: Uri,
    authorization: Option<HeaderValue>,
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.uri.fmt(f)
    }
}

/// What follows `://`, as the authority and the rest.
fn split_authority(text: &str) -> (&str, &str) {
    text.split_at(text.find(['/', '?', '#']).unwrap_or(text.len()))
}

fn basic(credentials: &str) -> Option<HeaderValue> {
    let mut plain: Vec<u8> = percent_decode_str(credentials).collect();
    plain.extend((!credentials.contains(':')).then_some(b':'));
    let mut value =
        HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(plain))).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl Url {
    /// Reads one that a user wrote. It may hold a password, so no error repeats it.
    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        let (_, after_scheme) = text.split_once("://").unwrap_or_default();
        let (authority, rest) = split_authority(after_scheme);
        // Half of such a password would pass for the host, and the other half be sent to it.
        if authority.contains([':', '@']) && rest.contains('@') {
            return Err(Diagnostic::new("it has an @ after its host").help(
                "in a password, write / as %2F, ? as %3F and # as %23; in a path, write @ as %40",
            ));
        }
        Self::absolute(text).ok_or_else(|| {
            Diagnostic::new("it is not of the form http[s]://[USER:PASSWORD@]HOST[:PORT][/PATH]")
        })
    }

    fn absolute(text: &str) -> Option<Self> {
        let (scheme, rest) = text.split_once("://")?;
        let scheme = ["http", "https"]
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(scheme))?;
        let (authority, path) = split_authority(rest);
        let (credentials, host) = authority.rsplit_once('@').unwrap_or(("", authority));
        let uri: Uri = format!("{scheme}://{host}{path}").parse().ok()?;
        let name = uri.host().filter(|name| !name.is_empty())?;
        (name == host || uri.port().is_some()).then_some(())?;
        Some(Self {
            uri,
            authorization: basic(credentials).filter(|_| !credentials.is_empty()),
        })
    }

    /// Without the credentials.
    pub fn uri(&self) -> &Uri {
        &self.uri
    }

    /// The `Authorization` header for the user and the password in it, whose escapes are decoded.
    pub fn authorization(&self) -> Option<&HeaderValue> {
        self.authorization.as_ref()
    }

    pub(crate) fn is_tls(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }

    /// Where a `Location` header leads from here. It inherits no credentials.
    pub(crate) fn join(&self, location: &str) -> Option<Self> {
        let (scheme, host) = (self.uri.scheme_str()?, self.uri.authority()?);
        let (path, rest) = location.split_at(location.find(['?', '#']).unwrap_or(location.len()));
        if path.starts_with("//") {
            return Self::absolute(&format!("{scheme}:{location}"));
        } else if split_authority(path).0.contains(':') {
            return Self::absolute(location);
        }
        let path = match path {
            "" => self.uri.path().to_owned(),
            _ if path.starts_with('/') => path.to_owned(),
            _ => format!("{}/{path}", self.uri.path().rsplit_once('/')?.0),
        };
        let mut segments = Vec::new();
        for segment in path.split('/').skip(1) {
            match segment {
                "." => {}
                ".." => _ = segments.pop(),
                _ => segments.push(segment),
            }
        }
        Self::absolute(&format!("{scheme}://{host}/{}{rest}", segments.join("/")))
    }

    /// Whether what is meant for this server may be sent to `next`: it has the same host, scheme
    /// and port, or is the move from `http` to `https` on their usual ports.
    pub(crate) fn shares_secrets_with(&self, next: &Self) -> bool {
        let [here, there] = [self, next].map(|url| {
            let usual = if url.is_tls() { 443 } else { 80 };
            (url.is_tls(), url.uri.port_u16().unwrap_or(usual))
        });
        let [own, other] = [self, next].map(|url| url.uri.host().unwrap_or_default());
        own.eq_ignore_ascii_case(other)
            && (here == there || [here, there] == [(false, 80), (true, 443)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_decoded_and_never_shown() {
        for (text, plain) in [
            ("http://me:p%40ss%2Fw%C3%B6rd@h/", "me:p@ss/wörd"),
            ("HTTP://me:p@ss 100%@h/", "me:p@ss 100%"),
            ("http://token@h", "token:"),
        ] {
            let url = Url::parse(text).unwrap();
            let expected = format!("Basic {}", BASE64_STANDARD.encode(plain));
            assert_eq!(url.authorization().unwrap(), &expected);
            assert_eq!(url.to_string(), "http://h/");
        }
        for text in [
            "http://me:secret/x@h",
            "http://me:12#secret@h",
            "http://me:secret",
            "ftp://me:secret@h",
            "http://h:99999",
            "http://",
        ] {
            assert!(
                !Url::parse(text)
                    .err()
                    .unwrap()
                    .one_line()
                    .contains("secret")
            );
        }
    }

    #[test]
    fn a_location_is_resolved_and_only_the_same_server_gets_secrets() {
        let base = Url::parse("http://me:secret@h/a/b?q").unwrap();
        for (location, whole, is_trusted) in [
            ("c?u=http://x", "http://h/a/c?u=http://x", true),
            ("../../c", "http://h/c", true),
            ("/c@d", "http://h/c@d", true),
            ("?r", "http://h/a/b?r", true),
            ("https://h/c", "https://h/c", true),
            ("//other/c", "http://other/c", false),
            ("http://h:81/", "http://h:81/", false),
            ("http://h@other/", "http://other/", false),
        ] {
            let next = base.join(location).unwrap();
            assert_eq!(next.to_string(), whole);
            assert_eq!(base.shares_secrets_with(&next), is_trusted, "{location}");
        }
        assert!(base.join("file:///a").is_none());
    }
}
