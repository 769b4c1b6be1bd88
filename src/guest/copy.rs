//! `cp`: files and folders into and out of the guest.

use std::ffi::OsStr;
use std::net::Shutdown;
use std::path::Path;
use std::{io, thread};

use anyhow::{Context, Result};
use forkling_archive::copy;
use forkling_protocol::client::{self, Event};
use forkling_protocol::stream::{DataReader, DataWriter};
use forkling_protocol::{Error, Reply, TreeOperation};

use super::{Connect, defused, relay, unexpected};
use crate::output::printable;

/// A guest could otherwise fill the screen.
const MAX_WARNINGS: usize = 20;

/// `SB:PATH`, unless a slash before the colon shows a local path, as in `./a:b`. No path means the home.
pub fn remote(argument: &OsStr) -> Option<(&str, &str)> {
    let (sandbox, path) = argument.to_str()?.split_once(':')?;
    (!sandbox.is_empty() && !sandbox.contains('/'))
        .then_some((sandbox, if path.is_empty() { "." } else { path }))
}

pub fn copy_in(connect: &Connect, local: &Path, remote: &str) -> Result<u8> {
    local.metadata().with_context(|| format!("cannot read {}", local.display()))?;
    let name = copy::name_of(&local.to_string_lossy()).map(str::to_owned);
    let stream = &client::open(connect()?, remote, TreeOperation::Unpack { name })?;
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let mut out = DataWriter::new(stream);
            let mut warn = warner();
            let sent = copy::pack(local, &mut out, |path| warn(&path.to_string_lossy()))
                .and_then(|()| out.finish().map_err(io::Error::other));
            match sent.map_err(io::Error::downcast::<Error>) {
                Err(Err(local_fault)) => {
                    let _ = stream.shutdown(Shutdown::Both);
                    Err(local_fault)
                }
                // If the connection failed, the reply, or its absence, says why.
                _ => Ok(()),
            }
        });
        // Read meanwhile, so that a refusal stops a large copy at once.
        let reply = client::receive(&mut &*stream, |_| {});
        let _ = stream.shutdown(Shutdown::Both);
        sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(defused)?;
        if reply.map_err(defused)? == Reply::Done { Ok(0) } else { Err(unexpected()) }
    })
}

pub fn copy_out(connect: &Connect, remote: &str, local: &Path) -> Result<u8> {
    let stream = client::open(connect()?, remote, TreeOperation::Pack)?;
    let mut warn = warner();
    let data = DataReader::new(stream, |reply| {
        if let Reply::Skipped { path } = reply {
            warn(&path);
        }
    });
    copy::unpack(data, local, copy::name_of(remote)).map_err(defused)?;
    Ok(0)
}

fn warner() -> impl FnMut(&str) {
    let mut count = 0usize;
    move |path| {
        count = count.saturating_add(1);
        let skipped = match count {
            ..MAX_WARNINGS => format!("{:.4096}: a device, socket or pipe", printable(path)),
            MAX_WARNINGS => "more devices, sockets or pipes".to_owned(),
            _ => return,
        };
        let _ = relay::print(Event::Stderr(format!("forkling: skipped {skipped}\n").as_bytes()));
    }
}
