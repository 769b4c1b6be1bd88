//! The emulated host's first process: mounts the shares, runs the job, and turns the machine off.

use std::ffi::CStr;
use std::path::Path;
use std::process::Command;
use std::time::{Instant, SystemTime};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, utimensat};
use rustix::mount::{MountFlags, mount};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::system::{RebootCommand, reboot};
use rustix::time::{ClockId, clock_settime};

use crate::job::{ADDRESS, Access, EXIT_MARKER, GATEWAY, INIT_ARGUMENT, JOB, Job, PROGRAM};

fn share_options(access: Access) -> &'static CStr {
    match access {
        Access::Read => c"trans=virtio,version=9p2000.L,msize=512000,cache=readahead",
        Access::Frozen => c"trans=virtio,version=9p2000.L,msize=512000,cache=loose",
        Access::WriteThrough => c"trans=virtio,version=9p2000.L,msize=512000,cache=none",
        Access::WriteBack => c"trans=virtio,version=9p2000.L,msize=512000,cache=mmap",
    }
}

/// If this process was started as the emulated host's first, does that job and never returns.
pub fn run_init_if_asked() {
    // The kernel puts the options that it does not know first.
    let is_asked = std::env::args_os().next_back().is_some_and(|argument| argument == INIT_ARGUMENT);
    if !is_asked || std::process::id() != 1 {
        return;
    }
    let code = run().unwrap_or_else(|error| {
        println!("forkling: the emulated host failed: {error}");
        125
    });
    println!("{EXIT_MARKER}{code}");
    // The line must leave the serial port first. QEMU exits instead of rebooting.
    let _ = rustix::termios::tcdrain(io::stdout());
    let _ = reboot(RebootCommand::Restart);
    std::process::exit(code);
}

fn mount_at(source: &str, target: &Path, kind: &str, options: Option<&CStr>) -> io::Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| Ok(mount(source, target, kind, MountFlags::empty(), options)?))
        .map_err(|error| io::Error::other(format!("cannot mount {}: {error}", target.display())))
}

/// The kernel's own time comes from an RTC that counts whole seconds, and it loses more while it boots on a busy
/// machine. QEMU stamps a file that is touched through a share with the real machine's time.
fn set_clock_through(share: &Path) -> io::Result<()> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    utimensat(CWD, share, &Timestamps { last_access: now, last_modification: now }, AtFlags::empty())?;
    let touched_at = Instant::now();
    let stamp =
        fs::metadata(share)?.modified()?.duration_since(SystemTime::UNIX_EPOCH).map_err(io::Error::other)?;
    let time = Timespec::try_from(stamp + touched_at.elapsed()).map_err(io::Error::other)?;
    Ok(clock_settime(ClockId::Realtime, time)?)
}

fn run() -> io::Result<i32> {
    let mount_own = |kind, target| mount_at(kind, Path::new(target), kind, None);
    mount_own("devtmpfs", "/dev")?;
    mount_own("proc", "/proc")?;
    mount_own("sysfs", "/sys")?;
    mount_own("tmpfs", "/tmp")?;
    mount_own("cgroup2", "/sys/fs/cgroup")?;
    forkling_init::load_modules()?;
    forkling_init::bring_up_network(ADDRESS, 24, GATEWAY)?;
    let Job { debugfs, program, arguments, environment, shares, .. } =
        serde_json::from_slice(&fs::read(JOB)?)?;
    if debugfs {
        mount_own("debugfs", "/sys/kernel/debug")?;
    }
    // A share inside another goes on top of it.
    let mut shares: Vec<_> = shares.iter().enumerate().collect();
    shares.sort_by_key(|(_, share)| &share.path);
    for (number, share) in shares {
        mount_at(&format!("share{number}"), &share.path, "9p", Some(share_options(share.access)))?;
        if share.access == Access::WriteThrough
            && let Err(error) = set_clock_through(&share.path)
        {
            println!("forkling: the emulated host's clock may be a second off: {error}");
        }
    }
    let files = Some(1 << 19);
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
    let status =
        Command::new(program.unwrap_or_else(|| PROGRAM.into())).args(arguments).envs(environment).status()?;
    status.code().ok_or_else(|| io::Error::other(format!("its program ended with {status}")))
}
