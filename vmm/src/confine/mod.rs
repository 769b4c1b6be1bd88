//! Takes from a worker all that its guest could use after breaking out of the machine.
//! `docs/security.md` has the threat model.

mod cgroup;
mod seccomp;
mod trial;

use std::fs;

pub(crate) use cgroup::Cgroup;
use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetStatus, Scope};
use rustix::process::{Gid, Resource, Rlimit, Uid, geteuid, getuid, setrlimit};
use rustix::thread::{
    CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs, set_thread_groups, set_thread_res_gid,
    set_thread_res_uid,
};
pub(crate) use seccomp::restrict_system_calls;
pub use trial::Confinement;
pub(crate) use trial::probe_confinement;

use crate::{Doing, Result, other};

const NOBODY: u32 = 65_534;
/// When memory runs out, the kernel is to take one sandbox rather than the daemon with them all.
pub(crate) const OOM_SCORE: &str = "500";

/// Gives up privileges and the file system, and returns whether Landlock is enforced. It binds only this
/// thread and those it starts, so it must be the only one yet.
pub(crate) fn give_up_privileges() -> Result<bool> {
    let _ = fs::write("/proc/self/oom_score_adj", OOM_SCORE);
    // A core dump would be all of the guest's memory.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).doing("turn core dumps off")?;
    if getuid().is_root() || geteuid().is_root() {
        let user = Uid::from_raw(NOBODY);
        let group = Gid::from_raw(NOBODY);
        let changed = set_thread_groups(&[])
            .and_then(|()| set_thread_res_gid(group, group, group))
            .and_then(|()| set_thread_res_uid(user, user, user));
        if changed.is_err() && !is_namespaced_root() {
            changed.doing("give up root")?;
        }
    }
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .doing("give up capabilities")?;
    set_no_new_privs(true).doing("rule out new privileges")?;

    // With no rule, every right that this kernel knows is denied.
    let restrict = || {
        let rules = Ruleset::default().handle_access(AccessFs::from_all(ABI::V6))?;
        rules
            .handle_access(AccessNet::from_all(ABI::V6))?
            .scope(Scope::from_all(ABI::V6))?
            .create()?
            .restrict_self()
    };
    Ok(restrict().map_err(other).doing("apply Landlock")?.ruleset != RulesetStatus::NotEnforced)
}

/// Whether this is a user namespace in which root stands for an ordinary user.
fn is_namespaced_root() -> bool {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let maps_root =
        |line: &str| matches!(Vec::from_iter(line.split_whitespace())[..], ["0", to, _] if to != "0");
    map.lines().any(maps_root)
}
