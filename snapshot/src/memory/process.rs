//! Reads and writes guest memory inside a worker, from the daemon.
#![allow(unsafe_code)] // process_vm_readv and process_vm_writev.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::RwLock;
use rustix::process::Pid;

use crate::{Doing, Mask, PAGE_SIZE, Piece, Result, Window};

/// A worker's process id, for as long as it names that worker. Clones share it.
#[derive(Clone)]
pub struct ProcessId(Arc<RwLock<Option<Pid>>>);

impl ProcessId {
    /// Wraps the id of a child that has not been reaped.
    pub fn new(pid: Pid) -> Self {
        Self(Arc::new(Some(pid).into()))
    }

    /// Runs `work` unless the process has been reaped, and keeps it from being reaped meanwhile.
    pub fn with<T>(&self, work: impl FnOnce(Pid) -> T) -> Option<T> {
        self.0.read().map(work)
    }

    /// Must come before the process is reaped, since its number may then go to another.
    pub fn retire(&self) {
        *self.0.write() = None;
    }
}

pub(super) struct WorkerMemory {
    pub pid: ProcessId,
    /// Hosts that restrict tracing refuse the calls that take a process id. This is slower, but always works.
    pub mem: File,
    pub address: u64,
}

pub(super) struct Resident {
    pub all: usize,
    pub private: usize,
}

type Transfer = unsafe extern "C" fn(i32, *const libc::iovec, u64, *const libc::iovec, u64, u64) -> isize;

impl WorkerMemory {
    pub fn address_of(&self, window: Window, slot: usize) -> u64 {
        self.address + window.page(slot).offset()
    }

    /// Moves `pages` from or to `local`, and returns whether all of them were moved.
    ///
    /// # Safety
    ///
    /// `local` must be memory of this process that `call` may read or write.
    unsafe fn transfer(&self, call: Transfer, window: Window, pages: Mask, local: &[libc::iovec]) -> bool {
        let vector = |run: std::ops::Range<usize>| libc::iovec {
            iov_base: self.address_of(window, run.start) as _,
            iov_len: run.len() * PAGE_SIZE,
        };
        let remote: Vec<_> = pages.runs().map(vector).collect();
        let moved = self.pid.with(|pid| {
            let locals = local.len() as u64;
            let remotes = remote.len() as u64;
            // SAFETY: the caller vouches for `local`. The other addresses are the worker's.
            unsafe { call(pid.as_raw_pid(), local.as_ptr(), locals, remote.as_ptr(), remotes, 0) }
        });
        moved.map(usize::try_from) == Some(Ok(pages.count() * PAGE_SIZE))
    }

    /// Reads `pages` into one buffer each.
    pub fn read<'a>(
        &self,
        window: Window,
        pages: Mask,
        buffers: impl Iterator<Item = &'a mut [u8; PAGE_SIZE]>,
    ) -> Result<()> {
        let mut buffers = Vec::from_iter(buffers);
        let vector = |page: &mut &mut [u8; PAGE_SIZE]| libc::iovec {
            iov_base: page.as_mut_ptr().cast(),
            iov_len: PAGE_SIZE,
        };
        let local: Vec<_> = buffers.iter_mut().map(vector).collect();
        // SAFETY: the buffers are borrowed mutably.
        if unsafe { self.transfer(libc::process_vm_readv, window, pages, &local) } {
            return Ok(());
        }
        let read = |(slot, page): (usize, &mut [u8; PAGE_SIZE])| {
            self.mem.read_exact_at(page, self.address_of(window, slot))
        };
        pages.slots().zip(buffers).try_for_each(read).doing("read a guest's memory")
    }

    /// Writes ascending pieces. None may be a page that only the pager can supply.
    pub fn write(&self, window: Window, pieces: &[Piece<'_>]) -> Result<()> {
        let mut pages = Mask::EMPTY;
        let vector = |&(slot, bytes): &Piece<'_>| {
            pages.set_run(slot..slot + bytes.len() / PAGE_SIZE);
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() }
        };
        let local: Vec<_> = pieces.iter().map(vector).collect();
        // SAFETY: the call only reads the pieces.
        if unsafe { self.transfer(libc::process_vm_writev, window, pages, &local) } {
            return Ok(());
        }
        let write = |&(slot, bytes): &Piece<'_>| self.mem.write_all_at(bytes, self.address_of(window, slot));
        pieces.iter().try_for_each(write).doing("write a guest's memory")
    }

    /// A quick estimate from the kernel's counters, which include the worker's own pages.
    pub fn resident_pages(&self) -> Resident {
        let read = |pid: Pid| std::fs::read_to_string(format!("/proc/{}/statm", pid.as_raw_pid())).ok();
        let statm = self.pid.with(read).flatten().unwrap_or_default();
        let field =
            |place| statm.split(' ').nth(place).and_then(|count| count.parse::<usize>().ok()).unwrap_or(0);
        Resident { all: field(1), private: field(1).saturating_sub(field(2)) }
    }
}
