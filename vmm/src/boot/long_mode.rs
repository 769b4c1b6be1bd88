//! Puts the boot vCPU in 64-bit mode with the first GiB mapped onto itself.

use forkling_devices::GuestMemory;
use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use zerocopy::IntoBytes;

use crate::layout::{BOOT_PAGE_TABLES, BOOT_STACK, GDT, ZERO_PAGE, write};
use crate::{Doing, Result};

/// The boot protocol fixes these two selectors.
pub const CODE_SELECTOR: u16 = 0x10;
const DATA_SELECTOR: u16 = 0x18;
const DESCRIPTORS: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

const PRESENT_WRITABLE: u64 = 0x3;
const HUGE: u64 = 0x80;
/// PG, NE, ET and PE. The reset value would also leave the caches off.
const CR0: u64 = 1 << 31 | 1 << 5 | 1 << 4 | 1;
const CR4_PAE: u64 = 1 << 5;
const EFER_LME_LMA: u64 = 1 << 8 | 1 << 10;

pub fn enter(vcpu: &VcpuFd, memory: &GuestMemory, entry: u64) -> Result<()> {
    let [top, middle, bottom] = [0, 0x1000, 0x2000].map(|offset| BOOT_PAGE_TABLES + offset);
    let pages: Vec<u64> = (0..512).map(|page| page << 21 | HUGE | PRESENT_WRITABLE).collect();
    write(memory, top, (middle | PRESENT_WRITABLE).as_bytes())?;
    write(memory, middle, (bottom | PRESENT_WRITABLE).as_bytes())?;
    write(memory, bottom, pages.as_bytes())?;
    write(memory, GDT, DESCRIPTORS.as_bytes())?;

    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: DATA_SELECTOR, type_: 0x3, db: 1, ..flat };
    let mut sregs = vcpu.get_sregs().doing("read the special registers")?;
    sregs.cs = kvm_segment { selector: CODE_SELECTOR, type_: 0xb, l: 1, ..flat };
    sregs.ds = data;
    sregs.es = data;
    sregs.fs = data;
    sregs.gs = data;
    sregs.ss = data;
    // Intel's VM entry wants a busy 64-bit TSS.
    sregs.tr = kvm_segment { limit: 0x67, type_: 0xb, present: 1, ..Default::default() };
    sregs.gdt = kvm_dtable { base: GDT, limit: 4 * 8 - 1, ..Default::default() };
    sregs.idt = kvm_dtable::default();
    sregs.cr0 = CR0;
    sregs.cr3 = top;
    sregs.cr4 = CR4_PAE;
    sregs.efer = EFER_LME_LMA;
    vcpu.set_sregs(&sregs).doing("enter 64-bit mode")?;

    let regs = kvm_regs { rip: entry, rsp: BOOT_STACK, rsi: ZERO_PAGE, rflags: 2, ..Default::default() };
    vcpu.set_regs(&regs).doing("set the boot registers")
}
