//! The few userfaultfd requests that the pager needs, as `Documentation/admin-guide/mm/userfaultfd.rst`
//! and `ioctl_userfaultfd(2)` describe them. The `userfaultfd` crate would need libclang on every machine
//! that installs Forkling, and cannot use a device descriptor handed to a confined process.
#![allow(unsafe_code)] // Raw ioctls.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    _UFFDIO_API, _UFFDIO_CONTINUE, _UFFDIO_COPY, _UFFDIO_REGISTER, _UFFDIO_WAKE, _UFFDIO_WRITEPROTECT,
    _UFFDIO_ZEROPAGE, UFFD_API, UFFD_EVENT_PAGEFAULT, UFFD_FEATURE_MINOR_SHMEM, UFFD_FEATURE_MISSING_SHMEM,
    UFFD_FEATURE_WP_ASYNC, UFFDIO, uffdio_api, uffdio_continue, uffdio_copy, uffdio_range, uffdio_register,
    uffdio_writeprotect, uffdio_zeropage,
};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, opcode};

use super::layout::Paging;
use crate::error::{Doing, Result};

const MODE_MISSING: u64 = 1;
const MODE_WRITE_PROTECT: u64 = 2;
const MODE_MINOR: u64 = 4;
/// The same bit in the modes of COPY, ZEROPAGE and CONTINUE.
const DONT_WAKE: u64 = 1;
/// In the mode of COPY.
const MARKED: u64 = 2;
/// In the mode of WRITEPROTECT.
const PROTECT: u64 = 1;
const MESSAGE_LEN: usize = 32;

/// How a process gets a userfaultfd that also catches faults made in the kernel, as KVM's are.
pub enum UserfaultfdSource {
    /// The system call, which most hosts allow only to root.
    SystemCall,
    /// An open `/dev/userfaultfd`, which works for whoever is handed it.
    Device(OwnedFd),
}

impl UserfaultfdSource {
    /// Finds a source that works, by trying it.
    pub fn find() -> Result<Self> {
        let device = File::options().read(true).write(true).open("/dev/userfaultfd");
        let source = device.map_or(Self::SystemCall, |device| Self::Device(device.into()));
        source.create().map(|_| source)
    }

    /// Creates a userfaultfd for the calling process's memory.
    pub fn create(&self) -> Result<Userfaultfd> {
        self.create_with(0)
    }

    pub(super) fn create_with(&self, flags: i32) -> Result<Userfaultfd> {
        let flags = flags | libc::O_CLOEXEC | libc::O_NONBLOCK;
        // SAFETY: both calls take only flags, and return a new descriptor or -1.
        let fd = unsafe {
            match self {
                Self::SystemCall => i32::try_from(libc::syscall(libc::SYS_userfaultfd, flags)).unwrap_or(-1),
                Self::Device(device) => libc::ioctl(device.as_raw_fd(), opcode::none(GROUP, 0).into(), flags),
            }
        };
        if fd < 0 {
            return Err(io::Error::last_os_error()).doing("create a userfaultfd");
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        let mut uffd = Userfaultfd { fd: unsafe { OwnedFd::from_raw_fd(fd) }, tracks_writes: false };
        let enable = |features: u32| {
            uffd.request(
                _UFFDIO_API,
                uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 },
            )
        };
        let needed = UFFD_FEATURE_MISSING_SHMEM | UFFD_FEATURE_MINOR_SHMEM;
        let tracking = enable(needed | UFFD_FEATURE_WP_ASYNC);
        tracking
            .or_else(|_| enable(needed))
            .doing("enable userfaultfd minor faults, which need Linux 5.14")?;
        uffd.tracks_writes = tracking.is_ok();
        Ok(uffd)
    }
}

const GROUP: u8 = UFFDIO.to_le_bytes()[0];

pub struct Userfaultfd {
    pub fd: OwnedFd,
    /// Whether pages can be marked so that a write only clears the mark, which needs Linux 6.7. Without
    /// it a seal compares every private page, and all of that with the guest stopped.
    pub tracks_writes: bool,
}

impl AsFd for Userfaultfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Userfaultfd {
    fn request<T>(&self, number: u32, argument: T) -> Result<(), Errno> {
        self.ioctl(opcode::read_write::<T>(GROUP, number.to_le_bytes()[0]), argument)
    }

