//! The owner of all sandboxes and checkpoints, and the steps that their operations share.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::gate::Gate;
use super::registry::Registry;
use super::{Guest, Sandbox, SandboxGuard, Status, UserCheckpoint};
use crate::cluster::Ownership;
use crate::runtime::Runtime;
use crate::storage::{SandboxRecord, Storage, Survives};
use crate::team::Team;
use crate::util::BackgroundTask;
use crate::{Result, SandboxInfo, Settings};

type Observer = Box<dyn Fn(&Arc<Sandbox>) + Send + Sync>;

pub(crate) struct Sandboxes {
    pub registry: Registry,
    pub gate: Gate,
    pub runtime: Arc<Runtime>,
    pub storage: Arc<Storage>,
    pub ownership: Ownership,
    pub team: Team,
    /// The checkpoints that are not durable yet, oldest first.
    pub(super) unsaved: Mutex<VecDeque<Arc<UserCheckpoint>>>,
    pub(super) saver: BackgroundTask,
    on_change: OnceLock<Observer>,
    this: Weak<Self>,
}

impl Sandboxes {
    pub fn open(
        runtime: Arc<Runtime>,
        storage: Arc<Storage>,
        ownership: Ownership,
        team: Team,
    ) -> Result<Arc<Self>> {
        let registry = Registry::load(&storage.catalog)?;
        // The shapes that were paused last get spare workers.
        let mut statuses = registry.statuses();
        statuses.sort_by_key(|status| status.record.checkpoint.sealed_at);
        let pool = &runtime.workers.pool;
        for Status { record, .. } in statuses {
            pool.expect(&pool.spec(record.shape)?);
        }
        Ok(Arc::new_cyclic(|this| Self {
            registry,
            gate: Gate::default(),
            runtime,
            storage,
            ownership,
            team,
            unsaved: Mutex::default(),
            saver: BackgroundTask::default(),
            on_change: OnceLock::new(),
            this: this.clone(),
        }))
    }

    /// `observer` hears of each sandbox that starts, pauses or gets other settings. It must not wait.
    pub fn on_change(&self, observer: impl Fn(&Arc<Sandbox>) + Send + Sync + 'static) {
        let _ = self.on_change.set(Box::new(observer));
    }

