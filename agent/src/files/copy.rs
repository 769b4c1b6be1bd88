//! Copies that work as `cp` does: with their owner's rights, and with paths as the kernel reads them.

use std::fs::File;
use std::path::Path;
use std::{io, thread};

use forkling_archive::copy;
use forkling_protocol::Reply;
use forkling_protocol::stream::{DataReader, DataWriter};

use crate::connection::reply;
use crate::failure::{Context, Result};
use crate::users::User;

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
