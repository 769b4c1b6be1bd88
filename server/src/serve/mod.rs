//! A daemon's life: take the home, serve it here or inside the emulated host, and stop cleanly.

mod emulated;
mod guard;
mod listener;
mod openapi;
pub mod options;
mod port;
mod router;
mod tls;

use std::io::{self, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use forkling_engine::{Engine, Error, FleetConfig, Home, HomeLock, Result, check_host_folders};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::sync::{Notify, watch};

use self::emulated::{READY, supervise};
use self::listener::Service;
use self::options::{FleetOptions, ServeOptions};
use self::router::router;
use self::tls::Tls;
use crate::api::{Client, Status, discovery};
use crate::daemon::door::Door;
use crate::daemon::fleet::Fleet;
use crate::daemon::host_tasks::HostTasks;
use crate::daemon::{Daemon, Shared};
use crate::fleet::control;
use crate::host::HostKind;
use crate::peers::Peers;

/// For the answer to the request that stopped the daemon.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

/// Serves the home until `stop` or a signal, and pauses every sandbox before it returns.
///
/// For the emulated host, this same program is run inside it as `serve --inside-emulated-host`.
pub fn serve(mut options: ServeOptions) -> Result<()> {
    options.check_encryption()?;
    let home = options.engine.home.clone();
    check_host_folders(&home, &options.engine.folders)?;
    let tls = match &options.tls {
        Some((certificate, key)) => Tls::from_files(certificate, key)?,
        None => Tls::for_previews(&home),
    };
    let secret = options.fleet.as_ref().map(|fleet| fleet.secret(&options.engine)).transpose()?;
    let lock = home.lock()?;
    if options.inside {
        // The daemon outside holds the real lock: a 9p share grants every one.
        let listener = port::listen(forkling_emulator::ADDRESS.into(), options.port.unwrap_or(0))?;
        let ready = || writeln!(io::stdout(), "{READY}").map_err(Error::failed);
        return run(options, lock, listener, Door::new(false), (tls, secret), ready);
    }
    Status::withdraw(&home);
    // Files that clients were handing over when they died.
    let _ = fs::remove_dir_all(home.incoming());
    options.key_file.iter().try_for_each(|file| discovery::replace_key(&home, file))?;
    discovery::key(&home)?;
    let listener = port::open(&home, options.address, options.port)?;
    let address = listener.local_addr().map_err(Error::failed)?;
    discovery::remember_port(&home, address.port());
    // In a fleet the other daemons answer meanwhile.
    let is_kept = options.host.kind == HostKind::Native && options.fleet.is_none() && port::keep(&listener);
    discovery::note_kept_port(&home, is_kept.then_some(address));
    let domain = options.domain.get_or_insert_with(|| format!("localhost:{}", address.port())).clone();
    let status = Status::new(options.host.kind, address, domain, &options.engine, options.fleet.is_some());
    match options.host.kind {
        HostKind::Native => {
            run(options, lock, listener, Door::new(is_kept), (tls, secret), || announce(&home, status))
        }
        HostKind::Emulated => {
            // QEMU cannot take over a socket, so the port is only found free here.
            drop(listener);
            supervise(options, address, &status, || announce(&home, status.clone()))
        }
    }
}

/// Lets clients find the daemon, and turns signals into the request that `forkling stop` makes.
fn announce(home: &Home, status: Status) -> Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).map_err(Error::failed)?;
    let client = Client::new(home, status.clone())?;
    thread::spawn(move || {
        for _ in &mut signals {
            let is_in_fleet = client.status().is_in_fleet;
            tracing::info!("{} every sandbox", if is_in_fleet { "handing over" } else { "pausing" });
            if let Err(error) = client.shut_down() {
                tracing::error!("not stopping, so as to lose nothing: {error}");
            }
        }
    });
    status.publish(home)?;
    sd_notify::notify(&[NotifyState::Ready]).map_err(Error::failed)?;
    tracing::info!("serving {} on {}", home.path().display(), status.url);
    Ok(())
}

fn run(
    mut options: ServeOptions,
    lock: HomeLock,
    listener: TcpListener,
    door: Door,
    (tls, secret): (Tls, Option<String>),
    ready: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let home = options.engine.home.clone();
    let host_tasks = Arc::<HostTasks>::default();
    options.engine.host_task_runner = options.inside.then(|| host_tasks.clone().runner());
    let address = listener.local_addr().map_err(Error::failed)?;
    options.engine.control_port = Some(address.port());
    let host = if options.inside { HostKind::Emulated } else { HostKind::Native };
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().map_err(Error::failed)?;
    let gateway = options.inside.then_some(forkling_emulator::GATEWAY.into());
    let mut fleet = None;
    if let Some((FleetOptions { peers, volumes, drain_time, .. }, secret)) = options.fleet.clone().zip(secret)
    {
        let peers = Peers::new(peers, &secret, gateway, runtime.handle().clone())?;
        options.engine.fleet = Some(FleetConfig { secret, volumes, transport: peers.clone() });
        fleet = Some(Fleet::new(peers, drain_time));
    }
    let shared = Shared {
        fleet,
        home: home.clone(),
        host_tasks,
        has_store: options.engine.store.is_some(),
        home_key: discovery::key(&home)?,
        logged: watch::Sender::new(()),
        stopped: Notify::new(),
        door,
        queues: Arc::default(),
        leases: Arc::default(),
        deliveries: Default::default(),
        builds: Default::default(),
        open_logs: Default::default(),
        tickets: Default::default(),
        status: Status::new(
            host,
            address,
            options.domain.unwrap_or_default(),
            &options.engine,
            options.fleet.is_some(),
        ),
    };
    let daemon = Daemon::new(&Engine::open_locked(options.engine, lock)?, shared);
    runtime.block_on(async {
        listener.set_nonblocking(true).map_err(Error::failed)?;
        let listener = tokio::net::TcpListener::from_std(listener).map_err(Error::failed)?;
        let for_peers = |fleet: &Fleet| (fleet.peers.identity.clone(), control::router(daemon.clone()));
        let service = Service {
            router: router(daemon.clone()),
            tls,
            for_peers: daemon.fleet.as_ref().map(for_peers),
            gateway,
            is_shut: daemon.door.is_shut.subscribe(),
        };
        tokio::spawn(service.accept(listener, daemon.door.permits.clone()));
        control::join(&daemon);
        ready()?;
        daemon.stopped.notified().await;
        Status::withdraw(&home);
        daemon.door.shut(0, LAST_ANSWERS).await;
        Ok(())
    })
}
