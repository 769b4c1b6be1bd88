//! File operations, with the rights of a given user and in bounded memory.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread;

use forkling_protocol::stream::{DataReader, DataWriter};
use forkling_protocol::{Entry, FailureKind, FileOperation, Reply, archive};

use crate::failure::{Context, Result, failure};
use crate::server::{reply, unsupported};
use crate::users;

pub fn handle(connection: &File, path: &str, user: Option<&str>, operation: FileOperation) -> Result<()> {
    if path.is_empty() {
        return Err(failure(FailureKind::Invalid, "the path is empty"));
    }
    let found = users::find(user)?;
    let home = Path::new(&found.home);
    let run = || perform(connection, &home.join(path), home, operation);
    if user.is_none() {
        return run();
    }
    // Rights cannot be taken back, so they go to a thread that ends with the operation.
    thread::scope(|scope| {
        let as_user = || found.credentials.assume().context("cannot change user").and_then(|()| run());
        let thread = thread::Builder::new().spawn_scoped(scope, as_user).context("cannot start a thread")?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn perform(connection: &File, path: &Path, home: &Path, operation: FileOperation) -> Result<()> {
    let cannot = |verb| format!("cannot {verb} {}", path.display());
    match operation {
        FileOperation::Stat => {
            return reply(connection, &Reply::Entry(describe(path).context(cannot("find"))?));
        }
        FileOperation::List => {
            for entry in fs::read_dir(path).context(cannot("list"))? {
                match entry.and_then(|entry| describe(&entry.path())) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    entry => reply(connection, &Reply::Entry(entry.context(cannot("list"))?))?,
                }
            }
        }
        FileOperation::Read => {
            let mut out = DataWriter::new(connection);
            // Without the flag, a named pipe would hold this thread for ever.
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
            file.and_then(|mut file| io::copy(&mut file, &mut out)).context(cannot("read"))?;
            return out.finish();
        }
        FileOperation::Write { mode } => {
            let fill = |file: &mut File| io::copy(&mut incoming(connection), file).map(drop);
            archive::write_file(path, mode, fill).context(cannot("write"))?;
        }
        FileOperation::MakeDir => fs::create_dir_all(path).context(cannot("create"))?,
        FileOperation::Remove { recursive } => remove(path, recursive).context(cannot("remove"))?,
        FileOperation::Rename { to } => {
            fs::rename(path, home.join(&to)).context(format_args!("{} to {to}", cannot("rename")))?;
        }
        FileOperation::Pack => {
            let mut out = DataWriter::new(connection);
            let skip =
                |path: &Path| drop(reply(connection, &Reply::Skipped { path: path.display().to_string() }));
            archive::pack(path, &mut out, skip).context("cannot read in the sandbox")?;
            return out.finish();
        }
        FileOperation::Unpack { name } => {
            archive::unpack(incoming(connection), path, name.as_deref())
                .context("cannot write in the sandbox")?;
        }
        FileOperation::Unknown => return Err(unsupported()),
    }
    reply(connection, &Reply::Done)
}

fn incoming(connection: &File) -> impl Read {
    DataReader::new(connection, drop)
}

pub fn remove(path: &Path, recursive: bool) -> io::Result<()> {
    match (fs::symlink_metadata(path)?.is_dir(), recursive) {
        (true, true) => fs::remove_dir_all(path),
        (true, false) => fs::remove_dir(path),
        (false, _) => fs::remove_file(path),
    }
}

fn describe(path: &Path) -> io::Result<Entry> {
    let metadata = fs::symlink_metadata(path)?;
    let target = metadata.is_symlink().then(|| fs::read_link(path).ok()).flatten();
    Ok(Entry {
        name: path.file_name().unwrap_or(path.as_os_str()).display().to_string(),
        mode: metadata.mode(),
        size: metadata.len(),
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified_unix_seconds: metadata.mtime(),
        link_target: target.map(|target| target.display().to_string()),
    })
}
