//! Processors that many hosts can be, at the levels of the x86-64 System V ABI.

use std::str::FromStr;

use super::model::{CpuModel, EAX, EBX, ECX, EDX, FEATURES, KVM_FEATURES, Leaf};
use crate::{Error, Result};

/// A set of processor features to limit guests to, so that their checkpoints resume on other hosts. It parses
/// from `x86-64-v2` or `x86-64-v3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Baseline {
    /// Up to SSE4.2.
    V2,
    /// Up to AVX2.
    V3,
}

impl FromStr for Baseline {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().replace('_', "-").trim_start_matches("x86-64-") {
            "v2" => Ok(Self::V2),
            "v3" => Ok(Self::V3),
            _ => Err("the baselines are x86-64-v2 and x86-64-v3"),
        }
    }
}

const OFFERED: &[(Baseline, u32, usize, u32)] = &[
    // SSE3, SSSE3, CMPXCHG16B, SSE4.1, SSE4.2, x2APIC, POPCNT and the hypervisor bit.
    (Baseline::V2, 1, ECX, 1 | 1 << 9 | 1 << 13 | 1 << 19 | 1 << 20 | 1 << 21 | 1 << 23 | 1 << 31),
    // What every x86-64 processor has.
    (Baseline::V2, 1, EDX, 0x078b_fbfd),
    // LAHF; SYSCALL, NX and long mode.
    (Baseline::V2, 0x8000_0001, ECX, 1),
    (Baseline::V2, 0x8000_0001, EDX, 1 << 11 | 1 << 20 | 1 << 29),
    // No delay after port access, kvmclock and its stable bit.
    (Baseline::V2, KVM_FEATURES, EAX, 1 << 1 | 1 << 3 | 1 << 24),
    // FMA, MOVBE, XSAVE, AVX and F16C; BMI1, AVX2 and BMI2; the state of x87, SSE and AVX; LZCNT.
    (Baseline::V3, 1, ECX, 1 << 12 | 1 << 22 | 1 << 26 | 1 << 28 | 1 << 29),
    (Baseline::V3, 7, EBX, 1 << 3 | 1 << 5 | 1 << 8),
    (Baseline::V3, 0xd, EAX, 0b111),
    (Baseline::V3, 0x8000_0001, ECX, 1 << 5),
];

impl CpuModel {
    /// This processor with only the baseline's features. With no invariant TSC and no deadline timer among
    /// them, a guest does not depend on the counter's rate.
    pub fn reduced_to(&self, baseline: Baseline) -> Result<Self> {
        let mut leaves = self.leaves.clone();
        leaves.retain(|leaf| match (leaf.function, leaf.index.unwrap_or(0)) {
            (7 | 0xd, 0) => true,
            (0xd, 1 | 2) => baseline >= Baseline::V3,
            // Also power management, AMD's further features, and AVX10.
            (7 | 0xd | 0x24 | 0x8000_0007 | 0x8000_0021, _) => false,
            _ => true,
        });
        for Leaf { function, index, registers } in &mut leaves {
            let place = (*function, index.unwrap_or(0));
            for &(.., register, _) in FEATURES.iter().filter(|feature| (feature.0, feature.1) == place) {
                let offered = OFFERED
                    .iter()
                    .filter(|row| row.0 <= baseline && ((row.1, 0), row.2) == (place, register));
                registers[register] = offered.fold(0, |bits, row| bits | row.3);
            }
        }
        let reduced = Self { leaves, tsc_khz: None };
        match reduced.features_beyond(self) {
            missing if missing.is_empty() => Ok(reduced),
            missing => Err(Error::BeyondHost(missing.join(", "))),
        }
    }
}
