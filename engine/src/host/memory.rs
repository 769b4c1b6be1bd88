//! How much memory the host has.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// This process's control group and its ancestors, those that limit memory.
static LIMITED: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let listed = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = listed.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or("");
    let own = Path::new("/sys/fs/cgroup").join(own);
    own.ancestors().filter(|group| limit(group).is_some()).map(Path::to_owned).collect()
});

fn number(path: &Path, label: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

fn limit(group: &Path) -> Option<u64> {
    number(&group.join("memory.max"), "")
}

pub(crate) fn available() -> u64 {
    let in_group = |group: &PathBuf| {
        let cache = ["active_file ", "inactive_file "]
            .map(|label| number(&group.join("memory.stat"), label).unwrap_or(0));
        let used = number(&group.join("memory.current"), "")?.saturating_sub(cache.iter().sum());
        Some(limit(group)?.saturating_sub(used))
    };
    let on_host = number(Path::new("/proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    LIMITED.iter().filter_map(in_group).chain(on_host).min().unwrap_or(u64::MAX)
}

/// The host's memory, or less if this process's control group has a limit.
pub(crate) fn total() -> u64 {
    let info = rustix::system::sysinfo();
    let limits = LIMITED.iter().filter_map(|group| limit(group));
    limits.fold(info.totalram * u64::from(info.mem_unit), u64::min)
}
