//! Clients that speak TLS where they must, and what to say when they fail.

use crate::Url;
use ptally_base::Diagnostic;
use rustls::CertificateError;
use std::sync::{Arc, LazyLock};
use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Proxy, ProxyProtocol};

const NAME_THE_AUTHORITY: &str =
    "set SSL_CERT_FILE to a PEM file with the certificate of the server's authority";

/// Trusts the system's certificates, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`.
static TLS: LazyLock<Result<TlsConfig, Diagnostic>> = LazyLock::new(|| {
    let found = rustls_native_certs::load_native_certs();
    if found.certs.is_empty() {
        let cause = found.errors.first().map(|error| format!(": {error}"));
        let fact = format!("found no certificate to trust{}", cause.unwrap_or_default());
        return Err(Diagnostic::new(fact)
            .help("install ca-certificates")
            .help(format!("or {NAME_THE_AUTHORITY}")));
    }
    let roots = (found.certs.iter()).map(|root| Certificate::from_der(root).to_owned());
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but aws-lc does not build for all our targets"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    Ok(TlsConfig::builder()
        .root_certs(RootCerts::from(roots))
        .unversioned_rustls_crypto_provider(provider)
        .build())
});

/// A client for `url` that follows no redirect and takes any status for an answer. Certificates
/// are read only if it or `proxy` needs them, and only once.
pub fn agent(
    url: &Url,
    proxy: Option<Proxy>,
    settings: ConfigBuilder<AgentScope>,
) -> Result<Agent, Diagnostic> {
    let is_tls = |proxy: &Proxy| proxy.protocol() == ProxyProtocol::Https;
    let settings = match url.is_tls() || proxy.as_ref().is_some_and(is_tls) {
        true => settings.tls_config(TLS.clone()?),
        false => settings,
    };
    let settings = settings
        .proxy(proxy)
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("ptally/", env!("CARGO_PKG_VERSION")));
    Ok(settings.build().into())
}

fn tls_error(error: &ureq::Error) -> Option<&rustls::Error> {
    match error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref()?.downcast_ref(),
        _ => None,
    }
}

/// Whether we refused the server's certificate, and so sent it nothing.
pub fn is_certificate_error(error: &ureq::Error) -> bool {
    matches!(tls_error(error), Some(rustls::Error::InvalidCertificate(_)))
}

/// Why a request failed, with the way forward.
pub fn explain(error: &ureq::Error) -> Diagnostic {
    match tls_error(error) {
        Some(rustls::Error::InvalidCertificate(fault)) => explain_certificate(fault),
        Some(rustls::Error::InvalidMessage(_)) => {
            Diagnostic::new("the server does not answer in TLS")
                .help("check its port, and whether its URL should start with http://")
        }
        Some(error) => Diagnostic::new(format!("TLS failed: {error}")),
        None => Diagnostic::new(error.to_string()),
    }
}

fn explain_certificate(fault: &CertificateError) -> Diagnostic {
    use CertificateError::{
        BadSignature, Expired, ExpiredContext, NotValidForNameContext, NotValidYetContext,
        UnknownIssuer,
    };
    let fact = |text: &str| Diagnostic::new(format!("the server's certificate {text}"));
    match fault {
        UnknownIssuer | BadSignature => {
            fact("is not signed by an authority that is trusted here").help(NAME_THE_AUTHORITY)
        }
        Expired | ExpiredContext { .. } => {
            fact("has expired").help("renew it, or check this machine's clock")
        }
        NotValidYetContext { .. } => fact("is not valid yet").help("check this machine's clock"),
        NotValidForNameContext { .. } => fact(&format!("is for another name ({fault})"))
            .help("use a name that it lists under subjectAltName"),
        _ => fact(&format!("cannot be used ({fault})")).help(
            "it must be a version 3 certificate with subjectAltName, and not an authority's own",
        ),
    }
}
