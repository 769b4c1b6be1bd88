//! Turns the kernel's FUSE requests into operations for the host.
//!
//! Other sandboxes change the same files, so every path is looked up anew and every open drops the cached contents.
//! Writes go through at once.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkling_protocol::volume::{
    Answer, Attributes, ByteBuf, MAX_TRANSFER, NewNode, Node, Operation, Owner, Place, Time, Update,
};
use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    InitFlags, KernelConfig, LockOwner, OpenFlags, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, TimeOrNow,
    WriteFlags,
};
use parking_lot::Mutex;

use super::link::Link;
use super::nodes::Nodes;

/// How long the attributes of a file that is already open may be out of date.
const ATTRIBUTES_LAST: Duration = Duration::from_secs(1);
const BLOCK: u32 = 4096;

type Result<T> = std::result::Result<T, Errno>;
type Listing = Vec<(ByteBuf, u64, u32)>;

pub struct HostFolder {
    link: Arc<Link>,
    nodes: Mutex<Nodes>,
    /// By handle: what each open folder held when it was read from its start.
    listings: Mutex<HashMap<u64, Listing>>,
}

fn kind(mode: u32) -> FileType {
    match mode & libc::S_IFMT {
        libc::S_IFDIR => FileType::Directory,
        libc::S_IFLNK => FileType::Symlink,
        libc::S_IFIFO => FileType::NamedPipe,
        libc::S_IFSOCK => FileType::Socket,
        libc::S_IFCHR => FileType::CharDevice,
        libc::S_IFBLK => FileType::BlockDevice,
        _ => FileType::RegularFile,
    }
}

fn system_time((seconds, nanos): Time) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let epoch = SystemTime::UNIX_EPOCH;
    let time = if seconds < 0 { epoch.checked_sub(whole) } else { epoch.checked_add(whole) };
    time.and_then(|time| time.checked_add(Duration::from_nanos(nanos.into()))).unwrap_or(epoch)
}

fn wire_time(time: TimeOrNow) -> Time {
    let time = if let TimeOrNow::SpecificTime(time) = time { time } else { SystemTime::now() };
    match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(since) => (since.as_secs().cast_signed(), since.subsec_nanos()),
        Err(before) => (-before.duration().as_secs().cast_signed(), 0),
    }
}

fn caller(request: &Request) -> Owner {
    Owner { uid: request.uid().unwrap_or(0), gid: request.gid().unwrap_or(0) }
}

fn for_kernel(request: &Request, Attributes { id, mode, owner, size, links, times }: Attributes) -> FileAttr {
    let Owner { uid, gid } = owner.unwrap_or_else(|| caller(request));
    let [atime, mtime, ctime] = times.map(system_time);
    FileAttr {
        ino: INodeNo(id),
        size,
        blocks: size.div_ceil(512),
        atime,
        mtime,
        ctime,
        crtime: ctime,
        kind: kind(mode),
        perm: (mode & 0o7777) as u16,
        nlink: links,
        uid,
        gid,
        rdev: 0,
        blksize: 128 << 10,
        flags: 0,
    }
}

/// The host chooses where an append goes, so the kernel must not cache it at a place of its own choice.
fn open_flags(flags: i32) -> FopenFlags {
    if flags & libc::O_APPEND == 0 { FopenFlags::empty() } else { FopenFlags::FOPEN_DIRECT_IO }
}

fn finish(reply: ReplyEmpty, result: Result<Answer>) {
    match result {
        Ok(_) => reply.ok(),
        Err(error) => reply.error(error),
    }
}

impl HostFolder {
    pub fn new(link: Arc<Link>) -> Self {
        Self { link, nodes: Mutex::default(), listings: Mutex::default() }
    }

    fn node(&self, id: INodeNo) -> Node {
        self.nodes.lock().node(id.0)
    }

    fn attributes(&self, operation: &Operation) -> Result<Attributes> {
        if let Answer::Attributes(attributes) = self.link.ask(operation)? {
            Ok(attributes)
        } else {
            Err(Errno::EIO)
        }
    }

    fn describe(&self, id: INodeNo) -> Result<Attributes> {
        let is_open = self.nodes.lock().is_open(id.0);
        self.attributes(&Operation::Describe { node: self.node(id), is_open })
    }

    fn data(&self, operation: &Operation, reply: ReplyData) {
        match self.link.ask(operation) {
            Ok(Answer::Data(data)) => reply.data(&data),
            other => reply.error(other.err().unwrap_or(Errno::EIO)),
        }
    }

