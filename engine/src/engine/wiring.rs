//! Opens a home, connects the engine's parts, and shuts them down.

use std::sync::Arc;

use forkling_net::Network;
use forkling_snapshot::{Store, UserfaultfdSource};
use forkling_vmm::Launcher;
use parking_lot::Mutex;

use super::parts::Parts;
use super::{Config, Engine};
use crate::cluster::Ownership;
use crate::policy::{Scheduler, downtime};
use crate::replication::Replicator;
use crate::runtime::{Consoles, Jobs, MemoryBudget, Pool, Runtime, Workers};
use crate::sandbox::Sandboxes;
use crate::storage::{Catalog, Storage};
use crate::team::Team;
use crate::template::Templates;
use crate::util::{KeyedLocks, calling};
use crate::{Confinement, Error, HomeLock, HostTaskRunner, KvmAbility, Result, host, try_kvm};

fn open_runtime(config: &Config, store: &Store, ability: KvmAbility) -> Result<Arc<Runtime>> {
    let paging = if config.lazy { UserfaultfdSource::find().ok() } else { None };
    let arguments = vec![host::WORKER_ARGUMENT.into()];
    let launcher =
        Launcher::new(store, config.worker_program.clone(), arguments, paging, config.cpu_baseline)?;
    let memory = MemoryBudget::new(config.memory_reserve_bytes);
    let pool = Pool::new(launcher, config.spare_workers);
    Ok(Arc::new(Runtime {
        workers: Workers::new(pool, store, config.warm_cache_bytes, &memory),
        memory,
        consoles: Consoles::start(&config.home)?,
        network: Network::start(config.egress.clone(), config.route.clone(), config.control_port)
            .map_err(|error| failed!("cannot start the network: {error}"))?,
        cache: config.cache.clone(),
        ability,
        jobs: Jobs::default(),
    }))
}

impl Engine {
    /// Opens the home that `config` names, and creates it if need be. Fails if another engine has it open.
    pub fn open(config: Config) -> Result<Self> {
        let lock = config.home.lock()?;
        Self::open_locked(config, lock)
    }

    /// Opens a home whose lock the caller has taken.
    pub fn open_locked(config: Config, lock: HomeLock) -> Result<Self> {
        host::make_room_for_descriptors();
        let ability = try_kvm();
        if let KvmAbility::Unusable(reason) = &ability {
            return Err(failed!("KVM is not usable: {reason}; `forkling doctor` says what to do"));
        }
        let home = config.home.clone();
        let last_alive = downtime::last_alive(&home);
        let catalog = Arc::new(Catalog::open(&home.catalog(), home.reserve())?);
        let advice = "start it with its --peers and --fleet-secret-file, or use a new home";
        ensure!(
            config.fleet.is_some() || !catalog.is_in_fleet(),
            invalid!(
                "{} belongs to a fleet, which has its keys and projects; {advice}",
                home.path().display()
            )
        );
        downtime::make_up(&catalog, last_alive)?;
        let store = Store::open(&home.store(), &home.scratch())?;

        let runtime = open_runtime(&config, &store, ability)?;
        let disk_cache_bytes = config.store.is_some().then_some(config.disk_cache_bytes);
        let storage =
            Storage::open(&home, store, catalog, &runtime, config.layer_cache_bytes, disk_cache_bytes)?;
        let ownership = Ownership::open(&home, config.store, config.fleet, &storage)?;
        let team = Team::open(&home, &runtime, &storage, &ownership, config.folders, config.webhook_targets)?;
        let sandboxes = Sandboxes::open(runtime.clone(), storage.clone(), ownership, team)?;
        let replicator = Replicator::new(&sandboxes)?;
        let engine = Parts {
            templates: Templates {
                home: home.clone(),
                sandboxes: sandboxes.clone(),
                replicator: replicator.clone(),
                host_task_runner: config
                    .host_task_runner
                    .unwrap_or_else(|| HostTaskRunner::here(home.clone(), runtime.cache.clone())),
                egress: config.egress,
                cpu_baseline: config.cpu_baseline,
                boots: KeyedLocks::default(),
            },
            scheduler: Scheduler::new(&home, &sandboxes, &replicator, config.recovery_delay)?,
            home,
            runtime,
            storage,
            sandboxes,
            replicator,
            trying: Mutex::default(),
            closing: Mutex::default(),
            _lock: lock,
        };
        // If one fails to start, dropping the engine stops the others.
        engine.runtime.workers.start()?;
        engine.storage.start(calling(&engine.sandboxes, Sandboxes::write_due_merges))?;
        engine.sandboxes.start_saver()?;
        engine.replicator.start()?;
        engine.scheduler.start().map_err(Error::failed)?;
        engine.sandboxes.team.start()?;
        Ok(Self::new(engine))
    }

