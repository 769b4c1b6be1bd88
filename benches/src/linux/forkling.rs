//! Forkling as its users reach it: a daemon with default settings, over HTTP.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use forkling_engine::{Cache, CheckpointOptions, CreateOptions, Home, Recipe};
use forkling_server::Client;

use super::host::HostWatch;
use super::kept::KeptTemplate;
use super::side::Side;
use crate::Bench;
use crate::clock::phase;
use crate::daemon::Daemon;
use crate::row::{Figures, MIB};
use crate::subject::{Blueprint, Stream};

/// The figure for the memory that kept workers and standbys hold.
pub const WARM_CACHE_MIB: &str = "warm_cache_mib";

/// The daemon compresses new layers after two seconds.
const LONGEST_DELAY: Duration = Duration::from_millis(2200);

/// Each row has a daemon of its own. They follow each other in one home, which holds the booted template.
pub struct Forkling {
    daemon: Daemon,
    options: CreateOptions,
}

impl Forkling {
    pub fn start(bench: &Bench, guest: &Blueprint, flags: &[&str], watch: &mut HostWatch) -> Result<Self> {
        let options = &guest.options;
        let kept = KeptTemplate::new(bench, options, "forkling", env!("CARGO_PKG_VERSION"))?;
        let home = bench.scratch.join(kept.name());
        let cache = home.with_extension("cache");
        if !home.exists() {
            mirror_cache(&bench.cache, options, &cache)?;
            if !kept.restore(&home)? {
                eprintln!("forkling: booting Forkling's template");
            }
        }
        let stored = stored_names(&home)?;
        let mut daemon = Daemon::start(&home, &cache, flags, &[]).with_context(|| kept.advice())?;
        daemon.client.prepare(options).with_context(|| kept.advice())?;
        // The daemon also boots anew if it finds that it cannot use the kept template.
        if !stored_names(&home)?.is_subset(&stored) {
            daemon.client.collect()?;
            watch.wait_until_quiet(LONGEST_DELAY)?;
            daemon.stop()?;
            kept.save(&home)?;
            daemon = Daemon::start(&home, &cache, flags, &[])?;
        }
        Ok(Self { daemon, options: options.clone() })
    }

    pub fn client(&self) -> &Client {
        &self.daemon.client
    }

    /// Leaves only the template in the home.
    pub fn stop(self) -> Result<()> {
        let client = &self.daemon.client;
        for sandbox in client.list()? {
            client.remove(sandbox.id.as_str())?;
        }
        for checkpoint in client.checkpoints()? {
            client.remove(&checkpoint.id)?;
        }
        client.collect()?;
        self.daemon.stop()
    }
}

fn stored_names(home: &Path) -> Result<BTreeSet<OsString>> {
    let store = Home::new(home)?.store();
    if !store.exists() {
        return Ok(BTreeSet::new());
    }
    fs::read_dir(store)?.map(|entry| Ok(entry?.file_name())).collect()
}

/// The daemon looks its template's kernel and disk up at each create, which on the emulated host would wait for
/// the real machine. So it gets a cache beside its home, with copies of the small files and links to the large.
fn mirror_cache(cache: &Path, options: &CreateOptions, mirror: &Path) -> Result<()> {
    let real = Cache::new(cache)?;
    let disk = Recipe::of(&real, options)?.linux.map(|linux| linux.disk.raw);
    let files: Vec<PathBuf> = real.kernel().into_iter().chain(disk).collect();
    for folder in files.iter().filter_map(|file| file.parent()) {
        let copy = mirror.join(folder.strip_prefix(cache)?);
        fs::create_dir_all(&copy)?;
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let about = entry.metadata()?;
            let target = copy.join(entry.file_name());
            if about.is_file() && about.len() <= 4096 {
                fs::write(target, fs::read(entry.path())?)?;
            } else {
                symlink(entry.path(), target)?;
            }
        }
    }
    Ok(())
}

impl Side for Forkling {
    fn create(&mut self) -> Result<String> {
        Ok(phase("request", || self.daemon.client.create(&self.options))?.id.to_string())
    }

    fn remove(&mut self, guest: &str) -> Result<()> {
        Ok(self.daemon.client.remove(guest)?)
    }

    fn agent(&mut self, guest: &str) -> Result<Box<dyn Stream>> {
        Ok(Box::new(self.daemon.client.connect(guest)?))
    }

    fn pause(&mut self, guest: &str) -> Result<()> {
        Ok(self.daemon.client.pause(guest).map(drop)?)
    }

    fn resume(&mut self, guest: &str) -> Result<()> {
        Ok(phase("request", || self.daemon.client.resume(guest)).map(drop)?)
    }

    fn fork(&mut self, guest: &str) -> Result<String> {
        let children = phase("request", || self.daemon.client.fork(guest, 1))?;
        Ok(children.first().context("the fork has no child")?.id.to_string())
    }

    fn checkpoint(&mut self, guest: &str) -> Result<String> {
        Ok(self.daemon.client.checkpoint(guest, &CheckpointOptions::default())?.id)
    }

    fn fork_checkpoint(&mut self, checkpoint: &str) -> Result<String> {
        self.fork(checkpoint)
    }

    fn rollback(&mut self, guest: &str, checkpoint: &str) -> Result<()> {
        Ok(phase("request", || self.daemon.client.rollback(guest, checkpoint)).map(drop)?)
    }

    fn longest_delay(&self) -> Duration {
        LONGEST_DELAY
    }

    fn phase_totals(&self) -> Result<Option<Figures>> {
        self.daemon.phase_totals().map(Some)
    }

    fn caches(&self) -> Result<Figures> {
        let caches = self.daemon.client.caches()?;
        Ok(Figures::from([
            ("layer_cache_mib".into(), caches.layer_bytes as f64 / MIB),
            (WARM_CACHE_MIB.into(), caches.warm_bytes as f64 / MIB),
            ("kept_workers".into(), caches.kept_workers as f64),
            ("standbys".into(), caches.standbys as f64),
        ]))
    }
}
