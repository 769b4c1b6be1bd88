//! The processor's features by name: where CPUID has each, and which a guest can do without.

use super::{EAX, EBX, ECX, EDX};

pub(super) const KVM_FEATURES: u32 = 0x4000_0001;

/// A register of CPUID whose bits promise features.
pub(super) struct Register {
    pub function: u32,
    pub index: u32,
    pub register: usize,
    /// From bit 0, as far as they are needed. `-` has no name.
    names: &'static str,
}

const fn at(function: u32, index: u32, register: usize, names: &'static str) -> Register {
    Register { function, index, register, names }
}

pub(super) const REGISTERS: &[Register] = &[
    at(1, 0, ECX, BASIC_ECX),
    at(1, 0, EDX, "- - - - - - - - - - - - - - - - - - - - - - - - - - - ss ht"),
    at(7, 0, EBX, STRUCTURED_EBX),
    at(7, 0, ECX, STRUCTURED_ECX),
    at(7, 0, EDX, STRUCTURED_EDX),
    at(7, 1, EAX, STRUCTURED_1_EAX),
    at(7, 1, ECX, "- - - - - msr_imm"),
    at(7, 1, EDX, STRUCTURED_1_EDX),
    at(7, 2, EDX, "intel_psfd ipred_ctrl rrsba_ctrl ddpd_u bhi_ctrl mcdt_no"),
    at(0xd, 0, EAX, XSAVE_EAX),
    at(0xd, 1, EAX, "xsaveopt xsavec xgetbv1 xsaves xfd"),
    // The lowest byte is AVX10's version.
    at(0x24, 0, EBX, "- - - - - - - - - - - - - - - - avx10_128 avx10_256 avx10_512"),
    at(0x8000_0001, 0, ECX, EXTENDED_ECX),
    at(0x8000_0001, 0, EDX, EXTENDED_EDX),
    at(0x8000_0008, 0, EBX, AMD_EBX),
    at(0x8000_0021, 0, EAX, AMD_21_EAX),
    at(KVM_FEATURES, 0, EAX, "- nop_io_delay - kvmclock"),
];

const BASIC_ECX: &str = "sse3 pclmulqdq - - - - - - - ssse3 - - fma cx16 - - - pcid - sse4_1 sse4_2 x2apic movbe popcnt tsc_deadline aes xsave - avx f16c rdrand";
const STRUCTURED_EBX: &str = "fsgsbase tsc_adjust - bmi1 hle avx2 fdp_excptn_only smep bmi2 erms invpcid rtm - zero_fcs_fds mpx - avx512f avx512dq rdseed adx smap avx512ifma - clflushopt clwb - - - avx512cd sha_ni avx512bw avx512vl";
const STRUCTURED_ECX: &str = "- avx512vbmi umip pku - - avx512_vbmi2 - gfni vaes vpclmulqdq avx512_vnni avx512_bitalg - avx512_vpopcntdq - - - - - - - rdpid - bus_lock_detect cldemote - movdiri movdir64b";
const STRUCTURED_EDX: &str = "- - - - fsrm - - - avx512_vp2intersect - md_clear - - - serialize - tsxldtrk - - - - - - avx512_fp16 - - spec_ctrl stibp flush_l1d arch_capabilities - ssbd";
const STRUCTURED_1_EAX: &str = "sha512 sm3 sm4 - avx_vnni avx512_bf16 lass cmpccxadd - - fzrm fsrs fsrc - - - - fred lkgs wrmsrns - amx_fp16 - avx_ifma - - lam";
const STRUCTURED_1_EDX: &str = "- - - - avx_vnni_int8 avx_ne_convert - - amx_complex - avx_vnni_int16 - - - prefetchiti - - - - avx10 - apx";
const XSAVE_EAX: &str = "x87_state sse_state avx_state mpx_bounds mpx_status avx512_masks avx512_hi256 avx512_hi16 - pku_state - - - - - - - amx_tile_config amx_tile_data apx_state";
const EXTENDED_ECX: &str = "lahf_lm cmp_legacy - - cr8_legacy abm sse4a misalignsse 3dnowprefetch osvw - xop - - - - fma4 - - - - tbm topoext";
const EXTENDED_EDX: &str = "- - - - - - - - - - - syscall - - - - - - - - nx - mmxext - - fxsr_opt pdpe1gb rdtscp - lm 3dnowext 3dnow";
const AMD_EBX: &str = "clzero - xsaveerptr - - - - - - wbnoinvd - - amd_ibpb - amd_ibrs amd_stibp - amd_stibp_always_on - ibrs_same_mode efer_lmsle_mbz - - - amd_ssbd virt_ssbd amd_ssb_no - amd_psfd btc_no amd_ibpb_ret";
const AMD_21_EAX: &str = "no_nested_data_bp wrmsr_xx_base_ns lfence_rdtsc - - verw_clear null_sel_clr_base - autoibrs no_smm_ctl_msr fsrs fsrc - prefetch_ctl - - - - - - prefetchi - - - eraps - - sbpb ibpb_brtype srso_no srso_user_kernel_no";

