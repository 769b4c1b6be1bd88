//! New sandboxes, from a template, a checkpoint or another sandbox.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use forkling_snapshot::Checkpoint;

use super::{Guest, Sandbox, Sandboxes, Sealed, Status, UserCheckpoint, state};
use crate::cluster::Seed;
use crate::runtime::{Reservation, SealTarget, Source, Vm, end_all};
use crate::storage::{CheckpointRecord, Durable, FlushedDisk, Key, SandboxRecord, Survives};
use crate::util::in_parallel;
use crate::{Annotations, CreateOptions, ForkOptions, Project, Result, SandboxId, SandboxInfo, State};

pub(crate) const MAX_FORKS: usize = 4096;
const MAX_SANDBOXES: usize = 100_000;

/// The records of the children of `source`.
fn children_of(source: &CheckpointRecord, options: ForkOptions) -> Result<Vec<SandboxRecord>> {
    let labels = Annotations { labels: options.labels, ..Annotations::default() };
    let settings =
        Arc::new(labels.applied_to(options.settings.unwrap_or_else(|| source.settings.inherited()))?);
    let child = || SandboxRecord {
        parent: Some(source.sandbox.clone()),
        ..state::created(&source.project, &source.template, source.shape, source.checkpoint, settings.clone())
    };
    Ok(std::iter::repeat_with(child).take(options.count).collect())
}

impl Sandboxes {
    /// Starts a sandbox from the checkpoint that `template` gives, unless one that fits `options` has the name.
    pub fn create(
        &self,
        project: &Project,
        options: &CreateOptions,
        template: impl FnOnce() -> Result<(Durable, Arc<Checkpoint>)>,
    ) -> Result<SandboxInfo> {
        let _open = self.gate.enter()?;
        let _operation = tracing::debug_span!("create");
        if let Some(existing) = self.existing(project, options)? {
            return Ok(existing);
        }
        self.team.check_settings(project, &options.settings)?;
        let id = SandboxId::random();
        let _admission = self.admit_guests(project, vec![(id.clone(), options.shape)])?;
        let _reservation = self.admit(project, &ForkOptions::default())?;
        let (durable, checkpoint) = template()?;
        self.storage.hot.used(&checkpoint);

        let _naming = options.name.as_ref().map(|_| self.registry.lock_names());
        if let Some(existing) = self.existing(project, options)? {
            return Ok(existing);
        }
        if let Some(name) = &options.name {
            self.registry.check_name_is_free(project, name)?;
        }
        let claim =
            self.ownership.claim_name(project, options.name.as_deref(), Key::Sandbox(id.to_string()))?;
        let record = SandboxRecord {
            id,
            name: options.name.clone(),
            ..state::created(
                project,
                &options.template,
                options.shape,
                durable,
                options.settings.clone().into(),
            )
        };
        self.register_root(&record, &checkpoint, options.cpu_budget_ms.map(Duration::from_millis))?;
        let created = self.start_all(&checkpoint, &[record], None, None);
        let info = created.map_err(|error| error.during("cannot create a sandbox"))?.remove(0);
        claim.keep();
        Ok(info)
    }

    /// The sandbox that already has the name, if it is what the options ask for.
    fn existing(&self, project: &Project, options: &CreateOptions) -> Result<Option<SandboxInfo>> {
        let Some(sandbox) = options.name.as_ref().and_then(|name| self.registry.exact_sandbox(project, name))
        else {
            return Ok(None);
        };
        let record = sandbox.record();
        let budget = self.storage.catalog.lineage().budget(record.id.as_str()).map(|budget| budget.limit);
        let difference = if record.template != options.template || record.shape != options.shape {
            &format!("from {} with {}", record.template, record.shape)
        } else if record.settings.traffic != options.settings.traffic {
            "with other network rules"
        } else if record.settings.mounts != options.settings.mounts {
            "with other mounts"
        } else if !options.settings.env.is_empty() && options.settings.env != record.settings.env {
            "with other variables"
        } else if options.settings.idle_ms.is_some_and(|ms| Some(ms) != record.settings.idle_ms) {
            "with another idle time"
        } else if options.cpu_budget_ms.is_some_and(|ms| Some(Duration::from_millis(ms)) != budget) {
            "with another CPU budget"
        } else {
            return Ok(Some(self.ownership.annotate(record.info())));
        };
        let name = record.label();
        Err(conflict!("the name {name} belongs to a sandbox {difference}; remove it or choose another name"))
    }

