//! Reads and writes guest memory inside a worker, from the daemon.
#![allow(unsafe_code)] // process_vm_readv.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::process::Pid;

use crate::error::{Doing, Result};
use crate::page::{Mask, PAGE_SIZE, Page, Window, bytes_of};

pub(super) struct Remote {
    /// What was read by this number counts only if the worker is still alive afterwards.
    pid: Pid,
    mem: File,
    address: u64,
}

pub(super) struct Resident {
    pub all: usize,
    pub private: usize,
}

impl Remote {
    pub fn new(pid: Pid, mem: File, address: u64) -> Self {
        Self { pid, mem, address }
    }

    /// Reads `pages` one after another into `bytes`.
    pub fn read(&self, window: Window, pages: Mask, mut bytes: &mut [u8]) -> Result<()> {
        let start = self.address + window.offset();
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let remote: Vec<_> = pages
            .runs()
            .map(|run| bytes_of(&run))
            .map(|run| libc::iovec { iov_base: (start + run.start as u64) as _, iov_len: run.len() })
            .collect();
        // SAFETY: the kernel writes only to `bytes`. The other addresses are the worker's.
        let read = unsafe {
            libc::process_vm_readv(
                self.pid.as_raw_pid(),
                &raw const local,
                1,
                remote.as_ptr(),
                remote.len() as _,
                0,
            )
        };
        if usize::try_from(read) == Ok(bytes.len()) {
            return Ok(());
        }
        // Hosts that restrict tracing refuse that call. The descriptor is slower, but always works.
        for run in pages.runs() {
            let piece = bytes.split_off_mut(..run.len() * PAGE_SIZE).expect("there is room for every page");
            self.mem
                .read_exact_at(piece, self.address + window.page(run.start).offset())
                .doing("read a guest's memory")?;
        }
        Ok(())
    }

    /// A quick estimate from the kernel's counters, which include the worker's own pages.
    pub fn resident_pages(&self) -> Resident {
        let statm =
            std::fs::read_to_string(format!("/proc/{}/statm", self.pid.as_raw_pid())).unwrap_or_default();
        let field =
            |place| statm.split(' ').nth(place).and_then(|count| count.parse::<usize>().ok()).unwrap_or(0);
        Resident { all: field(1), private: field(1).saturating_sub(field(2)) }
    }

    pub fn write(&self, first: Page, bytes: &[u8]) -> Result<()> {
        self.mem.write_all_at(bytes, self.address + first.offset()).doing("write a guest's memory")
    }
}