/// No guest was ever able to use these, since each needs AMX, which is hidden.
pub(super) const UNUSABLE: &str = "amx_tile_config amx_tile_data amx_fp16 amx_complex xfd";

/// New guests are not offered these. Updates of the microcode withdraw TSX, later processors lack MPX, and no test
/// covers FRED's state.
pub(super) const WITHHELD: &str = "hle rtm tsxldtrk mpx mpx_bounds mpx_status fred";

/// These describe speed, topology or which flaws a processor has, and gate no instruction or register.
const HINTS: &str = "ss ht erms fsrm fzrm fsrs fsrc fdp_excptn_only zero_fcs_fds cldemote prefetchi prefetchiti \
    md_clear mcdt_no cmp_legacy topoext xsaveerptr amd_stibp_always_on ibrs_same_mode efer_lmsle_mbz amd_ssb_no btc_no \
    amd_ibpb_ret no_nested_data_bp wrmsr_xx_base_ns lfence_rdtsc verw_clear no_smm_ctl_msr prefetch_ctl ibpb_brtype \
    srso_no srso_user_kernel_no nop_io_delay";

/// Updates take these out of CPUID, and the same processor still runs them: a transaction then aborts at once.
const WITHDRAWN: &str = "hle rtm tsxldtrk rdseed";

/// Intel and AMD announce the same controls by different bits, and KVM's versions differ in which they mirror.
const ALIASES: &[(&str, &str)] = &[
    ("spec_ctrl", "amd_ibrs amd_ibpb"),
    ("amd_ibrs", "spec_ctrl"),
    ("amd_ibpb", "spec_ctrl"),
    ("stibp", "amd_stibp"),
    ("amd_stibp", "stibp"),
    ("ssbd", "amd_ssbd"),
    ("amd_ssbd", "ssbd"),
];

pub(super) fn is_among(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|listed| listed == name)
}

/// Whether a guest that saw the feature `name` runs right on a host that lacks it, and that `has` those others.
pub(super) fn can_do_without(name: &str, is_same_processor: bool, has: impl Fn(&str) -> bool) -> bool {
    is_among(UNUSABLE, name)
        || is_among(HINTS, name)
        || is_same_processor && is_among(WITHDRAWN, name)
        || ALIASES.iter().any(|(alias, others)| *alias == name && others.split_whitespace().all(&has))
}

impl Register {
    /// The bits of those features in `list` that are here.
    pub fn bits_of(&self, list: &str) -> u32 {
        let named = self.names.split_whitespace().zip(0..).filter(|(name, _)| is_among(list, name));
        named.fold(0, |bits, (_, bit)| bits | 1 << bit)
    }

    pub fn name(&self, bit: usize) -> String {
        let Self { function, index, register, names } = self;
        match names.split_whitespace().nth(bit) {
            None | Some("-") => {
                format!("CPUID {function:#x}.{index} {} bit {bit}", ["EAX", "EBX", "ECX", "EDX"][*register])
            }
            Some(name) => name.to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_in_a_list_is_a_feature() {
        let aliases = ALIASES.iter().flat_map(|(alias, others)| [*alias, *others]);
        for name in
            [UNUSABLE, WITHHELD, HINTS, WITHDRAWN].into_iter().chain(aliases).flat_map(str::split_whitespace)
        {
            assert!(REGISTERS.iter().any(|register| register.bits_of(name) != 0), "{name}");
        }
    }
}
