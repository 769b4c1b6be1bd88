//! SHA-256 digests as registries write them, and readers that compute and check them.

use std::fmt;
use std::io::{self, BufReader, Read, Write};
use std::str::FromStr;

use forkling_archive::invalid;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::error::{Error, Result};
use crate::stream::{BUFFER, Watched};

/// Shown, parsed and serialized as `sha256:` and 64 hexadecimal digits, so it is safe in a file's name.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest([u8; 32]);

impl Digest {
    /// The SHA-256 of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub(crate) fn finish(hasher: Sha256) -> Self {
        Self(hasher.finalize().into())
    }

    /// Copies a stream, and returns the digest and the number of its bytes.
    pub(crate) fn copy(from: impl Read, mut to: impl Write) -> io::Result<(Self, u64)> {
        let mut hasher = Sha256::new();
        let bytes = io::copy(&mut BufReader::with_capacity(BUFFER, hashed(from, &mut hasher)), &mut to)?;
        Ok((Self::finish(hasher), bytes))
    }

    /// The digits alone.
    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut bytes = [0; 32];
        let decoded = text.strip_prefix("sha256:").map(|digits| hex::decode_to_slice(digits, &mut bytes));
        let expected = "sha256: and 64 hexadecimal digits";
        ensure!(decoded == Some(Ok(())), "{text:?} is not a digest: expected {expected}");
        Ok(Self(bytes))
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "sha256:{}", self.hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// Gives `hasher` all that is read.
pub fn hashed(stream: impl Read, hasher: &mut Sha256) -> impl Read {
    Watched(stream, |bytes| hasher.write_all(bytes))
}

/// Fails, rather than ends, if the digest is not the expected one.
pub fn checked(stream: impl Read, expected: Digest, what: String) -> impl Read {
    let mut hasher = Sha256::new();
    Watched(stream, move |bytes| {
        if !bytes.is_empty() {
            return hasher.write_all(bytes);
        }
        let found = Digest::finish(hasher.clone());
        if found == expected { Ok(()) } else { Err(mismatch(&what, &found, &expected)) }
    })
}

pub fn mismatch(what: &str, found: &Digest, expected: &Digest) -> io::Error {
    invalid(format!("{what} is damaged: its digest is {found}, and should be {expected}"))
}
