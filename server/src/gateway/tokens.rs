//! Each sandbox's tokens, and the signatures of its file URLs.
//!
//! A token is derived from the daemon's key and the sandbox's id. So it is stored nowhere, differs for every
//! fork, and changes with the key.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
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
}

impl Token {
    pub fn of(self, daemon: &Daemon, sandbox: &str) -> String {
        let purpose = match self {
            Self::Access => "forkling 2026 sandbox access token",
            Self::Traffic => "forkling 2026 sandbox traffic token",
        };
        blake3::keyed_hash(&blake3::derive_key(purpose, daemon.key.as_bytes()), sandbox.as_bytes())
            .to_string()
    }

    pub fn header(self) -> &'static str {
        match self {
            Self::Access => "x-access-token",
            Self::Traffic => "e2b-traffic-access-token",
        }
    }

    pub fn is_in(self, headers: &axum::http::HeaderMap, daemon: &Daemon, sandbox: &str) -> bool {
        let offered = headers.get(self.header());
        offered.is_some_and(|offered| offered.as_bytes().ct_eq(self.of(daemon, sandbox).as_bytes()).into())
    }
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
    pub fn is_by(&self, daemon: &Daemon, sandbox: &str, operation: &str) -> bool {
        let Self { path, username, signature, signature_expiration } = self;
        let expiry = signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
        let signed = format!("{path}:{operation}:{username}:{}{expiry}", Token::Access.of(daemon, sandbox));
        let expected = format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(signed)));
        // A plus that was not escaped arrives as a space.
        expected.as_bytes().ct_eq(signature.replace(' ', "+").as_bytes()).into()
    }
}
