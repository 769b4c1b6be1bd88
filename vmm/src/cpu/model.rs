//! A guest's CPUID and TSC rate, and the check that this host can provide them.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm};
use serde::{Deserialize, Serialize};

use super::features::{KVM_FEATURES, REGISTERS, Register, UNUSABLE, WITHHELD, can_do_without};
use super::msrs::msrs_to_save;
use super::{EAX, EBX, ECX, EDX};
use crate::{Doing, Error, Result, other};

const AVX10: u32 = 0x24;
/// In EBX of that leaf. Each version has all of those before.
const AVX10_VERSION: u32 = 0xff;
const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

/// Features that hold state which is not saved, or that make no sense in a sandbox.
const HIDDEN: &[(u32, u32, usize, u32)] = &[
    // MONITOR, VMX and the performance capabilities.
    (1, 0, ECX, 1 << 3 | 1 << 5 | 1 << 15),
    // SGX.
    (7, 0, EBX, 1 << 2),
    // WAITPKG, shadow stacks, five-level paging and SGX launch control.
    (7, 0, ECX, 1 << 5 | 1 << 7 | 1 << 16 | 1 << 30),
    // Last branch records, indirect branch tracking and AMX.
    (7, 0, EDX, 1 << 19 | 1 << 20 | 1 << 22 | 1 << 24 | 1 << 25),
    // The supervisor XSAVE components, which belong to the features above.
    (0xd, 1, ECX, u32::MAX),
    // SVM and the core performance counters.
    (0x8000_0001, 0, ECX, 1 << 2 | 1 << 23),
    // Asynchronous page faults. KVM cannot save those in flight, and a process waiting for one would
    // wait for ever after a restore.
    (KVM_FEATURES, 0, EAX, 1 << 4 | 1 << 10 | 1 << 14),
];

/// Performance monitoring, SGX, tracing, AMX, SVM and memory encryption.
const HIDDEN_LEAVES: &[u32] = &[0xa, 0x12, 0x14, 0x1c, 0x1d, 0x1e, 0x8000_000a, 0x8000_001f, 0x8000_0022];

/// Clock rates this close, in parts per million, are one rate measured at two boots of the host.
const SAME_RATE_PPM: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Leaf {
    pub function: u32,
    /// `None` where the answer does not depend on ECX.
    pub index: Option<u32>,
    pub registers: [u32; 4],
}

/// CPUID without what differs between vCPUs, and the rate of the time stamp counter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CpuModel {
    pub(super) leaves: Vec<Leaf>,
    /// `None` for a guest that takes its time from KVM alone, and so runs at any rate.
    pub tsc_khz: Option<u32>,
}

pub(crate) struct HostCpu {
    /// All that a saved guest may use here.
    model: CpuModel,
    /// The model-specific registers that a vCPU may have.
    pub msrs: Vec<u32>,
    scales_tsc: bool,
}

fn is_same_rate(saved: u32, host: u32) -> bool {
    u64::from(saved.abs_diff(host)) * 1_000_000 <= u64::from(host) * SAME_RATE_PPM
}

impl HostCpu {
    pub fn examine(kvm: &Kvm) -> Result<Self> {
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).doing("ask KVM for its CPUID")?;
        let vm = kvm.create_vm().doing("create a VM")?;
        let tsc_khz = vm.create_vcpu(0).and_then(|vcpu| vcpu.get_tsc_khz()).doing("read the TSC rate")?;
        let listed = kvm.get_msr_index_list().doing("ask KVM for its MSRs")?;
        Ok(Self {
            model: CpuModel::from_supported(supported.as_slice(), tsc_khz),
            msrs: msrs_to_save(listed.as_slice()),
            scales_tsc: kvm.check_extension(Cap::TscControl),
        })
    }

    /// The model of new guests.
    pub fn offered(&self) -> CpuModel {
        let mut model = self.model.clone();
        model.change_features(|register, bits| {
            bits & !register.bits_of(WITHHELD) & !register.bits_of(UNUSABLE)
        });
        model
    }

    /// A model that this host can be, with what it has of `saved`. The guest may well crash on it.
    pub fn approximate(&self, saved: &CpuModel) -> CpuModel {
        let mut model = CpuModel { leaves: saved.leaves.clone(), tsc_khz: None };
        model.change_features(|register, bits| bits & self.model.bits(register));
        model
    }

    /// The model with which this host continues a guest that was saved with `saved`.
    ///
    /// It keeps the features that the guest can do without, since KVM makes some instructions fault once CPUID lacks them.
    pub fn adopt(&self, saved: &CpuModel) -> Result<CpuModel> {
        let host = &self.model;
        let [then, now] = [saved, host].map(CpuModel::vendor);
        ensure!(then == now, Error::UnsuitableCpu(format!("it ran on {then:?}, and this is {now:?}")));
        let is_same_processor = saved.registers(1, 0)[EAX] == host.registers(1, 0)[EAX];
        let mut missing = saved.features_beyond(host);
        missing.retain(|name| !can_do_without(name, is_same_processor, |other| host.has(other)));
        let missing = missing.join(", ");
        ensure!(missing.is_empty(), Error::UnsuitableCpu(format!("it uses {missing}, which this one lacks")));
        let tsc_khz = match saved.tsc_khz.zip(host.tsc_khz) {
            None => None,
            Some((saved, host)) if is_same_rate(saved, host) => Some(host),
            Some((saved, _)) if self.scales_tsc => Some(saved),
            Some((saved, host)) => {
                return Err(Error::UnsuitableCpu(format!(
                    "its time stamp counter ran at {saved} kHz, and this one runs at {host} kHz and cannot be scaled"
                )));
            }
        };
        Ok(CpuModel { leaves: saved.leaves.clone(), tsc_khz })
    }
}

