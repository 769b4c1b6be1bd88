//! The tokens of sandboxes and volumes, and the signatures of file URLs.
//!
//! A token is derived from the home's key, its subject's id, and the id of the key that it was given to. So it is stored
//! nowhere, differs for every fork, and ends when that key is revoked.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use forkling_engine::{KeyInfo, Project, Role};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::daemon::Daemon;
use crate::http::{Problem, Result};

#[derive(Clone, Copy)]
pub(crate) enum Token {
    /// For commands, files and code.
    Access,
    /// For its ports.
    Traffic,
    /// For a volume's files.
    Volume,
}

impl Token {
    pub const ACCESS_HEADER: &str = "x-access-token";
    pub const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";

    /// The caller's.
    pub fn of(self, daemon: &Daemon, subject: &str) -> String {
        self.for_key(daemon, &daemon.caller.id, subject)
    }

    fn for_key(self, daemon: &Daemon, key: &str, subject: &str) -> String {
        let purpose = match self {
            Self::Access => "forkling 2026 sandbox access token",
            Self::Traffic => "forkling 2026 sandbox traffic token",
            Self::Volume => "forkling 2026 volume token",
        };
        let prefix = if key == KeyInfo::HOME { String::new() } else { format!("{key}_") };
        let secret = blake3::derive_key(purpose, daemon.home_key.as_bytes());
        format!("{prefix}{}", blake3::keyed_hash(&secret, format!("{prefix}{subject}").as_bytes()))
    }

    /// The key that `offered` was given to, if it is such a token for `subject`.
    pub fn issuer(self, daemon: &Daemon, subject: &str, offered: &[u8]) -> Option<KeyInfo> {
        let key = str::from_utf8(offered).ok()?.split_once('_').map_or(KeyInfo::HOME, |(key, _)| key);
        daemon.key_by_id(key).filter(|_| offered.ct_eq(self.for_key(daemon, key, subject).as_bytes()).into())
    }
}

/// The keys that can have been given a token for one of the sandboxes of the handle's project.
pub(crate) fn possible_issuers(daemon: &Daemon) -> Vec<KeyInfo> {
    let of_default =
        daemon.engine.in_project(&Project::default()).map(|engine| engine.keys()).unwrap_or_default();
    let own = daemon.engine.keys().into_iter().filter(|key| key.role >= Role::User);
    [KeyInfo::of_home()]
        .into_iter()
        .chain(of_default.into_iter().filter(KeyInfo::is_operator))
        .chain(own)
        .collect()
}

/// What the query of a signed URL claims.
#[derive(serde::Deserialize)]
pub(crate) struct Signed {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: String,
    signature_expiration: Option<i64>,
}

impl Signed {
    /// Whether it has the form of a signature: a version and a SHA-256 digest.
    pub fn is_well_formed(&self) -> bool {
        let digest = self.signature.strip_prefix("v1_").unwrap_or_default().replace(' ', "+");
        STANDARD_NO_PAD.decode(digest).is_ok_and(|digest| digest.len() == Sha256::output_size())
    }

    pub fn check_expiry(&self) -> Result<()> {
        let is_expired =
            self.signature_expiration.is_some_and(|time| time < jiff::Timestamp::now().as_second());
        if is_expired { Err(Problem::unauthorized("signature is already expired")) } else { Ok(()) }
    }

    /// `operation` is `read` or `write`.
    pub fn is_by(&self, daemon: &Daemon, key: &KeyInfo, sandbox: &str, operation: &str) -> bool {
        let Self { path, username, signature, signature_expiration } = self;
        let expiry = signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
        let signed = format!(
            "{path}:{operation}:{username}:{}{expiry}",
            Token::Access.for_key(daemon, &key.id, sandbox)
        );
        let expected = format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(signed)));
        // A plus that was not escaped arrives as a space.
        expected.as_bytes().ct_eq(signature.replace(' ', "+").as_bytes()).into()
    }
}
