//! Build contexts: a folder as one tar, and from that tar, what each COPY or ADD takes.
#![allow(unused)]
use std::io::Write;
use std::path::Path;

use crate::dockerfile::Copy;
use crate::{Digest, Result};

/// Writes the folder as a plain tar, in a fixed order and owned by root. Links stay links. It leaves
/// out what `DOCKERFILE.dockerignore` names, or without that file, the folder's `.dockerignore`.
pub fn pack(folder: &Path, dockerfile: Option<&Path>, out: impl Write) -> Result<()> {
    todo!()
}

/// Writes what an expanded COPY or ADD takes from a context, as the selection that the agent places.
/// The context is a tar, perhaps compressed; it and the result may each unpack to `limit` bytes.
///
/// The digest covers names, contents, links and permissions, but not times. Write to
/// [`std::io::sink`] to get the digest alone.
pub fn select(context: &Path, copy: &Copy, limit: u64, out: impl Write) -> Result<Digest> {
    todo!()
}
