//! A daemon's life: take the home, serve it here or inside the emulated host, and stop cleanly.

use std::fs;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use forkling_emulator::{Access, EmulatedHost, Job, Share};
use forkling_engine::{Config, Engine, Error, ErrorKind, FAILPOINT_VARIABLE, Home, HomeLock, Result, Route};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::sync::{Notify, watch};
use tokio_rustls::TlsAcceptor;

use crate::api::{Daemon, router};
use crate::host_tasks::{self, HostTasks};
use crate::listener::{Service, load_tls};
use crate::{Client, Host, HostKind, Status, discovery, e2b};

/// What the daemon inside the emulated host prints once it listens.
const READY: &str = "forkling-emulated-ready";
/// For the answer to the request that stopped the daemon.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServeOptions {
    pub engine: Config,
    pub host: Host,
    /// By default the loopback address.
    pub address: IpAddr,
    /// By default the port that the home was last served on, or else any free one.
    pub port: Option<u16>,
    /// PEM files of a certificate chain and its key. With them, other machines must use TLS.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// A proxy in front ends TLS. Without this or `tls`, an address beyond loopback is refused.
    pub behind_tls_proxy: bool,
    /// What follows `PORT-ID.` in the host name of a sandbox's port. By default `localhost` and the daemon's port.
    pub domain: Option<String>,
    /// This process is the one inside the emulated host.
    pub inside: bool,
    /// The flags of `serve` that gave `engine` its settings, for the daemon inside the emulated host.
    pub flags: Vec<String>,
}

impl ServeOptions {
    pub fn new(engine: Config, host: Host) -> Self {
        Self {
            engine,
            host,
            address: Ipv4Addr::LOCALHOST.into(),
            port: None,
            tls: None,
            behind_tls_proxy: false,
            domain: None,
            inside: false,
            flags: Vec::new(),
        }
    }

    /// The daemon inside the emulated host ignores `address`: QEMU listens for it, where the one outside says.
    fn check_encryption(&self) -> Result<()> {
        if self.address.to_canonical().is_loopback() || self.tls.is_some() || self.behind_tls_proxy {
            return Ok(());
        }
        let message = format!(
            "listening on {} without TLS would send the key and all data in the clear; give --tls-cert and \
             --tls-key, or --behind-tls-proxy if only a proxy that ends TLS can reach the port",
            self.address
        );
        Err(Error::new(ErrorKind::Invalid, message))
    }
}

/// Serves the home until `stop` or a signal, and pauses every sandbox before it returns.
///
/// For the emulated host, this same program is run inside it as `serve --inside-emulated-host`.
pub fn serve(mut options: ServeOptions) -> Result<()> {
    options.check_encryption()?;
    let home = options.engine.home.clone();
    let tls = options.tls.as_ref().map(|(certificate, key)| load_tls(certificate, key)).transpose()?;
    let lock = home.lock()?;
    if options.inside {
        // The daemon outside holds the real lock: a 9p share grants every one.
        let listener = listen(forkling_emulator::ADDRESS.into(), options.port.unwrap_or(0))?;
        return run(options, lock, listener, tls, || {
            writeln!(io::stdout(), "{READY}").map_err(Error::failed)
        });
    }
    Status::withdraw(&home);
    // Files that clients were handing over when they died.
    let _ = fs::remove_dir_all(home.incoming());
    discovery::key(&home)?;
    let listener = match options.port {
        Some(port) => listen(options.address, port)?,
        None => listen(options.address, discovery::last_port(&home).unwrap_or(0))
            .or_else(|_| listen(options.address, 0))?,
    };
    let address = listener.local_addr().map_err(Error::failed)?;
    discovery::remember_port(&home, address.port());
    let domain = options.domain.get_or_insert_with(|| format!("localhost:{}", address.port())).clone();
    let status = Status::new(options.host.kind, address, domain, &options.engine);
    match options.host.kind {
        HostKind::Native => run(options, lock, listener, tls, || announce(&home, status)),
        HostKind::Emulated => {
            // QEMU cannot take over a socket, so the port is only found free here.
            drop(listener);
            supervise(options, address, status)
        }
    }
}

