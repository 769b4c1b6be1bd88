//! The certificate that the daemon shows: the operator's, or else one from the home's own authority.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use forkling_engine::{Error, ErrorKind, Home, Result};
use rcgen::KeyPair;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert, WantsServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{ConfigBuilder, ServerConfig};

use crate::api::authority::{Authority, DOMAIN};

#[derive(Clone)]
pub(crate) struct Tls {
    pub acceptor: TlsAcceptor,
    /// Whether other machines must use it.
    pub is_required: bool,
}

fn builder() -> ConfigBuilder<ServerConfig, WantsServerCert> {
    #[allow(deprecated, reason = "its successor takes minutes to build, and on some hosts CMake")]
    let builder = ServerConfig::builder_with_provider(ring::default_provider().into());
    builder.with_safe_default_protocol_versions().expect("ring has ciphers for each").with_no_client_auth()
}

impl Tls {
    pub fn from_files(certificate: &Path, key: &Path) -> Result<Self> {
        let invalid = |path: &Path, error: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Invalid, format!("cannot use {} for TLS: {error}", path.display()))
        };
        let chain =
            CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let chain = chain.map_err(|error| invalid(certificate, &error))?;
        let key = PrivateKeyDer::from_pem_file(key).map_err(|error| invalid(key, &error))?;
        let config = builder().with_single_cert(chain, key).map_err(|error| invalid(certificate, &error))?;
        Ok(Self { acceptor: Arc::new(config).into(), is_required: true })
    }

    pub fn for_previews(home: &Home) -> Self {
        let previews = Previews { home: home.clone(), keys: OnceLock::new() };
        Self {
            acceptor: Arc::new(builder().with_cert_resolver(Arc::new(previews))).into(),
            is_required: false,
        }
    }
}

/// Certifies each name as it is asked for.
#[derive(derive_more::Debug)]
#[debug("Previews")]
struct Previews {
    home: Home,
    /// The authority, and the one key of all its certificates. Most daemons never need them.
    keys: OnceLock<(Authority, KeyPair)>,
}

impl Previews {
    fn certify(&self, name: &str) -> Result<CertifiedKey> {
        let (authority, key) = match self.keys.get() {
            Some(keys) => keys,
            None => {
                let keys = (Authority::of(&self.home)?, KeyPair::generate().map_err(Error::failed)?);
                self.keys.get_or_init(|| keys)
            }
        };
        let chain = vec![authority.certify(name, key)?.into()];
        let signer = ring::sign::any_ecdsa_type(&PrivatePkcs8KeyDer::from(key.serialized_der()).into());
        Ok(CertifiedKey::new(chain, signer.map_err(Error::failed)?))
    }
}

impl ResolvesServerCert for Previews {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().filter(|name| name.rsplit('.').next() == Some(DOMAIN))?;
        let certified = self.certify(name).inspect_err(|error| tracing::warn!("cannot serve HTTPS: {error}"));
        certified.ok().map(Arc::new)
    }
}
