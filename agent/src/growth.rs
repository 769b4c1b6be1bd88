//! Takes up the memory and the disk that the machine has gained since the guest last ran.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use forkling_protocol::Capacity;
use parking_lot::Mutex;
use rustix::mount::{MountFlags, mount_remount};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::answer::{Context, Result};
use crate::boot::{DISK, grow_root};
use crate::{cgroup, metrics};

const BLOCKS: &str = "/sys/devices/system/memory";
/// The disk's driver learns the new size from an interrupt, in a work queue.
const DRIVER_TIME: Duration = Duration::from_secs(30);
/// As the kernel reckons at its boot.
const MEMORY_PER_THREAD: u64 = 128 << 10;

/// What the host last said that the machine has.
#[derive(Default)]
pub struct Growth(Mutex<Option<Capacity>>);

impl Growth {
    /// A guest that cannot take it all up is still of use.
    pub fn note(&self, capacity: &Capacity) {
        let mut known = self.0.lock();
        if known.as_ref() != Some(capacity)
            && known.replace(capacity.clone()).is_some()
            && let Err(error) = take_up(capacity)
        {
            eprintln!("forkling-agent warns: {error}");
        }
    }

    /// Succeeds if the guest has all that it was given and, with `memory`, could take up more of that.
    pub fn check(&self, memory: bool) -> Result<()> {
        ensure!(!memory || can_add_memory(), Unsupported, "its kernel lacks CONFIG_ARCH_MEMORY_PROBE");
        self.0.lock().as_ref().map_or(Ok(()), take_up)
    }
}

fn can_add_memory() -> bool {
    Path::new(BLOCKS).join("probe").exists()
}

fn take_up(Capacity { memory, disk_bytes }: &Capacity) -> Result<()> {
    if can_add_memory() {
        let before = metrics::measure()?.memory_bytes;
        let added = memory.iter().try_for_each(add_memory).context("cannot add memory");
        let after = metrics::measure()?.memory_bytes;
        if after > before {
            raise_limits(after - before, after).context("cannot raise the limits that depend on memory")?;
        }
        added?;
    }
    grow_disk(*disk_bytes).context("cannot grow the file system")
}

/// Each block comes online before the next is added, so that it can hold that one's page structures.
fn add_memory(range: &Range<u64>) -> io::Result<()> {
    let size = fs::read_to_string(format!("{BLOCKS}/block_size_bytes"))?;
    let size = u64::from_str_radix(size.trim(), 16).map_err(io::Error::other)?;
    for block in range.start.div_ceil(size)..range.end / size {
        let state = format!("{BLOCKS}/memory{block}/state");
        if !fs::exists(&state)? {
            fs::write(format!("{BLOCKS}/probe"), (block * size).to_string())?;
        }
        if fs::read_to_string(&state)?.trim() == "offline" {
            fs::write(&state, "online_kernel")?;
        }
    }
    Ok(())
}

fn raise_limits(added: u64, total: u64) -> io::Result<()> {
    cgroup::allow_more(added);
    let threads = total / MEMORY_PER_THREAD;
    fs::write("/proc/sys/kernel/threads-max", threads.to_string())?;
    setrlimit(Resource::Nproc, Rlimit { current: Some(threads / 2), maximum: Some(threads / 2) })?;
    // A user may have unmounted it, or given it a size of their own.
    let is_usual = |found: rustix::fs::StatVfs| {
        (found.f_blocks * found.f_frsize).abs_diff((total - added) / 2) < 16 << 20
    };
    if rustix::fs::statvfs("/dev/shm").is_ok_and(is_usual) {
        mount_remount("/dev/shm", MountFlags::NOSUID | MountFlags::NODEV, "size=50%")?;
    }
    Ok(())
}

fn grow_disk(bytes: u64) -> io::Result<()> {
    let deadline = Instant::now() + DRIVER_TIME;
    while File::open(DISK)?.seek(SeekFrom::End(0))? < bytes {
        if Instant::now() > deadline {
            return Err(io::Error::other("the disk's driver has not noticed its new size"));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    grow_root()
}
