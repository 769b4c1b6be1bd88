//! The engine's public face, and what all its parts share.

use std::collections::{HashMap, VecDeque};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use forkling_net::Network;
use forkling_snapshot::{Checkpoint, Store, UserfaultfdSource};
use forkling_vmm::Launcher;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::alarms::Alarms;
use crate::background::Chore;
use crate::cache::HotCheckpoints;
use crate::cancel::Jobs;
use crate::catalog::Catalog;
use crate::checkpoint::KeptCheckpoint;
use crate::console::{Consoles, join_tails};
use crate::directory::Directory;
use crate::lifecycle::{Cause, Resumption};
use crate::lookup::Named;
use crate::monitor::{Monitor, TICK};
use crate::policy::{Policy, downtime};
use crate::runtime::{Pool, Runtime};
use crate::sandbox::{Sandbox, Status};
use crate::shared::{Key, Membership, Shared};
use crate::storage::Storage;
use crate::{
    Baseline, Cache, Caches, CheckpointInfo, CheckpointOptions, Collection, Config, Confinement, Console,
    Courier, CreateOptions, Error, ForkOptions, Home, HomeLock, KvmAbility, PauseOptions, Result,
    ResumeOptions, SandboxInfo, Settings, Usage, Verification, WorkerInfo, host, merges,
};

/// Long enough for a guest that has just been sealed to give its next answer undisturbed.
const SAVE_DELAY: Duration = Duration::from_millis(5);
const COLLECT_DELAY: Duration = Duration::from_millis(200);
/// Many layers are gone again by then.
const COMPRESS_DELAY: Duration = Duration::from_secs(2);

const SAVE_RETRY: Duration = Duration::from_secs(1);

/// Owns a home and runs its sandboxes. A sandbox or checkpoint is named by its id, its name or the start of its id.
///
/// Dropping the engine without [`Engine::shut_down`] leaves running sandboxes interrupted, as a crash does.
pub struct Engine(pub(crate) Arc<Core>);

pub(crate) struct Core {
    pub this: Weak<Core>,
    pub home: Home,
    pub cache: Cache,
    pub cpu_baseline: Option<Baseline>,
    pub ability: KvmAbility,
    pub store: Store,
    pub catalog: Arc<Catalog>,
    pub storage: Storage,
    pub policy: Policy,
    pub shared: Option<Arc<Shared>>,
    pub runtime: Arc<Runtime>,
    pub consoles: Consoles,
    pub network: Network,
    pub hot: HotCheckpoints,
    pub sandboxes: RwLock<Directory<Sandbox>>,
    pub checkpoints: RwLock<Directory<KeptCheckpoint>>,
    /// Checkpoints that are not durable yet, oldest first.
    pub unsaved: Mutex<VecDeque<Arc<KeptCheckpoint>>>,
    /// One lock for each template and shape, held while it boots.
    pub template_turns: Mutex<HashMap<String, Arc<Mutex<()>>>>,
    pub jobs: Jobs,
    pub courier: Option<Courier>,
    /// Held from finding a name free to taking it.
    pub naming: Mutex<()>,
    gate: Gate,
    pub alarms: Alarms,
    pub monitor: Monitor,
    pub tick: Chore,
    pub collect: Chore,
    pub save: Chore,
    compress: Chore,
    lock: Mutex<Option<HomeLock>>,
}

/// Keeps guests from starting behind a shutdown's back.
#[derive(Default)]
struct Gate {
    is_closed: AtomicBool,
    /// Read-locked by whatever starts a guest.
    starts: RwLock<()>,
    /// Held by a shutdown.
    closing: Mutex<()>,
}

impl Engine {
    pub fn open(config: Config) -> Result<Self> {
        let lock = config.home.lock()?;
        Self::open_locked(config, lock)
    }

