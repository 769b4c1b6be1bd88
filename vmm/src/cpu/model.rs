//! A guest's CPUID and TSC rate, and the check that this host can provide them.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm};
use serde::{Deserialize, Serialize};

use super::msrs::msrs_to_save;
use crate::{Doing, Error, Result, other};

pub(super) const EAX: usize = 0;
pub(super) const EBX: usize = 1;
pub(super) const ECX: usize = 2;
pub(super) const EDX: usize = 3;
const REGISTER_NAMES: [&str; 4] = ["EAX", "EBX", "ECX", "EDX"];

pub(super) const KVM_FEATURES: u32 = 0x4000_0001;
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

/// The registers whose bits promise a feature, with the bits' names as far as programs commonly need them.
pub(super) const FEATURES: &[(u32, u32, usize, &str)] = &[
    (1, 0, ECX, BASIC_ECX),
    (1, 0, EDX, ""),
    (7, 0, EBX, STRUCTURED_EBX),
    (7, 0, ECX, STRUCTURED_ECX),
    (7, 0, EDX, STRUCTURED_EDX),
    (7, 1, EAX, "- - - - avx_vnni avx512_bf16"),
    (0xd, 0, EAX, XSAVE_EAX),
    (0xd, 1, EAX, "xsaveopt xsavec xgetbv1 xsaves"),
    (0x8000_0001, 0, ECX, EXTENDED_ECX),
    (0x8000_0001, 0, EDX, EXTENDED_EDX),
    (0x8000_0008, 0, EBX, AMD_EBX),
    (KVM_FEATURES, 0, EAX, ""),
];

// The longer lists of names, each from bit 0.
const BASIC_ECX: &str = "sse3 pclmulqdq - - - - - - - ssse3 - - fma cx16 - - - pcid - sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline aes xsave - avx f16c rdrand";
const STRUCTURED_EBX: &str = "fsgsbase tsc_adjust - bmi1 hle avx2 - smep bmi2 erms invpcid rtm - - mpx - avx512f avx512dq rdseed adx smap avx512ifma - clflushopt clwb - - - avx512cd sha_ni avx512bw avx512vl";
const STRUCTURED_ECX: &str = "- avx512vbmi umip pku - - avx512_vbmi2 - gfni vaes vpclmulqdq avx512_vnni avx512_bitalg - avx512_vpopcntdq - - - - - - - rdpid";
const STRUCTURED_EDX: &str = "- - - - fsrm - - - - - md_clear - - - serialize - - - - - - - - avx512_fp16 - - spec_ctrl stibp flush_l1d arch_capabilities - ssbd";
const XSAVE_EAX: &str =
    "x87_state sse_state avx_state mpx_bounds mpx_status avx512_masks avx512_hi256 avx512_hi16 - pku_state";
