//! The worker process: builds one machine, then serves its devices and the daemon's requests.
#![allow(unsafe_code)] // Ignores signals, adopts the KVM descriptor, and exits without running destructors.

use std::os::fd::{AsFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use forkling_snapshot::{GuestRam, Handles, UserfaultfdSource};
use kvm_ioctls::Kvm;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, getppid, getuid, set_parent_process_death_signal};
use rustix::thread::disable_transparent_huge_pages;

use crate::error::{Doing, Error, Result, other};
use crate::link::{Channel, Prepare, RemoteDisk, Reply, Request};
use crate::machine::Machine;
use crate::{Boot, Confinement, End, confine};

/// The daemon passes its socket as standard input.
static DAEMON: LazyLock<Channel> = LazyLock::new(|| {
    Channel::new(rustix::stdio::stdin().try_clone_to_owned().expect("standard input is open").into())
});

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

/// Tells the daemon why, and exits. Any thread may call it.
pub(crate) fn end(ending: End) -> ! {
    let code = i32::from(matches!(ending, End::Failed(_)));
    // If the daemon is gone, there is nobody to tell.
    let _ = DAEMON.send(&Reply::Ended(ending), &[]);
    // SAFETY: ends the process at once, while other threads may still be using its memory.
    unsafe { libc::_exit(code) }
}

pub(crate) fn fail(error: Error) -> ! {
    end(End::Failed(error.to_string()))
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
    let (disk, console) = (RemoteDisk(next(&mut fds)?.into()), next(&mut fds)?.into());
    let network = next(&mut fds)?;
    let source = fds.next().map_or(UserfaultfdSource::SystemCall, UserfaultfdSource::Device);
    let ram = GuestRam::new(spec.memory, lazy.then(|| source.create()).transpose()?)?;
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

    let handles: Vec<_> =
        [&pagemap, &mem].into_iter().map(AsFd::as_fd).chain(userfaultfd.as_ref().map(AsFd::as_fd)).collect();
    let tracks_writes = userfaultfd.as_ref().is_some_and(|uffd| uffd.tracks_writes);
    DAEMON.send(&Reply::Prepared { address, tracks_writes }, &handles).doing("answer the daemon")?;
    Ok((machine, confinement))
}

/// Devices and requests share this thread, so a request never finds a device in the middle of its work.
fn serve(machine: &Machine, confinement: &Confinement) -> Result<std::convert::Infallible> {
    let (events, mut running, mut connected_at) = (machine.devices.events(), false, None::<Instant>);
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
            let (request, fds) = DAEMON.receive().doing("read the daemon's request")?;
            running = obey(machine, confinement, connected_at, request, fds)?.unwrap_or(running);
        }
    }
}

/// Returns whether the machine runs, if the request changed that.
fn obey(
    machine: &Machine,
    confinement: &Confinement,
    connected_at: Option<Instant>,
    request: Request,
    fds: Vec<OwnedFd>,
) -> Result<Option<bool>> {
    match request {
        Request::Boot { initrd, command_line, disk_size } => {
            // A boot shares nothing and is soon sealed, so here huge pages only save faults.
            disable_transparent_huge_pages(false).doing("turn huge pages on")?;
            let kernel = next(&mut fds.into_iter())?.into();
            machine.boot(Boot { kernel, initrd: initrd.into_vec(), command_line }, disk_size)?;
            reply(&Reply::Done)?;
        }
        Request::Prefault(runs) => {
            machine.prefault(runs);
            return reply(&Reply::Done).map(|()| None);
        }
        Request::Restore { prefault, sections } => {
            machine.prefault(prefault);
            machine.restore(sections)?;
            reply(&Reply::Done)?;
        }
        Request::Start => {}
        Request::Park => {
            // The kernel would go on collapsing pages, after the worker's memory has been counted.
            disable_transparent_huge_pages(true).doing("turn huge pages off")?;
            let mut fds = fds.into_iter();
            machine.devices.rewire(next(&mut fds)?.into(), next(&mut fds)?)?;
            return Ok(None);
        }
        Request::HugePages => {
            return disable_transparent_huge_pages(false).doing("turn huge pages on").map(|()| None);
        }
        Request::Released => return reply(&Reply::Released(machine.ram.take_released())).map(|()| None),
        Request::Stop => {
            reply(&Reply::Stopped { sections: machine.stop()?, released: machine.ram.take_released() })?;
            return Ok(Some(false));
        }
        Request::Map(ops) => {
            machine.ram.apply(&ops, &fds)?;
            return reply(&Reply::Done).map(|()| None);
        }
        Request::Try(others) => {
            let mut found = confinement.clone();
            confine::try_to_get_out(&next(&mut fds.into_iter())?, others, &mut found);
            return reply(&Reply::Tried(found)).map(|()| None);
        }
        Request::Silence => {
            return reply(&Reply::Silence(connected_at.map_or(Duration::MAX, |time| time.elapsed())))
                .map(|()| None);
        }
        Request::Connect(port) => {
            machine.devices.connect(port, next(&mut fds.into_iter())?.into());
            return Ok(None);
        }
    }
    machine.start();
    Ok(Some(true))
}