    /// Starts copies of a running or paused sandbox. All start or none does.
    pub fn fork(&self, sandbox: &Arc<Sandbox>, options: ForkOptions) -> Result<Vec<SandboxInfo>> {
        let _open = self.gate.enter()?;
        let _operation = tracing::debug_span!("fork");
        ensure!(
            !options.reboot,
            invalid!("only a checkpoint is forked with a reboot; take one, or use `resume --reboot`")
        );
        let _reservation = self.admit(&sandbox.record().project, &options)?;
        let guard = self.lock(sandbox)?;
        let Status { record: parent, guest } = guard.status();
        ensure!(guest.is_some() || parent.state == State::Paused, parent.refusal());
        // Until its own first recovery point, a child rests on its parent's durable checkpoint and flushed disk.
        let children = children_of(&CheckpointRecord::of_sandbox(&parent, parent.checkpoint), options)?;
        let fork = || {
            self.check_budget(parent.id.as_str())?;
            let _admission = self.admit_all(&children)?;
            let deleted = self.deleted_files(&parent.project, &parent.settings);
            let held = deleted.hold();
            let Sealed { checkpoint, mark } = match &guest {
                Some(guest) => {
                    // The children would read back whatever went to the store.
                    let target = SealTarget::in_ram(guest.worker(), |bytes| self.reserve_memory(bytes))?;
                    guest.seal_and_run_on(&self.runtime, &self.storage, target, Some(&parent.id))?
                }
                None => Sealed { checkpoint: self.load_hot(parent.checkpoint)?, mark: None },
            };
            let flushed = mark.and_then(|mark| mark.flushed);
            self.register_children(&children, parent.id.as_str(), None, flushed.as_ref())?;
            children.iter().for_each(|child| deleted.share(parent.id.as_str(), child.id.as_str()));
            drop((held, guard));
            self.start_all(&checkpoint, &children, guest.as_ref().map(|guest| &guest.vm), flushed)
        };
        fork().map_err(|error| error.during(format_args!("cannot fork sandbox {}", parent.label())))
    }

    /// The same for a checkpoint.
    pub fn fork_checkpoint(&self, source: &UserCheckpoint, options: ForkOptions) -> Result<Vec<SandboxInfo>> {
        let _open = self.gate.enter()?;
        let _operation = tracing::debug_span!("fork");
        let _reservation = self.admit(&source.record().project, &options)?;
        let reboot = options.reboot;
        let mut children = children_of(&source.record(), options)?;
        let _admission = self.admit_all(&children)?;
        let registered = self.while_durable(source, || {
            self.check_budget(&source.id())?;
            let mut checkpoint = self.load_hot(source.record().checkpoint)?;
            if reboot {
                checkpoint = self.synced_files(&children[0], &checkpoint)?;
                self.storage.gc.request();
                self.storage.persist(&checkpoint)?;
                let durable = Durable::now(&checkpoint);
                children.iter_mut().for_each(|child| child.checkpoint = durable);
            }
            self.register_children(&children, &source.id(), reboot.then_some(&checkpoint), None)?;
            let deleted = self.deleted_files(&source.record().project, &source.record().settings);
            children.iter().for_each(|child| deleted.share(&source.id(), child.id.as_str()));
            Ok(checkpoint)
        });
        let forked = registered.and_then(|checkpoint| self.start_all(&checkpoint, &children, None, None));
        forked.map_err(|error| error.during(format_args!("cannot fork checkpoint {}", source.label())))
    }

    /// The same for a state that a daemon of the fleet has put into the bucket.
    pub fn fork_seed(
        &self,
        seed: &Seed,
        checkpoint: &Arc<Checkpoint>,
        options: ForkOptions,
    ) -> Result<Vec<SandboxInfo>> {
        let _open = self.gate.enter()?;
        let _operation = tracing::debug_span!("fork");
        let _reservation = self.admit(&seed.record.project, &options)?;
        let children = children_of(&seed.record, options)?;
        let _admission = self.admit_all(&children)?;
        self.runtime.check_startable(checkpoint)?;
        self.storage.hot.used(checkpoint);
        children
            .iter()
            .for_each(|child| self.storage.catalog.lineage().add_under(child.id.as_str(), &seed.ancestors));
        self.register_children(&children, &seed.source, Some(checkpoint), None)?;
        let forked = self.start_all(checkpoint, &children, None, None);
        forked.map_err(|error| error.during(format_args!("cannot fork {}", seed.source)))
    }

    fn load_hot(&self, durable: Durable) -> Result<Arc<Checkpoint>> {
        let checkpoint = self.storage.store.load(durable.id)?;
        self.storage.hot.used(&checkpoint);
        Ok(checkpoint)
    }

    /// Refuses new sandboxes that pass a limit or do not fit the host.
    fn admit(
        &self,
        project: &Project,
        ForkOptions { count, settings, .. }: &ForkOptions,
    ) -> Result<Reservation> {
        if let Some(settings) = settings {
            settings.check()?;
            self.team.check_settings(project, settings)?;
        }
        let is_in_range = (1..=MAX_FORKS).contains(count);
        ensure!(is_in_range, invalid!("one fork makes 1 to {MAX_FORKS} sandboxes, not {count}"));
        let has_room = self.registry.sandbox_count() + count <= MAX_SANDBOXES;
        ensure!(has_room, invalid!("a home holds at most {MAX_SANDBOXES} sandboxes; remove some first"));
        self.team.check_stored(project, 0)?;
        let reservation = self.reserve_starts(*count)?;
        self.ownership.admit()?;
        Ok(reservation)
    }

