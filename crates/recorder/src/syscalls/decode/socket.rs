//! Socket addresses.

use super::text::quote;
use crate::syscalls::constants::FAMILY;
use std::net::{Ipv4Addr, Ipv6Addr};

/// Shows a `sockaddr`, unless it is too short for its family.
pub fn address(bytes: &[u8]) -> Option<String> {
    let (family, rest) = bytes.split_first_chunk()?;
    let family = u16::from_ne_bytes(*family);
    let port = || rest.first_chunk().copied().map(u16::from_be_bytes);
    let fields = match i32::from(family) {
        libc::AF_INET => {
            let host = Ipv4Addr::from(*rest.get(2..)?.first_chunk::<4>()?);
            format!(
                "sin_port=htons({}), sin_addr=inet_addr(\"{host}\")",
                port()?
            )
        }
        libc::AF_INET6 => {
            let host = Ipv6Addr::from(*rest.get(6..)?.first_chunk::<16>()?);
            format!("sin6_port=htons({}), sin6_addr=\"{host}\"", port()?)
        }
        libc::AF_UNIX => match rest {
            [0, name @ ..] => format!("sun_path=@{}", quote(name, name.len())),
            _ => format!(
                "sun_path={}",
                quote(rest.split(|&byte| byte == 0).next()?, rest.len())
            ),
        },
        _ => "...".to_owned(),
    };
    Some(format!(
        "{{sa_family={}, {fields}}}",
        FAMILY.describe(family.into())
    ))
}

#[cfg(test)]
mod tests {
    use super::address;

    #[test]
    fn each_family_shows_its_fields() {
        assert_eq!(
            address(b"\x02\0\x1f\x90\x7f\0\0\x01").unwrap(),
            "{sa_family=AF_INET, sin_port=htons(8080), sin_addr=inet_addr(\"127.0.0.1\")}"
        );
        assert_eq!(
            address(b"\x01\0\0name").unwrap(),
            "{sa_family=AF_UNIX, sun_path=@\"name\"}"
        );
        assert_eq!(
            address(b"\x01\0/a\0junk").unwrap(),
            "{sa_family=AF_UNIX, sun_path=\"/a\"}"
        );
        assert_eq!(address(b"\x0a\0\0\x50"), None);
    }
}
