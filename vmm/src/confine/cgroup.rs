//! A control group for each worker, where the daemon has been delegated one of its own.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::{Doing, MachineSpec, Result};

const WORKER: &str = "worker-";
/// For the worker itself and its devices' buffers. Page tables get a share of the guest's memory on top.
const OVERHEAD: u64 = 512 << 20;

static DELEGATED: LazyLock<Option<PathBuf>> = LazyLock::new(|| claim_own_group().ok());

/// Makes room for workers under this process's group, if that is this process's alone to manage.
fn claim_own_group() -> io::Result<PathBuf> {
    let listed = fs::read_to_string("/proc/self/cgroup")?;
    let own = listed.lines().find_map(|line| line.strip_prefix("0::/")).ok_or(io::ErrorKind::NotFound)?;
    let group = Path::new("/sys/fs/cgroup").join(own);
    let read = |name| fs::read_to_string(group.join(name));
    // Under systemd, being able to write a group does not make it ours.
    let is_marked = |name| rustix::fs::getxattr(&group, name, &mut [0_u8; 1]).is_ok();
    // Before version 251 its mark is for root's eyes only. Outside a user's own manager, it gives away no other group.
    let owner = group.metadata()?.uid();
    let was_given = owner != 0 && owner == rustix::process::geteuid().as_raw() && !own.contains("/user@");
    let is_delegated = is_marked("user.delegate")
        || is_marked("trusted.delegate")
        || was_given
        || !fs::exists("/run/systemd/system")?;
    let controllers = read("cgroup.controllers")?;
    let offers = |name| controllers.split_whitespace().any(|offered| offered == name);
    if !is_delegated || !offers("memory") || !offers("pids") || read("cgroup.procs")?.lines().count() != 1 {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // A group that hands out controllers can hold no process itself.
    fs::create_dir_all(group.join("daemon"))?;
    fs::write(group.join("daemon/cgroup.procs"), "0")?;
    let enabled = if offers("cpu") { "+cpu +memory +pids" } else { "+memory +pids" };
    fs::write(group.join("cgroup.subtree_control"), enabled)?;
    // Removes the groups that an earlier daemon left.
    for entry in fs::read_dir(&group)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(WORKER) {
            let _ = fs::remove_dir(entry.path());
        }
    }
    Ok(group)
}

/// Drop it once its worker is gone.
pub(crate) struct Cgroup(PathBuf);

impl Cgroup {
    /// Must first be called before any worker exists.
    pub fn is_delegated() -> bool {
        DELEGATED.is_some()
    }

    pub fn enclose(pid: i32, spec: &MachineSpec) -> Result<Option<Self>> {
        let Some(parent) = &*DELEGATED else { return Ok(None) };
        let group = Self(parent.join(format!("{WORKER}{pid}")));
        let settings = [
            ("memory.max", spec.memory + spec.memory / 32 + OVERHEAD),
            ("pids.max", u64::from(spec.vcpus) + 8),
            ("cgroup.procs", pid.cast_unsigned().into()),
        ];
        fs::create_dir_all(&group.0).doing("put a worker in its control group")?;
        for (name, value) in settings {
            fs::write(group.0.join(name), value.to_string()).doing("put a worker in its control group")?;
        }
        Ok(Some(group))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // If this fails, the next daemon tries again.
        let _ = fs::remove_dir(&self.0);
    }
}