    /// Adds to the catalog a sandbox that starts from the template `checkpoint`.
    fn register_root(
        &self,
        record: &SandboxRecord,
        checkpoint: &Checkpoint,
        budget: Option<Duration>,
    ) -> Result<()> {
        let catalog = &self.storage.catalog;
        let mut lineage = catalog.lineage();
        lineage.add(record.id.as_str(), None);
        lineage.limit(record.id.as_str(), budget).expect("it has no descendants");
        drop(lineage);
        let event = record.event("sandbox.created");
        let mut added = catalog
            .write(Survives::Crash, |change| change.add_sandbox(record).and_then(|()| change.log(&event)));
        // A template that was rebuilt or removed just now has taken its checkpoint's row with it.
        if added.is_err() && !catalog.has(checkpoint.id()) {
            added = catalog.write(Survives::PowerCut, |change| {
                change.add_checkpoint(checkpoint, record.checkpoint.sealed_at)?;
                change.add_sandbox(record)?;
                change.log(&event)
            });
        }
        added.inspect_err(|_| catalog.lineage().remove(record.id.as_str()))
    }

    /// `unlisted` is their checkpoint if the catalog lacks it, and `flushed` their parent's flushed disk.
    fn register_children(
        &self,
        records: &[SandboxRecord],
        source: &str,
        unlisted: Option<&Checkpoint>,
        flushed: Option<&FlushedDisk>,
    ) -> Result<()> {
        let catalog = &self.storage.catalog;
        let mut lineage = catalog.lineage();
        for record in records {
            if !lineage.has(record.id.as_str()) {
                lineage.add(record.id.as_str(), Some(source));
            }
        }
        drop(lineage);
        let added = catalog.write(Survives::Crash, |change| {
            if let Some(checkpoint) = unlisted {
                change.add_checkpoint(checkpoint, records[0].checkpoint.sealed_at)?;
            }
            for record in records {
                change.add_sandbox(record)?;
                change.log(&record.event("sandbox.forked").with_source(source))?;
            }
            let Some(FlushedDisk { base, log_end }) = flushed else { return Ok(()) };
            // The parent may have moved on to another base.
            change.add_checkpoint(base, SystemTime::now())?;
            let mut ids = records.iter().map(|record| &record.id);
            ids.try_for_each(|id| change.put_flushed_disk(id, base.id(), Some(*log_end)))
        });
        added.inspect_err(|_| self.remove_from_lineage(records))
    }

    fn remove_from_lineage(&self, records: &[SandboxRecord]) {
        for record in records {
            self.storage.catalog.lineage().remove(record.id.as_str());
        }
    }

    /// Starts sandboxes that the catalog already lists, and lets callers see them. If one fails, all go.
    /// `parent` is the running guest that `checkpoint` was sealed from, if it is in RAM alone.
    fn start_all(
        &self,
        checkpoint: &Arc<Checkpoint>,
        records: &[SandboxRecord],
        parent: Option<&Arc<Vm>>,
        flushed: Option<FlushedDisk>,
    ) -> Result<Vec<SandboxInfo>> {
        let vms = self.start_vms(checkpoint, records).or_else(|error| {
            self.storage.catalog.write_freeing(|change| {
                records.iter().try_for_each(|record| {
                    change.remove_sandbox(&record.id)?;
                    change.log(
                        &record.event("sandbox.removed").because(format_args!("it did not start: {error}")),
                    )
                })
            })?;
            self.remove_from_lineage(records);
            Err(error)
        })?;
        let family = |parent| vms.iter().chain([parent]).map(|vm| Arc::downgrade(&vm.worker)).collect();
        let source = parent.map(family).map_or(Source::Stored, Source::Running);
        self.runtime.workers.want_standby(vms[0].worker.spec(), checkpoint, source);
        let mut infos = Vec::new();
        for (record, vm) in records.iter().zip(vms) {
            let sandbox = Sandbox::new(record.clone());
            let mut guard = sandbox.lock()?;
            // First, or a deadline that passed at once would not find it.
            self.registry.add_sandbox(&sandbox);
            let guest = Guest::new(&self.storage, record, vm, checkpoint, flushed.clone());
            self.install(&mut guard, record.clone(), guest);
            infos.push(self.ownership.annotate(guard.record().info()));
        }
        Ok(infos)
    }

    /// After a failure, no further guest is started, and those that were are gone.
    fn start_vms(&self, checkpoint: &Checkpoint, records: &[SandboxRecord]) -> Result<Vec<Arc<Vm>>> {
        let failure = OnceLock::new();
        let start = |record: &SandboxRecord| {
            if failure.get().is_some() {
                return None;
            }
            let options = self.team.vm_options(record);
            let started = options.and_then(|options| self.runtime.start(checkpoint, options, |_| Ok(())));
            started.map_err(|error| failure.set(error)).ok()
        };
        let vms: Vec<_> = in_parallel(records, start).into_iter().flatten().collect();
        let Some(error) = failure.into_inner() else { return Ok(vms) };
        end_all(vms.iter().map(|vm| &*vm.worker));
        Err(error)
    }
}
