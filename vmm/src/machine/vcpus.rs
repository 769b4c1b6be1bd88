//! The threads that run vCPUs, and stopping them between two whole instructions.
#![allow(unsafe_code)] // Sets `immediate_exit` in a structure that another thread is using.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::thread::{self, JoinHandle};

use forkling_devices::{Devices, PortEffect};
use kvm_ioctls::{VcpuExit, VcpuFd};
use parking_lot::{Condvar, Mutex};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use crate::link::end;
use crate::{Doing, End, Result};

/// The threads only move bytes between KVM and the devices.
const STACK_SIZE: usize = 256 * 1024;

pub(super) struct Vcpus {
    gate: Arc<Gate>,
    vcpus: Vec<Vcpu>,
}

struct Vcpu {
    /// Its thread holds the lock while the gate is open.
    fd: &'static Mutex<VcpuFd>,
    immediate_exit: &'static AtomicU8,
    thread: JoinHandle<()>,
}

#[derive(Default)]
struct Gate {
    state: Mutex<GateState>,
    changed: Condvar,
}

#[derive(Default)]
struct GateState {
    open: bool,
    /// Threads that have passed the gate and not come back.
    out: usize,
}

/// The signal's only purpose is to make `KVM_RUN` return.
extern "C" fn on_kick(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {}

impl Vcpus {
    /// The vCPUs start out stopped, and last as long as the process. A thread whose guest ends calls `end`.
    pub fn spawn(fds: Vec<VcpuFd>, devices: &Arc<Devices>) -> Result<Self> {
        register_signal_handler(SIGRTMIN(), on_kick).doing("install the vCPU signal")?;
        let gate = Arc::new(Gate::default());
        let mut vcpus = Vec::new();
        for (id, mut fd) in fds.into_iter().enumerate() {
            // SAFETY: the byte is in the vCPU's shared mapping, which is never unmapped as the vCPU is
            // leaked below. Nothing in this process touches it except through this atomic.
            let immediate_exit = unsafe { AtomicU8::from_ptr(&raw mut fd.get_kvm_run().immediate_exit) };
            let fd: &Mutex<_> = Box::leak(Box::new(Mutex::new(fd)));
            let gate = gate.clone();
            let devices = devices.clone();
            let thread =
                thread::Builder::new().name(format!("vcpu{id}")).stack_size(STACK_SIZE).spawn(move || {
                    loop {
                        gate.pass();
                        if let Some(ending) = run(&mut fd.lock(), immediate_exit, &devices) {
                            end(ending);
                        }
                        gate.come_back();
                    }
                });
            vcpus.push(Vcpu { fd, immediate_exit, thread: thread.doing("start a vCPU thread")? });
        }
        Ok(Self { gate, vcpus })
    }

    pub fn start(&self) {
        // Without this a guest takes the time it stood still for a lock-up. The call fails, harmlessly,
        // for a guest that does not use kvmclock.
        self.while_stopped(|fds| fds.iter().for_each(|fd| _ = fd.kvmclock_ctrl()));
        self.vcpus.iter().for_each(|vcpu| vcpu.immediate_exit.store(0, Ordering::SeqCst));
        self.gate.state.lock().open = true;
        self.gate.changed.notify_all();
    }

    pub fn stop(&self) -> Result<()> {
        let mut state = self.gate.state.lock();
        state.open = false;
        for vcpu in &self.vcpus {
            // The flag catches a thread that is about to enter the guest, and the signal one that is in it.
            vcpu.immediate_exit.store(1, Ordering::SeqCst);
            vcpu.thread.kill(SIGRTMIN()).doing("interrupt a vCPU")?;
        }
        self.gate.changed.wait_while(&mut state, |state| state.out > 0);
        Ok(())
    }

    pub fn while_stopped<R>(&self, work: impl FnOnce(&[&VcpuFd]) -> R) -> R {
        let guards: Vec<_> = self.vcpus.iter().map(|vcpu| vcpu.fd.lock()).collect();
        work(&guards.iter().map(|guard| &**guard).collect::<Vec<_>>())
    }
}

impl Gate {
    fn pass(&self) {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| !state.open);
        state.out += 1;
    }

    fn come_back(&self) {
        self.state.lock().out -= 1;
        self.changed.notify_all();
    }
}

/// Runs until asked to stop, or until the guest ends.
///
/// A port or MMIO access is finished only inside the next `KVM_RUN`. The one way out of this loop for a
/// stop is that call returning `EINTR`, so no instruction is ever saved half done.
fn run(fd: &mut VcpuFd, immediate_exit: &AtomicU8, devices: &Devices) -> Option<End> {
    loop {
        match fd.run() {
            Ok(VcpuExit::IoIn(port, data)) => devices.port_read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => match devices.port_write(port, data) {
                PortEffect::None => {}
                PortEffect::Reset => return Some(End::Reset),
                PortEffect::PowerOff => return Some(End::PowerOff),
            },
            Ok(VcpuExit::MmioRead(address, data)) => devices.mmio_read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => devices.mmio_write(address, data),
            Ok(VcpuExit::Shutdown) => return Some(End::Crashed("a triple fault".into())),
            Ok(VcpuExit::InternalError) => {
                let at = fd.get_regs().map_or(0, |regs| regs.rip);
                return Some(End::Crashed(format!("an instruction at {at:#x} that KVM cannot run")));
            }
            Ok(exit) => return Some(End::Failed(format!("KVM stopped a vCPU with {exit:?}"))),
            Err(error) if error.errno() == libc::EINTR && immediate_exit.load(Ordering::SeqCst) == 1 => {
                return None;
            }
            // EAGAIN: a processor that was waiting for its start-up signal has got it.
            Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {}
            Err(error) => return Some(End::Failed(format!("cannot run a vCPU: {error}"))),
        }
    }
}
