//! The bytes that a volume holds. They are counted once, and then kept up to date.
//!
//! Each name counts as one block, and each file as its length in whole blocks, holes included.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::Result;
use crate::entry::Entry;

pub(crate) const BLOCK: u64 = 4096;

/// With other writers, a count lasts this long, or so many times as long as it took.
const LEAST_BETWEEN_COUNTS: Duration = Duration::from_secs(1);
const COUNTS_APART: u32 = 20;

pub(crate) fn blocks(len: u64) -> u64 {
    len.div_ceil(BLOCK).saturating_mul(BLOCK)
}

/// What a file takes besides its name.
fn contents(entry: &Entry) -> u64 {
    if entry.kind() == FileType::RegularFile { blocks(entry.status.stx_size) } else { 0 }
}

pub(crate) struct Space {
    pub limit: u64,
    used: Option<u64>,
    /// If other daemons write too, when `used` is to be counted anew.
    pub recount_at: Option<Instant>,
    /// All of the volume is beneath it.
    top: Entry,
    /// The descriptors that sessions have, each with its file's inode.
    open: Vec<(u64, Weak<OwnedFd>)>,
    /// Files with no name that those keep on the disk, each with its bytes.
    nameless: Vec<(Vec<Weak<OwnedFd>>, u64)>,
}

impl Space {
    pub fn new(top: Entry, limit: u64) -> Self {
        Self { limit, used: None, recount_at: None, top, open: Vec::new(), nameless: Vec::new() }
    }

    pub fn note_open(&mut self, inode: u64, file: &Arc<OwnedFd>) {
        self.open.retain(|(_, file)| file.strong_count() > 0);
        self.open.push((inode, Arc::downgrade(file)));
    }

    pub fn used(&mut self) -> Result<u64> {
        self.nameless.retain(|(files, _)| files.iter().any(|file| file.strong_count() > 0));
        let named = self.named()?;
        Ok(self.nameless.iter().fold(named, |sum, (_, bytes)| sum.saturating_add(*bytes)))
    }

    fn named(&mut self) -> Result<u64> {
        let began = Instant::now();
        if let Some(used) = self.used.filter(|_| self.recount_at.is_none_or(|due| began < due)) {
            return Ok(used);
        }
        let mut used = 0_u64;
        let mut seen = HashSet::new();
        self.top.walk(|path, entry| {
            let is_first = entry.status.stx_nlink == 1 || seen.insert(entry.status.stx_ino);
            // The volume's own folders are free.
            let name = if path.contains(&b'/') { BLOCK } else { 0 };
            used = used.saturating_add(name + if is_first { contents(entry) } else { 0 });
            Ok(true)
        })?;
        if let Some(due) = &mut self.recount_at {
            *due = Instant::now() + LEAST_BETWEEN_COUNTS.max(began.elapsed() * COUNTS_APART);
        }
        Ok(*self.used.insert(used))
    }

    /// Does `work`, which takes `bytes` more, if they fit.
    pub fn spend<T>(&mut self, bytes: u64, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let used = self.used()?.saturating_add(bytes);
        if bytes > 0 && used > self.limit {
            return Err(Errno::NOSPC);
        }
        // A write that fails may have gone part of the way.
        let result = work().inspect_err(|_| _ = self.used.take_if(|_| bytes > BLOCK))?;
        self.add(bytes);
        Ok(result)
    }

    /// Notes bytes that cannot be refused.
    pub fn add(&mut self, bytes: u64) {
        self.used = self.used.map(|used| used.saturating_add(bytes));
    }

    pub fn free(&mut self, bytes: u64) {
        self.used = self.used.map(|used| used.saturating_sub(bytes));
    }

    /// Notes that one name of `entry`, as it was before, is gone.
    pub fn free_name_of(&mut self, entry: &Entry) {
        self.free(BLOCK);
        if entry.status.stx_nlink == 1 {
            self.free(contents(entry));
            let files = self.open.iter().filter(|(inode, _)| *inode == entry.status.stx_ino);
            let files = Vec::from_iter(files.map(|(_, file)| file.clone()));
            self.nameless.extend((!files.is_empty()).then(|| (files, contents(entry))));
        }
    }
}