    fn ioctl<T>(&self, opcode: Opcode, mut argument: T) -> Result<(), Errno> {
        // SAFETY: the opcode carries the size of `T`, so the kernel stays within `argument`. The requests
        // made here only fill pages that have no contents yet.
        match unsafe { libc::ioctl(self.fd.as_raw_fd(), opcode.into(), &raw mut argument) } {
            0.. => Ok(()),
            _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }

    /// Hands the faults that `paging` names to the pager, and allows marks where the kernel has them.
    pub(super) fn register(&self, start: u64, len: u64, paging: Paging) -> Result<()> {
        let faults = match paging {
            Paging::Unregistered | Paging::Kernel => 0,
            Paging::Holes => MODE_MISSING,
            Paging::All => MODE_MISSING | MODE_MINOR,
        };
        let mode = if self.tracks_writes { faults | MODE_WRITE_PROTECT } else { faults };
        let request = uffdio_register { range: uffdio_range { start, len }, mode, ioctls: 0 };
        self.request(_UFFDIO_REGISTER, request).doing("register guest memory with userfaultfd")
    }

    /// Marks private pages, so that the pagemap shows whether they have been written since.
    pub(super) fn mark(&self, start: u64, len: u64) -> Result<()> {
        let request = uffdio_writeprotect { range: uffdio_range { start, len }, mode: PROTECT };
        overtaken_is_fine(self.request(_UFFDIO_WRITEPROTECT, request)).doing("track a guest's writes")
    }

    /// The address of the next waiting fault, if there is one.
    pub(super) fn next_fault(&self) -> Result<Option<u64>> {
        let mut message = [0; MESSAGE_LEN];
        match rustix::io::read(&self.fd, &mut message) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Ok(MESSAGE_LEN) if u32::from(message[0]) == UFFD_EVENT_PAGEFAULT => {
                Ok(Some(u64::from_le_bytes(message[16..24].try_into().expect("eight bytes"))))
            }
            other => other.and(Err(Errno::PROTO)).doing("read a page fault"),
        }
    }

    /// Maps the pages that the mapped file holds, shared until written. They are marked if marks work.
    /// Returns false if some were there already.
    pub(super) fn share(&self, start: u64, len: u64) -> Result<bool> {
        let mode = if self.tracks_writes { DONT_WAKE | MARKED } else { DONT_WAKE };
        let request = uffdio_continue { range: uffdio_range { start, len }, mode, mapped: 0 };
        let shared = self.request(_UFFDIO_CONTINUE, request);
        overtaken_is_fine(shared).doing("map a layer's pages into a guest").map(|()| shared.is_ok())
    }

    /// Returns false if some were there already.
    pub(super) fn zero(&self, start: u64, len: u64) -> Result<bool> {
        let request = uffdio_zeropage { range: uffdio_range { start, len }, mode: DONT_WAKE, zeropage: 0 };
        let zeroed = self.request(_UFFDIO_ZEROPAGE, request);
        overtaken_is_fine(zeroed).doing("map zeros into a guest").map(|()| zeroed.is_ok())
    }

    /// Gives absent pages private copies of `bytes`. Returns false if some were there already.
    pub(super) fn copy(&self, dst: u64, bytes: &[u8], marked: bool) -> Result<bool> {
        let (src, len) = (bytes.as_ptr() as u64, bytes.len() as u64);
        let mode = if marked && self.tracks_writes { DONT_WAKE | MARKED } else { DONT_WAKE };
        let copied = self.request(_UFFDIO_COPY, uffdio_copy { dst, src, len, mode, copy: 0 });
        overtaken_is_fine(copied).doing("copy pages into a guest")?;
        Ok(copied.is_ok())
    }

    pub(super) fn wake(&self, start: u64, len: u64) -> Result<()> {
        let opcode = opcode::read::<uffdio_range>(GROUP, _UFFDIO_WAKE.to_le_bytes()[0]);
        self.ioctl(opcode, uffdio_range { start, len }).doing("wake a guest")
    }
}

/// A page turned out to be there (EEXIST, or EAGAIN part-way), the guest gave the window back (ENOENT), or
/// the worker is gone (ESRCH). A page that is still missing faults again, so none of these loses anything.
fn overtaken_is_fine(result: Result<(), Errno>) -> Result<(), Errno> {
    match result {
        Err(Errno::EXIST | Errno::AGAIN | Errno::NOENT | Errno::SRCH) => Ok(()),
        other => other,
    }
}
