//! Which saved processors a host takes on, and what new guests are offered.

use super::*;
use crate::cpu::Baseline;

const AMD: &[u8; 12] = b"AuthenticAMD";
const INTEL: &[u8; 12] = b"GenuineIntel";
const LEVEL_3: &str = "fma movbe xsave avx f16c bmi1 avx2 bmi2 abm x87_state sse_state avx_state";

/// A processor of level 2 with these features too. `signature` is its family, model and stepping.
fn model(vendor: &[u8; 12], signature: u32, features: &str) -> CpuModel {
    let word = |at: usize| u32::from_le_bytes(vendor[at..at + 4].try_into().unwrap());
    let mut leaves = vec![Leaf { function: 0, index: None, registers: [0x24, word(0), word(8), word(4)] }];
    let places = std::collections::BTreeSet::from_iter(REGISTERS.iter().map(|at| (at.function, at.index)));
    for (function, index) in places {
        leaves.push(Leaf { function, index: Some(index), registers: [0; 4] });
    }
    leaves[1].registers = [signature, 0, 1 << 31, 0x078b_fbfd];
    let mut model = CpuModel { leaves, tsc_khz: Some(3_000_000) };
    let features = format!("sse3 ssse3 cx16 sse4_1 sse4_2 x2apic popcnt lahf_lm syscall nx lm {features}");
    model.change_features(|register, bits| match register.function {
        KVM_FEATURES => 1 << 1 | 1 << 3 | 1 << 24,
        _ => bits | register.bits_of(&features),
    });
    model
}

fn host(model: CpuModel) -> HostCpu {
    HostCpu { model, msrs: Vec::new(), scales_tsc: false }
}

fn at_rate(model: CpuModel, khz: u32) -> CpuModel {
    CpuModel { tsc_khz: Some(khz), ..model }
}

fn refusal(saved: &CpuModel, present: CpuModel) -> String {
    host(present).adopt(saved).unwrap_err().to_string()
}

#[test]
fn an_unsuitable_processor_is_refused_by_name_with_the_way_to_the_files() {
    let plain = || model(AMD, 1, "");
    assert!(refusal(&model(INTEL, 1, ""), plain()).contains("\"GenuineIntel\""));
    assert!(refusal(&at_rate(plain(), 2_500_000), plain()).contains("2500000 kHz"));
    let mut wider = model(AMD, 1, "avx512f avx_vnni_int8 bhi_ctrl avx10_512 autoibrs");
    wider.change_features(|register, bits| if register.function == 0x8000_0008 { 2 } else { bits });
    let named =
        "uses avx512f, avx_vnni_int8, bhi_ctrl, avx10_512, CPUID 0x80000008.0 EBX bit 1, autoibrs, which";
    let message = refusal(&wider, plain());
    assert!(message.contains(named) && message.contains("`resume --reboot`"), "{message}");
}

#[test]
fn a_later_version_of_avx10_runs_an_earlier_one() {
    let version = |number| {
        let mut model = model(INTEL, 1, "avx10");
        model.change_features(|register, bits| if register.function == AVX10 { number } else { bits });
        model
    };
    assert!(host(version(2)).adopt(&version(1)).is_ok());
    assert!(refusal(&version(2), version(1)).contains("uses avx10.2, which"));
}

#[test]
fn a_guest_keeps_its_features_and_its_clock_rate() {
    let present = model(AMD, 1, "avx2");
    let narrower = at_rate(model(AMD, 1, ""), 2_500_000);
    assert_eq!(HostCpu { scales_tsc: true, ..host(present.clone()) }.adopt(&narrower).unwrap(), narrower);
    assert_eq!(host(present.clone()).adopt(&at_rate(present.clone(), 3_000_600)).unwrap(), present);
}