    /// Carries out an operation that finds or makes the file with `name`.
    fn find(
        &self,
        folder: INodeNo,
        name: &OsStr,
        kind: impl FnOnce(Place) -> Operation,
    ) -> Result<Attributes> {
        let place = self.nodes.lock().place(folder.0, name);
        let attributes = self.attributes(&kind(place))?;
        self.nodes.lock().found(attributes.id, folder.0, name);
        Ok(attributes)
    }

    fn make(
        &self,
        request: &Request,
        folder: INodeNo,
        name: &OsStr,
        kind: NewNode,
        mode: u32,
    ) -> Result<Attributes> {
        self.find(folder, name, |place| Operation::Create { place, kind, mode, owner: caller(request) })
    }

    fn remove(&self, folder: INodeNo, name: &OsStr, is_folder: bool) -> Result<Answer> {
        let nodes = self.nodes.lock();
        let (place, open) = (nodes.place(folder.0, name), nodes.open_at(folder.0, name));
        self.link.ask(&Operation::Remove { place, is_folder, open })
    }

    fn list(&self, id: INodeNo) -> Result<Listing> {
        let mut all = Vec::from([".", ".."].map(|name| (ByteBuf::from(name), id.0, libc::S_IFDIR)));
        let mut after = ByteBuf::new();
        loop {
            let Answer::Entries(more) = self.link.ask(&Operation::List { node: self.node(id), after })?
            else {
                return Err(Errno::EIO);
            };
            let Some((last, ..)) = more.last() else { return Ok(all) };
            after = last.clone();
            all.extend(more);
        }
    }
}

fn entry(request: &Request, reply: ReplyEntry, result: Result<Attributes>) {
    match result {
        Ok(found) => reply.entry_with_ttls(
            &ATTRIBUTES_LAST,
            &Duration::ZERO,
            &for_kernel(request, found),
            Generation(0),
        ),
        Err(error) => reply.error(error),
    }
}

fn attributes(request: &Request, reply: ReplyAttr, result: Result<Attributes>) {
    match result {
        Ok(found) => reply.attr(&ATTRIBUTES_LAST, &for_kernel(request, found)),
        Err(error) => reply.error(error),
    }
}

