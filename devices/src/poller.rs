//! The one epoll set that says which devices have work.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use crate::{Error, Result};

/// Something that can give a device work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Block,
    Vsock,
    Rng,
    Balloon,
    Net,
    /// The host ends of vsock connections.
    Streams,
    /// The host end of the network card.
    Wire,
    Console,
    FlushTimer,
}

impl Source {
    /// In the order of [`crate::VIRTIO_SLOTS`].
    pub const DOORBELLS: [Self; 5] = [Self::Block, Self::Vsock, Self::Rng, Self::Balloon, Self::Net];
    const COUNT: usize = Self::FlushTimer as usize + 1;

    /// What else gives work to the device that has this doorbell.
    pub fn host_side(self) -> Option<Self> {
        match self {
            Self::Vsock => Some(Self::Streams),
            Self::Net => Some(Self::Wire),
            _ => None,
        }
    }

    fn bit(self) -> u64 {
        1 << self as u64
    }
}

pub(crate) struct Poller(Epoll);

impl Poller {
    pub fn new() -> Result<Self> {
        Epoll::new().map(Self).map_err(Error::system("create the devices' epoll set"))
    }

    /// Reports `source` for as long as `fd` is readable.
    pub fn watch(&self, fd: &impl AsRawFd, source: Source) -> Result<()> {
        self.add(fd, EventSet::IN, source)
    }

    /// Reports `source` once each time that `fd` gets more to read, or room to write.
    pub fn watch_changes(&self, fd: &impl AsRawFd, source: Source) -> Result<()> {
        self.add(fd, EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED, source)
    }

    fn add(&self, fd: &impl AsRawFd, events: EventSet, source: Source) -> Result<()> {
        let event = EpollEvent::new(events, source.bit());
        self.0.ctl(ControlOperation::Add, fd.as_raw_fd(), event).map_err(Error::system("watch a device"))
    }

    pub fn unwatch(&self, fd: &impl AsRawFd) -> Result<()> {
        let removed = self.0.ctl(ControlOperation::Delete, fd.as_raw_fd(), EpollEvent::default());
        removed.map_err(Error::system("stop watching a device"))
    }

    /// Returns a test for whether a source has work now.
    pub fn ready(&self) -> Result<impl Fn(Source) -> bool> {
        let mut events = [EpollEvent::default(); Source::COUNT];
        let count = match self.0.wait(0, &mut events) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
            result => result.map_err(Error::system("poll the devices"))?,
        };
        let bits = events[..count].iter().fold(0, |bits, event| bits | event.data());
        Ok(move |source: Source| bits & source.bit() != 0)
    }
}

impl AsFd for Poller {
    #[allow(unsafe_code, reason = "vmm-sys-util's types predate `AsFd`")]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `Epoll` owns the descriptor and closes it only on drop, which the borrow rules out.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }
}
