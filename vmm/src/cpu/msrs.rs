//! Which model-specific registers are saved, and how they go back.

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::VcpuFd;

use crate::{Doing, Error, Result, other};

/// A register's index and value.
pub(crate) type Msr = (u32, u64);

pub(crate) const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
const XSS: u32 = 0xda0;
/// The most that KVM takes in one call.
const BATCH: usize = 255;

/// Turns TSX off, which is moot on a host that lacks this register.
const TSX_CTRL: u32 = 0x122;

/// Whether a register holds nothing of a guest's. Saves of earlier releases have some of these.
fn is_foreign(index: u32) -> bool {
    matches!(index,
        // The old names of the two kvmclock registers, which would switch the guest to the old protocol.
        0x11 | 0x12
        // Not offered: VMX, Hyper-V, asynchronous page faults, and AMD's TSC ratio for nested guests.
        | 0x480..=0x493 | 0x4000_0000..=0x4000_01ff | 0x4b56_4d02 | 0x4b56_4d06 | 0x4b56_4d07 | 0xc000_0104
        // Nor are Intel's performance counters and tracing, and AMD's counters.
        | 0xc1..=0xc8 | 0x186..=0x18d | 0x309..=0x30c | 0x38d..=0x391 | 0x3f1 | 0x3f2 | 0x560..=0x587 | 0x600
        | 0xc000_0300..=0xc000_0303 | 0xc001_0000..=0xc001_0007 | 0xc001_0200..=0xc001_020b
        // These describe the host: its microcode, platform, flaws, counters and LFENCE. Linux reads them while it boots.
        | 0x8b | 0xce | 0x10a | 0x345 | 0xc001_1029)
}

/// KVM's own list, less what is not a guest's, plus what it leaves out.
pub(crate) fn msrs_to_save(listed: &[u32]) -> Vec<u32> {
    let mtrrs = (0x200..0x210).chain([0x250, 0x258, 0x259, 0x2ff]).chain(0x268..0x270);
    let mut indices: Vec<_> =
        listed.iter().copied().filter(|index| !is_foreign(*index)).chain(mtrrs).collect();
    indices.push(XSS);
    indices.sort_unstable();
    indices.dedup();
    indices
}

fn batch(values: impl Iterator<Item = Msr>) -> Result<Msrs> {
    let entries: Vec<_> = values.map(|(index, data)| kvm_msr_entry { index, data, reserved: 0 }).collect();
    Msrs::from_entries(&entries).map_err(other).doing("list MSRs")
}

/// Reads those of `indices` that this vCPU has. KVM stops at the first one it lacks.
pub(crate) fn read(vcpu: &VcpuFd, mut indices: &[u32]) -> Result<Vec<Msr>> {
    let mut values = Vec::with_capacity(indices.len());
    while !indices.is_empty() {
        let mut msrs = batch(indices.iter().take(BATCH).map(|index| (*index, 0)))?;
        let read = vcpu.get_msrs(&mut msrs).doing("read MSRs")?;
        values.extend(msrs.as_slice()[..read].iter().map(|entry| (entry.index, entry.data)));
        indices = &indices[(read + 1).min(msrs.as_slice().len())..];
    }
    Ok(values)
}

pub(crate) fn write(vcpu: &VcpuFd, values: &[Msr]) -> Result<()> {
    for values in values.chunks(BATCH) {
        let written = vcpu.set_msrs(&batch(values.iter().copied())?).doing("write MSRs")?;
        if let Some((index, value)) = values.get(written) {
            return Err(Error::UnsuitableCpu(format!("KVM refuses {value:#x} in MSR {index:#x}")));
        }
    }
    Ok(())
}

/// The writes that take a new vCPU, whose MSRs are `fresh`, to `saved`. Its counter is at `tsc` already.
pub(crate) fn to_restore(saved: &[Msr], fresh: &[Msr], tsc: u64) -> Vec<Msr> {
    let value_in = |list: &[Msr], index| list.iter().find(|entry| entry.0 == index).map(|entry| entry.1);
    // A register that this host lacks matters only if the guest had put something in it.
    let changed = saved.iter().copied().filter(|&(index, value)| {
        let present = value_in(fresh, index);
        let is_moot = is_foreign(index) || index == TSX_CTRL && present.is_none();
        !is_moot && index != TSC && index != TSC_DEADLINE && present.unwrap_or(0) != value
    });
    // A zero deadline may mean that the timer fired while the state was being read, and its interrupt was missed.
    // Firing once more does no harm, while a guest left without a timer sleeps for ever.
    let deadline = value_in(saved, TSC_DEADLINE).map(|at| (TSC_DEADLINE, if at == 0 { tsc } else { at }));
    changed.chain(deadline).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_comes_last_and_a_zero_deadline_fires() {
        let fresh = [(TSC, 1), (0x277, 7), (TSC_DEADLINE, 0), (XSS, 0)];
        let saved = [(TSC_DEADLINE, 0), (TSC, 90), (0x277, 7), (XSS, 4), (0xbad, 0)];
        assert_eq!(to_restore(&saved, &fresh, 100), [(XSS, 4), (TSC_DEADLINE, 100)]);
        assert_eq!(to_restore(&[(TSC_DEADLINE, 150)], &fresh, 100), [(TSC_DEADLINE, 150)]);
    }

    #[test]
    fn what_describes_the_host_is_neither_saved_nor_restored_from_an_earlier_save() {
        let saved = [(0x345, 0x20c5), (0x10a, 0x4c), (0xc000_0104, 1 << 32), (0x38f, 0xff), (0xce, 1 << 31)];
        assert!(saved.iter().all(|(index, _)| !msrs_to_save(&[*index]).contains(index)));
        assert_eq!(to_restore(&saved, &[], 0), []);
        assert_eq!(to_restore(&[(TSX_CTRL, 3)], &[], 0), []);
        assert_eq!(to_restore(&[(TSX_CTRL, 3)], &[(TSX_CTRL, 0)], 0), [(TSX_CTRL, 3)]);
    }

    #[test]
    fn xss_is_saved_even_where_kvm_does_not_list_it() {
        assert!(msrs_to_save(&[TSC]).contains(&XSS));
    }
}
