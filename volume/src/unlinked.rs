//! Files that a guest has deleted and still has open, such as temporary files.
//!
//! They must outlast the daemon, so each gets a hard link at `unlinked/HOLDER/ID`. The holder is a sandbox or a
//! checkpoint, and a copy of it gets links of its own. A file goes with its last link.

use std::os::fd::OwnedFd;

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{AtFlags, Mode, linkat, mkdirat, unlinkat};
use rustix::io::Errno;

use crate::Result;
use crate::entry::{Entry, check_name};
use crate::space::{BLOCK, Space};

/// A volume's folder of them.
pub struct Unlinked {
    top: OwnedFd,
    pub(crate) space: Mutex<Space>,
    copying: Mutex<Copying>,
}

/// While guests are copied, no file is let go.
#[derive(Default)]
struct Copying {
    count: usize,
    /// The holders and names of those that wait for that.
    released: Vec<(String, Vec<u8>)>,
}

/// Keeps every deleted file of a volume.
pub struct Hold<'a>(&'a Unlinked);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let mut copying = self.0.copying.lock();
        copying.count -= 1;
        if copying.count == 0 {
            // One that fails goes with its holder.
            copying.released.drain(..).for_each(|(holder, name)| _ = self.0.remove(&holder, &name));
        }
    }
}

fn or_absent<T>(found: Result<T>) -> Result<Option<T>> {
    if matches!(found, Err(Errno::NOENT)) { Ok(None) } else { found.map(Some) }
}

fn name_of(id: u64) -> Vec<u8> {
    format!("{id:016x}").into()
}

impl Unlinked {
    pub(crate) fn new(top: OwnedFd, space: Space) -> Self {
        Self { top, space: space.into(), copying: Mutex::default() }
    }

    fn folder(&self, holder: &str) -> Result<Option<Entry>> {
        or_absent(Entry::beneath(&self.top, check_name(holder.as_bytes())?))
    }

    pub(crate) fn make_folder(&self, holder: &str, space: &mut Space) -> Result<Entry> {
        if self.folder(holder)?.is_none() {
            mkdirat(&self.top, holder, Mode::RWXU)?;
            space.add(BLOCK);
        }
        self.folder(holder)?.ok_or(Errno::NOENT)
    }

    /// Gives `holder` a link to the file that has `name` in `folder`.
    fn link(
        &self,
        (folder, name): (&Entry, &[u8]),
        holder: &str,
        id: &[u8],
        space: &mut Space,
    ) -> Result<()> {
        let own = self.make_folder(holder, space)?;
        match linkat(&folder.fd, name, &own.fd, id, AtFlags::empty()) {
            Err(Errno::EXIST) => Ok(()),
            linked => linked.map(|()| space.add(BLOCK)),
        }
    }

    pub(crate) fn keep(
        &self,
        place: (&Entry, &[u8]),
        holder: &str,
        id: u64,
        space: &mut Space,
    ) -> Result<()> {
        self.link(place, holder, &name_of(id), space)
    }

    pub(crate) fn find(&self, holder: &str, id: u64) -> Result<Option<Entry>> {
        self.folder(holder)?.map_or(Ok(None), |folder| or_absent(folder.child(&name_of(id))))
    }

    fn unlink(folder: &Entry, name: &[u8], space: &mut MutexGuard<'_, Space>) -> Result<()> {
        let Some(entry) = or_absent(folder.child(name))? else { return Ok(()) };
        unlinkat(&folder.fd, name, AtFlags::empty()).map(|()| space.free_name_of(&entry))
    }

    fn remove(&self, holder: &str, name: &[u8]) -> Result<()> {
        self.folder(holder)?.map_or(Ok(()), |folder| Self::unlink(&folder, name, &mut self.space.lock()))
    }

    /// Lets go of one file, at once or when the copies under way are done.
    pub fn release(&self, holder: &str, id: u64) -> Result<()> {
        if self.find(holder, id)?.is_none() {
            return Ok(());
        }
        let mut copying = self.copying.lock();
        if copying.count == 0 {
            return self.remove(holder, &name_of(id));
        }
        copying.released.push((holder.to_owned(), name_of(id)));
        Ok(())
    }

    /// To be held from before a guest is sealed until its copies have their links.
    pub fn hold(&self) -> Hold<'_> {
        self.copying.lock().count += 1;
        Hold(self)
    }

    /// The ids of a holder's files.
    pub fn ids(&self, holder: &str) -> Result<Vec<u64>> {
        let names = self.folder(holder)?.map_or(Ok(Vec::new()), |folder| folder.names())?;
        Ok(names.iter().filter_map(|name| u64::from_str_radix(str::from_utf8(name).ok()?, 16).ok()).collect())
    }

    /// Gives the holder `to` all the files of `from`.
    pub fn share(&self, from: &str, to: &str) -> Result<()> {
        let Some(folder) = self.folder(from)? else { return Ok(()) };
        let names = folder.names()?;
        self.copying.lock().released.retain(|(holder, name)| holder != to || !names.contains(name));
        let mut space = self.space.lock();
        names.iter().try_for_each(|name| self.link((&folder, name), to, name, &mut space))
    }

    /// Lets go of all the files of a holder.
    pub fn forget(&self, holder: &str) -> Result<()> {
        let Some(folder) = self.folder(holder)? else { return Ok(()) };
        let mut space = self.space.lock();
        folder.names()?.iter().try_for_each(|name| Self::unlink(&folder, name, &mut space))?;
        unlinkat(&self.top, holder, AtFlags::REMOVEDIR).map(|()| space.free(BLOCK))
    }

    /// The same for every holder that `exists` denies.
    pub fn forget_all_but(&self, exists: impl Fn(&str) -> bool) -> Result<()> {
        let holders = Entry::beneath(&self.top, b"")?.names()?;
        let holders = holders.iter().filter_map(|holder| str::from_utf8(holder).ok());
        holders.filter(|holder| !exists(holder)).try_for_each(|holder| self.forget(holder))
    }
}
