//! Starts QEMU and follows its console.
#![allow(unsafe_code)] // Runs code between fork and exec, and reads the time stamp counter.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::time::{ClockId, clock_gettime};

use crate::job::{ADDRESS, Access, EXIT_MARKER, INIT_ARGUMENT, Job, PROGRAM};
use crate::root;
use crate::version::{QEMU, processors};

/// A processor in software does not speculate, and is no security boundary, so its kernel does without defences.
const KERNEL_OPTIONS: &str =
    "console=ttyS0 quiet panic=-1 reboot=t tsc=reliable mitigations=off nokaslr init_on_alloc=0";

/// Real processors leave a guest that spins, so that KVM can run the vCPU that holds the lock. QEMU can too, but does
/// not say so unless forced. Without this, each such wait would last a whole time slice.
const CPU: &str = "max,la57=off,pause-filter=on,pfthreshold=on,x-force-features=on,check=off";

/// QEMU 7 does not let KVM see a guest's `xsetbv`, so with XSAVE on, guests find it broken and warn.
const NO_XSAVE: &str = ",xsave=off,avx=off,avx2=off,fma=off,f16c=off,vaes=off,mpx=off,pku=off";

/// With these features, copies use `rep movsb`, and the counted clock takes each byte for an instruction.
const NO_BYTE_COPIES: &str = ",erms=off,fsrm=off";

/// Under the counted clock, the time stamp counter ticks once for each instruction.
const COUNTED_KHZ: u128 = 1_000_000;

/// A running QEMU. It dies when this is dropped, and when the thread that started it ends.
pub struct EmulatedHost {
    qemu: Child,
    console: BufReader<ChildStdout>,
    exit_code: Option<u8>,
    /// QEMU opens it through this process's descriptor.
    _root: File,
}