const EXTENDED_ECX: &str = "lahf_lm cmp_legacy - - cr8_legacy abm sse4a misalignsse 3dnowprefetch osvw - xop - - - - fma4 - - - - tbm topoext";
const EXTENDED_EDX: &str = "- - - - - - - - - - - syscall - - - - - - - - nx - mmxext - - fxsr_opt pdpe1gb rdtscp - lm 3dnowext 3dnow";
const AMD_EBX: &str = "clzero - xsaveerptr - - - - - - wbnoinvd - - amd_ibpb - amd_ibrs amd_stibp - amd_stibp_always_on - - - - - - amd_ssbd virt_ssbd amd_ssb_no - amd_psfd btc_no amd_ibpb_ret";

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
    pub model: CpuModel,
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

    /// The model with which this host continues a guest that was saved with `saved`.
    pub fn adopt(&self, saved: &CpuModel) -> Result<CpuModel> {
        let host = &self.model;
        let [then, now] = [saved, host].map(CpuModel::vendor);
        ensure!(then == now, Error::UnsuitableCpu(format!("it ran on {then:?}, and this is {now:?}")));
        let missing = saved.features_beyond(host).join(", ");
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

    fn vendor(&self) -> String {
        let [_, ebx, ecx, edx] = self.registers(0, 0);
        String::from_utf8_lossy([ebx, edx, ecx].map(u32::to_le_bytes).as_flattened()).into_owned()
    }

    pub(super) fn features_beyond(&self, host: &Self) -> Vec<String> {
        let mut missing = Vec::new();
        for &(function, index, register, names) in FEATURES {
            let bits = self.registers(function, index)[register] & !host.registers(function, index)[register];
            for bit in (0..32).filter(|bit| bits >> bit & 1 == 1) {
                missing.push(match names.split_whitespace().nth(bit) {
                    None | Some("-") => {
                        format!("CPUID {function:#x}.{index} {} bit {bit}", REGISTER_NAMES[register])
                    }
                    Some(name) => name.to_owned(),
                });
            }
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
mod tests {
    use super::*;
    use crate::cpu::Baseline;

    fn model(vendor: &[u8; 12], leaf_7_ebx: u32, tsc_khz: u32) -> CpuModel {
        let word = |at: usize| u32::from_le_bytes(vendor[at..at + 4].try_into().unwrap());
        let supported = [
            kvm_cpuid_entry2 {
                function: 0,
                eax: 7,
                ebx: word(0),
                edx: word(4),
                ecx: word(8),
                ..Default::default()
            },
            kvm_cpuid_entry2 { function: 7, ebx: leaf_7_ebx, flags: 1, ..Default::default() },
            kvm_cpuid_entry2 { function: KVM_FEATURES, eax: u32::MAX, ..Default::default() },
        ];
        CpuModel::from_supported(&supported, tsc_khz)
    }

    fn host(scales_tsc: bool) -> HostCpu {
        HostCpu { model: model(b"AuthenticAMD", 1 << 5, 3_000_000), msrs: Vec::new(), scales_tsc }
    }

    fn refusal(saved: &CpuModel) -> String {
        host(false).adopt(saved).unwrap_err().to_string()
    }

    #[test]
    fn an_unsuitable_processor_is_refused_by_name() {
        assert!(refusal(&model(b"GenuineIntel", 0, 3_000_000)).contains("\"GenuineIntel\""));
        let wider = refusal(&model(b"AuthenticAMD", 1 << 5 | 1 << 6 | 1 << 16 | 1 << 31, 3_000_000));
        assert!(wider.contains("uses CPUID 0x7.0 EBX bit 6, avx512f, avx512vl, which"), "{wider}");
        assert!(refusal(&model(b"AuthenticAMD", 0, 2_500_000)).contains("2500000 kHz"));
    }

    #[test]
    fn a_guest_keeps_its_features_and_its_clock_rate() {
        let narrower = model(b"AuthenticAMD", 0, 2_500_000);
        assert_eq!(host(true).adopt(&narrower).unwrap(), narrower);
        let recalibrated = model(b"AuthenticAMD", 1 << 5, 3_000_600);
        assert_eq!(host(false).adopt(&recalibrated).unwrap(), host(false).model);
    }

    #[test]
    fn a_baseline_guest_moves_between_unlike_processors() {
        let level_2 = |mut model: CpuModel| {
            let everything = |function| Leaf { function, index: None, registers: [u32::MAX; 4] };
            model.leaves.extend([1, 0x8000_0001].map(everything));
            model
        };
        let wide = level_2(model(b"AuthenticAMD", u32::MAX, 2_500_000));
        let narrow = HostCpu { model: level_2(model(b"AuthenticAMD", 0, 3_000_000)), ..host(false) };
        assert!(narrow.adopt(&wide).is_err());
        let portable = wide.reduced_to(Baseline::V2).unwrap();
        assert_eq!(narrow.adopt(&portable).unwrap(), portable);
        let refusal = narrow.model.reduced_to(Baseline::V3).unwrap_err().to_string();
        assert!(refusal.contains("bmi1, avx2, bmi2"), "{refusal}");
    }

    #[test]
    fn guests_are_not_offered_asynchronous_page_faults() {
        assert_eq!(host(false).model.registers(KVM_FEATURES, 0)[EAX], !(1 << 4 | 1 << 10 | 1 << 14));
    }
}
