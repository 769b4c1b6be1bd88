//! One side of a comparison, and how its paths are written.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write as _;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use forkling_protocol::Surveyed;
use rustix::fs::FileType;

use crate::{Result, format_size};

/// Files that do not change.
pub(crate) trait Files {
    /// All at and below the roots.
    fn all(&self) -> &BTreeMap<String, Surveyed>;

    /// When they stopped changing.
    fn sealed_at(&self) -> SystemTime;

    fn open(&self, path: &str) -> Result<Box<dyn Read>>;

    /// What is at a path that may lie outside the roots.
    fn look_up(&self, path: &str) -> Result<Option<FileType>>;

    fn kind_of(&self, path: &str) -> Result<Option<FileType>> {
        let folder =
            path.rsplit_once('/').map_or("/", |(folder, _)| if folder.is_empty() { "/" } else { folder });
        match self.all().get(folder).map(kind) {
            Some(FileType::Directory) => Ok(self.all().get(path).map(kind)),
            _ => self.look_up(path),
        }
    }

    fn contents(&self, path: &str, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.open(path)?.take(limit + 1).read_to_end(&mut bytes);
        let len = read.map_err(|error| failed!("cannot read {path:?}: {error}"))?;
        ensure!(len as u64 <= limit, invalid!("{path:?} has over {}", format_size(limit)));
        Ok(bytes)
    }
}

pub(super) fn kind(file: &Surveyed) -> FileType {
    FileType::from_raw_mode(file.mode)
}

/// As a survey writes it: `\` and each byte that is not UTF-8 become `\xNN`.
pub(super) fn escape(path: &Path) -> String {
    let mut text = String::new();
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        text += &chunk.valid().replace('\\', r"\x5c");
        chunk.invalid().iter().for_each(|byte| _ = write!(text, r"\x{byte:02x}"));
    }
    text
}

pub(super) fn unescape(text: &str) -> PathBuf {
    let mut bytes = Vec::with_capacity(text.len());
    let mut rest = text.as_bytes();
    while let Some((first, later)) = rest.split_first() {
        let escaped = rest.strip_prefix(br"\x").and_then(|digits| hex::decode(digits.get(..2)?).ok());
        bytes.push(escaped.as_ref().map_or(*first, |byte| byte[0]));
        rest = if escaped.is_some() { &rest[4..] } else { later };
    }
    OsString::from_vec(bytes).into()
}
