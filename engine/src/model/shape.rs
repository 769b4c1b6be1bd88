//! A sandbox's size, its limits, and sizes as people type them.

use derive_more::Display;
use forkling_image::Image;
use forkling_snapshot::WINDOW_SIZE;
use forkling_vmm::MachineSpec;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;
use utoipa::ToSchema;

use crate::Result;

const MIN_DISK: u64 = 1 << 30;
const MAX_DISK: u64 = 1 << 40;
const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// A machine's size.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema, Display, SmartDefault,
)]
#[serde(default)]
#[non_exhaustive]
#[display("{cpus} vCPU, {} of memory, {} of disk", format_size(*memory_bytes), format_size(*disk_bytes))]
pub struct Shape {
    /// The number of vCPUs.
    #[default(1)]
    pub cpus: u32,
    /// The size of its memory.
    #[default(512 << 20)]
    pub memory_bytes: u64,
    /// The size of its disk.
    #[default(10 << 30)]
    pub disk_bytes: u64,
}

impl Shape {
    /// The usual shape of a template that comes with Forkling.
    pub fn of_built_in(template: &str) -> Self {
        match Image::from_name(template) {
            Some(Image::Docker | Image::Desktop) => {
                Self { cpus: 2, memory_bytes: 2 << 30, ..Self::default() }
            }
            _ => Self::default(),
        }
    }

    /// Refuses what passes a limit, and rounds the sizes up to multiples of 2 MiB.
    pub fn validated(self) -> Result<Self> {
        let Self { cpus, memory_bytes, disk_bytes } = self;
        let most = u32::from(MachineSpec::MAX_VCPUS);
        ensure!((1..=most).contains(&cpus), invalid!("a sandbox has 1 to {most} vCPUs, not {cpus}"));
        let within = |what: &str, size: u64, least: u64, most: u64| {
            if (least..=most).contains(&size) {
                return Ok(size.next_multiple_of(WINDOW_SIZE as u64));
            }
            let [size, least, most] = [size, least, most].map(format_size);
            Err(invalid!("a sandbox has {least} to {most} of {what}, not {size}"))
        };
        Ok(Self {
            cpus,
            memory_bytes: within("memory", memory_bytes, MachineSpec::MIN_MEMORY, MachineSpec::MAX_MEMORY)?,
            disk_bytes: within("disk", disk_bytes, MIN_DISK, MAX_DISK)?,
        })
    }
}

/// Reads `512M`, `512MiB`, `2g` or `1.5 GB`. Every unit is a power of 1024, as is usual for memory. A bare
/// number is refused, since `512` could mean bytes or MiB.
pub fn parse_size(text: &str) -> Result<u64> {
    let parse = || {
        let text = text.trim().to_ascii_lowercase();
        let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
        let (letter, rest) = unit.split_at_checked(1)?;
        let power = "bkmgt"
            .find(letter)
            .filter(|power| rest.is_empty() || *power > 0 && ["b", "i", "ib"].contains(&rest))?;
        let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
        let digits = format!("{whole}{fraction}");
        let scaled =
            digits.parse::<u64>().ok().filter(|_| digits.bytes().all(|digit| digit.is_ascii_digit()))?;
        let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
        u64::try_from((u128::from(scaled) << (10 * power)).div_ceil(divisor)).ok()
    };
    parse().ok_or_else(|| invalid!("{text:?} is not a size; write a number and a unit, such as 512M or 1.5G"))
}

/// Writes a size with at most two decimals, such as `1.5 GiB`.
pub fn format_size(bytes: u64) -> String {
    let power = (bytes.checked_ilog2().unwrap_or(0) as usize / 10).min(UNITS.len() - 1);
    let number = format!("{:.2}", bytes as f64 / (1_u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches('0').trim_end_matches('.'), UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        for (text, mib) in [
            ("512M", 512),
            ("512MiB", 512),
            ("512 mb", 512),
            ("2g", 2048),
            (" 1.5 GB ", 1536),
            (".5Gi", 512),
            ("1T", 1 << 20),
        ] {
            assert_eq!(parse_size(text).unwrap(), mib << 20, "{text}");
        }
        for text in
            ["", "512", "G", "-1G", "+1G", "1,5G", "1.2.3G", "1e3M", "5 bytes", "1bb", "99999999999T", "1 é"]
        {
            assert!(parse_size(text).unwrap_err().to_string().contains("is not a size"), "{text}");
        }
    }

    #[test]
    fn a_shape_is_rounded_up_or_refused_with_its_limits() {
        let memory = |memory_bytes| Shape { memory_bytes, ..Shape::default() }.validated();
        assert_eq!(memory(129 << 20).unwrap().memory_bytes, 130 << 20);
        assert_eq!(
            memory(1536 << 30).unwrap_err().to_string(),
            "a sandbox has 128 MiB to 64 GiB of memory, not 1.5 TiB"
        );
        assert_eq!(memory(0).unwrap_err().to_string(), "a sandbox has 128 MiB to 64 GiB of memory, not 0 B");
    }
}