    /// Opens a home whose lock the caller has taken.
    pub fn open_locked(config: Config, lock: HomeLock) -> Result<Self> {
        let Config {
            home,
            cache,
            lazy,
            layer_cache_bytes,
            warm_cache_bytes,
            memory_reserve_bytes,
            recovery_delay,
            cpu_baseline,
            store: address,
            disk_cache_bytes,
            spare_workers,
            worker_program,
            courier,
            egress,
            control_port,
            route,
        } = config;
        host::make_room_for_descriptors();
        let ability = host::try_kvm();
        if let KvmAbility::Unusable(reason) = &ability {
            return Err(Error::failed(format!(
                "KVM is not usable: {reason}; `forkling doctor` says what to do"
            )));
        }
        let last_alive = downtime::last_alive(&home);
        let catalog = Arc::new(Catalog::open(&home.catalog(), home.reserve())?);
        downtime::make_up(&catalog, last_alive)?;
        let store = Store::open(&home.store(), &home.scratch())?;
        let shared = match address {
            Some(address) => Some(Arc::new(Shared::open(&home, address, disk_cache_bytes, &catalog)?)),
            None => Membership::check_none(&home).map(|()| None)?,
        };
        shared.as_ref().inspect(|shared| store.set_remote(shared.objects.clone()));
        let paging = lazy.then(UserfaultfdSource::find).and_then(Result::ok);
        let launcher =
            Launcher::new(&store, worker_program, vec![host::WORKER_ARGUMENT.into()], paging, cpu_baseline)?;
        let (mut sandboxes, mut checkpoints, alarms) =
            (Directory::default(), Directory::default(), Alarms::default());
        for kept in catalog.kept()? {
            alarms.set(&kept.checkpoint.id.to_string(), kept.expires_ms);
            checkpoints.insert(
                kept.checkpoint.id.to_string(),
                kept.name.clone(),
                KeptCheckpoint::durable(kept),
            );
        }
        let (mut records, pool) = (catalog.sandboxes()?, Pool::new(launcher, spare_workers));
        records.sort_by_key(|record| record.checkpoint.sealed_at);
        for record in records {
            alarms.set(record.id.as_str(), record.due_ms());
            pool.expect(&pool.spec(record.shape)?);
            sandboxes.insert(record.id.to_string(), record.name.clone(), Sandbox::new(record));
        }
        let consoles = Consoles::start(&home)?;
        let network = Network::start(egress, route, control_port)
            .map_err(|error| Error::failed(format!("cannot start the network: {error}")))?;

        let runtime = Runtime::new(pool, &store, warm_cache_bytes, memory_reserve_bytes);
        let storage = Storage::open(&home, &store, &catalog, &runtime.memory)?;

        let engine = Self(Arc::new_cyclic(|this| Core {
            this: this.clone(),
            home,
            cache,
            cpu_baseline,
            ability,
            runtime,
            storage,
            policy: Policy::new(recovery_delay),
            store,
            catalog,
            shared,
            consoles,
            network,
            hot: HotCheckpoints::new(layer_cache_bytes),
            sandboxes: sandboxes.into(),
            checkpoints: checkpoints.into(),
            unsaved: Mutex::default(),
            template_turns: Mutex::default(),
            jobs: Jobs::default(),
            courier,
            naming: Mutex::default(),
            gate: Gate::default(),
            alarms,
            monitor: Monitor::default(),
            tick: Chore::default(),
            collect: Chore::default(),
            save: Chore::default(),
            compress: Chore::default(),
            lock: Some(lock).into(),
        }));
        engine.0.runtime.start()?;
        Policy::start(&engine.0)?;
        let core = Arc::downgrade(&engine.0);
        let tidy_up = move || {
            if let Some(core) = core.upgrade() {
                core.compress.request();
                core.collect.request();
            }
        };
        engine.0.storage.journals.on_new_base(tidy_up.clone());
        engine.0.storage.compactor.start(tidy_up)?;
        let core = engine.0.clone();
        engine.0.collect.start("collector", COLLECT_DELAY, move || {
            merges::write_wanted(&core).inspect(|due| core.collect.request_in(*due));
            core.collect_or_warn();
        })?;
        let core = engine.0.clone();
        engine.0.tick.start("monitor", TICK, move || core.look_after_sandboxes())?;
        let core = engine.0.clone();
        engine.0.save.start("saver", SAVE_DELAY, move || {
            if let Err(error) = core.save_checkpoints() {
                tracing::warn!("{error}");
                std::thread::sleep(SAVE_RETRY);
                core.save.request();
            }
        })?;
        let core = engine.0.clone();
        engine.0.compress.start("compressor", COMPRESS_DELAY, move || {
            // On Linux this is the thread's priority alone. Failing to lower it only costs latency.
            let _ = rustix::process::setpriority_process(None, 19);
            match core.store.compress_older_than(COMPRESS_DELAY) {
                Ok(next) => _ = next.inspect(|due| core.compress.request_in(*due)),
                Err(error) => tracing::warn!("cannot compress a layer: {error}"),
            }
            // A collection meanwhile has spared the layers that this held.
            core.collect.request();
        })?;
        [&engine.0.collect, &engine.0.compress].into_iter().for_each(Chore::request);
        engine.0.start_sharing()?;
        engine.0.start_alarms().map(|()| engine)
    }

