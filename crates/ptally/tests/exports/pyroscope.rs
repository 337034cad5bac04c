//! A mock of Pyroscope's `/ingest`, with the default limits and the answers that its source has.

use crate::support::{Scratch, output};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

/// In place of a status: the server takes the request, and hangs up.
pub const NO_ANSWER: u16 = 0;
/// In place of a status: the 422 for when nothing can be stored.
pub const OUTAGE: u16 = 1;
/// In place of a status: the 422 for a profile that breaks a rule.
pub const BAD_PROFILE: u16 = 2;

const BURST: f64 = (2 << 20) as f64;
const BYTES_PER_SECOND: f64 = (4 << 20) as f64;

pub struct Request {
    pub query: BTreeMap<String, String>,
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    pub profile: Profile,
}

#[derive(Default)]
pub struct Profile {
    pub size: usize,
    pub samples: usize,
    /// Of each type.
    pub totals: Vec<u64>,
    pub deepest: usize,
    longest_string: usize,
    longest_label: usize,
    pub is_of_heap: bool,
}

fn varint(bytes: &mut &[u8]) -> u64 {
    let length = bytes.iter().position(|byte| byte & 0x80 == 0).unwrap() + 1;
    let digits = bytes.split_off(..length).unwrap().iter().rev();
    digits.fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f))
}

/// The contents of each field `number` of a protobuf message.
fn fields(mut message: &[u8], number: u64) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while !message.is_empty() {
        let (key, mut contents) = (varint(&mut message), message);
        let value = varint(&mut message);
        if key & 7 == 2 {
            contents = message.split_off(..value as usize).unwrap();
        }
        found.extend((key >> 3 == number).then_some(contents));
    }
    found
}

fn packed(message: &[u8], number: u64) -> Vec<u64> {
    let mut bytes = fields(message, number)[0];
    std::iter::from_fn(|| (!bytes.is_empty()).then(|| varint(&mut bytes))).collect()
}

impl Profile {
    fn of(gzipped: &[u8]) -> Self {
        let scratch = Scratch::new();
        std::fs::write(scratch.path("body.gz"), gzipped).unwrap();
        let plain = output(&mut scratch.command("gzip", &["-dc", "body.gz"])).stdout;
        let (strings, samples) = (fields(&plain, 6), fields(&plain, 2));
        let mut profile = Self {
            size: plain.len(),
            samples: samples.len(),
            totals: vec![0; fields(&plain, 1).len()],
            longest_string: (strings
                .iter()
                .map(|text| str::from_utf8(text).unwrap().len()))
            .max()
            .unwrap(),
            is_of_heap: strings.contains(&&b"inuse_space"[..]),
            ..Self::default()
        };
        for sample in samples {
            profile.deepest = profile.deepest.max(packed(sample, 1).len());
            for (total, value) in profile.totals.iter_mut().zip(packed(sample, 2)) {
                *total += value;
            }
            for label in fields(sample, 3) {
                let value = strings[varint(&mut fields(label, 2)[0]) as usize];
                profile.longest_label = profile.longest_label.max(value.len());
            }
        }
        profile
    }

    /// Pyroscope cuts deep stacks and long strings. That loses leaves and splits characters, so
    /// here they are refused too.
    fn is_valid(&self) -> bool {
        self.size <= 4 << 20
            && self.samples <= 16_000
            && self.deepest <= 1000
            && self.longest_string <= 65_535
            && self.longest_label <= 2048
    }
}

fn read_request(client: &TcpStream) -> Request {
    let mut reader = BufReader::new(client);
    let lines = reader.by_ref().lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let query = head[0]
        .strip_prefix("POST /ingest?")
        .unwrap()
        .split(' ')
        .next()
        .unwrap();
    let decoded = |text: &str| {
        let mut pieces = text.split('%');
        let first = pieces.next().unwrap().to_owned();
        pieces.fold(first, |so_far, piece| {
            format!(
                "{so_far}{}{}",
                char::from(u8::from_str_radix(&piece[..2], 16).unwrap()),
                &piece[2..]
            )
        })
    };
    let parameters = query.split('&').map(|pair| pair.split_once('=').unwrap());
    let headers = head[1..].iter().map(|line| line.split_once(": ").unwrap());
    let headers: BTreeMap<_, _> = headers
        .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        .collect();
    let mut body = vec![0; headers["content-length"].parse().unwrap()];
    reader.read_exact(&mut body).unwrap();
    Request {
        query: parameters
            .map(|(name, value)| (name.to_owned(), decoded(value)))
            .collect(),
        headers,
        profile: Profile::of(&body),
        body,
    }
}

/// Serves on loopback. The Nth request, if it is within the limits, gets `status(N, request)`.
/// Returns the address.
pub fn mock(status: fn(usize, &Request) -> u16) -> (String, Receiver<(u16, Request)>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (tell, told)) = (listener.local_addr().unwrap().to_string(), mpsc::channel());
    std::thread::spawn(move || {
        let (mut allowance, mut since) = (BURST, Instant::now());
        for (index, mut client) in listener.incoming().map(Result::unwrap).enumerate() {
            let request = read_request(&client);
            let idle = std::mem::replace(&mut since, Instant::now()).elapsed();
            allowance = BURST.min(allowance + idle.as_secs_f64() * BYTES_PER_SECOND);
            let size = (request.profile.size + request.query["name"].len()) as f64;
            let status = match () {
                () if size > allowance => 429,
                () if !request.profile.is_valid() => BAD_PROFILE,
                () => status(index, &request),
            };
            allowance -= if status == 200 { size } else { 0.0 };
            let _ = tell.send((status, request));
            let (status, cause) = match status {
                NO_ANSWER => continue,
                OUTAGE => (
                    422,
                    "unavailable: rpc error: code = Unavailable desc = service is unavailable",
                ),
                BAD_PROFILE => (
                    422,
                    "invalid_argument: the profile with labels '{state=unavailable}' exceeds a limit",
                ),
                other => (other, ""),
            };
            let body = format!(
                r#"{{"code":"unknown","message":"pushing IngestInput-pprof failed push series with index 0 and id  failed: {cause} why?"}}"#
            );
            let _ = write!(
                client,
                "HTTP/1.1 {status} -\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
                body.len()
            );
        }
    });
    (address, told)
}
