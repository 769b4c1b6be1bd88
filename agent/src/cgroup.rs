//! The control group of all user processes, which leaves the agent room to answer.
//!
//! The agent needs no `oom_score_adj`, since the kernel never picks PID 1. So there is none for
//! commands to inherit, and they all start at 0.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::answer::{Context, Result};

const GROUP: &str = "/sys/fs/cgroup/user";

/// Memory kept back for the agent's buffers and the kernel's, on top of a share of the whole.
const RESERVE: u64 = 16 << 20;

/// A fork bomb should run out of pids first. Out of memory, all its processes spin in reclaim.
const MEMORY_PER_TASK: u64 = 512 << 10;

/// Made at boot, so that a fork's first commands need not make any.
const FIRST_LANES: usize = 8;

/// A subgroup for each command. They share the processors equally, so that a new command, such as `kill`,
/// does not queue behind the thousand busy processes of an earlier one. They are reused, never removed.
pub struct Lanes(Mutex<Vec<Arc<Lane>>>);

/// Holds one command and all that it starts. A process joins by writing `0` to its descriptor.
pub struct Lane {
    path: String,
    procs: File,
    events: File,
}

impl Lanes {
    /// An empty lane, which nobody else is given while the result or a process in it lives.
    pub fn take(&self) -> Result<Arc<Lane>> {
        let mut lanes = self.0.lock();
        if let Some(lane) = lanes.iter().find(|lane| Arc::strong_count(lane) == 1 && lane.is_empty()) {
            return Ok(lane.clone());
        }
        let lane = create_lane(lanes.len()).context("cannot make a control group for the command")?;
        lanes.push(lane.clone());
        Ok(lane)
    }
}

impl Lane {
    fn is_empty(&self) -> bool {
        let mut events = [0; 11];
        self.events.read_exact_at(&mut events, 0).is_ok() && &events == b"populated 0"
    }

    /// Kills every process in it, whatever its process group or session.
    pub fn kill(&self) {
        if fs::write(format!("{}/cgroup.kill", self.path), "1").is_ok() {
            return;
        }
        // A user's kernel may be older than that file. A process can fork between the listing and its death.
        let mut killed = BTreeSet::new();
        loop {
            let listed = fs::read_to_string(format!("{}/cgroup.procs", self.path)).unwrap_or_default();
            let pids = listed.lines().filter_map(|pid| pid.parse().ok());
            let new: Vec<i32> = pids.filter(|pid| *pid > 1 && killed.insert(*pid)).collect();
            if new.is_empty() {
                return;
            }
            for pid in new {
                let _ = crate::sys::kill(pid, libc::SIGKILL);
            }
        }
    }
}

impl AsFd for Lane {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.procs.as_fd()
    }
}

pub fn create() -> Result<Lanes> {
    fs::create_dir(GROUP).context(GROUP)?;
    // With `cpu`, any number of busy processes weigh as much as one thread of the agent.
    for controller in ["+cpu", "+memory", "+pids"] {
        // A kernel of the user's own may lack one, and is usable all the same.
        if let Err(error) = fs::write("/sys/fs/cgroup/cgroup.subtree_control", controller) {
            eprintln!("forkling-agent warns: cannot enable the cgroup controller {controller}: {error}");
        }
    }
    // The kernel would list every process on the slow console before it kills one, and
    // meanwhile nothing that is short of memory can go on.
    let _ = fs::write("/proc/sys/vm/oom_dump_tasks", "0");
    let available = number("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10);
    allow(available.and_then(|bytes| bytes.checked_sub(RESERVE + bytes / 64)));
    let _ = fs::write(format!("{GROUP}/cgroup.subtree_control"), "+cpu");
    let lanes = (0..FIRST_LANES).map(create_lane).collect::<io::Result<_>>().context(GROUP)?;
    Ok(Lanes(Mutex::new(lanes)))
}

/// Gives user processes their share of memory that the guest has gained. Its page structures take a 64th too.
pub fn allow_more(bytes: u64) {
    if let Some(before) = number(&format!("{GROUP}/memory.max"), "") {
        allow(Some(before + bytes - bytes / 32));
    }
}

fn allow(memory: Option<u64>) {
    let pids = number("/proc/sys/kernel/pid_max", "").map(|pids| pids / 4 * 3);
    limit("memory.max", memory);
    limit("pids.max", memory.map(|bytes| bytes / MEMORY_PER_TASK).min(pids));
}

/// From now on no user process runs any code of its own.
pub fn freeze() -> Result<()> {
    fs::write(format!("{GROUP}/cgroup.freeze"), "1").context("cannot hold the processes")
}

fn create_lane(index: usize) -> io::Result<Arc<Lane>> {
    let path = format!("{GROUP}/{index}");
    // An earlier try may have made the folder, and then run out of descriptors.
    fs::create_dir_all(&path)?;
    let procs = File::options().write(true).open(format!("{path}/cgroup.procs"))?;
    let events = File::open(format!("{path}/cgroup.events"))?;
    Ok(Arc::new(Lane { path, procs, events }))
}

fn limit(name: &str, value: Option<u64>) {
    if value.is_none_or(|value| fs::write(format!("{GROUP}/{name}"), value.to_string()).is_err()) {
        eprintln!("forkling-agent warns: user processes run without {name}");
    }
}

/// The number that follows `label` in one of the kernel's files.
fn number(path: &str, label: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.split_once(label)?.1.split_whitespace().next()?.parse().ok()
}
