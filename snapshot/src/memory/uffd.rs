//! The pager's userfaultfd, on top of the `userfaultfd` crate. See `ioctl_userfaultfd(2)`.
//!
//! The crate lacks two things, which are raw ioctls here. It cannot create a userfaultfd from a device that
//! another process opened. And its `UFFDIO_COPY` and `UFFDIO_CONTINUE` cannot write-protect what they map.
#![allow(unsafe_code)] // Raw ioctls.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_API, UFFD_FEATURE_MINOR_SHMEM, UFFD_FEATURE_MISSING_SHMEM, UFFD_FEATURE_WP_ASYNC, uffdio_api,
    uffdio_continue, uffdio_copy, uffdio_range,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_COPY};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, opcode};
use userfaultfd::{Event, RegisterMode, Uffd};

use crate::{Doing, Result};

/// Asks `/dev/userfaultfd` for a new userfaultfd.
const USERFAULTFD_IOC_NEW: Opcode = opcode::none(0xaa, 0);
/// The mode bits of `UFFDIO_COPY` and `UFFDIO_CONTINUE`.
const DONT_WAKE: u64 = 1;
const WRITE_PROTECT: u64 = 2;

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
                Self::Device(device) => libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW.into(), flags),
            }
        };
        if fd < 0 {
            return Err(io::Error::last_os_error()).doing("create a userfaultfd");
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        let mut uffd = Userfaultfd { fd: unsafe { OwnedFd::from_raw_fd(fd) }, tracks_writes: false };
        let enable = |features: u32| {
            let request = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
            // SAFETY: `UFFDIO_API` takes a `uffdio_api`.
            unsafe { uffd.ioctl(UFFDIO_API, request) }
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

/// A userfaultfd for a worker's memory. The worker creates it and sends the daemon a duplicate.
pub struct Userfaultfd {
    /// The descriptor, which is non-blocking and has its features enabled.
    pub fd: OwnedFd,
    /// Whether pages can be marked so that a write only clears the mark, which needs Linux 6.7. Without
    /// it a seal compares every private page, and all of that with the guest stopped.
    pub tracks_writes: bool,
}

impl Userfaultfd {
    /// The crate's view of the descriptor. It must not outlive `self`.
    fn as_uffd(&self) -> ManuallyDrop<Uffd> {
        // SAFETY: the descriptor is open, and the view never closes it.
        ManuallyDrop::new(unsafe { Uffd::from_raw_fd(self.fd.as_raw_fd()) })
    }

    /// # Safety
    ///
    /// `T` must be the structure that `opcode` takes.
    unsafe fn ioctl<T>(&self, opcode: u32, mut argument: T) -> Result<(), Errno> {
        // SAFETY: the kernel stays within `argument`. These requests only fill pages that have no contents yet.
        match unsafe { libc::ioctl(self.fd.as_raw_fd(), opcode.into(), &raw mut argument) } {
            0.. => Ok(()),
            _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }

    /// Hands the given kinds of fault to the pager, and allows marks where the kernel has them.
    pub(super) fn register(&self, start: u64, len: usize, mut faults: RegisterMode) -> Result<()> {
        faults.set(RegisterMode::WRITE_PROTECT, self.tracks_writes);
        let registered = self.as_uffd().register_with_mode(start as *mut c_void, len, faults);
        registered.map(drop).map_err(errno).doing("register guest memory with userfaultfd")
    }

    /// Marks private pages by write-protecting them, so that the pagemap shows whether they are written later.
    pub(super) fn mark(&self, start: u64, len: usize) -> Result<()> {
        let marked = self.as_uffd().write_protect(start as *mut c_void, len).map_err(errno);
        is_complete(marked).map(drop).doing("track a guest's writes")
    }

    /// The address of the next waiting fault, if there is one.
    pub(super) fn next_fault(&self) -> Result<Option<u64>> {
        match self.as_uffd().read_event().map_err(errno) {
            Ok(Some(Event::Pagefault { addr, .. })) => Ok(Some(addr as u64)),
            Ok(None) | Err(Errno::INTR) => Ok(None),
            other => other.and(Err(Errno::PROTO)).doing("read a page fault"),
        }
    }

    /// Maps the pages that the mapped file holds, shared until written. They are marked if marks work.
    /// Returns false if some were there already.
    pub(super) fn share(&self, start: u64, len: usize) -> Result<bool> {
        let range = uffdio_range { start, len: len as u64 };
        let request = uffdio_continue { range, mode: self.mode(true), mapped: 0 };
        // SAFETY: `UFFDIO_CONTINUE` takes a `uffdio_continue`.
        is_complete(unsafe { self.ioctl(UFFDIO_CONTINUE, request) }).doing("map a layer's pages into a guest")
    }

    /// Maps the kernel's zero page. Returns false if some pages were there already.
    pub(super) fn zero(&self, start: u64, len: usize) -> Result<bool> {
        // SAFETY: the kernel fills only absent pages of guest memory, into which no reference is ever made.
        let zeroed = unsafe { self.as_uffd().zeropage(start as *mut c_void, len, false) };
        is_complete(zeroed.map_err(errno)).doing("map zeros into a guest")
    }

    /// Gives absent pages private copies of `bytes`. Returns false if some were there already.
    pub(super) fn copy(&self, dst: u64, bytes: &[u8], marked: bool) -> Result<bool> {
        let src = bytes.as_ptr() as u64;
        let len = bytes.len() as u64;
        let request = uffdio_copy { dst, src, len, mode: self.mode(marked), copy: 0 };
        // SAFETY: `UFFDIO_COPY` takes a `uffdio_copy`, and only reads `bytes`.
        is_complete(unsafe { self.ioctl(UFFDIO_COPY, request) }).doing("copy pages into a guest")
    }

    fn mode(&self, marked: bool) -> u64 {
        if marked && self.tracks_writes { DONT_WAKE | WRITE_PROTECT } else { DONT_WAKE }
    }

    /// Lets the threads that wait for pages in the range go on. No other call here wakes them.
    pub(super) fn wake(&self, start: u64, len: usize) -> Result<()> {
        self.as_uffd().wake(start as *mut c_void, len).map_err(errno).doing("wake a guest")
    }
}

/// The kernel's own error, which the crate's messages leave out.
fn errno(error: userfaultfd::Error) -> Errno {
    use userfaultfd::Error::{SystemError, ZeropageFailed};
    match error {
        SystemError(code) | ZeropageFailed(code) => Errno::from_raw_os_error(code as i32),
        _ => Errno::PROTO,
    }
}

/// Whether a request covered its whole range. It may stop early because a page is there already (EEXIST, or
/// EAGAIN part-way), the guest gave the window back (ENOENT), or the worker is gone (ESRCH). A page that is
/// still missing faults again, so none of these is an error.
fn is_complete<T>(result: Result<T, Errno>) -> Result<bool, Errno> {
    match result {
        Ok(_) => Ok(true),
        Err(Errno::EXIST | Errno::AGAIN | Errno::NOENT | Errno::SRCH) => Ok(false),
        Err(error) => Err(error),
    }
}
