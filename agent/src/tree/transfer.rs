//! Moves one file's bytes to or from the host, a frame at a time.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

use forkling_protocol::frame::{CHUNK, Kind};
use forkling_protocol::stream::{read_frame, write_frame};

use super::details::replace_metadata;
use super::{is_missing, make_parents, not_found};
use crate::failure::{Context, Result};
use crate::users::User;

/// Without the first, a named pipe would hold the thread for ever.
const FLAGS: i32 = libc::O_NONBLOCK | libc::O_NOCTTY;

/// Reads to the end and never asks for the size, which is 0 for the kernel's files.
pub fn download(mut connection: &File, path: &Path) -> Result<()> {
    let cannot = format!("cannot read {}", path.display());
    let mut file = match File::options().read(true).custom_flags(FLAGS).open(path) {
        Err(error) if is_missing(&error) => return Err(not_found(error, path)),
        file => file.context(&cannot)?,
    };
    let mut buffer = vec![0; CHUNK];
    loop {
        match file.read(&mut buffer).context(&cannot)? {
            0 => return write_frame(&mut connection, Kind::END, &[]),
            length => write_frame(&mut connection, Kind::DATA, &buffer[..length])?,
        }
    }
}

/// Writes in place, so that watchers see a write to this name, and no room is needed for a second copy.
pub fn upload(
    mut connection: &File,
    path: &Path,
    owner: &User,
    metadata: &BTreeMap<String, String>,
) -> Result<()> {
    let cannot = format!("cannot write {}", path.display());
    make_parents(path, owner).context(&cannot)?;
    let is_new = fs::symlink_metadata(path).is_err();
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o644).custom_flags(FLAGS);
    let mut file = options.open(path).context(&cannot)?;
    let mut fill = || {
        let found = file.metadata().context(&cannot)?;
        let (uid, gid) = (owner.credentials.uid.as_raw(), owner.credentials.gid.as_raw());
        // Devices and the kernel's files, such as /dev/null or a sysctl, keep their owner.
        let is_ordinary = found.is_file() && rustix::fs::fstatvfs(&file).is_ok_and(|disk| disk.f_blocks > 0);
        if is_new || is_ordinary && (found.uid(), found.gid()) != (uid, gid) {
            fchown(&file, Some(uid), Some(gid)).context(&cannot)?;
        }
        replace_metadata(path, metadata).context(format_args!("{cannot} with its metadata"))?;
        loop {
            let frame = read_frame(&mut connection)?;
            match frame.kind {
                Kind::DATA => file.write_all(&frame.payload).context(&cannot)?,
                Kind::END => return Ok(()),
                _ => {}
            }
        }
    };
    fill().inspect_err(|_| {
        if is_new {
            let _ = fs::remove_file(path);
        }
    })
}
