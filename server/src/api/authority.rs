//! The home's own certificate authority, which can vouch only for names under `localhost`.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use forkling_engine::{Error, Home, Result};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CidrSubnet, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints,
    PublicKeyData,
};
use rustix::rand::{GetRandomFlags, getrandom};

/// The domain of the default preview addresses. It never leads beyond the machine (RFC 6761).
pub(crate) const DOMAIN: &str = "localhost";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// It follows from its key alone, which is made at first use.
pub struct Authority {
    parameters: CertificateParams,
    key: KeyPair,
}

/// Reads a file, after making it for its owner alone if it is missing. Of two processes, one makes it.
fn read_or_create(path: &Path, make: impl FnOnce() -> Result<String>) -> Result<String> {
    if !path.exists() {
        let contents = make()?;
        let created = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path)).and_then(|mut file| {
            file.write_all(contents.as_bytes())?;
            file.as_file().sync_all()?;
            Ok(file.persist_noclobber(path).map(drop)?)
        });
        if !created.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
            created.map_err(Error::on_file("write", path))?;
        }
    }
    fs::read_to_string(path).map_err(Error::on_file("read", path))
}

fn named(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

impl Authority {
    /// The path of the authority's certificate, in PEM. Nothing here makes anybody trust it.
    pub fn certificate_file(home: &Home) -> Result<PathBuf> {
        home.create()?;
        let Self { parameters, key } = Self::of(home)?;
        let path = home.path().join(format!("ca-{}.pem", fingerprint(&key)));
        read_or_create(&path, || Ok(parameters.self_signed(&key).map_err(Error::failed)?.pem()))?;
        Ok(path)
    }

    pub(crate) fn of(home: &Home) -> Result<Self> {
        let path = home.path().join("ca-key.pem");
        let pem = read_or_create(&path, || Ok(KeyPair::generate().map_err(Error::failed)?.serialize_pem()))?;
        let damaged = |error| {
            Error::failed(format!("cannot use {}: {error}; delete it to get a new one", path.display()))
        };
        let key = KeyPair::from_pem(&pem).map_err(damaged)?;

        let mut parameters = CertificateParams::default();
        parameters.distinguished_name = named(&format!("Forkling previews {}", fingerprint(&key)));
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // A kind of name that no constraint mentions would be unlimited.
        let addresses = [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])];
        parameters.name_constraints = Some(NameConstraints {
            permitted_subtrees: vec![GeneralSubtree::DnsName(DOMAIN.to_owned())],
            excluded_subtrees: addresses.map(GeneralSubtree::IpAddress).into(),
        });
        Ok(Self { parameters, key })
    }

    /// A server's certificate for one name. Clients refuse a wildcard right above `localhost`.
    pub(crate) fn certify(&self, name: &str, key: &KeyPair) -> Result<Certificate> {
        let mut parameters = CertificateParams::new([name.to_owned()]).map_err(Error::failed)?;
        parameters.distinguished_name = named("Forkling preview");
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        parameters.not_before = (SystemTime::now() - DAY).into();
        parameters.not_after = (SystemTime::now() + 7 * DAY).into();
        // Firefox refuses a second certificate with the same number.
        let mut serial = [0; 16];
        getrandom(&mut serial, GetRandomFlags::empty()).map_err(Error::failed)?;
        parameters.serial_number = Some(serial.to_vec().into());
        parameters.signed_by(key, &Issuer::from_params(&self.parameters, &self.key)).map_err(Error::failed)
    }
}

fn fingerprint(key: &KeyPair) -> String {
    hex::encode(&blake3::hash(key.der_bytes()).as_bytes()[..4])
}