impl EmulatedHost {
    /// Boots `kernel` with `memory` bytes to run `job`. With `forward`, that address of this machine
    /// leads to the same port inside. Unless the job says so, nothing inside can connect out.
    pub fn start(kernel: &Path, memory: u64, job: &Job, forward: Option<SocketAddr>) -> io::Result<Self> {
        let mut root = File::from(memfd_create("forkling-emulated-root", MemfdFlags::CLOEXEC)?);
        root.write_all(&root::build(kernel, job)?)?;

        // The counter inside is this machine's. Measured in there, its rate comes out differently at each
        // boot, and guests that were paused at another rate would be refused.
        let khz = if job.counted_clock { COUNTED_KHZ } else { tsc_khz() };
        let mut command_line = format!("{KERNEL_OPTIONS} tsc_early_khz={khz} rdinit={PROGRAM}");
        if job.counted_clock {
            // KVM would print a line, on the clock, whenever Firecracker restores a register that it ignores.
            command_line += " kvm.report_ignored_msrs=0";
        }
        if job.debugfs {
            command_line += " debugfs=on";
        }
        let mut cpu = format!("{CPU}{}", if job.xsave { "" } else { NO_XSAVE });
        let mut qemu = Command::new(QEMU);
        if job.counted_clock {
            cpu += NO_BYTE_COPIES;
            qemu.args(["-accel", "tcg,thread=single", "-icount", "shift=0,sleep=on"]);
        } else {
            qemu.args(["-accel", "tcg,thread=multi"]);
        }
        qemu.args(["-M", "q35,hpet=off", "-cpu", &cpu])
            .args(["-smp", &processors(job.counted_clock).to_string(), "-m", &format!("{}M", memory >> 20)])
            .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"])
            .args(["-device", "virtio-balloon-pci,free-page-reporting=on", "-kernel"])
            .arg(kernel)
            .args(["-initrd", &format!("/proc/{}/fd/{}", std::process::id(), root.as_raw_fd())]);
        for (number, share) in job.shares.iter().enumerate() {
            let access = if matches!(share.access, Access::Read | Access::Frozen) { "on" } else { "off" };
            let options =
                format!("mount_tag=share{number},security_model=none,multidevs=remap,readonly={access}");
            let path = share.path.to_string_lossy().replace(',', ",,");
            qemu.args(["-virtfs", &format!("local,{options},path={path}")]);
        }
        let mut network = format!("user,id=net,ipv6=off,restrict={}", if job.egress { "off" } else { "on" });
        if let Some(outside) = forward {
            if outside.is_ipv6() {
                return Err(io::Error::other("the emulated host can listen only on IPv4 addresses"));
            }
            network += &format!(",hostfwd=tcp:{outside}-{ADDRESS}:{}", outside.port());
        }
        qemu.args(["-netdev", &network, "-device", "virtio-net-pci,netdev=net,romfile="]);
        qemu.args(["-append", &format!("{command_line} -- {INIT_ARGUMENT}")]);
        // In its own group, QEMU does not get the Ctrl-C that asks for a clean stop.
        qemu.stdin(Stdio::null()).stdout(Stdio::piped()).process_group(0);
        // SAFETY: the closure makes only system calls and allocates nothing.
        unsafe {
            qemu.pre_exec(|| {
                block_stop_signals();
                Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
            })
        };

        let missing = format!("{QEMU} is missing; install it with `sudo apt-get install qemu-system-x86`");
        let mut qemu = qemu.spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::Error::other(missing),
            _ => io::Error::other(format!("cannot run {QEMU}: {error}")),
        })?;
        let console = BufReader::new(qemu.stdout.take().expect("it was piped"));
        Ok(Self { qemu, console, exit_code: None, _root: root })
    }

    /// The next line that the job or the kernel prints, or `None` once the machine is off.
    pub fn next_line(&mut self) -> Option<String> {
        loop {
            let mut line = Vec::new();
            self.console.read_until(b'\n', &mut line).ok().filter(|len| *len > 0)?;
            let line = String::from_utf8_lossy(&line).trim_end().to_owned();
            match line.strip_prefix(EXIT_MARKER) {
                Some(code) => self.exit_code = code.parse().ok(),
                // The kernel announces its own going down, which is no news.
                None if self.exit_code.is_none() => return Some(line),
                None => {}
            }
        }
    }

    /// Waits for the machine to go off, and returns the job's exit code.
    pub fn wait(mut self) -> io::Result<u8> {
        while self.next_line().is_some() {}
        let status = self.qemu.wait()?;
        self.exit_code
            .ok_or_else(|| io::Error::other(format!("the emulated host died ({QEMU} ended with {status})")))
    }
}

impl Drop for EmulatedHost {
    fn drop(&mut self) {
        let _ = self.qemu.kill().and_then(|()| self.qemu.wait());
    }
}

/// A logout sends these to the daemon and QEMU alike, and the daemon needs QEMU to pause its guests. Ignoring them
/// would not do, since QEMU installs handlers.
fn block_stop_signals() {
    let mut signals = std::mem::MaybeUninit::<libc::sigset_t>::uninit();
    // SAFETY: the first call initialises the set, and the others only use it.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
            libc::sigaddset(signals.as_mut_ptr(), signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
    }
}

/// The rate of this machine's time stamp counter, to within about ten parts in a million.
fn tsc_khz() -> u128 {
    // Of several readings, the one that nothing interrupted.
    let reading = || {
        let attempt = |_| {
            // SAFETY: every x86-64 processor has the instruction.
            let ticks = || u128::from(unsafe { std::arch::x86_64::_rdtsc() });
            let before = ticks();
            let time = clock_gettime(ClockId::MonotonicRaw);
            let after = ticks();
            (after.wrapping_sub(before), before, Duration::try_from(time).unwrap_or_default())
        };
        (0..16).map(attempt).min().expect("there were attempts")
    };
    let (_, first_ticks, first_time) = reading();
    sleep(Duration::from_millis(20));
    let (_, ticks, time) = reading();
    (ticks - first_ticks) * 1_000_000 / (time - first_time).as_nanos()
}
