//! The few system calls that have no safe wrapper.
#![allow(unsafe_code, reason = "raw ioctls, vsock addresses and code that runs between fork and exec")]

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::users::User;

const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;
const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

pub fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Returns a vsock listener that does not block.
pub fn listen(port: u32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, flags, None)?;
    let address = libc::sockaddr_vm {
        svm_family: AddressFamily::VSOCK.as_raw(),
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: libc::VMADDR_CID_ANY,
        svm_zero: [0; 4],
    };
    let length = size_of_val(&address).try_into().map_err(io::Error::other)?;
    // SAFETY: the pointer and the length describe `address`, which outlives the call.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
    rustix::net::listen(&socket, 4096)?;
    Ok(socket)
}

/// Whether the other end of a vsock connection is the host.
pub fn is_from_host(connection: &OwnedFd) -> bool {
    // SAFETY: all zeros is a valid `sockaddr_vm`.
    let mut address: libc::sockaddr_vm = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&address).try_into().unwrap_or(0);
    // SAFETY: the kernel writes at most `length` bytes to `address`.
    let result =
        unsafe { libc::getpeername(connection.as_raw_fd(), (&raw mut address).cast(), &raw mut length) };
    result == 0 && address.svm_cid == libc::VMADDR_CID_HOST
}

pub fn grow_ext4(root: &File, blocks: u64) -> io::Result<()> {
    // SAFETY: the request reads one u64.
    check(unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &raw const blocks) })
}

/// Does nothing if the root file system is in that state already.
pub fn freeze_root(frozen: bool) -> io::Result<()> {
    let root = File::open("/")?;
    let (request, already) = if frozen { (FIFREEZE, libc::EBUSY) } else { (FITHAW, libc::EINVAL) };
    // SAFETY: neither request uses its argument.
    check(unsafe { libc::ioctl(root.as_raw_fd(), request, 0) })
        .or_else(|error| if error.raw_os_error() == Some(already) { Ok(()) } else { Err(error) })
}

/// Credits `seed` to the kernel's pool and makes every generator start afresh from it.
pub fn reseed(random: &File, seed: [u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: libc::c_int,
        length: libc::c_int,
        seed: [u8; 32],
    }
    let info = PoolInfo { bits: 256, length: 32, seed };
    // SAFETY: the request reads two ints and then `length` bytes, all inside `info`.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &raw const info) })?;
    // SAFETY: the request takes no argument.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG, 0) })
}

/// From the kernel, whose generator differs between forks.
pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::INSECURE)?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Sends any signal, real-time ones included. A negative `pid` names a process group.
pub fn kill(pid: i32, signal: i32) -> io::Result<()> {
    // SAFETY: no memory is passed.
    check(unsafe { libc::kill(pid, signal) })
}

type CgroupFile = Arc<dyn AsFd + Send + Sync>;

/// Reported by a process that cannot enter its folder. No exec fails with it.
pub const BAD_CWD: i32 = libc::ECHRNG;

/// Has a new process join the group whose `cgroup.procs` is given, become `user` and enter `cwd`. With `terminal`,
/// its standard input becomes its controlling terminal.
pub fn prepare(command: &mut Command, cgroup: CgroupFile, user: &User, cwd: CString, terminal: bool) {
    let credentials = user.credentials.clone();
    let run = move || {
        rustix::io::write(&*cgroup, b"0")?;
        rustix::process::setsid()?;
        if terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        credentials.assume()?;
        rustix::process::chdir(cwd.as_c_str()).map_err(|_| io::Error::from_raw_os_error(BAD_CWD))
    };
    // SAFETY: `run` makes plain system calls only. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(run) };
}
