//! Runs a test inside the emulated host, where it is root and has a kernel of its own to change.
#![allow(unsafe_code)] // Loop devices, swap and paging out have no safe wrappers.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use forkling_emulator::{Access, EmulatedHost, Job, Share};
use forkling_engine::{Cache, KvmAbility, try_kvm};
use rustix::mount::MountFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::common::size::{INSIDE, SIZE, sized};
use crate::common::{Outcome, PROGRAM};

/// `prepare` runs out here, and `test` inside. Both get the same folder.
pub fn in_emulated_host(prepare: impl FnOnce(&Path), test: impl FnOnce(&Path)) {
    run(false, 2 << 30, prepare, test, |_| ());
}

/// The same on a host with 464 MiB of memory besides the program, which its root holds. The folder takes none of it.
pub fn in_small_host(test: impl FnOnce(&Path)) {
    run(false, (464 << 20) + fs::metadata(PROGRAM).unwrap().len(), |_| (), test, |_| ());
}

/// `first` runs on an emulated processor that also has XSAVE and AVX, and `then` out here with the files that it wrote.
pub fn on_a_richer_processor(first: impl FnOnce(&Path), then: impl FnOnce(&Path)) {
    run(true, 2 << 30, |_| (), first, then);
}

fn run(
    xsave: bool,
    memory: u64,
    before: impl FnOnce(&Path),
    test: impl FnOnce(&Path),
    after: impl FnOnce(&Path),
) {
    if let Some(files) = std::env::var_os(INSIDE) {
        std::thread::spawn(end_a_hang);
        return test(files.as_ref());
    }
    load_libraries_of_forkling();
    let files = tempfile::tempdir().unwrap();
    before(files.path());
    let (this, name) = (std::env::current_exe().unwrap(), std::thread::current().name().unwrap().to_owned());
    let folder_of = |program: &Path| (program.parent().unwrap().to_owned(), Access::Read);
    let shared = [folder_of(PROGRAM.as_ref()), folder_of(&this), (files.path().into(), Access::WriteThrough)];
    let job = Job {
        init: Some(PROGRAM.into()),
        program: Some(this),
        arguments: ["--exact", &name, "--include-ignored", "--color=never", "--nocapture"]
            .map(str::to_owned)
            .to_vec(),
        environment: vec![
            (INSIDE.into(), files.path().display().to_string()),
            (SIZE.into(), sized("long", "short").into()),
            ("HOME".into(), "/".into()),
        ],
        shares: shared.map(|(path, access)| Share { path, access }).to_vec(),
        xsave,
        ..Job::default()
    };
    let kernel = Cache::from_env().unwrap().kernel().expect("`forkling setup` has built the kernel");
    let mut host = EmulatedHost::start(&kernel, memory, &job, None).unwrap();
    let output = Vec::from_iter(std::iter::from_fn(|| host.next_line())).join("\n");
    assert!(host.wait().is_ok_and(|code| code == 0) && output.contains(" 1 passed"), "{output}");
    after(files.path());
}

/// The emulated host gets the libraries that this process has loaded, and `forkling` needs one more.
pub fn load_libraries_of_forkling() {
    // SAFETY: the name is a terminated string, and the library is the system's own.
    assert!(!unsafe { libc::dlopen(c"libm.so.6".as_ptr(), libc::RTLD_NOW) }.is_null());
}

/// Nobody can look into the emulated host from outside, so this says where every thread waits.
fn end_a_hang() {
    std::thread::sleep(std::time::Duration::from_secs(sized(3600, 900)));
    let processes = fs::read_dir("/proc").unwrap().flatten();
    for thread in processes.flat_map(|process| fs::read_dir(process.path().join("task"))).flatten().flatten()
    {
        let [name, place] =
            ["comm", "wchan"].map(|file| fs::read_to_string(thread.path().join(file)).unwrap_or_default());
        let _ = writeln!(std::io::stdout(), "{} {} {place}", thread.path().display(), name.trim());
    }
    std::process::exit(1);
}

/// For a test that looks at the daemon's processes, and so must be on the same host as they are.
pub fn beside_the_workers(test: impl FnOnce()) {
    if matches!(try_kvm(), KvmAbility::Unusable(_)) { in_emulated_host(|_| (), |_| test()) } else { test() }
}

pub fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &str) {
    fs::create_dir_all(target).unwrap();
    rustix::mount::mount(source, target, kind, flags, CString::new(options).unwrap().as_c_str()).unwrap();
}

/// Makes `file` an empty file system. It runs outside, where the tools are.
pub fn make_ext4(file: &Path, size: &str, features: &str) {
    let mut mke2fs = Command::new("/sbin/mke2fs");
    mke2fs.args(["-q", "-t", "ext4", "-b", "4096", "-m", "0", "-E", "lazy_itable_init=0", "-O", features]);
    Outcome::of(mke2fs.arg(file).arg(size), &[]).ok();
}

/// Writes a file until its file system is full.
pub fn fill_up(path: &str) {
    let Ok(mut file) = File::create(path) else { return };
    for len in [1 << 20, 4096] {
        let chunk = vec![1; len];
        while file.write_all(&chunk).is_ok() {}
    }
}

/// Makes `file` a block device, and returns the device's path.
pub fn loop_device(file: &str) -> String {
    const LOOP_SET_FD: libc::c_ulong = 0x4c00;
    const LOOP_CTL_GET_FREE: libc::c_ulong = 0x4c82;
    let open = |path: &str| File::options().read(true).write(true).open(path).unwrap();
    let (control, backing) = (open("/dev/loop-control"), open(file));
    // SAFETY: the request takes no argument.
    let path = format!("/dev/loop{}", unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) });
    let device = open(&path);
    // SAFETY: the request takes a descriptor.
    assert_eq!(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_SET_FD, backing.as_raw_fd()) }, 0);
    path
}

pub fn turn_swap_on(pages: u32) {
    mount("ramfs", "/swap", "ramfs", MountFlags::empty(), "");
    let file = File::create("/swap/file").unwrap();
    file.set_len(u64::from(pages) * 4096).unwrap();
    // What `mkswap` writes: the version, the last page and the signature.
    file.write_all_at(&[1, pages - 1].map(u32::to_le_bytes).concat(), 1024).unwrap();
    file.write_all_at(b"SWAPSPACE2", 4086).unwrap();
    let device = CString::new(loop_device("/swap/file")).unwrap();
    // SAFETY: the path is a terminated string.
    assert_eq!(unsafe { libc::swapon(device.as_ptr(), 0) }, 0);
}

pub fn swap_out(pid: i32) {
    let process = pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).unwrap();
    for line in fs::read_to_string(format!("/proc/{pid}/maps"))
        .unwrap()
        .lines()
        .filter(|line| line.contains(" rw-p "))
    {
        let bound = |place| usize::from_str_radix(line.split(['-', ' ']).nth(place).unwrap(), 16).unwrap();
        let range = libc::iovec { iov_base: bound(0) as _, iov_len: bound(1) - bound(0) };
        // SAFETY: the kernel only reads `range`, and the advice changes no contents.
        unsafe {
            libc::syscall(
                libc::SYS_process_madvise,
                process.as_raw_fd(),
                &raw const range,
                1,
                libc::MADV_PAGEOUT,
                0,
            )
        };
    }
}
