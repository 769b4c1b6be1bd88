//! SHA-256 digests as registries write them, and readers that compute and check them.

use std::fmt;
use std::io::{self, BufReader, Read, Write};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::error::{Error, Result, invalid};
use crate::stream::{BUFFER, bad_data};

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
        let mut from = BufReader::with_capacity(BUFFER, Hashed::new(from));
        let bytes = io::copy(&mut from, &mut to)?;
        Ok((from.get_ref().digest(), bytes))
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
        match text.strip_prefix("sha256:").map(|digits| hex::decode_to_slice(digits, &mut bytes)) {
            Some(Ok(())) => Ok(Self(bytes)),
            _ => invalid(format!("{text:?} is not a digest: expected sha256: and 64 hexadecimal digits")),
        }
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

pub struct Hashed<R> {
    stream: R,
    hasher: Sha256,
}

impl<R> Hashed<R> {
    pub fn new(stream: R) -> Self {
        Self { stream, hasher: Sha256::new() }
    }

    /// Of what has been read.
    pub fn digest(&self) -> Digest {
        Digest::finish(self.hasher.clone())
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        Ok(length)
    }
}

/// Fails, rather than ends, if the digest is not the expected one.
pub struct Checked<R> {
    stream: Hashed<R>,
    expected: Digest,
    what: String,
}

impl<R> Checked<R> {
    pub fn new(stream: R, expected: Digest, what: String) -> Self {
        Self { stream: Hashed::new(stream), expected, what }
    }
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        if length == 0 && !buffer.is_empty() && self.stream.digest() != self.expected {
            return Err(mismatch(&self.what, &self.stream.digest(), &self.expected));
        }
        Ok(length)
    }
}

pub fn mismatch(what: &str, found: &Digest, expected: &Digest) -> io::Error {
    bad_data(format!("{what} is damaged: its digest is {found}, and should be {expected}"))
}
