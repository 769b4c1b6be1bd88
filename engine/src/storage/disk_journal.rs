//! Makes what a guest flushes durable, without sealing its memory.
//!
//! A sandbox has a *flushed disk* exactly while its guest has flushed since its durable checkpoint was sealed. That is a
//! checkpoint of files alone, its *base*, and a log of later flushes. A first or large flush stores a new base.
//!
//! A flush never takes the sandbox's lock, since whoever has that may be waiting for the guest to stop.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use forkling_snapshot::{Checkpoint, CheckpointId, Disk, DiskLog, Image, Sizes, Store};
use forkling_vmm::Flusher;
use parking_lot::Mutex;

use super::catalog::{Catalog, Survives};
use crate::runtime::files_only;
use crate::{Error, Result, SandboxId};

/// The folder of logs, each named after its base.
pub(crate) struct Journals {
    folder: PathBuf,
    store: Store,
    catalog: Arc<Catalog>,
    on_new_base: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// A disk as it was at one flush.
#[derive(Clone)]
pub(crate) struct FlushedDisk {
    pub base: Arc<Checkpoint>,
    /// How much of the base's log belongs to it.
    pub log_end: u64,
}

/// One run of one sandbox's guest.
pub(crate) struct DiskJournal {
    journals: Arc<Journals>,
    sandbox: SandboxId,
    has_agent: bool,
    /// Changed only while `state` is locked.
    flushes: AtomicU64,
    /// Locked before the catalog.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What the catalog and the log say.
    flushed: Option<FlushedDisk>,
    /// Without one, the next flush stores a new base.
    log: Option<DiskLog>,
    /// Another guest has taken this one's place.
    is_closed: bool,
    is_failing: bool,
}

/// A journal at the instant of a seal.
pub(crate) struct JournalMark {
    journal: Arc<DiskJournal>,
    flushes: u64,
    pub flushed: Option<FlushedDisk>,
}

impl Journals {
    pub fn new(folder: PathBuf, store: &Store, catalog: &Arc<Catalog>) -> Arc<Self> {
        Arc::new(Self {
            folder,
            store: store.clone(),
            catalog: catalog.clone(),
            on_new_base: OnceLock::new(),
        })
    }

    /// `notify` hears when there are layers to compress, and perhaps an old base to collect.
    pub fn on_new_base(&self, notify: impl Fn() + Send + Sync + 'static) {
        let _ = self.on_new_base.set(Box::new(notify));
    }

    fn path(&self, base: CheckpointId) -> PathBuf {
        self.folder.join(format!("{base}.log"))
    }

    /// `inherited` is what the catalog has for a new fork.
    pub fn begin(
        self: &Arc<Self>,
        sandbox: &SandboxId,
        has_agent: bool,
        inherited: Option<FlushedDisk>,
    ) -> Arc<DiskJournal> {
        Arc::new(DiskJournal {
            journals: self.clone(),
            sandbox: sandbox.clone(),
            has_agent,
            flushes: 0.into(),
            state: State { flushed: inherited, ..State::default() }.into(),
        })
    }

    /// The flushed disk of a sandbox that does not run, if it has one.
    pub fn flushed_disk(&self, sandbox: &SandboxId) -> Result<Option<Image>> {
        let Some((base, log_end)) = self.catalog.flushed_disk(sandbox)? else { return Ok(None) };
        let path = self.path(base);
        let base = self.store.load(base)?;
        if !path.try_exists().map_err(Error::on_file("find", &path))? {
            tracing::warn!(
                "{} was deleted, and with it the last writes of sandbox {sandbox}",
                path.display()
            );
            return Ok(Some(base.disk.clone()));
        }
        DiskLog::replay(&self.store, &path, &base, log_end).map(Some).map_err(|error| match error {
            forkling_snapshot::Error::Damaged { .. } => {
                Error::failed(format!("{error}; delete that file to give up the writes in it"))
            }
            other => other.into(),
        })
    }

    fn create_log(&self, base: CheckpointId) -> Result<DiskLog> {
        let made = fs::DirBuilder::new().mode(0o700).create(&self.folder);
        if !made.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
            let home = self.folder.parent().unwrap_or(&self.folder);
            made.and_then(|()| fs::File::open(home)?.sync_all())
                .map_err(Error::on_file("create", &self.folder))?;
        }
        Ok(DiskLog::create(&self.path(base), base)?)
    }

