//! A machine without a processor: RAM, a disk, and a record of what the devices did to it.

use std::io;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::Arc;

use forkling_devices::{Devices, Disk, FreePages, GuestMemory, Interrupts, MAX_DISK_TRANSFER, Wiring};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use vm_memory::{Bytes, GuestAddress};

pub const RAM: usize = 8 << 20;
pub const DISK: usize = 1 << 20;
/// Reading this page of the disk fails.
pub const BAD_PAGE: u64 = DISK as u64 - 4096;

#[derive(Default)]
pub struct Host {
    pub pulses: Mutex<Vec<u32>>,
    pub disk: Mutex<Vec<u8>>,
    /// The disk at each flush.
    pub flushed: Mutex<Vec<Vec<u8>>>,
    pub is_full: Mutex<bool>,
    pub released: Mutex<Vec<(u64, u64)>>,
}

/// Checks every promise that the devices make to the host.
struct Backend(Arc<Host>);

impl Interrupts for Host {
    fn pulse(&self, line: u32) {
        self.pulses.lock().push(line);
    }
}

fn pages(offset: u64, len: u64) -> std::ops::Range<usize> {
    assert!(len > 0 && (offset | len).is_multiple_of(4096));
    offset.try_into().unwrap()..(offset + len).try_into().unwrap()
}

impl Disk for Backend {
    fn read(&mut self, offset: u64, data: &mut [u8]) -> io::Result<()> {
        assert!(data.len() <= MAX_DISK_TRANSFER);
        data.copy_from_slice(&self.0.disk.lock()[pages(offset, data.len() as u64)]);
        if offset == BAD_PAGE { Err(io::Error::other("bad page")) } else { Ok(()) }
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()> {
        assert!(data.len() <= MAX_DISK_TRANSFER);
        self.0.disk.lock()[pages(offset, data.len() as u64)].copy_from_slice(data);
        Ok(())
    }

    fn zero(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.0.disk.lock()[pages(offset, len)].fill(0);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if *self.0.is_full.lock() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.0.flushed.lock().push(self.0.disk.lock().clone());
        Ok(())
    }
}

impl FreePages for Backend {
    fn release(&mut self, address: GuestAddress, len: u64) {
        assert!(pages(address.0, len).end <= RAM);
        self.0.released.lock().push((address.0, len));
    }
}

pub struct Machine {
    pub devices: Devices,
    pub memory: GuestMemory,
    pub host: Arc<Host>,
    pub console: UnixStream,
    pub network: UnixDatagram,
}

impl Machine {
    /// Neither booted nor restored.
    pub fn blank() -> Self {
        let memory = GuestMemory::from_ranges(&[(GuestAddress(0), RAM)]).unwrap();
        let host = Arc::new(Host { disk: Mutex::new(vec![0; DISK]), ..Host::default() });
        let (console, far_end) = socket_pair();
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (network, card) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap();
        let wiring = Wiring {
            memory: memory.clone(),
            interrupts: host.clone(),
            disk: Box::new(Backend(host.clone())),
            free_pages: Box::new(Backend(host.clone())),
            console: far_end,
            network: card,
        };
        Self { devices: Devices::new(wiring).unwrap(), memory, host, console, network: network.into() }
    }

    pub fn new() -> Self {
        let machine = Self::blank();
        machine.devices.set_disk_size(DISK as u64);
        machine
    }

    /// Restores a copy. Its RAM arrives only afterwards, as in a lazy restore.
    pub fn fork(&self) -> Self {
        let child = Self::blank();
        child.devices.restore(self.devices.save()).unwrap();
        assert!(child.read(0, RAM) == vec![0; RAM], "restore wrote to guest memory");
        assert_eq!(*child.host.pulses.lock(), [0; 0]);
        child.write(0, &self.read(0, RAM));
        child.host.disk.lock().clone_from(&self.host.disk.lock());
        child
    }

    pub fn has_work(&self, within_seconds: i64) -> bool {
        let timeout = Timespec { tv_sec: within_seconds, tv_nsec: 0 };
        poll(&mut [PollFd::from_borrowed_fd(self.devices.events(), PollFlags::IN)], Some(&timeout)).unwrap()
            > 0
    }

    /// Processes until the devices are idle, which they must become.
    pub fn settle(&self) {
        for _ in 0..1000 {
            if !self.has_work(0) {
                return;
            }
            self.devices.process().unwrap();
        }
        panic!("the devices never became idle");
    }

    pub fn read(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    pub fn take_pulses(&self) -> Vec<u32> {
        std::mem::take(&mut self.host.pulses.lock())
    }
}

/// The first end is the test's: a read that would wait fails instead.
pub fn socket_pair() -> (UnixStream, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    (ours, theirs)
}

/// What can be read now, and whether the stream has ended.
pub fn drain(mut stream: &UnixStream) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    let open = io::Read::read_to_end(&mut stream, &mut bytes)
        .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
    (bytes, !open)
}

/// Bytes in which a shift or a gap shows.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..=250).cycle().take(len).collect()
}
