//! Where a daemon is, and how its certificate is checked.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use forkling_engine::{Error, ErrorKind, Result};
use hyper::Uri;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

#[derive(Clone)]
pub(super) struct Endpoint {
    /// The host and the port.
    pub address: String,
    pub tls: Option<(TlsConnector, ServerName<'static>)>,
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// Those in the PEM file, or else this machine's.
fn roots(authority: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let Some(path) = authority else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(roots);
    };
    let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    roots.add_parsable_certificates(certificates.map_err(Error::on_file("read", path))?);
    ensure!(!roots.is_empty(), invalid(format!("{} has no certificate in PEM", path.display())));
    Ok(roots)
}

impl Endpoint {
    /// The address that a daemon on this machine has published.
    pub fn local(url: &str) -> Self {
        Self { address: url.trim_start_matches("http://").to_owned(), tls: None }
    }

    pub fn parse(url: &str, authority: Option<&Path>) -> Result<Self> {
        let malformed =
            || invalid(format!("{url:?} is not a daemon's address; write https://HOST or https://HOST:PORT"));
        let uri: Uri = url.parse().map_err(|_| malformed())?;
        let is_bare = uri.path() == "/" && uri.query().is_none() && !url.contains('@');
        let host = uri.host().filter(|_| is_bare).ok_or_else(malformed)?;
        let bare_host = host.trim_matches(['[', ']']);
        let address = |usual_port| format!("{host}:{}", uri.port_u16().unwrap_or(usual_port));
        if uri.scheme_str() == Some("http") {
            let is_loopback =
                host == "localhost" || bare_host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
            ensure!(is_loopback, invalid(format!("{url} would send the key in the clear; use https://")));
            return Ok(Self { address: address(80), tls: None });
        }
        let name =
            ServerName::try_from(bare_host.to_owned()).ok().filter(|_| uri.scheme_str() == Some("https"));
        let name = name.ok_or_else(malformed)?;
        #[allow(deprecated, reason = "its successor takes minutes to build, and on some hosts CMake")]
        let builder = ClientConfig::builder_with_provider(ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().expect("ring has ciphers for each");
        let config = builder.with_root_certificates(roots(authority)?).with_no_client_auth();
        Ok(Self { address: address(443), tls: Some((Arc::new(config).into(), name)) })
    }
}
