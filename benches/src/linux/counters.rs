//! KVM's counts of exits and page faults, for the VMs of this process's descendants.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use super::host::stat_field;

/// Has a folder named `PID-FD` for each VM. Usually only root may read it.
pub const FOLDER: &str = "/sys/kernel/debug/kvm";

/// Each VM's exits and page faults at one moment.
pub struct Counters(HashMap<String, [u64; 2]>);

impl Counters {
    /// `None` where debugfs cannot be read.
    pub fn read() -> Option<Self> {
        let mut machines = HashMap::new();
        for entry in fs::read_dir(FOLDER).ok()?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let creator = name.split_once('-').and_then(|(pid, _)| pid.parse().ok());
            if creator.is_some_and(is_descendant) {
                // A VM may go at any time.
                machines.extend(counts_in(&entry.path()).map(|counts| (name, counts)));
            }
        }
        Some(Self(machines))
    }

    /// The exits and page faults since `earlier`, of the VMs that exist now. `None` if there is none.
    pub fn since(&self, earlier: &Self) -> Option<[u64; 2]> {
        let growth = self.0.iter().map(|(name, now)| {
            let before = earlier.0.get(name).copied().unwrap_or_default();
            [now[0].saturating_sub(before[0]), now[1].saturating_sub(before[1])]
        });
        growth.reduce(|sum, more| [sum[0] + more[0], sum[1] + more[1]])
    }
}

fn counts_in(folder: &Path) -> Option<[u64; 2]> {
    let count = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok();
    Some([count("exits")?, count("pf_taken")?])
}

fn is_descendant(pid: u64) -> bool {
    let mut ancestors = std::iter::successors(Some(pid), |pid| stat_field(pid, 4));
    ancestors.any(|ancestor| ancestor == u64::from(std::process::id()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counters(machines: &[(&str, [u64; 2])]) -> Counters {
        Counters(machines.iter().map(|(name, counts)| ((*name).to_owned(), *counts)).collect())
    }

    #[test]
    fn a_new_vm_counts_in_full_and_an_old_one_by_its_growth() {
        let before = counters(&[("7-4", [100, 10]), ("8-4", [500, 50])]);
        let after = counters(&[("7-4", [130, 11]), ("9-4", [40, 20])]);
        assert_eq!(after.since(&before), Some([70, 21]));
        assert_eq!(counters(&[]).since(&before), None);
    }
}
