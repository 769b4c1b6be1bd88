//! Moves files to or from the host, a frame at a time. `replace`, `pack` and `unpack` work as `cp` does: with their
//! owner's rights, and with paths as the kernel reads them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;
use std::thread;

use forkling_archive::copy;
use forkling_protocol::Reply;
use forkling_protocol::frame::{CHUNK, Kind};
use forkling_protocol::stream::{DataReader, DataWriter, read_frame, write_frame};
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;

use super::details::replace_metadata;
use super::paths::{is_missing, make_parents, not_found};
use crate::answer::{Context, Result, reply};
use crate::users::User;

type Metadata = BTreeMap<String, String>;

/// Without the first, a named pipe would hold the thread for ever.
const FLAGS: i32 = libc::O_NONBLOCK | libc::O_NOCTTY;

/// Reads to the end and never asks for the size, which is 0 for the kernel's files.
pub fn download(mut connection: &File, path: &Path, offset: u64) -> Result<()> {
    let cannot = format!("cannot read {}", path.display());
    let mut file = match File::options().read(true).custom_flags(FLAGS).open(path) {
        Err(error) if is_missing(&error) => return Err(not_found(error, path)),
        file => file.context(&cannot)?,
    };
    if offset > 0 {
        rustix::fs::seek(&file, rustix::fs::SeekFrom::Start(offset)).context(&cannot)?;
    }
    let mut buffer = vec![0; CHUNK];
    loop {
        match file.read(&mut buffer).context(&cannot)? {
            0 => return write_frame(&mut connection, Kind::END, &[]),
            length => write_frame(&mut connection, Kind::DATA, &buffer[..length])?,
        }
    }
}

/// Writes in place, so that watchers see a write to this name, and the file keeps its mode and its hard links.
/// An old file is not touched until all of the new one has arrived and has room.
pub fn upload(connection: &File, path: &Path, owner: &User, metadata: &Metadata) -> Result<()> {
    let cannot = format!("cannot write {}", path.display());
    make_parents(path, owner).context(&cannot)?;
    let staged = if is_ordinary(path) { Some(stage(connection, &cannot)?) } else { None };
    let is_new = fs::symlink_metadata(path).is_err();
    let mut options = File::options();
    options.write(true).create(true).truncate(staged.is_none()).mode(0o644).custom_flags(FLAGS);
    let mut file = options.open(path).context(&cannot)?;
    let fill = || {
        let found = file.metadata().context(&cannot)?;
        if let Some(staged) = &staged {
            reserve(&file, found.len(), staged.metadata().context(&cannot)?.len()).context(&cannot)?;
        }
        let (uid, gid) = owner.ids();
        if is_new || is_ordinary(path) && (found.uid(), found.gid()) != (uid, gid) {
            fchown(&file, Some(uid), Some(gid)).context(&cannot)?;
        }
        replace_metadata(path, metadata).context(format_args!("{cannot} with its metadata"))?;
        let Some(mut staged) = staged else { return receive(connection, &mut file, &cannot) };
        io::copy(&mut staged, &mut file).and_then(|length| file.set_len(length)).context(&cannot)
    };
    fill().inspect_err(|_| {
        if is_new {
            let _ = fs::remove_file(path);
        }
    })
}

/// Devices and the kernel's files, such as /dev/null or a sysctl, have no contents to lose and keep their owner.
fn is_ordinary(path: &Path) -> bool {
    path.is_file() && statvfs(path).is_ok_and(|disk| disk.f_blocks > 0)
}

fn receive(mut connection: &File, file: &mut File, cannot: &str) -> Result<()> {
    loop {
        let frame = read_frame(&mut connection)?;
        match frame.kind {
            Kind::DATA => file.write_all(&frame.payload).context(cannot)?,
            Kind::END => return Ok(()),
            _ => {}
        }
    }
}

/// Receives into a file on the root disk that has no name, and so leaves nothing behind.
fn stage(connection: &File, cannot: &str) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
    let mut staged = options.open("/").context(cannot)?;
    receive(connection, &mut staged, cannot)?;
    staged.rewind().context(cannot)?;
    Ok(staged)
}

/// Allocates the blocks for `new_length` bytes without changing the contents.
fn reserve(file: &File, old_length: u64, new_length: u64) -> io::Result<()> {
    if new_length == 0 {
        return Ok(());
    }
    match fallocate(file, FallocateFlags::KEEP_SIZE, 0, new_length) {
        Ok(()) | Err(Errno::NOTSUP) => Ok(()),
        Err(error) => {
            // Gives back the blocks that it did get.
            let _ = file.set_len(old_length);
            Err(error.into())
        }
    }
}

pub fn replace(connection: &File, path: &str, owner: &User, mode: Option<u32>) -> Result<()> {
    as_user(owner, path, |path| {
        let fill = |file: &mut File| io::copy(&mut DataReader::new(connection, drop), file).map(drop);
        copy::write_file(path, mode, fill).context(format_args!("cannot write {}", path.display()))?;
        reply(connection, &Reply::Done)
    })
}

pub fn pack(connection: &File, path: &str, owner: &User) -> Result<()> {
    as_user(owner, path, |path| {
        let mut out = DataWriter::new(connection);
        let skip =
            |path: &Path| drop(reply(connection, &Reply::Skipped { path: path.display().to_string() }));
        copy::pack(path, &mut out, skip).context("cannot read in the sandbox")?;
        out.finish()
    })
}

pub fn unpack(connection: &File, path: &str, owner: &User, name: Option<&str>) -> Result<()> {
    as_user(owner, path, |path| {
        copy::unpack(DataReader::new(connection, drop), path, name).context("cannot write in the sandbox")?;
        reply(connection, &Reply::Done)
    })
}

/// Rights cannot be taken back, so they go to a thread that ends with the operation.
fn as_user(user: &User, path: &str, work: impl FnOnce(&Path) -> Result<()> + Send) -> Result<()> {
    let path = Path::new(&user.home).join(path.strip_prefix("~/").unwrap_or(path));
    let run = || {
        user.credentials.assume().context("cannot change user")?;
        work(&path)
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, run).context("cannot start a thread")?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
