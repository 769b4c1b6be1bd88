//! A daemon's life: take the home, serve it here or inside the emulated host, and stop cleanly.

use std::fs;
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use axum::serve::ListenerExt;
use forkling_emulator::{Access, EmulatedHost, Job, Share};
use forkling_engine::{Config, Engine, Error, ErrorKind, FAILPOINT_VARIABLE, Home, HomeLock, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::sync::Notify;

use crate::api::{Daemon, router};
use crate::{Client, Host, HostKind, Status, discovery};

/// What the daemon inside the emulated host prints once it listens.
const READY: &str = "forkling-emulated-ready";
/// For the answer to the request that stopped the daemon.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServeOptions {
    pub engine: Config,
    pub host: Host,
    /// On the loopback address. With 0, the default, any free port.
    pub port: u16,
    /// This process is the one inside the emulated host.
    pub inside: bool,
    /// The flags of `serve` that gave `engine` its settings, for the daemon inside the emulated host.
    pub flags: Vec<String>,
}

impl ServeOptions {
    pub fn new(engine: Config, host: Host) -> Self {
        Self { engine, host, port: 0, inside: false, flags: Vec::new() }
    }
}

/// Serves the home until `stop` or a signal, and pauses every sandbox before it returns.
///
/// For the emulated host, this same program is run inside it as `serve --inside-emulated-host`.
pub fn serve(options: ServeOptions) -> Result<()> {
    let home = options.engine.home.clone();
    let lock = home.lock()?;
    if options.inside {
        // The daemon outside holds the real lock: a 9p share grants every one.
        let listener = listen(forkling_emulator::ADDRESS, options.port)?;
        return run(options.engine, lock, listener, || {
            writeln!(io::stdout(), "{READY}").map_err(Error::failed)
        });
    }
    Status::withdraw(&home);
    // Files that clients were handing over when they died.
    let _ = fs::remove_dir_all(home.incoming());
    discovery::key(&home)?;
    let listener = listen(Ipv4Addr::LOCALHOST, options.port)?;
    let status = Status::new(options.host.kind, listener.local_addr().map_err(Error::failed)?.port());
    match options.host.kind {
        HostKind::Native => run(options.engine, lock, listener, || announce(&home, status)),
        HostKind::Emulated => supervise(&options.engine, options.flags, listener, status),
    }
}

fn listen(address: Ipv4Addr, port: u16) -> Result<TcpListener> {
    let address = SocketAddr::from((address, port));
    TcpListener::bind(address).map_err(|error| Error::failed(format!("cannot listen on {address}: {error}")))
}

/// Lets clients find the daemon, and turns signals into the request that `forkling stop` makes.
fn announce(home: &Home, status: Status) -> Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).map_err(Error::failed)?;
    let client = Client::new(home, status.clone())?;
    thread::spawn(move || {
        for _ in &mut signals {
            tracing::info!("pausing every sandbox");
            client
                .shut_down()
                .unwrap_or_else(|error| tracing::error!("not stopping, so as to lose nothing: {error}"));
        }
    });
    status.publish(home)?;
    tracing::info!("serving {} on {}", home.path().display(), status.url);
    Ok(())
}

fn run(
    config: Config,
    lock: HomeLock,
    listener: TcpListener,
    ready: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let home = config.home.clone();
    let key = discovery::key(&home)?;
    let daemon = Arc::new(Daemon { engine: Engine::open_locked(config, lock)?, key, stopped: Notify::new() });
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().map_err(Error::failed)?;
    runtime.block_on(async {
        let listener =
            listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener));
        let listener = listener.map_err(Error::failed)?.tap_io(|stream| _ = stream.set_nodelay(true));
        let (close, closed) = tokio::sync::oneshot::channel::<()>();
        let server =
            axum::serve(listener, router(daemon.clone())).with_graceful_shutdown(async { _ = closed.await });
        let server = tokio::spawn(server.into_future());
        ready()?;
        daemon.stopped.notified().await;
        Status::withdraw(&home);
        drop(close);
        let _ = tokio::time::timeout(LAST_ANSWERS, server).await;
        Ok(())
    })
}

/// Runs the daemon inside the emulated host, on the same home and cache, and relays its log.
fn supervise(config: &Config, flags: Vec<String>, listener: TcpListener, status: Status) -> Result<()> {
    let Config { home, cache, .. } = config;
    let no_kernel =
        || Error::new(ErrorKind::NeedsSetup, "the emulated host needs the kernel; run `forkling setup`");
    let kernel = cache.kernel().ok_or_else(no_kernel)?;
    // QEMU cannot take over a socket, so the port is only found free here.
    let port = listener.local_addr().map_err(Error::failed)?.port();
    drop(listener);

    let mut arguments =
        ["serve", "--inside-emulated-host", "--port", &port.to_string()].map(str::to_owned).to_vec();
    arguments.extend(flags);
    let (home_path, cache_path) = (home.path().to_owned(), cache.path().to_owned());
    let mut environment = [("FORKLING_HOME", &home_path), ("FORKLING_CACHE", &cache_path)]
        .map(|(name, path)| (name.to_owned(), path.to_string_lossy().into_owned()))
        .to_vec();
    environment.extend(std::env::var(FAILPOINT_VARIABLE).map(|plan| (FAILPOINT_VARIABLE.to_owned(), plan)));
    fs::create_dir_all(home.store()).map_err(Error::on_file("create", &home.store()))?;
    // Every file in the store is synced before it counts.
    let shares =
        [(cache_path, Access::Read), (home_path, Access::WriteThrough), (home.store(), Access::WriteBack)];
    let shares = shares.map(|(path, access)| Share { path, access }).to_vec();
    let job = Job { arguments, environment, shares, ..Job::default() };

    let mut host =
        EmulatedHost::start(&kernel, Host::emulated_memory()?, &job, Some(port)).map_err(Error::failed)?;
    while let Some(line) = host.next_line() {
        if line == READY { announce(home, status.clone())? } else { eprintln!("{line}") }
    }
    Status::withdraw(home);
    match host.wait().map_err(Error::failed)? {
        0 => Ok(()),
        code => Err(Error::failed(format!("the daemon inside the emulated host failed with code {code}"))),
    }
}