    /// Whether pages arrive when first touched, rather than before a guest starts.
    pub fn is_lazy(&self) -> bool {
        self.0.runtime.pool.launcher.is_lazy()
    }

    /// Starts a sandbox from a template. The same name, template and shape again give the existing sandbox.
    /// [`Self::options_for`] gives the shape that a template was built with.
    pub fn create(&self, options: CreateOptions) -> Result<SandboxInfo> {
        self.0.create(&options.validated()?)
    }

    /// Boots the template for these options now, unless that has been done.
    pub fn prepare(&self, options: CreateOptions) -> Result<()> {
        let (_open, _) = (self.0.while_open()?, self.0.admit()?);
        self.0.template(&options.validated()?).map(drop)
    }

    /// Returns once the sandbox's state would survive a power cut. If that fails, the sandbox runs on. With a store,
    /// it returns once the bucket has that state too; if only this fails, the sandbox stays paused.
    pub fn pause(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.pause_with(sandbox, PauseOptions::default())
    }

    pub fn pause_with(&self, sandbox: &str, options: PauseOptions) -> Result<SandboxInfo> {
        let (core, found) = (&self.0, self.0.find(sandbox)?);
        let mut turn = core.turn(&found)?;
        let (info, record) = (core.pause_in(&mut turn, options, Cause::Asked)?, turn.status().record);
        drop(turn);
        core.acknowledge(format_args!("sandbox {sandbox} is paused"), |key| key.is_of(info.id.as_str()))?;
        core.check_not_overruled(&record).map(|()| core.placed(info))
    }

    /// Continues a paused sandbox, or takes an exited or interrupted one back to its last recovery point. If its disk
    /// is newer than that, the disk is kept as the checkpoint that [`SandboxInfo::other_side`] names.
    pub fn resume(&self, sandbox: &str) -> Result<SandboxInfo> {
        self.resume_with(sandbox, ResumeOptions::default())
    }

    pub fn resume_with(&self, sandbox: &str, options: ResumeOptions) -> Result<SandboxInfo> {
        let how = if options.reboot { Resumption::Reboot } else { Resumption::Recover };
        self.0.resume(&self.0.find(sandbox)?, how, |_| ()).map(|info| self.0.placed(info))
    }

    /// Changes the settings of a running or paused sandbox, and sees to it that it runs. Unlike
    /// [`Self::resume`], this refuses one that has exited or was interrupted.
    pub fn wake(&self, sandbox: &str, change: impl FnOnce(&mut Settings)) -> Result<SandboxInfo> {
        self.0.resume(&self.0.find(sandbox)?, Resumption::Wake, change).map(|info| self.0.placed(info))
    }

