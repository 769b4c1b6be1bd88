//! Finds out by running code whether `/dev/kvm` can run Linux. That it opens proves nothing: software
//! variants of KVM create VMs but emulate kernel mode, and stop at instructions that Linux needs.

use forkling_snapshot::{GuestRam, WINDOW_SIZE};
use kvm_bindings::kvm_dtable;
use kvm_ioctls::{Kvm, VcpuExit};
use zerocopy::IntoBytes;

use crate::boot::long_mode;
use crate::machine::attach_ram;
use crate::{Doing, Result, layout};

const CODE: u64 = 0x1000;
const HANDLER: u64 = 0x1100;
const IDT: u64 = 0x2000;
const PORT: u8 = 0x80;

/// What this host's `/dev/kvm` can run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KvmAbility {
    /// Kernel-mode code runs, and so any guest does.
    Linux,
    /// User-mode code runs, and with it the probe guest. Holds the reason.
    UserModeOnly(String),
    /// No guest runs. Holds the reason.
    Unusable(String),
}

/// Runs a few kernel-mode instructions in a new VM, to see what KVM can do here.
pub fn try_kvm() -> KvmAbility {
    trial().unwrap_or_else(|error| KvmAbility::Unusable(error.to_string()))
}

fn trial() -> Result<KvmAbility> {
    let kvm = Kvm::new().doing("open /dev/kvm")?;
    let ram = GuestRam::new(WINDOW_SIZE as u64, None)?;
    let vm = kvm.create_vm().doing("create a VM")?;
    let memory = attach_ram(&vm, &ram, WINDOW_SIZE as u64)?;
    let mut vcpu = vm.create_vcpu(0).doing("create a vCPU")?;
    let cpuid =
        kvm.get_supported_cpuid(kvm_bindings::KVM_MAX_CPUID_ENTRIES).doing("ask KVM for its CPUID")?;
    vcpu.set_cpuid2(&cpuid).doing("set the CPUID")?;

    // lock cmpxchg16b [rsi]; int3
    layout::write(&memory, CODE, &[0xf0, 0x48, 0x0f, 0xc7, 0x0e, 0xcc])?;
    // out PORT, al
    layout::write(&memory, HANDLER, &[0xe6, PORT])?;
    let gate = HANDLER | u64::from(long_mode::CODE_SELECTOR) << 16 | 0x8e << 40;
    layout::write(&memory, IDT + 3 * 16, gate.as_bytes())?;
    long_mode::enter(&vcpu, &memory, CODE)?;
    let mut sregs = vcpu.get_sregs().doing("read the special registers")?;
    sregs.idt = kvm_dtable { base: IDT, limit: 4 * 16 - 1, ..Default::default() };
    vcpu.set_sregs(&sregs).doing("set the interrupt table")?;

    loop {
        return Ok(match vcpu.run() {
            Err(error) if error.errno() == libc::EINTR => continue,
            Ok(VcpuExit::IoOut(port, _)) if port == u16::from(PORT) => KvmAbility::Linux,
            Ok(VcpuExit::InternalError) => KvmAbility::UserModeOnly(
                "/dev/kvm emulates kernel mode and stops at instructions Linux needs".into(),
            ),
            other => KvmAbility::Unusable(format!(
                "/dev/kvm ended a trial run with {:?}",
                other.doing("run a vCPU")?
            )),
        });
    }
}
