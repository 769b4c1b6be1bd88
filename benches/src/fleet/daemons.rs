//! Starts the daemons of one fleet, and drives probe guests through them.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use forkling_bucket::Bucket;
use forkling_engine::{CreateOptions, StoreAddress};
use forkling_guest_kernel::probe::{Model, Probe};
use forkling_server::Client;
use tempfile::TempDir;

use crate::Bench;
use crate::daemon::Daemon;
use crate::linux::host::mib_in;
use crate::remote_rows::Folder;
use crate::subject::Vm;

const JOIN_TIME: Duration = Duration::from_secs(60);

pub struct Fleet {
    pub store: StoreAddress,
    cache: PathBuf,
    ports: Vec<u16>,
    homes: TempDir,
    _emptied_at_the_end: Folder,
}

impl Fleet {
    /// Has places for so many daemons.
    pub fn new(bench: &Bench, places: usize) -> Result<Self> {
        let homes = tempfile::tempdir_in(&bench.scratch)?;
        let name = format!("fleet{}", homes.path().file_name().unwrap_or_default().display());
        let mut random = [0; 32];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        for file in ["secret", "key"] {
            fs::write(homes.path().join(file), blake3::keyed_hash(&random, file.as_bytes()).to_string())?;
        }
        let bind = |_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
        let listeners = (0..places).map(bind).collect::<Result<Vec<_>, _>>()?;
        let ports = listeners.iter().map(|it| Ok(it.local_addr()?.port())).collect::<Result<_>>()?;
        let store = bench.bucket()?;
        let folder = Folder(Bucket::new(store.clone())?, name);
        Ok(Self {
            store: store.join(&folder.1),
            cache: bench.cache.clone(),
            ports,
            homes,
            _emptied_at_the_end: folder,
        })
    }

    /// Starts a daemon at each place, on a home of its own.
    pub fn start_all(&self) -> Result<Vec<Daemon>> {
        (0..self.ports.len()).map(|place| self.start(place, &place.to_string())).collect()
    }

    /// Starts the daemon at `place` on the home of that name, and returns once it has found its peers.
    pub fn start(&self, place: usize, home: &str) -> Result<Daemon> {
        let folder = self.homes.path().display();
        let peers = Vec::from_iter(self.ports.iter().map(|port| format!("localhost:{port}")));
        let flags = [
            format!("--port={}", self.ports[place]),
            format!("--store={}", self.store.url()),
            format!("--peers={}", peers.join(",")),
            format!("--fleet-secret-file={folder}/secret"),
            format!("--key-file={folder}/key"),
        ];
        let variables = Vec::from_iter(self.store.variables.clone());
        let daemon = Daemon::start(
            &self.homes.path().join(home),
            &self.cache,
            &flags.each_ref().map(String::as_str),
            &variables,
        )?;
        let began = Instant::now();
        while daemon.request("GET /ready", "").is_err() {
            ensure!(began.elapsed() < JOIN_TIME, "a daemon did not find its peers");
            sleep(Duration::from_millis(10));
        }
        Ok(daemon)
    }
}

/// How many requests the daemon has sent to the bucket.
pub fn bucket_requests(daemon: &Daemon) -> Result<f64> {
    let metrics = daemon.request("GET /metrics", "")?;
    let lines = metrics.lines().filter(|line| line.starts_with("forkling_bucket_requests_total"));
    Ok(lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum())
}

/// The daemon's memory, without its workers' and without mapped files.
pub fn own_mib(daemon: &Daemon) -> Result<f64> {
    mib_in(&format!("/proc/{}/status", daemon.client.status().pid), "RssAnon")
}

/// A running guest with so many pages filled.
pub fn filled(client: &Client, options: &CreateOptions, filled_pages: u64) -> Result<Vm> {
    let mut vm = Vm { id: client.create(options)?.id.to_string(), model: Model::new(), filled_pages };
    // The template was pinged once, to see that it had booted.
    vm.model.ping();
    Probe::new(client.console(&vm.id)?).fill(0, filled_pages)?;
    vm.model.fill(0, filled_pages);
    Ok(vm)
}

pub fn ping(client: &Client, vm: &mut Vm) -> Result<()> {
    ensure!(
        Probe::new(client.console(&vm.id)?).ping()? == vm.model.ping(),
        "a probe answered a ping wrongly"
    );
    Ok(())
}

/// Checks every filled byte, and removes the guest.
pub fn finish(client: &Client, mut vm: Vm) -> Result<()> {
    let sum = Probe::new(client.console(&vm.id)?).checksum(0, vm.filled_pages)?;
    ensure!(sum == vm.model.checksum(0, vm.filled_pages), "a probe's memory has the wrong sum");
    Ok(client.remove(&vm.id)?)
}