    /// The same, but any sandbox that does not run boots its newest disk. Its memory is kept as a checkpoint.
    pub fn wake_by_reboot(&self, sandbox: &str, change: impl FnOnce(&mut Settings)) -> Result<SandboxInfo> {
        self.0
            .resume(&self.0.find(sandbox)?, Resumption::RebootIfStopped, change)
            .map(|info| self.0.placed(info))
    }

    /// Changes a sandbox's settings, durably.
    pub fn configure(&self, sandbox: &str, change: impl FnOnce(&mut Settings)) -> Result<SandboxInfo> {
        self.0.configure_in(&self.0.turn(&self.0.find(sandbox)?)?, change).map(|info| self.0.placed(info))
    }

    /// Starts `count` copies of a checkpoint, or of a running or paused sandbox, which keeps its state. All
    /// start or none does.
    pub fn fork(&self, source: &str, count: usize) -> Result<Vec<SandboxInfo>> {
        self.fork_with(source, ForkOptions { count, settings: None })
    }

    pub fn fork_with(&self, source: &str, options: ForkOptions) -> Result<Vec<SandboxInfo>> {
        match self.0.find_either(source)? {
            Named::Sandbox(sandbox) => self.0.fork(&sandbox, options),
            Named::Checkpoint(checkpoint) => self.0.fork_checkpoint(&checkpoint, options),
        }
    }

    /// Keeps the present state of a running or paused sandbox. Returns once it is sealed, unless asked to wait.
    pub fn checkpoint(&self, sandbox: &str, options: CheckpointOptions) -> Result<CheckpointInfo> {
        let info = self.0.checkpoint(&self.0.find(sandbox)?, &options)?;
        if options.wait || options.replace {
            let wanted =
                |key: &Key| key.is_of(&info.id) || options.replace && matches!(key, Key::Checkpoint(_));
            self.0.acknowledge(format_args!("checkpoint {} is durable", info.id), wanted)?;
        }
        Ok(self.0.placed_checkpoint(info))
    }

    /// Ends and forgets a sandbox or a checkpoint. What was made from it is not affected.
    pub fn remove(&self, reference: &str) -> Result<()> {
        match self.0.find_either(reference)? {
            Named::Sandbox(sandbox) => self.0.remove(&sandbox),
            Named::Checkpoint(entry) => {
                self.0.remove_checkpoint(&entry)?;
                let own = Key::Checkpoint(entry.kept.checkpoint.id);
                self.0.acknowledge(format_args!("checkpoint {reference} is removed"), |key| *key == own)
            }
        }
    }

    /// Every checkpoint that was asked for, oldest first.
    pub fn checkpoints(&self) -> Vec<CheckpointInfo> {
        let mut all = self.0.checkpoints.read().all();
        all.sort_by_key(|entry| entry.kept.checkpoint.sealed_at);
        all.iter().map(|entry| self.0.placed_checkpoint(entry.info())).collect()
    }

    /// Every sandbox, oldest first.
    pub fn list(&self) -> Vec<SandboxInfo> {
        self.0.statuses().iter().map(|status| self.0.placed(status.record.info())).collect()
    }

    /// The sandbox with exactly this id or name. Unlike [`Self::inspect`], it costs next to nothing.
    pub fn sandbox(&self, reference: &str) -> Option<SandboxInfo> {
        let sandbox = self.0.sandboxes.read().exactly(reference)?;
        Some(self.0.placed(sandbox.status().record.info()))
    }

    /// The checkpoint with exactly this id or name.
    pub fn kept_checkpoint(&self, reference: &str) -> Option<CheckpointInfo> {
        self.0.checkpoints.read().exactly(reference).map(|entry| self.0.placed_checkpoint(entry.info()))
    }

