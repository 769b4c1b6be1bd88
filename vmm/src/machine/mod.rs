//! One virtual machine: KVM, memory, vCPUs and devices.
//!
//! A machine is built before anyone knows which guest it will run, then booted or restored. After a stop it
//! can be restored again, but only to the state of that stop.

mod ram;
mod state;
mod vcpus;

use std::cell::Cell;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use forkling_devices::{Devices, Disk, GuestMemory, Interrupts, Section, Sections, Wiring};
use forkling_snapshot::GuestRam;
use kvm_bindings::{KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE, kvm_enable_cap, kvm_msi};
use kvm_ioctls::{IoEventAddress, Kvm, NoDatamatch, VmFd};
pub(crate) use ram::attach_ram;

use self::state::StateAccess;
use self::vcpus::Vcpus;
use crate::boot::{self, Boot, long_mode};
use crate::cpu::msrs::{self, Msr};
use crate::link::fail;
use crate::{Doing, MachineSpec, Result, layout};

/// What a PC's firmware leaves behind: write-back as the default memory type, and fast string copies.
const FIRMWARE_MSRS: [Msr; 2] = [(0x2ff, 1 << 11 | 6), (0x1a0, 1)];

/// The delivery mode "remote read", which KVM takes for the kick of a paravirtual spinlock.
const KICK: u32 = 3 << 8;

pub(crate) struct Machine {
    spec: MachineSpec,
    vm: Arc<VmFd>,
    memory: GuestMemory,
    vcpus: Vcpus,
    state: StateAccess,
    has_run: Cell<bool>,
    pub ram: Arc<GuestRam>,
    pub devices: Arc<Devices>,
}

struct Lines(Arc<VmFd>);

impl Interrupts for Lines {
    /// An irqfd would hand the edge to a kernel thread, where a save cannot see it.
    fn pulse(&self, line: u32) {
        let pulsed = self.0.set_irq_line(line, true).and_then(|()| self.0.set_irq_line(line, false));
        if let Err(error) = pulsed.doing("raise an interrupt") {
            fail(error);
        }
    }
}

impl Machine {
    pub fn new(
        kvm: &Kvm,
        spec: MachineSpec,
        msr_indices: &[u32],
        ram: GuestRam,
        disk: Box<dyn Disk>,
        console: UnixStream,
        network: OwnedFd,
    ) -> Result<Self> {
        let ram = Arc::new(ram);
        let vm = Arc::new(kvm.create_vm().doing("create a VM")?);
        // Once an interrupt controller or an ioeventfd exists, each change of memory slots waits out a
        // slow grace period in the kernel. So the slots come first.
        vm.set_tss_address(layout::KVM_TSS).doing("place KVM's task segment")?;
        let memory = attach_ram(&vm, &ram, spec.memory)?;
        ram::attach_generation_id(&vm)?;
        // Guests get no performance counters. Before Linux 5.18 only their CPUID says so.
        if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0 {
            let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
            vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..Default::default() })
                .doing("turn the performance counters off")?;
        }
        vm.create_irq_chip().doing("create the interrupt controllers")?;

        let devices = Arc::new(Devices::new(Wiring {
            memory: memory.clone(),
            interrupts: Arc::new(Lines(vm.clone())),
            disk,
            free_pages: Box::new(ram::Balloon(ram.clone())),
            console,
            network,
        })?);
        for (address, bell) in devices.doorbells() {
            vm.register_ioevent(bell, &IoEventAddress::Mmio(address), NoDatamatch)
                .doing("register a doorbell")?;
        }

        let mut fds = Vec::new();
        for id in 0..spec.vcpus {
            let vcpu = vm.create_vcpu(id.into()).doing("create a vCPU")?;
            vcpu.set_cpuid2(&spec.cpu.for_vcpu(id, spec.vcpus)?).doing("set the CPUID")?;
            if let Some(rate) = spec.cpu.tsc_khz
                && vcpu.get_tsc_khz().doing("read the TSC rate")? != rate
            {
                vcpu.set_tsc_khz(rate).doing("scale the TSC")?;
            }
            fds.push(vcpu);
        }
        let state = StateAccess::new(&vm, &fds, msr_indices)?;
        let vcpus = Vcpus::spawn(fds, &devices)?;
        Ok(Self { spec, vm, memory, vcpus, state, has_run: Cell::new(false), ram, devices })
    }

    pub fn boot(&self, boot: Boot, disk_size: u64) -> Result<()> {
        self.devices.set_disk_size(disk_size);
        let entry = boot::load(&self.memory, &self.spec, boot)?;
        self.vcpus.while_stopped(|vcpus| {
            vcpus.iter().try_for_each(|vcpu| msrs::write(vcpu, &FIRMWARE_MSRS))?;
            long_mode::enter(vcpus[0], &self.memory, entry)
        })
    }

    /// Guest memory must already be mapped, since KVM reads it for the paravirtual clocks.
    pub fn restore(&self, sections: Vec<Section>) -> Result<()> {
        let mut sections = Sections::new(sections);
        self.vcpus.while_stopped(|vcpus| self.state.restore(&self.vm, vcpus, &mut sections))?;
        self.devices.restore(sections.into_rest())?;
        // A guest that goes on in its own machine is no copy.
        if !self.has_run.get() {
            self.announce_generation()?;
            // KVM does not save a spinlock's kick to a vCPU that has yet to halt, which would then halt for ever.
            // One kick too many only has it look at the lock again.
            if self.spec.vcpus > 1 {
                self.signal_each_vcpu(KICK)?;
            }
        }
        Ok(())
    }

    /// Tells the guest to reseed. Each vCPU takes its own interrupt before it runs any process.
    fn announce_generation(&self) -> Result<()> {
        self.signal_each_vcpu(layout::RESEED_VECTOR)?;
        Lines(self.vm.clone()).pulse(layout::GENERATION_LINE);
        Ok(())
    }

    fn signal_each_vcpu(&self, data: u32) -> Result<()> {
        for id in 0..u32::from(self.spec.vcpus) {
            let message = kvm_msi { address_lo: layout::LAPIC | id << 12, data, ..Default::default() };
            match self.vm.signal_msi(message) {
                // The guest has switched that local APIC off.
                Err(error) if error.errno() == libc::EPERM => {}
                sent => _ = sent.doing("interrupt a vCPU")?,
            }
        }
        Ok(())
    }

    pub fn prefault(&self, runs: Vec<Range<u32>>) {
        self.vcpus.while_stopped(|vcpus| ram::prefault(vcpus[0], runs.into_iter()));
    }

    pub fn start(&self) {
        self.has_run.set(true);
        self.vcpus.start();
    }

    /// Stops the vCPUs and saves the machine. The caller must not be processing devices, which then have
    /// no request half done and can raise no further interrupt.
    pub fn stop(&self) -> Result<Vec<Section>> {
        self.vcpus.stop()?;
        let mut sections = self.devices.save();
        sections.extend(self.vcpus.while_stopped(|vcpus| self.state.save(&self.vm, vcpus))?);
        Ok(sections)
    }
}
