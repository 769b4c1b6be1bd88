//! The guest's physical address space. Saved guests depend on every address here.

use forkling_devices::GuestMemory;
use vm_memory::{Bytes, GuestAddress};

use crate::{Doing, Result, other};

pub const GDT: u64 = 0x500;
pub const ZERO_PAGE: u64 = 0x7000;
pub const BOOT_STACK: u64 = 0x8ff0;
/// Three pages, which map the first GiB onto itself.
pub const BOOT_PAGE_TABLES: u64 = 0x9000;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// From here to [`KERNEL_FLOOR`] is reserved, as on a PC.
pub const LOW_RAM_END: u64 = 0x9_fc00;
/// The root pointer comes first, in the range where kernels search for it.
pub const ACPI_TABLES: u64 = 0xe_0000;
pub const KERNEL_FLOOR: u64 = 0x10_0000;
pub const BOOT_MAPPED_END: u64 = 1 << 30;

/// Devices live in the hole. RAM that would lie there goes on above it.
const HOLE_START: u64 = 3 << 30;
const HOLE_END: u64 = 4 << 30;
/// A page of its own outside RAM, so that a start need not page in any of the guest's memory to write it.
pub const GENERATION_ID: u64 = 0xfe00_0000;
pub const IOAPIC: u32 = 0xfec0_0000;
pub const LAPIC: u32 = 0xfee0_0000;
/// Three pages that Intel's KVM needs for itself.
pub const KVM_TSS: usize = 0xfffb_d000;

/// Above the lines that the legacy interrupt controller shares.
pub const GENERATION_LINE: u32 = 16;
/// Linux's `X86_PLATFORM_IPI_VECTOR`. `guest-kernel/fork_reseed.c` handles it, and other kernels only count it.
pub const RESEED_VECTOR: u32 = 0xf7;
pub const SLEEP_PORT: u64 = 0x600;

pub struct RamRegion {
    pub address: GuestAddress,
    /// Where the region starts in the one host range that holds all RAM.
    pub offset: u64,
    pub len: u64,
}

pub fn ram_regions(size: u64) -> impl Iterator<Item = RamRegion> {
    let low = RamRegion { address: GuestAddress(0), offset: 0, len: size.min(HOLE_START) };
    let high = RamRegion { address: GuestAddress(HOLE_END), offset: HOLE_START, len: size - low.len };
    [low, high].into_iter().filter(|region| region.len > 0)
}

/// Where an address in guest RAM lies in the host range.
pub fn ram_offset(GuestAddress(address): GuestAddress) -> u64 {
    if address >= HOLE_END { address - (HOLE_END - HOLE_START) } else { address }
}

/// The guest's address for an offset in the host range.
pub fn ram_address(offset: u64) -> GuestAddress {
    GuestAddress(if offset >= HOLE_START { offset + (HOLE_END - HOLE_START) } else { offset })
}

/// Writes boot data into guest memory.
pub fn write(memory: &GuestMemory, address: u64, bytes: &[u8]) -> Result<()> {
    memory.write_slice(bytes, GuestAddress(address)).map_err(other).doing("write to guest memory")
}
