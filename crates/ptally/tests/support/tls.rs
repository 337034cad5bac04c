//! OpenSSL's TLS in front of a test's own server, with an authority of the test's own.

use crate::support::{Running, Scratch, stdout_of, target_source};
use std::path::PathBuf;

pub struct Authority(Scratch);

impl Authority {
    pub fn new() -> Self {
        let authority = Self(Scratch::new());
        authority.openssl("genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out ca.key");
        authority.openssl("genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out key");
        authority.openssl("req -x509 -key ca.key -subj /CN=authority -out ca.pem");
        authority
    }

    fn openssl(&self, line: &str) {
        stdout_of(self.0.command("openssl", &[]).args(line.split(' ')));
    }

    /// For `SSL_CERT_FILE`.
    pub fn file(&self) -> PathBuf {
        self.0.path("ca.pem")
    }

    /// Serves what the plain server at `address` does, under a certificate for `name` that lasts
    /// `days`. Returns its own address too.
    pub fn front(&self, address: &str, name: &str, days: i32) -> (Running, String) {
        self.openssl(&format!(
            "req -new -key key -subj /CN=server -addext subjectAltName={name} -out request"
        ));
        self.openssl(&format!(
            "x509 -req -in request -copy_extensions copy -CA ca.pem -CAkey ca.key -days {days} -out pem"
        ));
        let port = address.trim_end_matches('/').rsplit(':').next().unwrap();
        let mut command = self.0.command("/usr/bin/python3", &[]);
        command.arg(target_source("tls_front.py"));
        let mut front = Running::start(command.args(["pem", "key", port]));
        let address = format!("127.0.0.1:{}", front.line());
        (front, address)
    }
}