impl Filesystem for HostFolder {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Every kernel that can run the agent takes both.
        let _ = config.set_max_write(MAX_TRANSFER);
        let _ = config.add_capabilities(InitFlags::FUSE_AUTO_INVAL_DATA);
        Ok(())
    }

    fn lookup(&self, request: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        entry(request, reply, self.find(folder, name, Operation::LookUp));
    }

    fn forget(&self, _: &Request, id: INodeNo, look_ups: u64) {
        self.nodes.lock().forget(id.0, look_ups);
    }

    fn getattr(&self, request: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        attributes(request, reply, self.describe(id));
    }

    fn setattr(
        &self,
        request: &Request,
        id: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let update = || {
            let mut update =
                Update { mode, size, times: [accessed, modified].map(|it| it.map(wire_time)), owner: None };
            if uid.or(gid).is_some() {
                let old = self.describe(id)?.owner.unwrap_or_else(|| caller(request));
                update.owner = Some(Owner { uid: uid.unwrap_or(old.uid), gid: gid.unwrap_or(old.gid) });
            }
            let is_open = self.nodes.lock().is_open(id.0);
            self.attributes(&Operation::Update { node: self.node(id), is_open, update })
        };
        attributes(request, reply, update());
    }

    fn readlink(&self, _: &Request, id: INodeNo, reply: ReplyData) {
        self.data(&Operation::ReadLink(self.node(id)), reply);
    }

    fn mknod(
        &self,
        request: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: u32,
        _: fuser::Owner,
        reply: ReplyEntry,
    ) {
        if kind(mode) != FileType::RegularFile {
            return reply.error(Errno::EPERM);
        }
        let made = self.make(request, folder, name, NewNode::File, mode);
        entry(request, reply, made.inspect(|made| _ = self.link.ask(&Operation::Close(made.id))));
    }

    fn mkdir(
        &self,
        request: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: fuser::Owner,
        reply: ReplyEntry,
    ) {
        entry(request, reply, self.make(request, folder, name, NewNode::Folder, mode));
    }

    fn symlink(
        &self,
        request: &Request,
        folder: INodeNo,
        name: &OsStr,
        target: &Path,
        _: fuser::Owner,
        reply: ReplyEntry,
    ) {
        let link = NewNode::Link(target.as_os_str().as_bytes().to_vec().into());
        entry(request, reply, self.make(request, folder, name, link, 0o777));
    }

    fn link(&self, request: &Request, id: INodeNo, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let node = self.node(id);
        entry(request, reply, self.find(folder, name, |place| Operation::Link { node, place }));
    }

    fn unlink(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        finish(reply, self.remove(folder, name, false));
    }

    fn rmdir(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        finish(reply, self.remove(folder, name, true));
    }

    fn rename(
        &self,
        _: &Request,
        INodeNo(folder): INodeNo,
        name: &OsStr,
        INodeNo(new_folder): INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<fuser::Owner>,
        reply: ReplyEmpty,
    ) {
        let mut nodes = self.nodes.lock();
        let renamed = self.link.ask(&Operation::Rename {
            from: nodes.place(folder, name),
            to: nodes.place(new_folder, new_name),
            flags: flags.bits(),
            open: nodes.open_at(new_folder, new_name),
        });
        if renamed.is_ok() {
            nodes.renamed(
                (folder, name),
                (new_folder, new_name),
                flags.contains(RenameFlags::RENAME_EXCHANGE),
            );
        }
        finish(reply, renamed);
    }

    fn create(
        &self,
        request: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        _: fuser::Owner,
        reply: ReplyCreate,
    ) {
        match self.make(request, folder, name, NewNode::File, mode) {
            Ok(made) => {
                self.nodes.lock().opened(made.id);
                let made = for_kernel(request, made);
                reply.created_with_ttls(
                    &ATTRIBUTES_LAST,
                    &Duration::ZERO,
                    &made,
                    Generation(0),
                    FileHandle(0),
                    open_flags(flags),
                );
            }
            // Another sandbox has just made it. With this the kernel looks again, and opens that file.
            Err(Errno::EEXIST) if flags & libc::O_EXCL == 0 => reply.error(Errno::ESTALE),
            Err(error) => reply.error(error),
        }
    }

    fn open(&self, _: &Request, id: INodeNo, OpenFlags(flags): OpenFlags, _: bool, reply: ReplyOpen) {
        match self
            .link
            .ask(&Operation::Open { node: self.node(id), write: flags & libc::O_ACCMODE != libc::O_RDONLY })
        {
            Ok(_) => {
                self.nodes.lock().opened(id.0);
                reply.opened(FileHandle(0), open_flags(flags));
            }
            Err(error) => reply.error(error),
        }
    }

    fn release(
        &self,
        _: &Request,
        id: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let is_last = self.nodes.lock().closed(id.0);
        finish(reply, if is_last { self.link.ask(&Operation::Close(id.0)) } else { Ok(Answer::Done) });
    }

    fn read(
        &self,
        _: &Request,
        id: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.data(&Operation::Read { node: self.node(id), offset, len }, reply);
    }

    fn write(
        &self,
        _: &Request,
        id: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        from: WriteFlags,
        OpenFlags(flags): OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let appends = flags & libc::O_APPEND != 0 && !from.contains(WriteFlags::FUSE_WRITE_CACHE);
        let operation = Operation::Write {
            node: self.node(id),
            offset: (!appends).then_some(offset),
            data: data.to_vec().into(),
        };
        match self.link.ask(&operation) {
            Ok(_) => reply.written(data.len().try_into().unwrap_or(MAX_TRANSFER)),
            Err(error) => reply.error(error),
        }
    }

    fn fsync(&self, _: &Request, id: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        finish(reply, self.link.ask(&Operation::Sync(self.node(id))));
    }

    fn fsyncdir(
        &self,
        request: &Request,
        id: INodeNo,
        handle: FileHandle,
        only_data: bool,
        reply: ReplyEmpty,
    ) {
        self.fsync(request, id, handle, only_data, reply);
    }

    fn opendir(&self, request: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(FileHandle(request.request_id().0), FopenFlags::empty());
    }

    fn readdir(
        &self,
        _: &Request,
        id: INodeNo,
        FileHandle(handle): FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let mut listings = self.listings.lock();
        if offset == 0 || !listings.contains_key(&handle) {
            match self.list(id) {
                Ok(listing) => listings.insert(handle, listing),
                Err(error) => return reply.error(error),
            };
        }
        let rest = listings[&handle].get(offset.try_into().unwrap_or(usize::MAX)..).unwrap_or_default();
        for ((name, id, mode), next) in rest.iter().zip(offset + 1..) {
            if reply.add(INodeNo(*id), next, kind(*mode), OsStr::from_bytes(name)) {
                break;
            }
        }
        reply.ok();
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        FileHandle(handle): FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.listings.lock().remove(&handle);
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.link.ask(&Operation::Space) {
            Ok(Answer::Space(size, free)) => {
                let [size, free] = [size, free].map(|bytes| bytes / u64::from(BLOCK));
                reply.statfs(size, free, free, size, free, BLOCK, 255, BLOCK);
            }
            other => reply.error(other.err().unwrap_or(Errno::EIO)),
        }
    }
}
