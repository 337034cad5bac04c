//! How ptally speaks HTTP and TLS to the servers that a user names, and serves a page itself.

mod download;
pub mod server;
mod tls;
mod url;

pub use download::{Download, Headers};
pub use tls::{agent, explain, is_certificate_error};
pub use url::Url;
