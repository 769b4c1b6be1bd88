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

/// KVM's own list, less what belongs to features that guests are not offered, plus what it leaves out.
pub(crate) fn msrs_to_save(listed: &[u32]) -> Vec<u32> {
    let unoffered = |index: &u32| {
        matches!(index,
            // The old names of the two kvmclock registers, which would switch the guest to the old protocol.
            0x11 | 0x12
            // VMX, Hyper-V, and asynchronous page faults.
            | 0x480..=0x493 | 0x4000_0000..=0x4000_01ff | 0x4b56_4d02 | 0x4b56_4d06 | 0x4b56_4d07
            // The microcode revision describes the host.
            | 0x8b)
    };
    let mtrrs = (0x200..0x210).chain([0x250, 0x258, 0x259, 0x2ff]).chain(0x268..0x270);
    let mut indices: Vec<_> = listed.iter().copied().filter(|index| !unoffered(index)).chain(mtrrs).collect();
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
        index != TSC && index != TSC_DEADLINE && value_in(fresh, index).unwrap_or(0) != value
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
    fn xss_is_saved_even_where_kvm_does_not_list_it() {
        assert!(msrs_to_save(&[TSC]).contains(&XSS));
    }
}
