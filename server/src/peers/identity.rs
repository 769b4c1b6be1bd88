//! Mutual TLS from the fleet's secret. Every daemon derives the same authority, and trusts no other.

use std::sync::Arc;

use forkling_engine::{Error, Result};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};

/// Every daemon's certificate has this name, since any may be at any address.
const NAME: &str = "peer.forkling.invalid";
/// What comes before an Ed25519 seed in PKCS #8 (RFC 8410).
const ED25519_PREFIX: [u8; 16] = *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// What a connection between daemons is for. A client's request, whatever its path, can only be on the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Channel {
    Control,
    Forwarding,
}

impl Channel {
    pub const ALL: [Self; 2] = [Self::Control, Self::Forwarding];

    /// Its name in ALPN.
    pub fn protocol(self) -> &'static [u8] {
        match self {
            Self::Control => b"forkling-control/1",
            Self::Forwarding => b"forkling-forward/1",
        }
    }
}

pub(crate) struct Identity {
    pub server: Arc<ServerConfig>,
    clients: [TlsConnector; 2],
}

impl Identity {
    pub fn new(secret: &str) -> Result<Self> {
        Self::derive(secret)
            .map_err(|error| Error::failed(format!("cannot set up TLS between daemons: {error}")))
    }

    fn derive(secret: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let seed = blake3::derive_key("forkling 2027 fleet authority", secret.as_bytes());
        let authority_key = PrivatePkcs8KeyDer::from([&ED25519_PREFIX[..], &seed].concat());
        let authority_key = KeyPair::from_pkcs8_der_and_sign_algo(&authority_key, &PKCS_ED25519)?;
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "Forkling fleet");
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let mut roots = RootCertStore::empty();
        roots.add(authority.self_signed(&authority_key)?.into())?;
        let roots = Arc::new(roots);

        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let certificate =
            CertificateParams::new([NAME.into()])?.signed_by(&key, &Issuer::new(authority, authority_key))?;
        let chain = || vec![certificate.der().clone()];
        let key = || PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        #[allow(deprecated, reason = "its successor takes minutes to build, and on some hosts CMake")]
        let provider = Arc::new(ring::default_provider());

        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?,
            )
            .with_single_cert(chain(), key())?;
        server.alpn_protocols = Channel::ALL.map(|channel| channel.protocol().to_vec()).into();
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain(), key())?;
        let connector = |channel: Channel| {
            let mut client = client.clone();
            client.alpn_protocols = vec![channel.protocol().to_vec()];
            Arc::new(client).into()
        };
        Ok(Self { server: server.into(), clients: Channel::ALL.map(connector) })
    }

    pub(super) fn connector(&self, channel: Channel) -> (&TlsConnector, ServerName<'static>) {
        (&self.clients[channel as usize], NAME.try_into().expect("it is a host name"))
    }
}
