//! Reports a folder's changes: down a connection as they come, or kept until the host asks.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::fs::File;
use std::io::{self, BufWriter, PipeWriter, Write};
use std::mem::{MaybeUninit, take};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forkling_protocol::{Change, ChangeKind, Error, FailureKind, Reply, WatchOptions, frame};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::details::Describer;
use super::paths::{is_missing, require_folder};
use crate::answer::{Context, Result, failure, reply};
use crate::pool;

/// The bytes of changes that may wait to be fetched.
const CAPACITY: usize = 512 << 10;

/// As many as the kernel queues, so that a busy writer cannot prolong one look.
const MAX_AT_ONCE: usize = 16_384;

const KINDS: [(ReadFlags, ChangeKind); 6] = [
    (ReadFlags::CREATE, ChangeKind::Created),
    (ReadFlags::MOVED_TO, ChangeKind::Created),
    (ReadFlags::MODIFY, ChangeKind::Written),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), ChangeKind::Removed),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), ChangeKind::MovedAway),
    (ReadFlags::ATTRIB, ChangeKind::Attributes),
];

/// Turns inotify's events for one folder, or for a whole tree, into a bounded queue of changes.
struct Watch {
    inotify: Arc<OwnedFd>,
    root: PathBuf,
    options: WatchOptions,
    /// Each watched folder's path from the root.
    folders: HashMap<i32, PathBuf>,
    queue: Vec<(PathBuf, ChangeKind)>,
    cost: usize,
    /// Why changes are missing after those in the queue.
    gap: Option<String>,
}

impl Watch {
    pub fn new(root: PathBuf, options: WatchOptions) -> Result<Self> {
        require_folder(&root)?;
        let cannot = format!("cannot watch {}", root.display());
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).context(&cannot)?.into();
        let mut watch =
            Self { inotify, root, options, folders: HashMap::new(), queue: Vec::new(), cost: 0, gap: None };
        watch.add(PathBuf::new(), false).context(cannot).map(|()| watch)
    }

    /// A new folder may have been filled before its watch began, so `announce` reports what is in it.
    fn add(&mut self, top: PathBuf, announce: bool) -> io::Result<()> {
        let wanted = KINDS.iter().map(|(flags, _)| WatchFlags::from_bits_retain(flags.bits()));
        let flags = wanted.collect::<WatchFlags>() | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        let mut stack = vec![top];
        while let Some(folder) = stack.pop() {
            let path = self.root.join(&folder);
            match inotify::add_watch(&self.inotify, &path, flags).map_err(io::Error::from) {
                Ok(id) => self.folders.insert(id, folder.clone()),
                Err(error) if is_missing(&error) => continue,
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                    return Err(io::Error::other("it has more folders than fs.inotify.max_user_watches"));
                }
                Err(error) => return Err(error),
            };
            if !self.options.recursive {
                break;
            }
            for entry in fs::read_dir(&path).into_iter().flatten().flatten() {
                let name = folder.join(entry.file_name());
                if announce {
                    self.push(&name, ChangeKind::Created);
                    if entry.metadata().is_ok_and(|found| found.is_file() && found.len() > 0) {
                        self.push(&name, ChangeKind::Written);
                    }
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    stack.push(name);
                }
            }
        }
        Ok(())
    }

    fn push(&mut self, name: &Path, kind: ChangeKind) {
        if self.gap.is_some() || self.queue.last().is_some_and(|last| last.0 == name && last.1 == kind) {
            return;
        }
        self.cost += name.as_os_str().len() + size_of::<(PathBuf, ChangeKind)>();
        if self.cost > CAPACITY {
            self.gap = Some("too many were waiting to be fetched".to_owned());
        } else {
            self.queue.push((name.to_owned(), kind));
        }
    }

    /// Queues what has happened so far, without waiting.
    pub fn gather(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(self.inotify.clone(), &mut buffer);
        for count in 1.. {
            let Ok(event) = reader.next() else { return };
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            self.note(event.wd(), event.events(), name);
            if count >= MAX_AT_ONCE && reader.is_buffer_empty() {
                return;
            }
        }
    }

    fn note(&mut self, id: i32, flags: ReadFlags, name: Option<&OsStr>) {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.gap = Some("they came faster than they could be read".to_owned());
        } else if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&id);
        }
        let Some(&(_, kind)) = KINDS.iter().find(|(known, _)| flags.intersects(*known)) else { return };
        let path = match (self.folders.get(&id), name) {
            (Some(folder), Some(name)) => folder.join(name),
            (Some(folder), None) if folder.as_os_str().is_empty() => return self.push(Path::new("."), kind),
            // What happens to an inner folder is reported by its parent too.
            _ => return,
        };
        self.push(&path, kind);
        match kind {
            _ if !self.options.recursive || !flags.contains(ReadFlags::ISDIR) => {}
            ChangeKind::Created => {
                if let Err(error) = self.add(path, flags.contains(ReadFlags::CREATE)) {
                    self.gap = Some(format!("a new folder cannot be watched: {error}"));
                }
            }
            ChangeKind::MovedAway => {
                for (id, _) in self.folders.extract_if(|_, folder| folder.starts_with(&path)) {
                    let _ = inotify::remove_watch(&self.inotify, id);
                }
            }
            _ => {}
        }
    }

    /// Empties the queue. A gap is reported once, after the changes before it, and then the watch goes on.
    pub fn fetch(&mut self) -> Result<impl Iterator<Item = Change> + use<>> {
        self.gather();
        if let Some(why) = self.gap.take_if(|_| self.queue.is_empty()) {
            let message = format!("changes in {} were lost: {why}", self.root.display());
            return Err(failure(FailureKind::Exhausted, message));
        }
        self.cost = 0;
        let root = self.root.clone();
        let describer = self.options.with_details.then(Describer::new);
        Ok(take(&mut self.queue).into_iter().map(move |(name, kind)| {
            let is_there = !matches!(kind, ChangeKind::Removed | ChangeKind::MovedAway);
            let describer = describer.as_ref().filter(|_| is_there);
            let details = describer.and_then(|describer| describer.describe(&root.join(&name)).ok());
            Change { name: name.display().to_string(), kind, details }
        }))
    }
}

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
        let has_room = watchers.len() < MAX_WATCHERS;
        ensure!(has_room, Exhausted, "the sandbox already has {MAX_WATCHERS} watchers; stop one first");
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
    while watch.gap.is_some() || wait(&watch.inotify, connection) {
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