    /// Whether pages arrive when first touched, rather than before a guest starts.
    pub fn is_lazy(&self) -> bool {
        self.runtime.workers.pool.launcher.is_lazy()
    }

    /// Starts a worker, and has it try to get out.
    pub fn confinement(&self) -> Result<Confinement> {
        Ok(self.runtime.workers.pool.launcher.try_confinement()?)
    }

    /// Succeeds if the engine could start a sandbox now: it is not shutting down, and its store answers.
    pub fn check_ready(&self) -> Result<()> {
        self.sandboxes.gate.check_open()?;
        self.sandboxes.ownership.check_in_touch()
    }

    /// Does now what would soon be done in the background: saving, merging, collection, compression and workers.
    pub fn catch_up(&self) -> Result<()> {
        self.sandboxes.save_checkpoints()?;
        self.storage.compactor.catch_up();
        self.sandboxes.write_due_merges();
        self.storage.collect()?;
        self.storage.store.compress()?;
        self.replicator.push_all()?;
        self.runtime.workers.catch_up()
    }

    /// Ends builds, makes every sandbox and checkpoint durable, and starts no more. If that fails, the engine stays open.
    /// What a store does not take now is uploaded when the home is next opened.
    pub fn shut_down(&self) -> Result<()> {
        self.close()?;
        if self.sandboxes.ownership.check_in_touch().is_ok() {
            self.leave().unwrap_or_else(|error| tracing::warn!("not all is in the bucket: {error}"));
        }
        Ok(())
    }

    /// The same, but succeeds only once the store has everything, so that the home can be deleted.
    pub fn drain(&self) -> Result<()> {
        if let Some(what) = self.sandboxes.team.only_in_the_home() {
            let advice = "remove them, or use `forkling stop` and keep the home";
            return Err(conflict!("the home has {what}, which no store takes; {advice}"));
        }
        self.close()?;
        self.keep_flushed_disks().and_then(|()| self.leave()).map_err(|error| {
            self.sandboxes.gate.reopen();
            error.during("every sandbox is paused, but not all is in the bucket")
        })
    }

    fn close(&self) -> Result<()> {
        let _closing = self.closing.lock();
        let gate = &self.sandboxes.gate;
        gate.close();
        self.runtime.jobs.stop();
        let save_all = || {
            // Whoever asked may not wait long, so the guests that run go first. Starts under way can take minutes.
            self.sandboxes.pause_all()?;
            let _no_starts = gate.await_starts();
            self.runtime.jobs.stop();
            self.sandboxes.save_checkpoints()?;
            self.sandboxes.pause_all()
        };
        save_all().inspect_err(|_| gate.reopen())?;
        self.sandboxes.save_usage().unwrap_or_else(|error| tracing::warn!("cannot save the usage: {error}"));
        Ok(())
    }

    /// Flushed disks are in this home alone, and checkpoints go to the bucket.
    fn keep_flushed_disks(&self) -> Result<()> {
        if self.sandboxes.ownership.is_local() {
            return Ok(());
        }
        let all = self.sandboxes.registry.sandboxes();
        let mut guards = all.iter().filter_map(|sandbox| self.sandboxes.lock(sandbox).ok());
        guards.try_for_each(|guard| self.sandboxes.keep_flushed_disk(&guard))
    }

    /// With every sandbox paused: uploads what is left, stores working sets, and lets go of the bucket.
    fn leave(&self) -> Result<()> {
        self.replicator.push_all()?;
        self.sandboxes.team.in_fleet.iter().try_for_each(|in_fleet| in_fleet.flush())?;
        if let Err(error) = self.storage.store.store_working_sets() {
            tracing::warn!("cannot store a working set: {error}");
        }
        self.replicator.leave();
        Ok(())
    }
}
