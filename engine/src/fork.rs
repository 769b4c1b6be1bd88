//! New sandboxes, from a template, a checkpoint or another sandbox.

use std::num::NonZero;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, SystemTime};

use forkling_snapshot::Checkpoint;

use crate::catalog::{Kept, Record, Survives};
use crate::checkpoint::KeptCheckpoint;
use crate::engine::Core;
use crate::guest::{Guest, Sealed};
use crate::runtime::{Reservation, Source};
use crate::sandbox::{Sandbox, Status};
use crate::storage::FlushedDisk;
use crate::{CreateOptions, Error, ForkOptions, Result, SandboxId, SandboxInfo, Settings, State};

const MAX_FORKS: usize = 4096;
const MAX_SANDBOXES: usize = 100_000;

/// Twice the processors, since starting or pausing a guest is partly waiting.
static THREADS: LazyLock<usize> =
    LazyLock::new(|| 2 * thread::available_parallelism().map_or(1, NonZero::get));

/// Maps `items` in order, on other threads too if there are several.
pub(crate) fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    on_threads(*THREADS, items, work)
}

/// The same with at most so many at a time.
pub(crate) fn on_threads<T: Sync, R: Send>(
    threads: usize,
    items: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let run = || {
        let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < items.len());
        Vec::from_iter(std::iter::from_fn(claim).map(|index| (index, work(&items[index]))))
    };
    let mut done = thread::scope(|scope| {
        // A thread that cannot start only makes the job slower.
        let helpers = (1..items.len().min(threads))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, run).ok());
        let helpers: Vec<_> = helpers.collect();
        let mut done = run();
        for helper in helpers {
            done.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        done
    });
    done.sort_unstable_by_key(|(index, _)| *index);
    done.into_iter().map(|(_, result)| result).collect()
}

impl Core {
    pub(crate) fn create(&self, options: &CreateOptions) -> Result<SandboxInfo> {
        let (_open, _operation) = (self.while_open()?, tracing::debug_span!("create"));
        options.name.as_deref().map(|name| self.catch_up_on(name)).transpose()?;
        if let Some(existing) = self.existing(options)? {
            return Ok(existing);
        }
        let _room = self.reserve_sandboxes(1)?;
        self.admit()?;
        let (durable, checkpoint) = self.template(options)?;
        self.hot.used(&checkpoint);

        let _naming = options.name.as_ref().map(|_| self.naming.lock());
        if let Some(existing) = self.existing(options)? {
            return Ok(existing);
        }
        options.name.as_deref().map(|name| self.check_name_is_free(name)).transpose()?;
        let records = [Record {
            id: SandboxId::random(),
            name: options.name.clone(),
            template: options.template.clone(),
            shape: options.shape,
            parent: None,
            created_at: SystemTime::now(),
            state: State::Running,
            reason: None,
            checkpoint: durable,
            settings: options.settings.clone().into(),
        }];
        let (id, mut lineage) = (records[0].id.as_str(), self.catalog.lineage());
        lineage.add(id, None);
        lineage.limit(id, options.cpu_budget_ms.map(Duration::from_millis)).expect("it has no descendants");
        drop(lineage);
        // A template that was rebuilt or removed just now has taken its checkpoint's row with it.
        let registered = self.catalog.write(Survives::Crash, |change| change.add_sandbox(&records[0]));
        let registered = registered.or_else(|error| match self.catalog.has(durable.id) {
            true => Err(error),
            false => self.catalog.write(Survives::PowerCut, |change| {
                change.add_checkpoint(&checkpoint, durable.sealed_at)?;
                change.add_sandbox(&records[0])
            }),
        });
        registered.inspect_err(|_| self.forget(id))?;
        let mut created = self
            .start_all(&checkpoint, &records, None, None)
            .map_err(|error| error.during("cannot create a sandbox"))?;
        Ok(created.remove(0))
    }