    pub fn inspect(&self, sandbox: &str) -> Result<SandboxInfo> {
        let sandbox = self.0.find_to_show(sandbox)?;
        if sandbox.status().guest.is_some_and(|guest| guest.worker.has_exited()) {
            drop(self.0.turn(&sandbox)?);
        }
        let status = sandbox.status();
        // A worker that is just going has no figures.
        let worker = status.guest.and_then(|guest| {
            let stats = guest.worker.memory_stats().ok()?;
            Some(WorkerInfo {
                pid: guest.worker.pid(),
                lazy: self.is_lazy(),
                faults: stats.faults,
                fetched_pages: stats.fetched_pages,
                stored_pages: stats.stored_pages,
                private_pages: stats.private_pages,
                waiting: guest.worker.waiting(),
            })
        });
        Ok(SandboxInfo { worker, ..self.0.placed(status.record.info()) })
    }

    /// The last 64 KiB that the guest wrote to its console.
    pub fn logs(&self, sandbox: &str) -> Result<Vec<u8>> {
        let status = self.0.find_to_show(sandbox)?.status();
        let later = status.guest.map(|guest| guest.console.tail()).unwrap_or_default();
        Ok(join_tails(self.0.catalog.console(&status.record.id)?, &later))
    }

    /// A stream to the guest's agent, good for one operation of its protocol. Resumes a paused sandbox.
    pub fn connect(&self, sandbox: &str) -> Result<UnixStream> {
        self.agent(sandbox, true)
    }

    /// The same, but refuses a paused sandbox unless it has an idle time, and so sleeps and wakes by itself.
    pub fn connect_if_running(&self, sandbox: &str) -> Result<UnixStream> {
        self.agent(sandbox, false)
    }

    fn agent(&self, sandbox: &str, wake: bool) -> Result<UnixStream> {
        self.0.with_guest(&self.0.find(sandbox)?, wake, |guest| {
            if !guest.has_agent {
                return Err(Error::conflict(format!(
                    "sandbox {sandbox} is a probe guest, which runs no commands"
                )));
            }
            guest.agent(None)
        })
    }

    /// Takes over the guest's serial port. Resumes a paused sandbox.
    pub fn console(&self, sandbox: &str) -> Result<Console> {
        self.0.with_guest(&self.0.find(sandbox)?, true, |guest| Ok(guest.console.clone()))?.take_over()
    }

    /// What the store takes up, in all and for each thing in it.
    pub fn usage(&self) -> Result<Usage> {
        self.0.usage()
    }

    /// What is held in RAM only to make starts quick.
    pub fn caches(&self) -> Caches {
        self.0.runtime.caches()
    }

    /// Frees now what nothing needs, also from the layers of paused sandboxes. It empties the build cache, and ends
    /// kept workers and standbys.
    pub fn collect(&self) -> Result<Collection> {
        self.0.collect_thoroughly()
    }

    /// Reads everything that is stored, and names what is damaged. What can be made again is then dropped.
    pub fn verify(&self) -> Result<Verification> {
        self.0.verify()
    }

    /// Starts a worker, and has it try to get out.
    pub fn confinement(&self) -> Result<Confinement> {
        Ok(self.0.runtime.pool.launcher.try_confinement()?)
    }

    /// Does now what would soon be done in the background: saving, merging, collection, compression and workers.
    pub fn catch_up(&self) -> Result<()> {
        self.0.save_checkpoints()?;
        self.0.storage.compactor.catch_up();
        merges::write_wanted(&self.0);
        self.0.collect_now()?;
        self.0.store.compress()?;
        self.0.publish(|_| true)?;
        self.0.runtime.catch_up()
    }

    /// Ends builds, makes every sandbox and checkpoint durable, and starts no more. If that fails, the engine stays open.
    /// What a store does not take now is uploaded when the home is next opened.
    pub fn shut_down(&self) -> Result<()> {
        self.close()?;
        if self.0.shared.as_ref().is_none_or(|shared| shared.is_in_touch()) {
            self.0.leave().unwrap_or_else(|error| tracing::warn!("not all is in the bucket: {error}"));
        }
        Ok(())
    }

