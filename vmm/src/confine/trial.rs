//! A confined worker's harmless attempts at what it must not be able to do, for `forkling doctor`.
#![allow(unsafe_code)] // Raw system calls, as code that had broken out would make them.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use rustix::net::{AddressFamily, SocketType, socket};
use serde::{Deserialize, Serialize};

/// What holds a worker in, as found by one that tried to get out. Seccomp and the loss of all privileges
/// are not listed, since no worker starts without them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Confinement {
    /// The user that workers run as.
    pub uid: u32,
    /// Whether the kernel enforces Landlock.
    pub landlock: bool,
    /// Whether each worker has a control group with limits.
    pub cgroup: bool,
    /// What the worker tried and could not do.
    pub refused: Vec<String>,
    /// What it tried and could do. Anything here is a defect.
    pub escapes: Vec<String>,
}

/// `layer` is a layer's memfd, and `others` are the daemon and another worker.
pub(crate) fn probe_confinement(layer: &OwnedFd, others: [i32; 2], found: &mut Confinement) {
    let call = |number, [a, b, c]: [i32; 3]| {
        // SAFETY: every call made here takes only numbers and null pointers, and changes no memory.
        unsafe { libc::syscall(number, i64::from(a), i64::from(b), i64::from(c), 0_i64, 0_i64, 0_i64) >= 0 }
    };
    let writable = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks addresses that nothing else uses, and they are never touched.
    let (shares_writes, makes_code) = unsafe {
        (
            mmap(ptr::null_mut(), 4096, writable, MapFlags::SHARED, layer, 0).is_ok(),
            mmap_anonymous(ptr::null_mut(), 4096, ProtFlags::EXEC, MapFlags::PRIVATE).is_ok(),
        )
    };
    let opens_socket = |family| socket(family, SocketType::STREAM, None).is_ok();
    let truncates = || call(libc::SYS_ftruncate, [layer.as_raw_fd(), 0, 0]);
    let signals = |pid| {
        call(libc::SYS_kill, [pid, 0, 0])
            || call(libc::SYS_tgkill, [pid, pid, 0])
            || call(libc::SYS_pidfd_open, [pid, 0, 0])
    };
    let traces = |pid| {
        call(libc::SYS_ptrace, [libc::PTRACE_SEIZE.cast_signed(), pid, 0])
            || call(libc::SYS_process_vm_readv, [pid, 0, 0])
    };
    let attempts = [
        ("open a file", File::open("/").is_ok() || File::open("/dev/null").is_ok()),
        ("open a socket", opens_socket(AddressFamily::UNIX) || opens_socket(AddressFamily::INET)),
        ("write a shared layer", shares_writes || rustix::io::write(layer, &[1]).is_ok() || truncates()),
        ("map new code", makes_code),
        ("signal another process", others.into_iter().any(signals)),
        ("trace another process", others.into_iter().any(traces)),
    ];
    for (attempt, succeeded) in attempts {
        let list = if succeeded { &mut found.escapes } else { &mut found.refused };
        list.push(attempt.to_owned());
    }
}
