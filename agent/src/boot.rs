//! From a bare initramfs to a usable system on the guest's disk.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{PermissionsExt, chroot, symlink};

use forkling_protocol::network::{GATEWAY, GUEST, PREFIX_LEN};
use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount_move};
use rustix::process::{Resource, Rlimit, setrlimit, umask};

use crate::answer::{Context, Result};
use crate::sys;

pub const DISK: &str = "/dev/vda";

/// The agent's own files, in memory.
pub const RUN: &str = "/run/forkling";

pub fn set_up() -> Result<()> {
    umask(Mode::from_raw_mode(0o022));
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    forkling_init::load_modules().context("cannot load the kernel's drivers")?;
    // Zeroing inode tables in the background would dirty the disk of every fork.
    mount(DISK, "/disk", "ext4", MountFlags::NOATIME, c"noinit_itable,discard")?;
    switch_root().context("cannot make the disk the root")?;
    grow_root().context("cannot grow the file system to the size of the disk")?;

    let plain = MountFlags::NOSUID | MountFlags::NODEV;
    let kernel = plain | MountFlags::NOEXEC;
    mount("proc", "/proc", "proc", kernel, c"")?;
    mount("sysfs", "/sys", "sysfs", kernel, c"")?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", plain, c"mode=1777")?;
    mount("tmpfs", "/run", "tmpfs", plain, c"mode=755,size=20%")?;
    mount("tmpfs", "/run/lock", "tmpfs", kernel, c"mode=1777,size=5m")?;
    // Without the option, which came in Linux 6.0, each new command waits out an RCU grace period.
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", kernel, c"favordynmods")
        .or_else(|_| mount("cgroup2", "/sys/fs/cgroup", "cgroup2", kernel, c""))?;
    fs::create_dir(RUN).context(RUN)?;

    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).context("cannot link in /dev")?;
    }
    for device in ["/dev/fuse", "/dev/net/tun"] {
        // As udev has them. A user's kernel may lack either.
        let _ = fs::set_permissions(device, fs::Permissions::from_mode(0o666));
    }
    let files = Rlimit { current: Some(65_536), maximum: Some(1 << 20) };
    setrlimit(Resource::Nofile, files).context("cannot raise the limit on open files")?;
    forkling_init::bring_up_network(GUEST, PREFIX_LEN, GATEWAY).context("cannot bring the network up")
}

fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target).context(format_args!("cannot create {target}"))?;
    rustix::mount::mount(source, target, kind, flags, options)
        .context(format_args!("cannot mount {source} ({kind}) on {target}"))
}

fn switch_root() -> std::io::Result<()> {
    fs::create_dir_all("/disk/dev")?;
    mount_move("/dev", "/disk/dev")?;
    std::env::set_current_dir("/disk")?;
    mount_move(".", "/")?;
    chroot(".")?;
    std::env::set_current_dir("/")
}

pub fn grow_root() -> std::io::Result<()> {
    let root = File::open("/")?;
    let bytes = File::open(DISK)?.seek(SeekFrom::End(0))?;
    sys::grow_ext4(&root, bytes / rustix::fs::fstatvfs(&root)?.f_bsize)
}
