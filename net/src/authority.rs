//! The certificate authority with which the proxy ends a guest's TLS. Only guests are told to trust it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PublicKeyData,
};
use rustix::rand::{GetRandomFlags, getrandom};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;

use crate::outside::crypto;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Vouches for any name.
pub struct ProxyAuthority {
    issuer: Issuer<'static, KeyPair>,
    /// The one key of all its certificates.
    server_key: KeyPair,
    certificate: String,
}

fn named(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

/// They follow from the key, so that guests can tell the authorities of two homes apart.
fn parameters(key: &KeyPair) -> CertificateParams {
    let mark = key.der_bytes().last_chunk().copied().map_or(0, u32::from_be_bytes);
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = named(&format!("Forkling egress proxy {mark:08x}"));
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters
}

impl ProxyAuthority {
    /// A new key and its certificate, in PEM.
    pub fn generate() -> io::Result<[String; 2]> {
        let key = KeyPair::generate().map_err(io::Error::other)?;
        Ok([key.serialize_pem(), parameters(&key).self_signed(&key).map_err(io::Error::other)?.pem()])
    }

    /// The authority with those.
    pub fn new([key, certificate]: [String; 2]) -> io::Result<Self> {
        let key = KeyPair::from_pem(&key).map_err(io::Error::other)?;
        let server_key = KeyPair::generate().map_err(io::Error::other)?;
        Ok(Self { issuer: Issuer::new(parameters(&key), key), server_key, certificate })
    }

    /// Its certificate, in PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// Stands in for the server `name`, and offers only HTTP/1.1.
    pub(crate) fn acceptor(&self, name: &str) -> io::Result<TlsAcceptor> {
        let mut parameters = CertificateParams::new([name.to_owned()]).map_err(io::Error::other)?;
        parameters.distinguished_name = named("Forkling egress proxy");
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        parameters.not_before = (SystemTime::now() - DAY).into();
        parameters.not_after = (SystemTime::now() + 7 * DAY).into();
        let mut serial = [0; 16];
        getrandom(&mut serial, GetRandomFlags::empty())?;
        parameters.serial_number = Some(serial.to_vec().into());
        let certificate = parameters.signed_by(&self.server_key, &self.issuer).map_err(io::Error::other)?;
        let key = PrivatePkcs8KeyDer::from(self.server_key.serialize_der());
        let builder = ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
        let builder = builder.expect("ring has ciphers for each").with_no_client_auth();
        let mut config =
            builder.with_single_cert(vec![certificate.into()], key.into()).map_err(io::Error::other)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}