#[test]
fn what_updates_of_the_kernel_and_the_microcode_take_away_strands_no_guest() {
    for (before, after) in [
        ("amx_tile_config amx_fp16 amx_complex", ""),
        ("hle rtm rdseed", ""),
        ("erms srso_no", ""),
        ("spec_ctrl amd_ibrs amd_ibpb", "amd_ibrs amd_ibpb"),
    ] {
        let saved = model(AMD, 1, before);
        assert_eq!(host(model(AMD, 1, after)).adopt(&saved).unwrap(), saved);
    }
    assert!(refusal(&model(AMD, 1, "rtm rdseed"), model(AMD, 2, "")).contains("uses rtm, rdseed, which"));
    assert!(
        refusal(&model(AMD, 1, "spec_ctrl"), model(AMD, 1, "amd_ibpb")).contains("uses spec_ctrl, which")
    );
}

#[test]
fn new_guests_see_no_amx_and_no_tsx_and_a_guest_that_saw_tsx_goes_on() {
    let present = model(INTEL, 1, "avx2 hle rtm mpx mpx_bounds amx_tile_config amx_fp16 amx_complex xfd");
    assert_eq!(host(present).offered(), model(INTEL, 1, "avx2"));
    assert!(host(model(INTEL, 2, "rtm mpx")).adopt(&model(INTEL, 1, "rtm mpx")).is_ok());
}

#[test]
fn an_approximation_has_what_both_have() {
    let nearest = host(model(AMD, 1, "aes sha_ni")).approximate(&model(AMD, 1, "aes clwb"));
    assert_eq!(nearest, CpuModel { tsc_khz: None, ..model(AMD, 1, "aes") });
}

#[test]
fn a_baseline_guest_moves_between_unlike_processors() {
    let wide = at_rate(model(AMD, 1, "avx2 avx512f"), 2_500_000);
    let narrow = host(model(AMD, 2, ""));
    assert!(narrow.adopt(&wide).is_err());
    let portable = wide.reduced_to(Baseline::V2).unwrap();
    assert_eq!(narrow.adopt(&portable).unwrap(), portable);
    let refusal = narrow.model.reduced_to(Baseline::V3).unwrap_err().to_string();
    assert!(refusal.contains("bmi1, avx2, bmi2"), "{refusal}");
}

#[test]
fn a_baseline_keeps_ciphers_and_protections_unless_they_are_left_out() {
    let extras = "aes pclmulqdq erms pcid smep smap";
    let kept = |vendor, baseline: &str| {
        let present = model(vendor, 1, &format!("{LEVEL_3} {extras} sha_ni"));
        let reduced = present.reduced_to(baseline.parse().unwrap()).unwrap();
        assert!(reduced.has("avx2") && !reduced.has("sha_ni"));
        Vec::from_iter(extras.split(' ').filter(|name| reduced.has(name))).join(" ")
    };
    assert_eq!(kept(INTEL, "x86-64-v3"), extras);
    assert_eq!(kept(AMD, "x86-64-v3"), "aes pclmulqdq erms smep smap");
    assert_eq!(kept(INTEL, " X86_64_V3, -SMAP ,-aes,"), "pclmulqdq erms pcid smep");
}

#[test]
fn a_baseline_reads_back_from_its_text_and_names_what_it_cannot_leave_out() {
    for text in ["x86-64-v2", "x86-64-v3,-aes,-virt_ssbd"] {
        assert_eq!(text.parse::<Baseline>().unwrap().to_string(), text);
    }
    assert!("x86-64-v3,-avx2".parse::<Baseline>().unwrap_err().starts_with("\"-avx2\" is not one of -aes, "));
}

#[test]
fn guests_are_not_offered_asynchronous_page_faults() {
    let supported = kvm_cpuid_entry2 { function: KVM_FEATURES, eax: u32::MAX, ..Default::default() };
    let model = CpuModel::from_supported(&[supported], 1);
    assert_eq!(model.registers(KVM_FEATURES, 0)[EAX], !(1 << 4 | 1 << 10 | 1 << 14));
}
