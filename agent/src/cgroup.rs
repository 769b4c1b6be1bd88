//! The control group of all user processes, which leaves the agent room to answer.
//!
//! The agent needs no `oom_score_adj`, since the kernel never picks PID 1. So there is none for
//! commands to inherit, and they all start at 0.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::failure::{Context, Result};

const GROUP: &str = "/sys/fs/cgroup/user";

/// Memory kept back for the agent's buffers and the kernel's, on top of a share of the whole.
const RESERVE: u64 = 16 << 20;

/// A fork bomb should run out of pids first. Out of memory, all its processes spin in reclaim.
const MEMORY_PER_TASK: u64 = 512 << 10;

/// Subgroups that share the processors equally, so that a new command, such as `kill`, does not
/// queue behind the thousand busy processes of an earlier one. They are reused, never removed.
const LANES: usize = 8;

pub struct Lanes {
    lanes: Vec<Lane>,
    turn: AtomicUsize,
}

struct Lane {
    procs: File,
    events: File,
}

impl Lanes {
    /// Returns the file to which a process writes `0` to join a lane: an empty one if there is any.
    pub fn pick(&self) -> BorrowedFd<'_> {
        let empty = self.lanes.iter().find(|lane| {
            let mut events = [0; 11];
            lane.events.read_exact_at(&mut events, 0).is_ok() && &events == b"populated 0"
        });
        empty.unwrap_or_else(|| &self.lanes[self.turn.fetch_add(1, Ordering::Relaxed) % LANES]).procs.as_fd()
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
    let memory = available.and_then(|bytes| bytes.checked_sub(RESERVE + bytes / 64));
    let pids = number("/proc/sys/kernel/pid_max", "").map(|pids| pids / 4 * 3);
    limit("memory.max", memory);
    limit("pids.max", memory.map(|bytes| bytes / MEMORY_PER_TASK).min(pids));
    let _ = fs::write(format!("{GROUP}/cgroup.subtree_control"), "+cpu");
    let lanes = (0..LANES).map(create_lane).collect::<io::Result<_>>().context(GROUP)?;
    Ok(Lanes { lanes, turn: AtomicUsize::new(0) })
}

/// From now on no user process runs any code of its own.
pub fn freeze() -> Result<()> {
    fs::write(format!("{GROUP}/cgroup.freeze"), "1").context("cannot hold the processes")
}

fn create_lane(index: usize) -> io::Result<Lane> {
    let lane = format!("{GROUP}/{index}");
    fs::create_dir(&lane)?;
    let procs = File::options().write(true).open(format!("{lane}/cgroup.procs"))?;
    Ok(Lane { procs, events: File::open(format!("{lane}/cgroup.events"))? })
}

fn limit(name: &str, value: Option<u64>) {
    if value.is_none_or(|value| fs::write(format!("{GROUP}/{name}"), value.to_string()).is_err()) {
        eprintln!("forkling-agent warns: user processes run without {name}");
    }
}

fn number(path: &str, label: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.split_once(label)?.1.split_whitespace().next()?.parse().ok()
}
