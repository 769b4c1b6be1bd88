//! The worker process: builds one machine, then serves its devices and the daemon's requests.
#![allow(unsafe_code)] // Ignores signals, and adopts the KVM descriptor.

use std::os::fd::{AsFd, FromRawFd, IntoRawFd, OwnedFd};
use std::time::{Duration, Instant};

use forkling_snapshot::{GuestRam, Handles, UserfaultfdSource};
use kvm_ioctls::Kvm;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, getppid, getuid, set_parent_process_death_signal};
use rustix::thread::disable_transparent_huge_pages;

use crate::link::{DAEMON, Prepare, RemoteDisk, Reply, Request, end, fail};
use crate::machine::Machine;
use crate::{Boot, Confinement, Doing, End, Result, confine, other};

/// The whole life of a worker process, which the [`Launcher`](crate::Launcher) starts.
pub fn worker_main() -> ! {
    // A thread that died alone would leave the guest half running.
    std::panic::set_hook(Box::new(|panic| end(End::Failed(format!("the worker {panic}")))));
    // A logout sends these to the daemon and its workers alike, and the daemon needs the guest to pause it.
    for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    match prepare().and_then(|(machine, confinement)| serve(&machine, &confinement)) {
        Err(error) => fail(error),
    }
}

fn reply(reply: &Reply) -> Result<()> {
    DAEMON.send(reply, &[]).doing("answer the daemon")
}

fn next(fds: &mut impl Iterator<Item = OwnedFd>) -> Result<OwnedFd> {
    fds.next().ok_or_else(|| other("a descriptor is missing")).doing("read the daemon's request")
}

fn prepare() -> Result<(Machine, Confinement)> {
    let (Prepare { spec, msr_indices, lazy, daemon }, fds) =
        DAEMON.receive().doing("read the daemon's request")?;
    // With huge pages, one written byte would make 2 MiB private.
    disable_transparent_huge_pages(true).doing("turn huge pages off")?;

    let mut fds = fds.into_iter();
    // SAFETY: the descriptor is owned, and is the daemon's `/dev/kvm`.
    let kvm = unsafe { Kvm::from_raw_fd(next(&mut fds)?.into_raw_fd()) };
    let disk = RemoteDisk(next(&mut fds)?.into());
    let console = next(&mut fds)?.into();
    let network = next(&mut fds)?;
    let source = fds.next().map_or(UserfaultfdSource::SystemCall, UserfaultfdSource::Device);
    let ram = GuestRam::new(spec.memory, if lazy { Some(source.create()?) } else { None })?;
    let Handles { address, pagemap, mem, userfaultfd } = ram.handles()?;

    let landlock = confine::give_up_privileges()?;
    let confinement = Confinement { uid: getuid().as_raw(), landlock, ..Confinement::default() };
    // A thread that waits for a page would never notice that the daemon's socket has closed. A change of
    // user clears this setting, so it comes after.
    set_parent_process_death_signal(Some(Signal::KILL)).doing("tie the worker to the daemon")?;
    if getppid().is_none_or(|parent| parent.as_raw_pid() != daemon) {
        return Err(other("it is gone")).doing("tie the worker to the daemon");
    }
    let machine = Machine::new(&kvm, spec, &msr_indices, ram, Box::new(disk), console, network)?;
    confine::restrict_system_calls()?;

    let uffd = userfaultfd.as_ref().map(|uffd| &uffd.fd);
    let handles: Vec<_> = [&pagemap, &mem].into_iter().chain(uffd).map(AsFd::as_fd).collect();
    let tracks_writes = userfaultfd.as_ref().is_some_and(|uffd| uffd.tracks_writes);
    DAEMON.send(&Reply::Prepared { address, tracks_writes }, &handles).doing("answer the daemon")?;
    Ok((machine, confinement))
}

/// Devices and requests share this thread, so a request never finds a device in the middle of its work.
fn serve(machine: &Machine, confinement: &Confinement) -> Result<std::convert::Infallible> {
    let events = machine.devices.events();
    let mut running = false;
    let mut connected_at = None;
    loop {
        let mut sources = [PollFd::new(&*DAEMON, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
        let watched = if running { 2 } else { 1 };
        retry_on_intr(|| poll(&mut sources[..watched], None)).doing("wait for work")?;
        // A connection ends only in what follows, so this sees the last moment of each.
        if machine.devices.has_connections() {
            connected_at = Some(Instant::now());
        }
        if !sources[1].revents().is_empty() {
            machine.devices.process()?;
        }
        if !sources[0].revents().is_empty() {
            handle_request(machine, confinement, connected_at, &mut running)?;
        }
    }
}

/// Reads and carries out one request, and updates `running` if that starts or stops the machine.
fn handle_request(
    machine: &Machine,
    confinement: &Confinement,
    connected_at: Option<Instant>,
    running: &mut bool,
) -> Result<()> {
    let (request, fds) = DAEMON.receive().doing("read the daemon's request")?;
    let mut start = || {
        machine.start();
        *running = true;
    };
    match request {
        Request::Boot { initrd, command_line, disk_size } => {
            // A boot shares nothing and is soon sealed, so here huge pages only save faults.
            disable_transparent_huge_pages(false).doing("turn huge pages on")?;
            let kernel = next(&mut fds.into_iter())?.into();
            machine.boot(Boot { kernel, initrd: initrd.into_vec(), command_line }, disk_size)?;
            reply(&Reply::Done)?;
            start();
        }
        Request::Prefault(runs) => {
            machine.prefault(runs);
            reply(&Reply::Done)?;
        }
        Request::Restore { prefault, sections, disk_size } => {
            machine.prefault(prefault);
            machine.restore(sections)?;
            machine.devices.grow_disk(disk_size);
            reply(&Reply::Done)?;
            start();
        }
        Request::Start => start(),
        Request::Park => {
            // The kernel would go on collapsing pages, after the worker's memory has been counted.
            disable_transparent_huge_pages(true).doing("turn huge pages off")?;
            let mut fds = fds.into_iter();
            machine.devices.rewire(next(&mut fds)?.into(), next(&mut fds)?)?;
        }
        Request::HugePages => disable_transparent_huge_pages(false).doing("turn huge pages on")?,
        Request::Released => reply(&Reply::Released(machine.ram.take_released()))?,
        Request::Stop => {
            reply(&Reply::Stopped { sections: machine.stop()?, released: machine.ram.take_released() })?;
            *running = false;
        }
        Request::Map(ops) => {
            machine.ram.apply(&ops, &fds)?;
            reply(&Reply::Done)?;
        }
        Request::ProbeConfinement(others) => {
            let mut found = confinement.clone();
            confine::probe_confinement(&next(&mut fds.into_iter())?, others, &mut found);
            reply(&Reply::Probed(found))?;
        }
        Request::IdleTime => reply(&Reply::IdleTime(connected_at.map_or(Duration::MAX, |at| at.elapsed())))?,
        Request::Connect { port, is_background } => {
            machine.devices.connect(port, next(&mut fds.into_iter())?.into(), is_background)
        }
    }
    Ok(())
}
