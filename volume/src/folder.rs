//! Changes to a volume or a host's folder. Those to a volume take turns, so that its count stays exact.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Instant;

use forkling_protocol::volume::{Attributes, NewNode, Owner, ROOT_ID, Update};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Timespec, Timestamps, UTIME_OMIT, chmod,
    fstat, fstatvfs, fsync, ftruncate, linkat, mkdirat, open, openat, openat2, renameat_with, symlinkat,
    unlinkat, utimensat,
};
use rustix::io::{Errno, pwrite};

use crate::Result;
use crate::entry::{Entry, Note, PERMISSIONS, check_name};
use crate::space::{BLOCK, Space, blocks};
use crate::unlinked::Unlinked;

const FILES: &str = "files";
const UNLINKED: &str = "unlinked";
const SET_GROUP: u32 = 0o2000;
const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// What a guest mounts.
pub struct Folder {
    pub(crate) top: Entry,
    /// `None` for a folder of the host.
    volume: Option<Unlinked>,
}

/// A name in a folder.
pub(crate) type Place<'a> = (&'a Entry, &'a [u8]);
/// A holder, and the ids of files that it has open.
pub(crate) type Keep<'a> = (&'a str, &'a [u64]);

impl Folder {
    /// Opens the volume at `path`, and makes it, durably, if it is missing.
    pub fn volume(path: &Path, limit: u64) -> Result<Self> {
        for (folder, mode) in [(path, 0o700), (&path.join(FILES), 0o755), (&path.join(UNLINKED), 0o700)] {
            match mkdirat(CWD, folder, Mode::from_raw_mode(mode)) {
                Err(Errno::EXIST) => {}
                made => {
                    made.and_then(|()| fsync(open(folder.join(".."), OFlags::CLOEXEC, Mode::empty())?))?
                }
            }
        }
        let whole = Entry::new(open(path, FOLDER, Mode::empty())?)?;
        let top = whole.child(FILES.as_bytes())?;
        let unlinked = whole.child(UNLINKED.as_bytes())?.fd;
        Ok(Self { top, volume: Some(Unlinked::new(unlinked, Space::new(whole, limit))) })
    }

    /// Opens the host's folder at `path` within `allowed`. Links on the way are followed while they stay within that.
    pub fn of_host(allowed: &Path, path: &Path) -> Result<Self> {
        let allowed = open(allowed, FOLDER, Mode::empty())?;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        let top = openat2(allowed, Path::new(".").join(path), FOLDER, Mode::empty(), resolve)?;
        Ok(Self { top: Entry::new(top)?, volume: None })
    }

    /// A volume's deleted files that are still open.
    pub fn unlinked(&self) -> Option<&Unlinked> {
        self.volume.as_ref()
    }

    /// The bytes that count against a volume's limit.
    pub fn used(&self) -> Result<u64> {
        self.volume.as_ref().map_or(Ok(0), |volume| volume.space.lock().used())
    }

    /// Changes a volume's limit. One that is over it can only shrink.
    pub fn set_limit(&self, limit: u64) {
        self.volume.iter().for_each(|volume| volume.space.lock().limit = limit);
    }

    /// Has a volume counted anew every so often, since other daemons change it too.
    pub fn expect_other_writers(&self) {
        self.volume.iter().for_each(|volume| volume.space.lock().recount_at = Some(Instant::now()));
    }

    /// The size, and what is free of it.
    pub(crate) fn space(&self) -> Result<(u64, u64)> {
        let host = fstatvfs(&self.top.fd)?;
        let [size, free] = [host.f_blocks, host.f_bavail].map(|count| count.saturating_mul(host.f_frsize));
        let Some(volume) = &self.volume else { return Ok((size, free)) };
        let mut space = volume.space.lock();
        Ok((space.limit, space.limit.saturating_sub(space.used()?).min(free)))
    }

    /// Does `work`, which takes `bytes` more.
    fn spend<T>(&self, bytes: u64, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.volume {
            Some(volume) => volume.space.lock().spend(bytes, work),
            None => work(),
        }
    }

    pub(crate) fn note(&self, entry: &Entry) -> Note {
        let note = if self.volume.is_some() { entry.note() } else { entry.host_note() };
        let identity =
            |entry: &Entry| (entry.status.stx_ino, entry.status.stx_dev_major, entry.status.stx_dev_minor);
        if identity(entry) == identity(&self.top) { Note { id: ROOT_ID, ..note } } else { note }
    }

    pub(crate) fn attributes(&self, entry: &Entry) -> Attributes {
        entry.attributes(self.note(entry))
    }

    /// A host's folder keeps no owners, and no bit that would give the daemon's rights to whoever runs a file.
    fn set_note(&self, entry: &Entry, note: Note) -> Result<()> {
        match &self.volume {
            _ if !entry.is_plain() => Ok(()),
            Some(_) => entry.set_note(note),
            None => chmod(entry.alias(), Mode::from_raw_mode(note.mode & 0o1777)),
        }
    }

