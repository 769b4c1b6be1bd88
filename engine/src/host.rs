//! What this machine can do, found by trying, and the way into a worker process.

use std::fs::{self, File};
use std::path::Path;

use forkling_snapshot::UserfaultfdSource;
pub use forkling_vmm::{Baseline, Confinement, KvmAbility, try_kvm};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Error, Result};

pub(crate) const WORKER_ARGUMENT: &str = "__forkling-worker";

/// If this process was started as a sandbox's worker, runs the worker and never returns.
pub fn run_worker_if_asked() {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == WORKER_ARGUMENT) {
        forkling_vmm::worker_main();
    }
}

/// Succeeds if this user may page guests in lazily. If not, memory is loaded before a guest starts.
pub fn check_lazy_paging() -> Result<()> {
    Ok(UserfaultfdSource::find().map(drop)?)
}

/// Succeeds if the file has the header of an x86-64 kernel.
pub fn check_kernel(path: &Path) -> Result<()> {
    let refuse =
        |cause: &dyn std::fmt::Display| Error::invalid(format!("cannot boot {}: {cause}", path.display()));
    // Opening a pipe would wait for its writer.
    if !fs::metadata(path).map_err(|error| refuse(&error))?.is_file() {
        return Err(refuse(&"it is not a file"));
    }
    forkling_vmm::check_kernel(&File::open(path).map_err(|error| refuse(&error))?)
        .map_err(|error| refuse(&error))
}

/// Each sandbox and layer holds descriptors. Growing the table of a process with threads waits out a
/// grace period in the kernel, tens of milliseconds, so it is grown once, now.
pub(crate) fn make_room_for_descriptors() {
    let limit = getrlimit(Resource::Nofile).maximum;
    // If either fails, the engine works until it runs out, and then says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    let highest = limit.and_then(|limit| i32::try_from(limit).ok()).unwrap_or(i32::MAX).min(1 << 14) - 1;
    let _ = File::open("/").map(|any| rustix::io::fcntl_dupfd_cloexec(any, highest));
}
