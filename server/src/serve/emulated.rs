//! The process outside the emulated host, which starts the daemon inside and does what that cannot.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::{fs, thread};

use forkling_emulator::{Access, EmulatedHost, Job, Share};
use forkling_engine::{Config, Error, ErrorKind, FAILPOINT_VARIABLE, Result, Route};

use super::options::ServeOptions;
use crate::api::{Client, HostTaskReport, Status};
use crate::daemon::host_tasks::MARK;
use crate::host::Host;

/// What the daemon inside the emulated host prints once it listens.
pub(super) const READY: &str = "forkling-emulated-ready";

/// Runs the daemon inside the emulated host, on the same home and cache, and relays its log.
pub(super) fn supervise(
    options: ServeOptions,
    address: SocketAddr,
    status: &Status,
    ready: impl Fn() -> Result<()>,
) -> Result<()> {
    let Config { home, cache, egress, store, folders, webhook_targets, .. } = &options.engine;
    let no_kernel =
        || Error::new(ErrorKind::NeedsSetup, "the emulated host needs the kernel; run `forkling setup`");
    let kernel = cache.host_kernel().ok_or_else(no_kernel)?;
    let mut arguments = vec!["serve".to_owned(), "--inside-emulated-host".to_owned()];
    arguments.extend([format!("--port={}", address.port()), format!("--domain={}", status.domain)]);
    arguments.extend(options.flags);
    let own = Route::own_addresses()
        .map_err(|error| Error::failed(format!("cannot list this machine's addresses: {error}")))?;
    arguments.extend(own.iter().map(|address| format!("--own-address={address}")));
    arguments.extend(egress.entries().iter().map(|entry| format!("--egress={entry}")));
    arguments.extend(webhook_targets.entries().iter().map(|entry| format!("--webhook-target={entry}")));
    for folder in folders {
        arguments.push(format!("--folder={}", serde_json::to_string(folder).map_err(Error::failed)?));
    }
    let tls_files = options.tls.iter().flat_map(|(chain, key)| [("tls-cert", chain), ("tls-key", key)]);
    let fleet = options.fleet.as_ref();
    let volumes = fleet
        .and_then(|fleet| fleet.volumes.as_ref())
        .map(fs::canonicalize)
        .transpose()
        .map_err(Error::failed)?;
    arguments.extend(fleet.iter().flat_map(|fleet| &fleet.peers).map(|peer| format!("--peers={peer}")));
    arguments.extend(fleet.map(|fleet| format!("--drain-time={}ms", fleet.drain_time.as_millis())));
    arguments.extend(volumes.iter().map(|folder| format!("--volumes={}", folder.display())));
    for (flag, file) in tls_files.chain(fleet.map(|fleet| ("fleet-secret-file", &fleet.secret_file))) {
        let copy = home.incoming().join(flag);
        let copied = fs::create_dir_all(home.incoming()).and_then(|()| fs::copy(file, &copy));
        copied.map_err(Error::on_file("copy", file))?;
        arguments.push(format!("--{flag}={}", copy.display()));
    }
    let home_path = home.path().to_owned();
    let cache_path = cache.path().to_owned();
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
    // Others change these files too, so nothing of them is cached.
    let offered = BTreeSet::from_iter(folders.iter().map(|folder| folder.path.clone()).chain(volumes));
    let shares = offered.into_iter().map(|path| (path, Access::WriteThrough)).chain(shares);
    let shares = shares.map(|(path, access)| Share { path, access }).collect();
    let connects_out = !egress.is_closed() || !webhook_targets.is_closed() || store.is_some();
    let job = Job { arguments, environment, shares, egress: connects_out, ..Job::default() };

    let mut host =
        EmulatedHost::start(&kernel, Host::emulated_memory()?, &job, Some(address)).map_err(Error::failed)?;
    let client = Client::new(home, status.clone())?;
    while let Some(line) = host.next_line() {
        if line == READY {
            // The daemon inside has read its secrets by now.
            let _ = fs::remove_dir_all(home.incoming());
            ready()?;
        } else if let Some(number) = line.strip_prefix(MARK).and_then(|number| number.parse().ok()) {
            start_host_task(number, client.clone(), options.engine.clone());
        } else {
            eprintln!("{line}");
        }
    }
    Status::withdraw(home);
    let code = host.wait().map_err(Error::failed)?;
    ensure!(code == 0, Error::failed(format!("the daemon inside the emulated host failed with code {code}")));
    Ok(())
}

/// Fetches a task from the daemon inside, runs it on a thread of its own, and reports what comes of it.
fn start_host_task(number: u64, client: Client, Config { home, cache, .. }: Config) {
    thread::spawn(move || {
        let Ok(task) = client.take_host_task(number) else { return };
        let report = |report| _ = client.report_host_task(number, &report);
        let result = task.run(&home, &cache, &|line| report(HostTaskReport::Line(line)));
        report(HostTaskReport::Done(result));
    });
}
