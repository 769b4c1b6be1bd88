//! This process: its rights, its limits, and its other role as a worker.

use std::fs::File;

use forkling_snapshot::UserfaultfdSource;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Result;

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

/// Each sandbox and layer holds descriptors. Growing the table of a process with threads waits out a
/// grace period in the kernel, tens of milliseconds, so it is grown once, now.
pub(crate) fn make_room_for_descriptors() {
    let limit = getrlimit(Resource::Nofile).maximum;
    // If either fails, the engine works until it runs out, and then says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    let highest = limit.and_then(|limit| i32::try_from(limit).ok()).unwrap_or(i32::MAX).min(1 << 14) - 1;
    let _ = File::open("/").map(|any| rustix::io::fcntl_dupfd_cloexec(any, highest));
}