    /// The sandbox that already has the name, if it is what the options ask for.
    fn existing(&self, options: &CreateOptions) -> Result<Option<SandboxInfo>> {
        let Some(sandbox) = options.name.as_ref().and_then(|name| self.sandboxes.read().exactly(name)) else {
            return Ok(None);
        };
        let record = sandbox.status().record;
        if (&record.template, record.shape) == (&options.template, options.shape) {
            let budget = self.catalog.lineage().budget(record.id.as_str()).map(|budget| budget.limit);
            let differences = [
                (record.settings.traffic != options.settings.traffic, "other network rules"),
                (
                    options.settings.idle_ms.is_some_and(|ms| Some(ms) != record.settings.idle_ms),
                    "another idle time",
                ),
                (
                    options.cpu_budget_ms.is_some_and(|ms| Some(Duration::from_millis(ms)) != budget),
                    "another CPU budget",
                ),
            ];
            if let Some((_, what)) = differences.iter().find(|(differs, _)| *differs) {
                return Err(Error::conflict(format!(
                    "the name {} belongs to a sandbox with {what}; remove it or choose another name",
                    record.label()
                )));
            }
            return Ok(Some(self.placed(record.info())));
        }
        Err(Error::conflict(format!(
            "the name {} belongs to a sandbox from {} with {}; remove it or choose another name",
            record.label(),
            record.template,
            record.shape
        )))
    }

    /// `flushed` is their parent's flushed disk.
    fn register(&self, records: &[Record], source: &str, flushed: Option<&FlushedDisk>) -> Result<()> {
        records.iter().for_each(|record| self.catalog.lineage().add(record.id.as_str(), Some(source)));
        self.catalog
            .write(Survives::Crash, |change| {
                records.iter().try_for_each(|record| change.add_sandbox(record))?;
                let Some(FlushedDisk { base, log_end }) = flushed else { return Ok(()) };
                // The parent may have moved on to another base.
                change.add_checkpoint(base, SystemTime::now())?;
                records
                    .iter()
                    .try_for_each(|record| change.put_flushed_disk(&record.id, base.id(), Some(*log_end)))
            })
            .inspect_err(|_| records.iter().for_each(|record| self.forget(record.id.as_str())))
    }

    fn reserve_sandboxes(&self, more: usize) -> Result<Reservation> {
        if !(1..=MAX_FORKS).contains(&more) {
            return Err(Error::invalid(format!("one fork makes 1 to {MAX_FORKS} sandboxes, not {more}")));
        }
        if self.sandboxes.read().len() + more > MAX_SANDBOXES {
            return Err(Error::invalid(format!(
                "a home holds at most {MAX_SANDBOXES} sandboxes; remove some first"
            )));
        }
        self.reserve_starts(more)
    }

    pub(crate) fn fork_checkpoint(
        &self,
        entry: &KeptCheckpoint,
        options: ForkOptions,
    ) -> Result<Vec<SandboxInfo>> {
        let (_open, _operation) = (self.while_open()?, tracing::debug_span!("fork"));
        let ForkOptions { count, settings: chosen } = options;
        chosen.as_ref().map(Settings::check).transpose()?;
        let _room = self.reserve_sandboxes(count)?;
        self.admit()?;
        let Kept { checkpoint, name: _, sandbox, template, shape, settings, expires_ms: _ } = &entry.kept;
        let settings = chosen.map_or_else(|| settings.clone(), Arc::new);
        let child = |_| Record {
            id: SandboxId::random(),
            name: None,
            template: template.clone(),
            shape: *shape,
            parent: Some(sandbox.clone()),
            created_at: SystemTime::now(),
            state: State::Running,
            reason: None,
            checkpoint: *checkpoint,
            settings: settings.clone(),
        };
        let children: Vec<_> = (0..count).map(child).collect();
        let loaded = self.with_durable(entry, || {
            self.check_budget(&checkpoint.id.to_string())?;
            let loaded = self.store.load(checkpoint.id).inspect(|loaded| self.hot.used(loaded))?;
            self.register(&children, &checkpoint.id.to_string(), None).map(|()| loaded)
        });
        let forked = loaded.and_then(|loaded| self.start_all(&loaded, &children, None, None));
        forked.map_err(|error| error.during(format_args!("cannot fork checkpoint {}", entry.label())))
    }

