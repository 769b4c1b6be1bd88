//! The host's end of one mount. All that it remembers can be found again, so a new session can take its place.

use std::collections::HashMap;
use std::io::{BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use forkling_protocol::volume::{
    self, Answer, ByteBuf, MAX_TRANSFER, Node, Operation, Place, ROOT_ID, Update,
};
use rustix::fs::{FileType, OFlags, fstat, fsync, readlinkat};
use rustix::io::{Errno, pread};

use crate::Result;
use crate::entry::Entry;
use crate::folder::Folder;

/// Beyond this many, a file is closed here and opened again when it is next used.
const MAX_OPEN: usize = 64;
const ENTRIES_PER_ANSWER: usize = 1024;
/// How many files that were searched for are remembered.
const MAX_SEARCHED: usize = 1024;

/// Answers one guest's operations on one folder.
pub struct Session {
    folder: Arc<Folder>,
    /// The sandbox, for the files that it deletes while they are open.
    holder: String,
    read_only: bool,
    /// By id, with whether each can be written.
    open: HashMap<u64, (Arc<OwnedFd>, bool)>,
    /// Where a search found each file, if anywhere.
    searched: HashMap<u64, Option<Vec<u8>>>,
    /// The folder that is being listed, and its names.
    listing: Option<(u64, Vec<Vec<u8>>)>,
}

impl Session {
    /// One for the sandbox `holder`.
    pub fn new(folder: Arc<Folder>, holder: String, read_only: bool) -> Self {
        Self { folder, holder, read_only, open: HashMap::new(), searched: HashMap::new(), listing: None }
    }

    /// Answers until the stream ends. Without a session, every operation fails as on a folder that is gone.
    pub fn serve(mut session: Option<Self>, stream: impl Read + Write) {
        let mut stream = BufReader::new(stream);
        while let Ok(operation) = volume::receive(&mut stream) {
            let answer = session.as_mut().map_or(Err(Errno::STALE), |session| session.perform(operation));
            let answer = answer.unwrap_or_else(|error| Answer::Failed(error.raw_os_error()));
            if volume::send(stream.get_mut(), &answer).is_err() {
                return;
            }
        }
    }

    /// Carries out one operation.
    pub fn perform(&mut self, operation: Operation) -> Result<Answer> {
        let folder = self.folder.clone();
        let describe = |entry: &Entry| Answer::Attributes(folder.attributes(entry));
        let done = |()| Answer::Done;
        match operation {
            Operation::LookUp(place) => Ok(describe(&self.find(&place.folder)?.child(&place.name)?)),
            Operation::Describe { node, is_open } => Ok(describe(&self.find_maybe_open(&node, is_open)?)),
            Operation::ReadLink(node) => {
                Ok(Answer::Data(readlinkat(&self.find(&node)?.fd, c"", Vec::new())?.into_bytes().into()))
            }
            Operation::Open { node, write: false } => self.file(&node, false, false).map(|_| Answer::Done),
            Operation::Close(id) => {
                self.open.remove(&id);
                folder.unlinked().map_or(Ok(()), |unlinked| unlinked.release(&self.holder, id)).map(done)
            }
            Operation::Read { node, offset, len } => self.read(&node, offset, len),
            Operation::Sync(node) => match self.open.get(&node.id) {
                Some((file, _)) => fsync(file).map(done),
                None => fsync(self.find_maybe_open(&node, true)?.open(OFlags::RDONLY)?).map(done),
            },
            Operation::List { node, after } => self.list(&node, &after),
            Operation::Space => folder.space().map(|(size, free)| Answer::Space(size, free)),
            _ if self.read_only => Err(Errno::ROFS),
            Operation::Open { node, write } => self.file(&node, write, false).map(|_| Answer::Done),
            Operation::Write { node, offset, data } => {
                folder.write(&*self.file(&node, true, true)?, offset, &data).map(done)
            }
            Operation::Update { node, is_open, update } => {
                self.update(&node, is_open, update).map(|it| describe(&it))
            }
            Operation::Create { place, kind, mode, owner } => {
                let (entry, file) =
                    folder.create((&self.find(&place.folder)?, &place.name), &kind, mode, Some(owner))?;
                let attributes = folder.attributes(&entry);
                if let Some(file) = file {
                    self.remember(attributes.id, file, true);
                }
                Ok(Answer::Attributes(attributes))
            }
            Operation::Link { node, place } => self.link(&node, &place).map(|entry| describe(&entry)),
            Operation::Remove { place, is_folder, open } => folder
                .remove((&self.find(&place.folder)?, &place.name), is_folder, (&self.holder, &open))
                .map(done),
            Operation::Rename { from, to, flags, open } => {
                let (source, target) = (self.find(&from.folder)?, self.find(&to.folder)?);
                folder
                    .rename((&source, &from.name), (&target, &to.name), flags, (&self.holder, &open))
                    .map(done)
            }
        }
    }

    /// The file at `path`, if it has that id. On `ESTALE` the guest's kernel looks the path up again.
    fn find_at(&self, path: &[u8], id: u64) -> Result<Entry> {
        match Entry::beneath(&self.folder.top.fd, path) {
            Ok(entry) if id == ROOT_ID && path.is_empty() || self.folder.note(&entry).id == id => Ok(entry),
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Err(Errno::STALE),
            Err(other) => Err(other),
        }
    }

    fn find(&self, node: &Node) -> Result<Entry> {
        self.find_at(&node.path, node.id)
    }

    /// An open file may have been deleted, or moved by another sandbox.
    fn find_maybe_open(&mut self, node: &Node, is_open: bool) -> Result<Entry> {
        if let Some((file, _)) = self.open.get(&node.id) {
            return Entry::of(file);
        }
        let found = self.find(node);
        let is_lost = is_open && matches!(found, Err(Errno::STALE));
        let Some(unlinked) = self.folder.unlinked().filter(|_| is_lost) else { return found };
        unlinked.find(&self.holder, node.id)?.map_or_else(|| self.search(node.id), Ok)
    }

    fn search(&mut self, id: u64) -> Result<Entry> {
        match self.searched.get(&id).map(|path| path.as_ref().map(|path| self.find_at(path, id))) {
            Some(Some(Ok(entry))) => return Ok(entry),
            Some(None) => return Err(Errno::STALE),
            _ => {}
        }
        let mut found = None;
        self.folder.top.walk(|path, entry| {
            if found.is_none() && entry.note().id == id {
                found = Some(path.to_vec());
            }
            Ok(found.is_none())
        })?;
        if self.searched.len() >= MAX_SEARCHED {
            self.searched.clear();
        }
        self.searched.insert(id, found.clone());
        self.find_at(&found.ok_or(Errno::STALE)?, id)
    }

    fn remember(&mut self, id: u64, file: OwnedFd, write: bool) -> Arc<OwnedFd> {
        if let Some(any) = self.open.keys().next().copied().filter(|_| self.open.len() >= MAX_OPEN) {
            self.open.remove(&any);
        }
        let file = Arc::new(file);
        if let Some((volume, status)) = self.folder.unlinked().zip(fstat(&file).ok()) {
            volume.space.lock().note_open(status.st_ino, &file);
        }
        self.open.insert(id, (file.clone(), write));
        file
    }

    fn file(&mut self, node: &Node, write: bool, is_open: bool) -> Result<Arc<OwnedFd>> {
        if let Some((file, _)) = self.open.get(&node.id).filter(|(_, can_write)| *can_write || !write) {
            return Ok(file.clone());
        }
        let entry = self.find_maybe_open(node, is_open)?;
        let file = entry.open(if write { OFlags::RDWR } else { OFlags::RDONLY })?;
        Ok(self.remember(node.id, file, write))
    }

    /// Less than was asked for means the end of the file.
    fn read(&mut self, node: &Node, offset: u64, len: u32) -> Result<Answer> {
        let file = self.file(node, false, true)?;
        let mut data = vec![0; len.min(MAX_TRANSFER) as usize];
        let mut done = 0;
        while done < data.len() {
            match pread(&file, &mut data[done..], offset.saturating_add(done as u64))? {
                0 => data.truncate(done),
                count => done += count,
            }
        }
        Ok(Answer::Data(data.into()))
    }

    fn update(&mut self, node: &Node, is_open: bool, update: Update) -> Result<Entry> {
        let entry = self.find_maybe_open(node, is_open)?;
        if let Some(size) = update.size {
            let file =
                if is_open { self.file(node, true, true)? } else { entry.open(OFlags::WRONLY)?.into() };
            self.folder.truncate(&file, size)?;
        }
        self.folder.update(&entry, update)?;
        entry.again()
    }

    fn link(&self, node: &Node, place: &Place) -> Result<Entry> {
        let entry = self.find(node)?;
        let start = node.path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let (above, name) = node.path.split_at(start);
        let above = Entry::beneath(&self.folder.top.fd, above.strip_suffix(b"/").unwrap_or(above))?;
        self.folder.link((&above, name), (&self.find(&place.folder)?, &place.name))?;
        entry.again()
    }

    fn list(&mut self, node: &Node, after: &[u8]) -> Result<Answer> {
        let folder = self.find(node)?;
        let known = self.listing.take().filter(|(id, _)| *id == node.id && !after.is_empty());
        let names = known.map_or_else(|| folder.names(), |(_, names)| Ok(names))?;
        let describe = |name: &Vec<u8>| {
            let entry = folder.child(name).ok()?;
            let mode = FileType::as_raw_mode(entry.kind());
            Some((ByteBuf::from(name.clone()), self.folder.note(&entry).id, mode))
        };
        let rest = &names[names.partition_point(|name| &name[..] <= after)..];
        let entries: Vec<_> = rest.iter().filter_map(describe).take(ENTRIES_PER_ANSWER).collect();
        self.listing = (!entries.is_empty()).then_some((node.id, names));
        Ok(Answer::Entries(entries))
    }
}
