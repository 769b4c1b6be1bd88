//! Saves and restores what KVM holds: vCPUs, interrupt controllers and clocks.
//!
//! KVM's structures are kept as their bytes. Their layout is the kernel's stable interface
//! (`Documentation/virt/kvm/api.rst`), so it does not move with any crate's version.
#![allow(unsafe_code)] // The XSAVE area has a size known only at run time.

use forkling_devices::{Section, Sections};
use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_VCPUEVENT_VALID_NMI_PENDING,
    KVM_VCPUEVENT_VALID_SIPI_VECTOR, Xsave, kvm_clock_data, kvm_irqchip, kvm_sregs, kvm_vcpu_events,
    kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::cpu::msrs::{self, Msr};
use crate::{Doing, Error, Result, other};

/// Where an XSAVE area lists the components that it holds.
const XSTATE_BV: usize = 512;
const PKRU_COMPONENT: u8 = 9;
const CR4_PKE: u64 = 1 << 22;
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct SavedVm {
    /// The two PICs and the I/O APIC.
    irqchips: Vec<ByteBuf>,
    kvmclock_nanos: u64,
    /// One value for all vCPUs. KVM gives vCPUs the same offset only if they are given the same value.
    tsc: u64,
}

#[derive(Serialize, Deserialize)]
struct SavedVcpu {
    mp_state: ByteBuf,
    regs: ByteBuf,
    sregs: ByteBuf,
    /// Without its trailing zeros, since hosts differ in how long the area is.
    xsave: ByteBuf,
    xcrs: ByteBuf,
    debug_regs: ByteBuf,
    lapic: ByteBuf,
    msrs: Vec<Msr>,
    events: ByteBuf,
}

fn bytes(value: impl IntoBytes + Immutable) -> ByteBuf {
    ByteBuf::from(value.as_bytes())
}

fn parse<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    T::read_from_bytes(bytes).map_err(|_| {
        Error::InvalidState(format!("{} bytes are no {}", bytes.len(), std::any::type_name::<T>()))
    })
}

/// Facts about a new machine that saving and restoring need, gathered while nobody waits.
pub(super) struct StateAccess {
    /// Each vCPU's MSRs as they were at its creation.
    fresh_msrs: Vec<Vec<Msr>>,
    /// `None` before Linux 5.17, where the area is never longer than `kvm_xsave`.
    xsave_extra_words: Option<usize>,
}

impl StateAccess {
    pub fn new(vm: &VmFd, vcpus: &[VcpuFd], msr_indices: &[u32]) -> Result<Self> {
        let xsave_len = usize::try_from(vm.check_extension_int(Cap::Xsave2)).ok().filter(|len| *len > 0);
        Ok(Self {
            fresh_msrs: vcpus.iter().map(|vcpu| msrs::read(vcpu, msr_indices)).collect::<Result<_>>()?,
            xsave_extra_words: xsave_len.map(|len| len.saturating_sub(size_of::<kvm_xsave>()).div_ceil(4)),
        })
    }

