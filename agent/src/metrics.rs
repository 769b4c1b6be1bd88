//! How busy and how full the guest is, by its own kernel's account.

use std::fs;

use forkling_protocol::Metrics;

use crate::answer::{Context, Result};

pub fn measure() -> Result<Metrics> {
    let stat = fs::read_to_string("/proc/stat").context("/proc/stat")?;
    let memory = fs::read_to_string("/proc/meminfo").context("/proc/meminfo")?;
    let disk = rustix::fs::statvfs("/").context("cannot measure the disk")?;
    // User, nice, system, idle, waiting, interrupts, soft interrupts and stolen.
    let ticks: Vec<u64> =
        stat.split_whitespace().skip(1).take(8).filter_map(|count| count.parse().ok()).collect();
    let (all, idle): (u64, u64) = (ticks.iter().sum(), ticks.iter().skip(3).take(2).sum());
    let bytes = |label: &str| {
        let line = memory.lines().find_map(|line| line.strip_prefix(label));
        line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok()).unwrap_or(0) << 10
    };
    Ok(Metrics {
        cpu_ticks: all,
        cpu_busy_ticks: all - idle,
        memory_bytes: bytes("MemTotal:"),
        memory_used_bytes: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cache_bytes: bytes("Cached:"),
        disk_bytes: disk.f_blocks * disk.f_frsize,
        disk_used_bytes: (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
    })
}