    /// A new file comes with a descriptor for reading and writing.
    pub(crate) fn create(
        &self,
        (folder, name): Place<'_>,
        kind: &NewNode,
        mut mode: u32,
        mut owner: Option<Owner>,
    ) -> Result<(Entry, Option<OwnedFd>)> {
        let name = check_name(name)?;
        let above = self.note(folder);
        if let Some((owner, inherited)) =
            owner.as_mut().zip(above.owner).filter(|_| above.mode & SET_GROUP != 0)
        {
            owner.gid = inherited.gid;
            mode |= if *kind == NewNode::Folder { SET_GROUP } else { 0 };
        }
        let new_file = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = self.spend(BLOCK, || match kind {
            NewNode::File => openat(&folder.fd, name, new_file, Mode::RUSR | Mode::WUSR).map(Some),
            NewNode::Folder => mkdirat(&folder.fd, name, Mode::RWXU).map(|()| None),
            NewNode::Link(target) => symlinkat(&target[..], &folder.fd, name).map(|()| None),
        })?;
        let entry = match &file {
            Some(file) => Entry::of(file)?,
            None => folder.child(name)?,
        };
        self.set_note(&entry, Note { id: entry.new_id()?, mode: mode & PERMISSIONS, owner })?;
        Ok((entry.again()?, file))
    }

    pub(crate) fn link(&self, (from, old): Place<'_>, (folder, name): Place<'_>) -> Result<()> {
        self.spend(BLOCK, || {
            linkat(&from.fd, check_name(old)?, &folder.fd, check_name(name)?, AtFlags::empty())
        })
    }

    /// Does `work`, which ends the name at `place` if there is one, perhaps by moving `successor` there.
    fn end_name(
        &self,
        place: Place<'_>,
        successor: Option<Place<'_>>,
        (holder, open): Keep<'_>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(volume) = &self.volume else { return work() };
        let mut space = volume.space.lock();
        let mut entry = match place.0.child(place.1) {
            Err(Errno::NOENT) => return work(),
            found => found?,
        };
        // Between two names of one file, a rename does nothing.
        let successor = successor.map(|(folder, name)| folder.child(name)).transpose()?;
        if successor.is_some_and(|successor| successor.status.stx_ino == entry.status.stx_ino) {
            return work();
        }
        if !open.is_empty() && entry.kind() == FileType::RegularFile && open.contains(&entry.note().id) {
            volume.keep(place, holder, entry.note().id, &mut space)?;
            entry = entry.again()?;
        }
        work().map(|()| space.free_name_of(&entry))
    }

    pub(crate) fn remove(&self, (folder, name): Place<'_>, is_folder: bool, keep: Keep<'_>) -> Result<()> {
        let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.end_name((folder, name), None, keep, || unlinkat(&folder.fd, check_name(name)?, flags))
    }

    pub(crate) fn rename(&self, from: Place<'_>, to: Place<'_>, flags: u32, keep: Keep<'_>) -> Result<()> {
        let known = RenameFlags::NOREPLACE | RenameFlags::EXCHANGE;
        let flags =
            RenameFlags::from_bits(flags).filter(|flags| known.contains(*flags)).ok_or(Errno::INVAL)?;
        let rename = || renameat_with(&from.0.fd, check_name(from.1)?, &to.0.fd, check_name(to.1)?, flags);
        if flags.is_empty() { self.end_name(to, Some(from), keep, rename) } else { rename() }
    }

    /// Does `work`, which makes the file as long as `length` says of its present length.
    fn resize(
        &self,
        file: &OwnedFd,
        length: impl Fn(u64) -> u64,
        work: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        let mut space = self.volume.as_ref().map(|volume| volume.space.lock());
        let status = fstat(file)?;
        let len = status.st_size.cast_unsigned();
        let Some(space) = &mut space else { return work(len) };
        let [before, after] = [len, length(len)].map(blocks);
        match status.st_nlink {
            // Another sandbox has deleted it, so it cannot grow.
            0 if after > before => Err(Errno::STALE),
            0 => work(len),
            _ => space
                .spend(after.saturating_sub(before), || work(len))
                .map(|()| space.free(before.saturating_sub(after))),
        }
    }

    /// Without an offset, it appends.
    pub(crate) fn write(&self, file: &OwnedFd, offset: Option<u64>, data: &[u8]) -> Result<()> {
        let end = |len: u64| len.max(offset.unwrap_or(len).saturating_add(data.len() as u64));
        if data.is_empty() {
            return Ok(());
        }
        // Whoever else writes to a host's folder takes no turns.
        let appending = offset.is_none() && self.volume.is_none();
        let appending = appending.then(|| Entry::of(file)?.open(OFlags::WRONLY | OFlags::APPEND));
        let appending = appending.transpose()?;
        self.resize(file, end, |len| {
            let mut done = 0;
            while done < data.len() {
                let at = offset.unwrap_or(len).saturating_add(done as u64);
                done += pwrite(appending.as_ref().unwrap_or(file), &data[done..], at)?;
            }
            Ok(())
        })
    }

    pub(crate) fn truncate(&self, file: &OwnedFd, size: u64) -> Result<()> {
        self.resize(file, |_| size, |_| ftruncate(file, size))
    }

    /// Sets all but the size.
    pub(crate) fn update(&self, entry: &Entry, Update { mode, owner, times, size: _ }: Update) -> Result<()> {
        if mode.is_some() || owner.is_some() && self.volume.is_some() {
            let old = self.note(entry);
            self.set_note(
                entry,
                Note { id: old.id, mode: mode.unwrap_or(old.mode), owner: owner.or(old.owner) },
            )?;
        }
        if times == [None; 2] {
            return Ok(());
        }
        let [last_access, last_modification] = times.map(|time| match time {
            Some((tv_sec, nanos)) => Timespec { tv_sec, tv_nsec: nanos.into() },
            None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        });
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
        utimensat(&entry.fd, c"", &Timestamps { last_access, last_modification }, flags)
    }
}
