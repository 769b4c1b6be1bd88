//! Reports a folder's changes: down a connection as they come, or kept until the host asks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use forkling_protocol::{Change, Error, FailureKind, Reply, WatchOptions, frame};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

use super::watch::Watch;
use crate::connection::reply;
use crate::failure::{Context, Result, failure};
use crate::pool;

const MAX_WATCHERS: usize = 64;

#[derive(Default)]
pub struct Watchers(Mutex<BTreeMap<String, Watcher>>);

struct Watcher {
    watch: Arc<Mutex<Watch>>,
    /// Closing it ends the watcher's thread.
    _alive: PipeWriter,
}

impl Watchers {
    pub fn create(&self, root: PathBuf, options: WatchOptions) -> Result<String> {
        let watch = Watch::new(root, options)?;
        let inotify = watch.inotify.clone();
        let watch = Arc::new(Mutex::new(watch));
        let (removed, alive) = io::pipe().context("cannot create a pipe")?;
        let mut watchers = self.0.lock();
        if watchers.len() == MAX_WATCHERS {
            let message = format!("the sandbox already has {MAX_WATCHERS} watchers; stop one first");
            return Err(failure(FailureKind::Exhausted, message));
        }
        // New folders need their watches at once, not when the host next asks.
        let gathered = watch.clone();
        pool::run(move || {
            while wait(&inotify, &removed) {
                gathered.lock().gather();
            }
        })?;
        let id = format!("{:016x}", crate::sys::random().context("cannot name a watcher")?);
        watchers.insert(id.clone(), Watcher { watch, _alive: alive });
        Ok(id)
    }

    pub fn poll(&self, connection: &File, id: &str) -> Result<()> {
        let watch = self.0.lock().get(id).ok_or_else(|| missing(id))?.watch.clone();
        let changes = watch.lock().fetch()?;
        send(connection, changes)
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        self.0.lock().remove(id).map(drop).ok_or_else(|| missing(id))
    }
}

fn missing(id: &str) -> Error {
    failure(FailureKind::NotFound, format!("no watcher has the id {id:?}"))
}

pub fn stream(connection: &File, root: PathBuf, options: WatchOptions) -> Result<()> {
    let mut watch = Watch::new(root, options)?;
    reply(connection, &Reply::Done)?;
    while watch.has_gap() || wait(&watch.inotify, connection) {
        send(connection, watch.fetch()?)?;
    }
    Ok(())
}

fn send(connection: &File, changes: impl Iterator<Item = Change>) -> Result<()> {
    let mut out = BufWriter::new(connection);
    for change in changes {
        out.write_all(&frame::encode_message(&Reply::Change(change))?)?;
    }
    Ok(out.flush()?)
}

/// Waits for events. Returns false once `peer` has been closed at its other end.
fn wait(inotify: &OwnedFd, peer: &impl AsFd) -> bool {
    let mut fds = [PollFd::new(inotify, PollFlags::IN), PollFd::new(peer, PollFlags::IN)];
    let _ = poll(&mut fds, None);
    fds[1].revents().is_empty()
}
