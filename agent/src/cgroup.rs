//! The control group of all user processes, which leaves the agent room to answer.
//!
//! The agent needs no `oom_score_adj`, since the kernel never picks PID 1. So there is none for
//! commands to inherit, and they all start at 0.

use std::fs::{self, File};

use crate::failure::{Context, Result};

const GROUP: &str = "/sys/fs/cgroup/user";

/// Memory kept back for the agent's buffers and the kernel's.
const RESERVE: u64 = 16 << 20;

/// Returns the file to which a process writes `0` to join the group.
pub fn create() -> Result<File> {
    fs::create_dir(GROUP).context(GROUP)?;
    // With `cpu`, any number of busy processes weigh as much as one thread of the agent.
    for controller in ["+cpu", "+memory", "+pids"] {
        // A kernel of the user's own may lack one, and is usable all the same.
        if let Err(error) = fs::write("/sys/fs/cgroup/cgroup.subtree_control", controller) {
            eprintln!("forkling-agent: cannot enable the cgroup controller {controller}: {error}");
        }
    }
    let tasks = number("/proc/sys/kernel/threads-max", "").min(number("/proc/sys/kernel/pid_max", ""));
    limit("pids.max", tasks.map(|tasks| tasks / 4 * 3));
    limit(
        "memory.max",
        number("/proc/meminfo", "MemAvailable:").and_then(|kib| (kib << 10).checked_sub(RESERVE)),
    );
    File::options().write(true).open(format!("{GROUP}/cgroup.procs")).context(GROUP)
}

fn limit(name: &str, value: Option<u64>) {
    if value.is_none_or(|value| fs::write(format!("{GROUP}/{name}"), value.to_string()).is_err()) {
        eprintln!("forkling-agent: user processes run without {name}");
    }
}

fn number(path: &str, label: &str) -> Option<u64> {
    fs::read_to_string(path).ok()?.split_once(label)?.1.split_whitespace().next()?.parse().ok()
}