    /// The bases that have a log.
    fn bases(&self) -> impl Iterator<Item = CheckpointId> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".log")?.parse().ok())
    }

    /// Counts each log as a part of its base's file.
    pub fn add_to(&self, sizes: &mut Sizes) {
        for base in self.bases() {
            // A log may be collected meanwhile.
            let len = fs::metadata(self.path(base)).map_or(0, |found| found.len());
            sizes.total += len;
            *sizes.checkpoints.entry(base).or_default() += len;
        }
    }

    /// Removes the logs whose bases are gone.
    pub fn collect(&self) -> Result<()> {
        let bases: Vec<_> = self.bases().collect();
        if bases.is_empty() {
            return Ok(());
        }
        // Asked after the listing, so that a newer log is never lost.
        let needed = self.catalog.needed(|| self.store.pins()).checkpoints;
        for path in bases.into_iter().filter(|base| !needed.contains(base)).map(|base| self.path(base)) {
            match fs::remove_file(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                other => other.map_err(Error::on_file("remove", &path))?,
            }
        }
        Ok(())
    }
}

impl DiskJournal {
    /// How many flushes have stored something.
    pub fn flushes(&self) -> u64 {
        self.flushes.load(Ordering::Relaxed)
    }

    /// For a guest that is stopped or has ended.
    pub fn mark(self: &Arc<Self>) -> JournalMark {
        let state = self.state.lock();
        JournalMark { journal: self.clone(), flushes: self.flushes(), flushed: state.flushed.clone() }
    }

    /// Runs `commit`, which gives the sandbox another guest. It is told whether there is a flushed disk to remove.
    pub fn close(&self, commit: impl FnOnce(bool) -> Result<()>) -> Result<()> {
        let mut state = self.state.lock();
        state.log = None;
        commit(state.flushed.is_some())?;
        *state = State { is_closed: true, ..State::default() };
        Ok(())
    }

    fn store(&self, state: &mut State, disk: &mut Disk) -> Result<()> {
        // After a failure, the log stays taken.
        if let Some(mut log) = state.log.take()
            && log.append(disk)?
        {
            if let Some(flushed) = &mut state.flushed {
                flushed.log_end = log.end();
            }
            state.log = Some(log);
            return Ok(());
        }
        let Journals { store, catalog, on_new_base, .. } = &*self.journals;
        let base = files_only(store, disk.seal(), self.has_agent);
        let stored = || {
            store.persist(&base)?;
            let log = self.journals.create_log(base.id())?;
            // Even a commit that fails may be found after a crash.
            self.flushes.fetch_add(1, Ordering::Relaxed);
            catalog.write(Survives::PowerCut, |change| {
                change.add_checkpoint(&base, SystemTime::now())?;
                change.put_flushed_disk(&self.sandbox, base.id(), None)
            })?;
            Ok::<_, Error>(log)
        };
        let log = stored();
        on_new_base.get().inspect(|notify| notify());
        let log = log?;
        state.flushed = Some(FlushedDisk { base, log_end: log.end() });
        state.log = Some(log);
        Ok(())
    }
}

impl Flusher for DiskJournal {
    fn flush(&self, disk: &mut Disk) -> bool {
        let mut state = self.state.lock();
        let _phase = tracing::debug_span!("flush");
        if state.is_closed {
            return false;
        }
        if state.log.is_some() && disk.is_flushed() {
            return true;
        }
        match self.store(&mut state, disk) {
            Ok(()) => {
                self.flushes.fetch_add(1, Ordering::Relaxed);
                disk.mark_flushed();
                state.is_failing = false;
            }
            Err(error) if !state.is_failing => {
                tracing::warn!("sandbox {} waits for its disk: {error}", self.sandbox);
                state.is_failing = true;
            }
            Err(_) => {}
        }
        !state.is_failing
    }
}

impl JournalMark {
    /// Runs `commit`, which makes the seal of this mark the sandbox's durable checkpoint. It is told whether that has all
    /// that the guest has flushed, and must then remove the flushed disk.
    pub fn supersede(&self, commit: impl FnOnce(bool) -> Result<()>) -> Result<()> {
        let mut state = self.journal.state.lock();
        // The base would keep old layers. Also, a commit that fails may be found after a crash.
        state.log = None;
        let has_all = self.journal.flushes() == self.flushes;
        commit(has_all)?;
        if has_all {
            state.flushed = None;
        }
        Ok(())
    }
}
