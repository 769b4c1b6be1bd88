//! A server's certificate, from an authority of the test's own.

use std::process::Command;

use super::Outcome;

pub struct Certificate {
    pub authority: String,
    pub certificate: String,
    pub key: String,
    _folder: tempfile::TempDir,
}

impl Certificate {
    /// `names` is written as OpenSSL's `subjectAltName`.
    pub fn new(names: &str) -> Self {
        let script = r#"make='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
            $make -subj /CN=authority -out authority.pem -keyout authority.key
            $make -subj /CN=server -out cert.pem -keyout key.pem -CA authority.pem -CAkey authority.key \
                -addext basicConstraints=CA:FALSE -addext "subjectAltName=$0""#;
        let folder = tempfile::tempdir().unwrap();
        Outcome::of(Command::new("sh").args(["-ec", script, names]).current_dir(folder.path()), &[]).ok();
        let [authority, certificate, key] = ["authority.pem", "cert.pem", "key.pem"]
            .map(|name| folder.path().join(name).display().to_string());
        Self { authority, certificate, key, _folder: folder }
    }

    /// Those of `forkling serve`.
    pub fn flags(&self) -> [&str; 4] {
        ["--tls-cert", &self.certificate, "--tls-key", &self.key]
    }
}