    /// Waits for the sandbox's lock, and first takes note of a guest that has ended meanwhile.
    pub fn lock<'a>(&self, sandbox: &'a Arc<Sandbox>) -> Result<SandboxGuard<'a>> {
        let mut guard = sandbox.lock()?;
        self.note_ending(&mut guard);
        Ok(guard)
    }

    /// The same, but gives nothing if another operation holds the lock for all of `timeout`.
    pub fn lock_within<'a>(
        &self,
        sandbox: &'a Arc<Sandbox>,
        timeout: Duration,
    ) -> Option<Result<SandboxGuard<'a>>> {
        let mut locked = sandbox.lock_within(timeout)?;
        if let Ok(guard) = &mut locked {
            self.note_ending(guard);
        }
        Some(locked)
    }

    /// Shows callers what the catalog now says of the sandbox.
    pub(super) fn publish(&self, guard: &SandboxGuard<'_>, record: SandboxRecord, guest: Option<Arc<Guest>>) {
        self.registry.deadlines.set(record.id.as_str(), record.due_ms());
        guard.set(record, guest);
        self.notify(guard.sandbox);
    }

    pub(super) fn notify(&self, sandbox: &Arc<Sandbox>) {
        if let Some(observer) = self.on_change.get() {
            observer(sandbox);
        }
    }

    /// Makes `guest` the sandbox's, and sees to it that its end is noticed.
    pub(super) fn install(&self, guard: &mut SandboxGuard<'_>, record: SandboxRecord, guest: Arc<Guest>) {
        guard.note_vm(&guest.vm);
        guard.pass_all_seals();
        // First, or a look at the running sandboxes could find it without a guest, and strike it off.
        guard.set(record.clone(), Some(guest.clone()));
        self.registry.note_started(&record.id, guard.sandbox);
        self.publish(guard, record, Some(guest.clone()));

        let sandboxes = self.this.clone();
        let sandbox = Arc::downgrade(guard.sandbox);
        let is_watched = guest.worker().when_ended(move || {
            if let Some((sandboxes, sandbox)) = sandboxes.upgrade().zip(sandbox.upgrade()) {
                drop(sandboxes.lock(&sandbox));
            }
        });
        if !is_watched {
            self.note_ending(guard);
        }
    }

    /// Changes a sandbox's settings, durably.
    pub fn configure(
        &self,
        guard: &SandboxGuard<'_>,
        change: impl FnOnce(&mut Settings),
    ) -> Result<SandboxInfo> {
        self.configure_as(guard, Some("sandbox.updated"), change)
    }

    /// The same with another kind of event, or none.
    pub fn configure_as(
        &self,
        guard: &SandboxGuard<'_>,
        kind: Option<&str>,
        change: impl FnOnce(&mut Settings),
    ) -> Result<SandboxInfo> {
        let Status { record: before, guest } = guard.status();
        let mut record = before.with_settings(change)?;
        let retention = record.settings.lifetime.retention_seconds;
        let was_counting =
            before.expires_ms().is_some() && before.settings.lifetime.retention_seconds == retention;
        if record.expires_ms().is_some() && !was_counting {
            record = record.with_settings(|settings| settings.lifetime.retain_for(retention))?;
        }
        if record.settings == before.settings {
            return Ok(record.info());
        }
        let [old, new] = [&before.settings, &record.settings];
        ensure!(
            guest.is_none() || new.mounts == old.mounts,
            conflict!("a sandbox's mounts change only while it is paused")
        );
        if new.mounts != old.mounts || new.traffic.headers != old.traffic.headers {
            self.team.check_settings(&record.project, new)?;
        }
        // If a power cut takes back only a nearer deadline, the sandbox lives a little longer.
        let is_harmless_to_lose = only_nears_deadline(&before.settings, &record.settings);
        let survives = if is_harmless_to_lose { Survives::Crash } else { Survives::PowerCut };
        let _owned =
            if guest.is_none() { Some(self.ownership.acquire(&record.id, Some(&record))?) } else { None };
        let guest_to_tell = guest.clone().filter(|_| new.traffic != old.traffic || new.env != old.env);
        guest_to_tell.iter().try_for_each(|guest| guest.vm.check_authority(new.uses_proxy()))?;
        let policy = guest_to_tell.as_ref().map(|_| self.team.policy(&record)).transpose()?;
        self.storage.catalog.write(survives, |change| {
            change.update_sandbox(&record, None)?;
            kind.map_or(Ok(()), |kind| change.log(&record.event(kind)))
        })?;
        self.publish(guard, record.clone(), guest);
        if let Some((guest, (policy, authority))) = guest_to_tell.zip(policy) {
            guest.vm.set_policy(policy, authority)?;
        }
        Ok(record.info())
    }

    /// Gives a name to a sandbox that has none. The caller holds the naming lock.
    pub fn name(&self, guard: &SandboxGuard<'_>, name: String) -> Result<()> {
        let Status { mut record, guest } = guard.status();
        record.name = Some(name);
        self.storage.catalog.write(Survives::Crash, |change| change.name_sandbox(&record))?;
        guard.set(record, guest);
        self.registry.add_sandbox(guard.sandbox);
        Ok(())
    }

    /// Gives a sandbox that does not run the state that another daemon left it in. The catalog has `record` already.
    pub fn adopt(&self, guard: &mut SandboxGuard<'_>, record: SandboxRecord) {
        guard.pass_all_seals();
        self.publish(guard, record, None);
    }
}

fn only_nears_deadline(old: &Settings, new: &Settings) -> bool {
    let mut moved = old.clone();
    moved.lifetime.deadline_ms = new.lifetime.deadline_ms;
    moved.lifetime.timeout_seconds = new.lifetime.timeout_seconds;
    new.lifetime.deadline_ms.is_some() && new.lifetime.deadline_ms < old.lifetime.deadline_ms && moved == *new
}