    /// The same, but succeeds only once the store has everything, so that the home can be deleted.
    pub fn drain(&self) -> Result<()> {
        self.close()?;
        let core = &self.0;
        let kept = if core.shared.is_some() { crate::recovery::keep_flushed_disks(core) } else { Ok(()) };
        let left = kept
            .and_then(|()| core.leave())
            .inspect_err(|_| core.gate.is_closed.store(false, Ordering::SeqCst));
        left.map_err(|error| error.during("every sandbox is paused, but not all is in the bucket"))
    }

    fn close(&self) -> Result<()> {
        let (core, _closing) = (&self.0, self.0.gate.closing.lock());
        core.gate.is_closed.store(true, Ordering::SeqCst);
        core.jobs.stop();
        let paused = || {
            // Whoever asked may not wait long, so the guests that run go first. Starts under way can take minutes.
            core.pause_all()?;
            let _no_starts = core.gate.starts.write();
            core.jobs.stop();
            core.save_checkpoints().and_then(|()| core.pause_all())
        };
        paused().inspect_err(|_| core.gate.is_closed.store(false, Ordering::SeqCst))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let core = &self.0;
        core.gate.is_closed.store(true, Ordering::SeqCst);
        core.alarms.close();
        core.policy.stop();
        core.storage.compactor.stop();
        core.store.stop_compressing();
        core.shared.as_ref().inspect(|shared| shared.stop_chores());
        core.tick.stop();
        core.save.stop();
        core.compress.stop();
        core.collect.stop();
        core.runtime.stop();
        let sandboxes = std::mem::take(&mut *core.sandboxes.write()).all();
        let guests: Vec<_> = sandboxes.iter().filter_map(|sandbox| sandbox.status().guest).collect();
        // No watcher may touch the catalog once the home is let go.
        sandboxes
            .iter()
            .filter_map(|sandbox| sandbox.take_turn().ok())
            .for_each(|mut turn| turn.mark_removed());
        guests.iter().for_each(|guest| guest.worker.kill());
        guests.into_iter().for_each(|guest| drop(guest.worker.wait()));
        core.collect_or_warn();
        // For what the lineage has not written yet.
        let _ = core.catalog.write(crate::catalog::Survives::Crash, |_| Ok(()));
        core.catalog.close();
        downtime::note_alive(&core.home);
        core.lock.lock().take();
    }
}

fn stopping() -> Error {
    Error::conflict("the daemon is stopping")
}

impl Core {
    /// Every sandbox's, oldest first.
    pub fn statuses(&self) -> Vec<Status> {
        let all = self.sandboxes.read().all();
        let mut statuses: Vec<_> = all.iter().map(|sandbox| sandbox.status()).collect();
        statuses.sort_by_key(|status| status.record.created_at);
        statuses
    }

    /// Keeps a shutdown from beginning, so that no guest starts behind its back.
    pub fn while_open(&self) -> Result<RwLockReadGuard<'_, ()>> {
        self.check_open()?;
        let starting = self.gate.starts.read();
        self.check_open().map(|()| starting)
    }

    /// Never waits.
    pub fn check_open(&self) -> Result<()> {
        if self.gate.is_closed.load(Ordering::SeqCst) { Err(stopping()) } else { Ok(()) }
    }

    /// Makes the checkpoint's files durable. Compressing them is left for later.
    pub fn persist(&self, checkpoint: &Checkpoint) -> Result<()> {
        let _phase = tracing::debug_span!("write");
        let _loan = self.storage.budget.lend(|| self.store.unsaved_bytes());
        self.store.persist(checkpoint).inspect(|()| self.compress.request()).map_err(Error::from)
    }
}