    /// No vCPU may be running.
    pub fn save(&self, vm: &VmFd, vcpus: &[&VcpuFd]) -> Result<Vec<Section>> {
        let mut sections = Vec::new();
        for (id, vcpu) in vcpus.iter().enumerate() {
            let saved = self.save_vcpu(vcpu, &self.fresh_msrs[id])?;
            sections.push(Section::encode(&format!("vcpu{id}"), VERSION, &saved));
        }
        let irqchip = |chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            vm.get_irqchip(&mut chip).doing("save an interrupt controller")?;
            Ok(bytes(chip))
        };
        let chips = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];
        let irqchips = chips.into_iter().map(irqchip).collect::<Result<_>>()?;
        // The two clocks are read back to back, and set so too, to keep them in step with each other.
        let mut tsc = 0;
        for vcpu in vcpus {
            tsc = msrs::read(vcpu, &[msrs::TSC])?.iter().fold(tsc, |latest, msr| latest.max(msr.1));
        }
        let kvmclock_nanos = vm.get_clock().doing("save the clock")?.clock;
        sections.push(Section::encode("vm", VERSION, &SavedVm { irqchips, kvmclock_nanos, tsc }));
        Ok(sections)
    }

    fn save_vcpu(&self, vcpu: &VcpuFd, fresh_msrs: &[Msr]) -> Result<SavedVcpu> {
        let indices: Vec<_> = fresh_msrs.iter().map(|msr| msr.0).collect();
        // Fields are read in the order written. Reading the run state accepts a pending INIT or SIPI,
        // which changes registers, so it is first. Other reads can change pending events, so they are last.
        let saved = SavedVcpu {
            mp_state: bytes(vcpu.get_mp_state().doing("save a vCPU's run state")?),
            regs: bytes(vcpu.get_regs().doing("save a vCPU's registers")?),
            sregs: bytes(vcpu.get_sregs().doing("save a vCPU's special registers")?),
            xsave: self.save_xsave(vcpu)?,
            xcrs: bytes(vcpu.get_xcrs().doing("save a vCPU's extended control registers")?),
            debug_regs: bytes(vcpu.get_debug_regs().doing("save a vCPU's debug registers")?),
            lapic: bytes(vcpu.get_lapic().doing("save a vCPU's local APIC")?),
            msrs: msrs::read(vcpu, &indices)?,
            events: bytes(vcpu.get_vcpu_events().doing("save a vCPU's pending events")?),
        };
        if saved.msrs.len() != indices.len() {
            return Err(other("KVM left some out")).doing("save a vCPU's MSRs");
        }
        Ok(saved)
    }

    /// The machine must be new, or stopped in this very state. CPUID, which must come first, was set when the vCPUs were made.
    pub fn restore(&self, vm: &VmFd, vcpus: &[&VcpuFd], sections: &mut Sections) -> Result<()> {
        let SavedVm { irqchips, kvmclock_nanos, tsc } = sections.take("vm", VERSION)?;
        // The guest's monotonic time goes on where it stopped. The agent sets the wall clock. KVM arms a
        // timer by comparing its deadline with the counter, so the counter comes before all else.
        // KVM takes a value within a second of the one it expects for a wish to synchronise, and ignores it.
        // After a write that is an hour or more off, it expects no such value.
        msrs::write(vcpus[0], &[(msrs::TSC, tsc.wrapping_add(1 << 45))])?;
        vcpus.iter().try_for_each(|vcpu| msrs::write(vcpu, &[(msrs::TSC, tsc)]))?;
        vm.set_clock(&kvm_clock_data { clock: kvmclock_nanos, ..Default::default() })
            .doing("restore the clock")?;
        for (id, vcpu) in vcpus.iter().enumerate() {
            let saved = sections.take(&format!("vcpu{id}"), VERSION)?;
            self.restore_vcpu(vcpu, saved, &self.fresh_msrs[id], tsc)?;
        }
        // After the local APICs, since the I/O APIC delivers what it holds as soon as it is set.
        for chip in irqchips {
            vm.set_irqchip(&parse(&chip)?).doing("restore an interrupt controller")?;
        }
        Ok(())
    }

    fn restore_vcpu(&self, vcpu: &VcpuFd, saved: SavedVcpu, fresh_msrs: &[Msr], tsc: u64) -> Result<()> {
        let SavedVcpu { mp_state, regs, sregs, mut xsave, xcrs, debug_regs, lapic, msrs, events } = saved;
        // Setting the registers drops a pending exception, so they come before the events.
        vcpu.set_regs(&parse(&regs)?).doing("restore a vCPU's registers")?;
        // The special registers hold the APIC's base and mode, so they come before the APIC.
        let sregs: kvm_sregs = parse(&sregs)?;
        vcpu.set_sregs(&sregs).doing("restore a vCPU's special registers")?;
        vcpu.set_mp_state(parse(&mp_state)?).doing("restore a vCPU's run state")?;
        // A host without XSAVE refuses any list. A guest that was not offered it has left XCR0 at 1, as it is now.
        let xcrs: kvm_xcrs = parse(&xcrs)?;
        if xcrs.nr_xcrs > 0 && xcrs.xcrs[0].value != 1 {
            vcpu.set_xcrs(&xcrs).doing("restore a vCPU's extended control registers")?;
        }
        // Older kernels list the protection keys for any guest, and a host without them refuses such an area.
        if let Some(components) = xsave.get_mut(XSTATE_BV + 1).filter(|_| sregs.cr4 & CR4_PKE == 0) {
            *components &= !(1 << (PKRU_COMPONENT - 8));
        }
        self.restore_xsave(vcpu, &xsave)?;
        vcpu.set_debug_regs(&parse(&debug_regs)?).doing("restore a vCPU's debug registers")?;
        // KVM ignores the deadline MSR unless the APIC's timer is already in deadline mode.
        vcpu.set_lapic(&parse(&lapic)?).doing("restore a vCPU's local APIC")?;
        msrs::write(vcpu, &msrs::to_restore(&msrs, fresh_msrs, tsc))?;
        let mut events: kvm_vcpu_events = parse(&events)?;
        events.flags = events.flags & !KVM_VCPUEVENT_VALID_SIPI_VECTOR | KVM_VCPUEVENT_VALID_NMI_PENDING;
        vcpu.set_vcpu_events(&events).doing("restore a vCPU's pending events")
    }

    fn new_xsave(&self) -> Result<Xsave> {
        Xsave::new(self.xsave_extra_words.unwrap_or(0)).map_err(other).doing("size the XSAVE area")
    }

    fn save_xsave(&self, vcpu: &VcpuFd) -> Result<ByteBuf> {
        let mut area = if self.xsave_extra_words.is_some() {
            let mut xsave = self.new_xsave()?;
            // SAFETY: the buffer has the length that KVM asked for, and this process enables no further
            // XSAVE component afterwards.
            unsafe { vcpu.get_xsave2(&mut xsave) }.doing("save a vCPU's vector registers")?;
            [xsave.as_fam_struct_ref().xsave.region.as_bytes(), xsave.as_slice().as_bytes()].concat()
        } else {
            vcpu.get_xsave().doing("save a vCPU's vector registers")?.region.as_bytes().to_vec()
        };
        area.truncate(area.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1));
        Ok(area.into())
    }

    fn restore_xsave(&self, vcpu: &VcpuFd, area: &[u8]) -> Result<()> {
        let mut xsave = self.new_xsave()?;
        let (fixed, extra) = area.split_at(area.len().min(size_of::<kvm_xsave>()));
        let room = xsave.as_mut_slice().as_mut_bytes().get_mut(..extra.len());
        room.ok_or_else(|| {
            Error::UnsuitableCpu(format!("its XSAVE area has {} bytes, more than here", area.len()))
        })?
        .copy_from_slice(extra);
        // SAFETY: the length field is left as it is.
        unsafe { xsave.as_mut_fam_struct() }.xsave.region.as_mut_bytes()[..fixed.len()]
            .copy_from_slice(fixed);
        // SAFETY: the buffer has the length that KVM asked for.
        unsafe { vcpu.set_xsave2(&xsave) }.doing("restore a vCPU's vector registers")
    }
}