impl CpuModel {
    fn from_supported(supported: &[kvm_cpuid_entry2], tsc_khz: u32) -> Self {
        let mut leaves = Vec::new();
        for entry in supported {
            let index = (entry.flags & KVM_CPUID_FLAG_SIGNIFCANT_INDEX != 0).then_some(entry.index);
            let mut registers = [entry.eax, entry.ebx, entry.ecx, entry.edx];
            for &(function, index, register, bits) in HIDDEN {
                if (function, index) == (entry.function, entry.index) {
                    registers[register] &= !bits;
                }
            }
            // KVM passes on the identity of whichever host processor answered. `for_vcpu` fills these in.
            match entry.function {
                // The hypervisor bit and the TSC deadline timer, which older kernels leave to the VMM.
                1 => {
                    registers[EBX] &= 0xffff;
                    registers[ECX] |= 1 << 31 | 1 << 24;
                }
                0x8000_001e => registers = [0; 4],
                function if HIDDEN_LEAVES.contains(&function) => registers = [0; 4],
                function if TOPOLOGY_LEAVES.contains(&function) => continue,
                _ => {}
            }
            leaves.push(Leaf { function: entry.function, index, registers });
        }
        Self { leaves, tsc_khz: Some(tsc_khz) }
    }

    fn registers(&self, function: u32, index: u32) -> [u32; 4] {
        let leaf =
            self.leaves.iter().find(|leaf| leaf.function == function && leaf.index.unwrap_or(index) == index);
        leaf.map_or([0; 4], |leaf| leaf.registers)
    }

    pub(super) fn vendor(&self) -> String {
        let [_, ebx, ecx, edx] = self.registers(0, 0);
        String::from_utf8_lossy([ebx, edx, ecx].map(u32::to_le_bytes).as_flattened()).into_owned()
    }

    pub(super) fn bits(&self, register: &Register) -> u32 {
        self.registers(register.function, register.index)[register.register]
    }

    fn has(&self, feature: &str) -> bool {
        REGISTERS.iter().any(|register| self.bits(register) & register.bits_of(feature) != 0)
    }

    /// Replaces each register of features with what `change` makes of its bits.
    pub(super) fn change_features(&mut self, change: impl Fn(&Register, u32) -> u32) {
        for Leaf { function, index, registers } in &mut self.leaves {
            let place = (*function, index.unwrap_or(0));
            for register in REGISTERS.iter().filter(|register| (register.function, register.index) == place) {
                registers[register.register] = change(register, registers[register.register]);
            }
        }
    }

    pub(super) fn features_beyond(&self, host: &Self) -> Vec<String> {
        let mut missing = Vec::new();
        for register in REGISTERS {
            let [wanted, present] = [self, host].map(|model| model.bits(register));
            let number = if register.function == AVX10 { AVX10_VERSION } else { 0 };
            if wanted & number > present & number {
                missing.push(format!("avx10.{}", wanted & number));
            }
            let bits = wanted & !present & !number;
            missing.extend((0..32).filter(|bit| bits >> bit & 1 == 1).map(|bit| register.name(bit)));
        }
        missing
    }

    /// The CPUID of vCPU `id` in one package of `count` cores, each with one thread.
    pub fn for_vcpu(&self, id: u8, count: u8) -> Result<CpuId> {
        let id = u32::from(id);
        let count = u32::from(count);
        let id_bits = count.next_power_of_two().ilog2();
        let mut leaves = self.leaves.clone();
        for Leaf { function, registers: [eax, ebx, ecx, edx], .. } in &mut leaves {
            // Only the third level of cache is shared.
            let cache = |eax: u32| eax & 0x3fff | if eax >> 5 & 7 == 3 { (count - 1) << 14 } else { 0 };
            match *function {
                1 => {
                    *ebx |= id << 24 | 1 << id_bits << 16;
                    *edx = *edx & !(1 << 28) | u32::from(count > 1) << 28;
                }
                4 if *eax != 0 => *eax = cache(*eax) | (count - 1) << 26,
                0x8000_0008 => *ecx = id_bits << 12 | (count - 1),
                0x8000_001d => *eax = cache(*eax),
                0x8000_001e => (*eax, *ebx) = (id, id),
                _ => {}
            }
        }
        for function in TOPOLOGY_LEAVES.into_iter().filter(|function| *function <= self.registers(0, 0)[EAX])
        {
            let levels = [[0, 1, 1 << 8, id], [id_bits, count, 2 << 8 | 1, id], [0, 0, 2, id]];
            for (index, registers) in (0..).zip(levels) {
                leaves.push(Leaf { function, index: Some(index), registers });
            }
        }
        let entry = |Leaf { function, index, registers: [eax, ebx, ecx, edx] }| {
            let flags = index.map_or(0, |_| KVM_CPUID_FLAG_SIGNIFCANT_INDEX);
            let index = index.unwrap_or(0);
            kvm_cpuid_entry2 { function, index, flags, eax, ebx, ecx, edx, padding: [0; 3] }
        };
        let entries: Vec<_> = leaves.into_iter().map(entry).collect();
        CpuId::from_entries(&entries).map_err(other).doing("build a CPUID table")
    }
}

#[cfg(test)]
mod tests;
