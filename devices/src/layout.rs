//! The addresses, interrupt lines and sizes that a guest sees. Saved guests depend on them.

/// The hardware address of the guest's network card.
pub const GUEST_MAC: [u8; 6] = *b"\x02FORK\x02";
/// The hardware address of the daemon's network stack, which is all that the card talks to.
pub const GATEWAY_MAC: [u8; 6] = *b"\x02FORK\x01";
/// The largest IP packet. It is large because each frame costs a system call and perhaps an interrupt, and
/// none reaches a real network.
pub const MTU: u16 = 32_000;
/// The largest Ethernet frame, with its header.
pub const MAX_FRAME: usize = MTU as usize + 14;

/// Where the guest finds one virtio-mmio device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtioSlot {
    /// The guest physical address of its registers.
    pub address: u64,
    /// The size of its register window in bytes.
    pub len: u64,
    /// Its interrupt line on the I/O APIC.
    pub line: u32,
}

/// Block, vsock, rng, balloon and net, in that order.
pub const VIRTIO_SLOTS: [VirtioSlot; 5] = [slot(0), slot(1), slot(2), slot(3), slot(4)];

/// The serial port's interrupt line.
pub const SERIAL_LINE: u32 = 4;

pub(crate) const PAGE_SIZE: u64 = 4096;

const fn slot(index: u32) -> VirtioSlot {
    VirtioSlot { address: 0xd000_0000 + index as u64 * PAGE_SIZE, len: PAGE_SIZE, line: 5 + index }
}