    pub(crate) fn fork(&self, sandbox: &Arc<Sandbox>, options: ForkOptions) -> Result<Vec<SandboxInfo>> {
        let (_open, _operation) = (self.while_open()?, tracing::debug_span!("fork"));
        let ForkOptions { count, settings: chosen } = options;
        chosen.as_ref().map(Settings::check).transpose()?;
        let _room = self.reserve_sandboxes(count)?;
        self.admit()?;
        let turn = self.turn(sandbox)?;
        let Status { record: parent, guest } = turn.status();
        if guest.is_none() && parent.state != State::Paused {
            return Err(parent.refusal());
        }
        let settings = Arc::new(chosen.unwrap_or_else(|| parent.settings.inherited()));
        // Until its own first recovery point, a child rests on its parent's durable checkpoint and flushed disk.
        let child = |_| Record {
            id: SandboxId::random(),
            name: None,
            parent: Some(parent.id.clone()),
            created_at: SystemTime::now(),
            state: State::Running,
            reason: None,
            settings: settings.clone(),
            ..parent.clone()
        };
        let children: Vec<_> = (0..count).map(child).collect();

        let forked = || {
            self.check_budget(parent.id.as_str())?;
            let Sealed { checkpoint, mark } = match &guest {
                Some(guest) => guest.seal_briefly(self, Some(&parent.id), guest.room_to_fork(self)?)?,
                None => {
                    let checkpoint =
                        self.store.load(parent.checkpoint.id).inspect(|loaded| self.hot.used(loaded))?;
                    Sealed { checkpoint, mark: None }
                }
            };
            let flushed = mark.and_then(|mark| mark.flushed);
            self.register(&children, parent.id.as_str(), flushed.as_ref())?;
            drop(turn);
            self.start_all(&checkpoint, &children, guest.as_deref(), flushed)
        };
        forked().map_err(|error| error.during(format_args!("cannot fork sandbox {}", parent.label())))
    }

    /// Starts sandboxes that the catalog already lists, and lets callers see them. If one fails, all go.
    /// `parent` is the running guest that `checkpoint` was sealed from, if it is in RAM alone.
    fn start_all(
        &self,
        checkpoint: &Arc<Checkpoint>,
        records: &[Record],
        parent: Option<&Guest>,
        flushed: Option<FlushedDisk>,
    ) -> Result<Vec<SandboxInfo>> {
        let failed = AtomicBool::new(false);
        let started = in_parallel(records, |record| {
            let start = || Guest::start(self, checkpoint, record, |_| Ok(()));
            (!failed.load(Ordering::Relaxed))
                .then(|| start().inspect_err(|_| failed.store(true, Ordering::Relaxed)))
        });
        let (mut guests, mut failure) = (Vec::new(), None);
        for result in started.into_iter().flatten() {
            result.map_or_else(|error| _ = failure.get_or_insert(error), |guest| guests.push(guest));
        }
        if let Some(error) = failure {
            guests.iter().for_each(|guest| guest.worker.kill());
            guests.iter().for_each(|guest| drop(guest.worker.wait()));
            self.catalog.write_freeing(|change| {
                records.iter().try_for_each(|record| change.remove_sandbox(&record.id))
            })?;
            records.iter().for_each(|record| self.forget(record.id.as_str()));
            return Err(error);
        }
        let source = parent.map_or(Source::Stored, |parent| {
            let family = guests.iter().map(Arc::as_ref).chain([parent]);
            Source::Running(family.map(|guest| Arc::downgrade(&guest.worker)).collect())
        });
        self.runtime.want_standby(guests[0].worker.spec(), checkpoint, source);
        let mut infos = Vec::new();
        for (record, guest) in records.iter().zip(guests) {
            let sandbox = Sandbox::new(record.clone());
            guest
                .journal
                .get_or_init(|| self.storage.journals.begin(&record.id, guest.has_agent, flushed.clone()));
            let mut turn = sandbox.take_turn()?;
            // First, or an alarm that rang at once would not find it.
            self.sandboxes.write().insert(record.id.to_string(), record.name.clone(), sandbox.clone());
            self.install(&mut turn, record.clone(), guest);
            infos.push(turn.status().record.info());
        }
        Ok(infos)
    }
}
