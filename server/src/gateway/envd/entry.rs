//! A file's details in the SDKs' form.

use forkling_protocol::Details;
use jiff::Timestamp;
use rustix::fs::FileType;
use serde_json::{Value, json};

/// Protobuf's timestamps begin with the year 1, and the SDKs refuse a whole listing for one that is earlier.
const EARLIEST_SECOND: i64 = -62_135_596_800;

pub(super) fn name(path: &str) -> &str {
    path.rsplit('/').find(|part| !part.is_empty()).unwrap_or(path)
}

pub(super) fn entry(details: &Details) -> Value {
    let (kind, letter) = match FileType::from_raw_mode(details.mode) {
        FileType::Directory => ("FILE_TYPE_DIRECTORY", 'd'),
        FileType::Symlink => ("FILE_TYPE_SYMLINK", 'l'),
        // The SDKs leave an entry of no known type out of their listings.
        FileType::Fifo => ("FILE_TYPE_FILE", 'p'),
        FileType::Socket => ("FILE_TYPE_FILE", 's'),
        FileType::CharacterDevice => ("FILE_TYPE_FILE", 'c'),
        FileType::BlockDevice => ("FILE_TYPE_FILE", 'b'),
        FileType::RegularFile | FileType::Unknown => ("FILE_TYPE_FILE", '-'),
    };
    let rights = "rwxrwxrwx"
        .char_indices()
        .map(|(at, right)| if details.mode & (0o400 >> at) == 0 { '-' } else { right });
    let second = details.modified_unix_seconds.clamp(EARLIEST_SECOND, Timestamp::MAX.as_second());
    let modified = Timestamp::new(second, details.modified_nanos.min(999_999_999).cast_signed());
    json!({
        "name": name(&details.path),
        "type": kind,
        "path": details.path,
        "size": details.size.min(i64::MAX.cast_unsigned()).to_string(),
        "mode": details.mode & 0o777,
        "permissions": std::iter::once(letter).chain(rights).collect::<String>(),
        "owner": details.owner,
        "group": details.group,
        "modifiedTime": modified.unwrap_or_default().to_string(),
        "isSymlink": details.link_target.is_some(),
        "symlinkTarget": details.link_target,
        "metadata": details.metadata,
    })
}
