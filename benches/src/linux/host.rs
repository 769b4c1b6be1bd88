//! Watches the whole host: how long its processors are busy, when it is quiet, and how much memory it has left.

use std::fmt::Display;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

/// How often a wait looks at the host.
const SLICE: Duration = Duration::from_millis(50);
/// The busy time in a slice that still counts as quiet. Idle guests have timers.
const QUIET: Duration = Duration::from_millis(2);
/// The unit of `/proc/stat`.
const TICK: Duration = Duration::from_millis(10);
/// A host that is busy for this long is busy with something else.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Counts the host's busy time, less what the counting itself takes.
pub struct HostWatch {
    /// Whether `/proc/timer_list` gives the idle time, to the nanosecond.
    is_precise: bool,
    started: Instant,
    overhead: Duration,
    /// The busy time in a slice up to which the host is quiet.
    threshold: Duration,
    /// Whether a wait ended without the host being quiet.
    pub gave_up: bool,
}

impl HostWatch {
    /// Must be called while neither side runs, to learn what the host does by itself.
    pub fn new() -> Result<Self> {
        let timers = fs::read_to_string("/proc/timer_list").unwrap_or_default();
        let is_precise = idle_in_timer_list(&timers).is_some();
        let threshold = if is_precise { QUIET } else { QUIET + TICK };
        let started = Instant::now();
        let mut watch = Self { is_precise, started, overhead: Duration::ZERO, threshold, gave_up: false };
        let mut least = f64::MAX;
        for _ in 0..4 {
            least = least.min(watch.busy_in_slice()?);
        }
        watch.threshold += Duration::from_secs_f64(2.0 * least.max(0.0) / 1000.0);
        Ok(watch)
    }

    /// The milliseconds for which processors have been busy. Only differences mean anything.
    pub fn busy(&mut self) -> Result<f64> {
        let Self { is_precise, started, .. } = *self;
        let busy = self.unobserved(|| -> Result<f64> {
            let (processors, idle) = if is_precise {
                let idle = idle_in_timer_list(&fs::read_to_string("/proc/timer_list")?);
                (1, idle.context("/proc/timer_list has no idle time")?)
            } else {
                idle_in_stat(&fs::read_to_string("/proc/stat")?).context("/proc/stat has no idle time")?
            };
            Ok((started.elapsed() * processors).as_secs_f64() - idle.as_secs_f64())
        })?;
        Ok((busy - self.overhead.as_secs_f64()) * 1000.0)
    }

    /// Runs the benchmark's own `bookkeeping`, and leaves this thread's time in it out of the busy time.
    pub fn unobserved<T>(&mut self, bookkeeping: impl FnOnce() -> T) -> T {
        let thread_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let before = thread_time();
        let result = bookkeeping();
        self.overhead += thread_time() - before;
        result
    }

    fn busy_in_slice(&mut self) -> Result<f64> {
        let before = self.busy()?;
        self.unobserved(|| sleep(SLICE));
        Ok(self.busy()? - before)
    }

    /// Returns once the host has been quiet for all of `span`.
    pub fn wait_until_quiet(&mut self, span: Duration) -> Result<()> {
        let start = Instant::now();
        let mut quiet_since = start;
        while quiet_since.elapsed() < span {
            let is_busy = self.busy_in_slice()? > self.threshold.as_secs_f64() * 1000.0;
            if is_busy && !self.gave_up {
                quiet_since = Instant::now();
                self.gave_up = start.elapsed() > LONGEST_WAIT;
            }
        }
        Ok(())
    }
}

/// The idle time of a host with one processor. A processor's figure lags for as long as it sleeps, so only that
/// of the one that reads the file is exact.
fn idle_in_timer_list(text: &str) -> Option<Duration> {
    let nanoseconds = |field: &str| -> Option<u64> {
        let mut values = text.lines().filter_map(|line| line.trim_start().strip_prefix(field));
        let first = values.next()?;
        let second = values.next();
        let value = first.trim_start_matches([' ', ':']).strip_suffix(" nsecs")?.parse().ok();
        value.filter(|_| second.is_none())
    };
    let idle = nanoseconds(".idle_sleeptime")? + nanoseconds(".iowait_sleeptime")?;
    // A kernel whose tick never stops leaves both at zero.
    (idle > 0).then(|| Duration::from_nanos(idle))
}

/// The number of processors, and the time that they were idle, waiting for I/O, or taken away by a hypervisor.
fn idle_in_stat(text: &str) -> Option<(u32, Duration)> {
    let mut lines = text.lines().filter(|line| line.starts_with("cpu"));
    let ticks: Vec<u64> = lines.next()?.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let idle = ticks.get(3)? + ticks.get(4)? + ticks.get(7)?;
    Some((lines.count().try_into().ok()?, Duration::from_millis(idle * 10)))
}

/// A number from a process's `stat` file, counted as in proc_pid_stat(5).
pub fn stat_field(process: impl Display, number: usize) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    stat.rsplit(')').next()?.split_whitespace().nth(number - 3)?.parse().ok()
}

/// A process's time in user mode and in the kernel.
pub fn processor_time(process: impl Display) -> Option<Duration> {
    let ticks = stat_field(&process, 14)? + stat_field(&process, 15)?;
    Some(TICK * u32::try_from(ticks).ok()?)
}

/// The host's available memory in MiB.
pub fn available_mib() -> Result<f64> {
    let available = mib_in("/proc/meminfo", "MemAvailable")?;
    let listed = pages_in_processor_lists(&fs::read_to_string("/proc/zoneinfo")?);
    Ok(available + listed as f64 * 4.0 / 1024.0)
}

/// A size from a file whose lines are `NAME: NUMBER kB`.
pub fn mib_in(file: &str, name: &str) -> Result<f64> {
    let info = fs::read_to_string(file)?;
    let line = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let kib = line.with_context(|| format!("{file} has no {name}"))?.trim_end_matches("kB").trim();
    Ok(kib.parse::<f64>()? / 1024.0)
}

/// Free pages that `MemAvailable` leaves out. From Linux 6.7 they can be hundreds of MiB.
fn pages_in_processor_lists(zones: &str) -> u64 {
    let counts = zones.lines().filter_map(|line| line.trim_start().strip_prefix("count:"));
    counts.filter_map(|count| count.trim().parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_free_pages_of_every_processor_and_zone_are_added_up() {
        let zone = "Node 0, zone Normal\n  pages free 9\n    cpu: 0\n      count: 30\n      high: 99\n";
        assert_eq!(pages_in_processor_lists(&zone.repeat(2)), 60);
    }

    #[test]
    fn the_timer_list_counts_only_with_one_processor() {
        let processor =
            "  .idle_sleeps    : 9\n  .idle_sleeptime : 1500 nsecs\n  .iowait_sleeptime: 20 nsecs\n";
        assert_eq!(idle_in_timer_list(processor), Some(Duration::from_nanos(1520)));
        assert_eq!(idle_in_timer_list(&processor.repeat(2)), None);
        assert_eq!(idle_in_timer_list(""), None);
    }

    #[test]
    fn waiting_and_stolen_time_are_not_busy() {
        let stat = "cpu  10 0 5 700 20 0 1 3 0 0\ncpu0 5 0 2 350 10 0 1 1 0 0\ncpu1 5 0 3 350 10 0 0 2 0 0\nintr 7\n";
        assert_eq!(idle_in_stat(stat), Some((2, Duration::from_millis(7230))));
    }
}
