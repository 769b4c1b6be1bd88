//! The serial port and virtio devices of a sandbox. They reach the machine only through
//! [`Wiring`], so they run and are tested without KVM.

mod bus;
mod error;
mod poller;
mod section;
mod serial;
mod virtio;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use vm_memory::GuestAddress;

pub use bus::{Devices, PortEffect};
pub use error::Error;
pub use section::{Section, Sections};

/// The guest's RAM.
pub type GuestMemory = vm_memory::GuestMemoryMmap<()>;

/// The guest's interrupt controller.
pub trait Interrupts: Send + Sync {
    /// Raises an edge on `line`. The edge must be in the controller's state on return, or a save
    /// could lose it.
    fn pulse(&self, line: u32);
}

/// The contents of the block device. Offsets and lengths are in bytes, cover whole 4 KiB pages and
/// lie inside the disk. An error reaches the guest as an I/O error.
pub trait Disk: Send {
    /// Reads at most [`MAX_DISK_TRANSFER`] bytes.
    fn read(&mut self, offset: u64, data: &mut [u8]) -> io::Result<()>;
    /// Writes at most [`MAX_DISK_TRANSFER`] bytes.
    fn write(&mut self, offset: u64, data: &[u8]) -> io::Result<()>;
    /// Makes a range read as zeros, for discard and write-zeroes alike.
    fn zero(&mut self, offset: u64, len: u64) -> io::Result<()>;
    /// Makes all earlier writes durable. After [`io::ErrorKind::WouldBlock`], the request stays in its queue and is
    /// tried again in the next round.
    fn flush(&mut self) -> io::Result<()>;
}

/// The most that one [`Disk::read`] or [`Disk::write`] moves.
pub const MAX_DISK_TRANSFER: usize = 128 * 1024;

/// Receives the memory that the guest reports as unused.
pub trait FreePages: Send {
    /// The range is whole pages inside one region of guest RAM. The guest may reuse it as soon as
    /// this returns.
    fn release(&mut self, address: GuestAddress, len: u64);
}

/// Everything the devices need from the machine.
pub struct Wiring {
    pub memory: GuestMemory,
    pub interrupts: Arc<dyn Interrupts>,
    pub disk: Box<dyn Disk>,
    pub free_pages: Box<dyn FreePages>,
    /// The far end of the serial port. Output that does not fit in this socket is dropped.
    pub console: UnixStream,
    /// The far end of the network card: a socket that carries one Ethernet frame in each message.
    pub network: OwnedFd,
}

/// The network card's hardware address, and that of whatever it talks to. Saved guests depend on both.
pub const GUEST_MAC: [u8; 6] = *b"\x02FORK\x02";
pub const GATEWAY_MAC: [u8; 6] = *b"\x02FORK\x01";
/// Large, since each frame costs a system call and perhaps an interrupt, and none reaches a real network.
pub const MTU: u16 = 32_000;
pub const MAX_FRAME: usize = MTU as usize + 14;

/// Where the guest finds one virtio-mmio device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtioSlot {
    pub address: u64,
    pub len: u64,
    pub line: u32,
}

/// Block, vsock, rng, balloon and net, in that order.
pub const VIRTIO_SLOTS: [VirtioSlot; 5] = [slot(0), slot(1), slot(2), slot(3), slot(4)];

/// The serial port's interrupt line.
pub const SERIAL_LINE: u32 = 4;

const PAGE_SIZE: u64 = 4096;

const fn slot(index: u32) -> VirtioSlot {
    VirtioSlot { address: 0xd000_0000 + index as u64 * PAGE_SIZE, len: PAGE_SIZE, line: 5 + index }
}
