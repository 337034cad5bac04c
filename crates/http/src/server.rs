//! Serves one page at `/metrics`. A request gets the latest, and never causes any other work.

use ptally_base::Diagnostic;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// This many clients are served at once, so one that stalls does not keep Prometheus waiting.
const WORKERS: usize = 4;
const TIME_FOR_A_REQUEST: Duration = Duration::from_secs(3);
const LONGEST_REQUEST: usize = 16 << 10;
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

/// Reads `PORT` or `:PORT`, which are on loopback, or `HOST:PORT`.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse() {
        return Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    }
    let found = text
        .to_socket_addrs()
        .ok()
        .and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| "write a port like 9847, or an address like 10.0.0.5:9847".to_owned())
}

/// Serves until the process ends.
pub struct Server {
    address: SocketAddr,
    page: Arc<Mutex<Arc<str>>>,
}

impl Server {
    /// Starts serving `page`.
    pub fn start(
        address: SocketAddr,
        content_type: &'static str,
        page: &str,
    ) -> Result<Self, Diagnostic> {
        let cannot =
            |error: io::Error| Diagnostic::new(format!("cannot listen on {address}: {error}"));
        let listener = TcpListener::bind(address)
            .map_err(|error| cannot(error).help("choose another port; 0 picks a free one"))?;
        let server = Self {
            address: listener.local_addr().map_err(cannot)?,
            page: Arc::new(Mutex::new(page.into())),
        };
        for _ in 0..WORKERS {
            let (listener, page) = (
                listener.try_clone().map_err(cannot)?,
                Arc::clone(&server.page),
            );
            let work = move || {
                for client in listener.incoming() {
                    match client {
                        // A client that fails has only itself to tell.
                        Ok(client) => _ = answer(client, content_type, &page),
                        Err(_) => std::thread::sleep(PAUSE_AFTER_FAILED_ACCEPT),
                    }
                }
            };
            std::thread::Builder::new().spawn(work).map_err(cannot)?;
        }
        Ok(server)
    }

    /// Where the page is.
    pub fn url(&self) -> String {
        format!("http://{}/metrics", self.address)
    }

    /// Replaces the page.
    pub fn publish(&self, page: &str) {
        *self.page.lock().unwrap_or_else(PoisonError::into_inner) = page.into();
    }
}

/// Reads a request up to its blank line.
fn read_request(client: &mut TcpStream) -> io::Result<String> {
    let deadline = Instant::now() + TIME_FOR_A_REQUEST;
    let (mut request, mut buffer) = (String::new(), [0; 2048]);
    while !request.contains("\n\r\n") && !request.contains("\n\n") {
        // A timeout of zero is refused, which ends a request that has had its time.
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let length = client.read(&mut buffer)?;
        if length == 0 || request.len() > LONGEST_REQUEST {
            return Err(io::ErrorKind::InvalidData.into());
        }
        request += &String::from_utf8_lossy(&buffer[..length]);
    }
    Ok(request)
}

fn answer(mut client: TcpStream, content_type: &str, page: &Mutex<Arc<str>>) -> io::Result<()> {
    let request = read_request(&mut client)?;
    let mut words = request.split_whitespace();
    let (method, path) = (
        words.next(),
        words.next().and_then(|target| target.split('?').next()),
    );
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => (
            "200 OK",
            page.lock().unwrap_or_else(PoisonError::into_inner).clone(),
        ),
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "The metrics are at /metrics.\n".into()),
        _ => ("405 Method Not Allowed", "".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    client.set_write_timeout(Some(TIME_FOR_A_REQUEST))?;
    client.write_all((head + if method == Some("HEAD") { "" } else { &body }).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::parse_address;

    #[test]
    fn only_a_named_host_leaves_loopback() {
        for (text, address) in [
            ("9847", "127.0.0.1:9847"),
            (":9847", "127.0.0.1:9847"),
            ("[::1]:80", "[::1]:80"),
            ("0.0.0.0:9847", "0.0.0.0:9847"),
        ] {
            assert_eq!(parse_address(text).unwrap().to_string(), address);
        }
        assert!(parse_address("99999").is_err());
    }
}