fn listen(address: IpAddr, port: u16) -> Result<TcpListener> {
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
    mut options: ServeOptions,
    lock: HomeLock,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    ready: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let home = options.engine.home.clone();
    let host_tasks = Arc::<HostTasks>::default();
    options.engine.host_task_runner = options.inside.then(|| host_tasks.clone().host_task_runner());
    options.engine.control_port = Some(listener.local_addr().map_err(Error::failed)?.port());
    let daemon = Arc::new(Daemon {
        home: home.clone(),
        host_tasks,
        has_store: options.engine.store.is_some(),
        key: discovery::key(&home)?,
        engine: Engine::open_locked(options.engine, lock)?,
        stopped: Notify::new(),
        e2b: e2b::Memory::default(),
        domain: options.domain.unwrap_or_default(),
    });
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().map_err(Error::failed)?;
    runtime.block_on(async {
        let listener =
            listener.set_nonblocking(true).and_then(|()| tokio::net::TcpListener::from_std(listener));
        let (close, closing) = watch::channel(());
        let gateway = options.inside.then_some(forkling_emulator::GATEWAY.into());
        tokio::spawn(
            Service { router: router(daemon.clone()), tls, gateway, closing }
                .accept(listener.map_err(Error::failed)?),
        );
        ready()?;
        daemon.stopped.notified().await;
        Status::withdraw(&home);
        close.send_replace(());
        let _ = tokio::time::timeout(LAST_ANSWERS, close.closed()).await;
        Ok(())
    })
}

/// Runs the daemon inside the emulated host, on the same home and cache, and relays its log.
fn supervise(options: ServeOptions, address: SocketAddr, status: Status) -> Result<()> {
    let Config { home, cache, egress, store, .. } = &options.engine;
    let no_kernel =
        || Error::new(ErrorKind::NeedsSetup, "the emulated host needs the kernel; run `forkling setup`");
    let kernel = cache.kernel().ok_or_else(no_kernel)?;
    let mut arguments = vec!["serve".to_owned(), "--inside-emulated-host".to_owned()];
    arguments.extend([format!("--port={}", address.port()), format!("--domain={}", status.domain)]);
    arguments.extend(options.flags);
    let own = Route::own_addresses()
        .map_err(|error| Error::failed(format!("cannot list this machine's addresses: {error}")))?;
    arguments.extend(own.iter().map(|address| format!("--own-address={address}")));
    arguments.extend(egress.entries().iter().map(|entry| format!("--egress={entry}")));
    for (flag, file) in
        options.tls.iter().flat_map(|(certificate, key)| [("tls-cert", certificate), ("tls-key", key)])
    {
        let copy = home.incoming().join(flag);
        fs::create_dir_all(home.incoming())
            .and_then(|()| fs::copy(file, &copy))
            .map_err(Error::on_file("copy", file))?;
        arguments.push(format!("--{flag}={}", copy.display()));
    }
    let (home_path, cache_path) = (home.path().to_owned(), cache.path().to_owned());
    let mut environment = [("FORKLING_HOME", &home_path), ("FORKLING_CACHE", &cache_path)]
        .map(|(name, path)| (name.to_owned(), path.to_string_lossy().into_owned()))
        .to_vec();
    environment.extend(std::env::var(FAILPOINT_VARIABLE).map(|plan| (FAILPOINT_VARIABLE.to_owned(), plan)));
    if let Some(store) = store {
        arguments.push(format!("--store={}", store.url()));
        environment.extend(store.seen_through(forkling_emulator::GATEWAY).variables);
    }
    fs::create_dir_all(home.store()).map_err(Error::on_file("create", &home.store()))?;
    // Every file in the store is synced before it counts.
    let shares =
        [(cache_path, Access::Read), (home_path, Access::WriteThrough), (home.store(), Access::WriteBack)];
    let shares = shares.map(|(path, access)| Share { path, access }).to_vec();
    let connects_out = !egress.is_closed() || store.is_some();
    let job = Job { arguments, environment, shares, egress: connects_out, ..Job::default() };

    let mut host =
        EmulatedHost::start(&kernel, Host::emulated_memory()?, &job, Some(address)).map_err(Error::failed)?;
    let client = Client::new(home, status.clone())?;
    while let Some(line) = host.next_line() {
        if line == READY {
            // The daemon inside has read the TLS key by now.
            let _ = fs::remove_dir_all(home.incoming());
            announce(home, status.clone())?;
        } else if !host_tasks::run_if_announced(&line, &client, &options.engine) {
            eprintln!("{line}");
        }
    }
    Status::withdraw(home);
    match host.wait().map_err(Error::failed)? {
        0 => Ok(()),
        code => Err(Error::failed(format!("the daemon inside the emulated host failed with code {code}"))),
    }
}
