//! Processors that many hosts can be, at the levels of the x86-64 System V ABI.

use std::fmt;
use std::str::FromStr;

use super::features::{KVM_FEATURES, Register};
use super::model::CpuModel;
use super::{EAX, EBX, ECX, EDX};
use crate::{Error, Result};

/// What a baseline adds to its level where the host has it: ciphers, quick copies, and the guest kernel's protections.
const EXTRAS: [&str; 17] = [
    "aes",
    "pclmulqdq",
    "rdrand",
    "erms",
    "smep",
    "smap",
    "pcid",
    "invpcid",
    "md_clear",
    "spec_ctrl",
    "stibp",
    "ssbd",
    "amd_ibpb",
    "amd_ibrs",
    "amd_stibp",
    "amd_ssbd",
    "virt_ssbd",
];
/// They make page table isolation cheap. AMD's processors need none, and have them only from Zen 3.
const INTEL_ONLY: [&str; 2] = ["pcid", "invpcid"];

/// A set of processor features to limit guests to, so that their checkpoints resume on other hosts.
///
/// It parses from `x86-64-v2` or `x86-64-v3`. Beside that level's features, guests get AES-NI and a few more if the host
/// has them. `x86-64-v3,-smap` leaves one of those out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Baseline {
    level: u8,
    /// A bit for each of the extras that is left out.
    without: u32,
}

impl Baseline {
    /// Up to SSE4.2.
    pub const V2: Self = Self { level: 2, without: 0 };
    /// Up to AVX2.
    pub const V3: Self = Self { level: 3, without: 0 };

    /// The extras that are left out, or the others.
    fn extras(self, left_out: bool) -> impl Iterator<Item = &'static str> {
        let is_chosen = move |place: u32| (self.without >> place & 1 == 1) == left_out;
        EXTRAS.into_iter().zip(0..).filter_map(move |(name, place)| is_chosen(place).then_some(name))
    }
}

impl FromStr for Baseline {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_lowercase();
        let mut parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
        let mut baseline =
            match parts.next().unwrap_or_default().replace('_', "-").trim_start_matches("x86-64-") {
                "v2" => Self::V2,
                "v3" => Self::V3,
                _ => return Err("the baselines are x86-64-v2 and x86-64-v3".to_owned()),
            };
        for part in parts {
            let place = EXTRAS.iter().position(|extra| part.strip_prefix('-') == Some(extra));
            let unknown = || format!("{part:?} is not one of -{}", EXTRAS.join(", -"));
            baseline.without |= 1 << place.ok_or_else(unknown)?;
        }
        Ok(baseline)
    }
}

impl fmt::Display for Baseline {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "x86-64-v{}", self.level)?;
        self.extras(true).try_for_each(|name| write!(out, ",-{name}"))
    }
}

/// Each feature of a level: the level, the leaf, the register and the bits.
const OFFERED: &[(u8, u32, usize, u32)] = &[
    // SSE3, SSSE3, CMPXCHG16B, SSE4.1, SSE4.2, x2APIC, POPCNT and the hypervisor bit.
    (2, 1, ECX, 1 | 1 << 9 | 1 << 13 | 1 << 19 | 1 << 20 | 1 << 21 | 1 << 23 | 1 << 31),
    // What every x86-64 processor has.
    (2, 1, EDX, 0x078b_fbfd),
    // LAHF; SYSCALL, NX and long mode.
    (2, 0x8000_0001, ECX, 1),
    (2, 0x8000_0001, EDX, 1 << 11 | 1 << 20 | 1 << 29),
    // No delay after port access, kvmclock and its stable bit.
    (2, KVM_FEATURES, EAX, 1 << 1 | 1 << 3 | 1 << 24),
    // FMA, MOVBE, XSAVE, AVX and F16C; BMI1, AVX2 and BMI2; the state of x87, SSE and AVX; LZCNT.
    (3, 1, ECX, 1 << 12 | 1 << 22 | 1 << 26 | 1 << 28 | 1 << 29),
    (3, 7, EBX, 1 << 3 | 1 << 5 | 1 << 8),
    (3, 0xd, EAX, 0b111),
    (3, 0x8000_0001, ECX, 1 << 5),
];

impl CpuModel {
    /// This processor with only the baseline's features. With no invariant TSC and no deadline timer among
    /// them, a guest does not depend on the counter's rate.
    pub fn reduced_to(&self, baseline: Baseline) -> Result<Self> {
        let mut leaves = self.leaves.clone();
        leaves.retain(|leaf| match (leaf.function, leaf.index.unwrap_or(0)) {
            (7 | 0xd, 0) => true,
            (0xd, 1 | 2) => baseline.level >= 3,
            // Also power management, AMD's further features, and AVX10.
            (7 | 0xd | 0x24 | 0x8000_0007 | 0x8000_0021, _) => false,
            _ => true,
        });
        let is_intel = self.vendor() == "GenuineIntel";
        let extras = baseline.extras(false).filter(|name| is_intel || !INTEL_ONLY.contains(name));
        let extras = Vec::from_iter(extras).join(" ");
        let mut reduced = Self { leaves, tsc_khz: None };
        reduced.change_features(|place @ &Register { function, index, register, .. }, present| {
            let rows = OFFERED.iter().filter(|row| (row.1, 0, row.2) == (function, index, register));
            let of_level = rows.filter(|row| row.0 <= baseline.level).fold(0, |bits, row| bits | row.3);
            of_level | present & place.bits_of(&extras)
        });
        match reduced.features_beyond(self) {
            missing if missing.is_empty() => Ok(reduced),
            missing => Err(Error::BeyondHost(missing.join(", "))),
        }
    }
}
