//! Shows guest RAM to KVM and to the devices.
#![allow(unsafe_code)] // Both take it as a raw address range.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use forkling_devices::{FreePages, GuestMemory};
use forkling_snapshot::{GuestRam, PAGE_SIZE};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{VcpuFd, VmFd};
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::{GuestAddress, GuestRegionMmap, MmapRegion};

use crate::link::fail;
use crate::{Doing, Result, layout, other};

/// `ram`, which is `size` bytes long, must outlive every use of `vm` and of the result.
pub(crate) fn attach_ram(vm: &VmFd, ram: &GuestRam, size: u64) -> Result<GuestMemory> {
    let mut regions = Vec::new();
    for (slot, region) in (0..).zip(layout::ram_regions(size)) {
        let wide = |value| usize::try_from(value).expect("a 64-bit host");
        let start = ram.as_ptr().wrapping_add(wide(region.offset));
        let slot = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: region.address.0,
            memory_size: region.len,
            userspace_addr: start as u64,
        };
        // SAFETY: the range is inside `ram`, which stays mapped, and no two slots overlap.
        unsafe { vm.set_user_memory_region(slot) }.doing("give KVM the guest's memory")?;
        let prot = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE;
        // SAFETY: as above. The region does not own the range, so it never unmaps it.
        let mapping = unsafe { MmapRegion::build_raw(start, wide(region.len), prot, flags) };
        let mapping = mapping.map_err(other).doing("describe guest memory")?;
        regions.push(GuestRegionMmap::new(mapping, region.address).expect("guest addresses do not overflow"));
    }
    GuestMemory::from_regions(regions).map_err(other).doing("describe guest memory")
}

/// Gives the guest a page with a new generation id. A worker starts one guest, so it never changes.
pub(super) fn attach_generation_id(vm: &VmFd) -> Result<()> {
    #[repr(align(4096))]
    struct Page([u8; 4096]);
    let page = Box::leak(Box::new(Page([0; 4096])));
    getrandom(&mut page.0[..16], GetRandomFlags::empty()).doing("draw a generation id")?;
    let slot = kvm_userspace_memory_region {
        slot: 2,
        flags: 0,
        guest_phys_addr: layout::GENERATION_ID,
        memory_size: 4096,
        userspace_addr: page.0.as_mut_ptr() as u64,
    };
    // SAFETY: the page is never freed, and this process does not touch it again.
    unsafe { vm.set_user_memory_region(slot) }.doing("give KVM the generation id")
}

/// Has KVM map pages that the guest is about to touch, which spares it an exit for each. It stops at the
/// first refusal, as from a kernel before 6.11 or one without nested paging.
pub(super) fn prefault(vcpu: &VcpuFd, runs: impl Iterator<Item = Range<u32>>) {
    const KVM_PRE_FAULT_MEMORY: libc::c_ulong = 0xc040_aed5;
    let page = PAGE_SIZE as u64;
    for run in runs {
        // The address, the size, flags and padding.
        let mut request = [0; 8];
        request[0] = layout::ram_address(u64::from(run.start) * page).0;
        request[1] = run.len() as u64 * page;
        // SAFETY: the kernel reads and updates the 64 bytes of `request`, and changes no contents of memory.
        if unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_PRE_FAULT_MEMORY, request.as_mut_ptr()) } < 0 {
            return;
        }
    }
}

pub(super) struct Balloon(pub Arc<GuestRam>);

impl FreePages for Balloon {
    fn release(&mut self, address: GuestAddress, len: u64) {
        // A failed fixed mapping may have removed the old one, so the guest cannot go on.
        if let Err(error) = self.0.release(layout::ram_offset(address), len) {
            fail(error.into());
        }
    }
}
