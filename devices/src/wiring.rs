//! What the devices need from the machine around them.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use vm_memory::GuestAddress;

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
    /// The RAM that holds the virtqueues and their buffers.
    pub memory: GuestMemory,
    /// Where the devices raise their interrupts.
    pub interrupts: Arc<dyn Interrupts>,
    /// What the block device reads and writes.
    pub disk: Box<dyn Disk>,
    /// Where the balloon reports unused memory.
    pub free_pages: Box<dyn FreePages>,
    /// The far end of the serial port. Output that does not fit in this socket is dropped.
    pub console: UnixStream,
    /// The far end of the network card: a socket that carries one Ethernet frame in each message.
    pub network: OwnedFd,
}
