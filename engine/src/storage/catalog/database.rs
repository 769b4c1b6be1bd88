//! The SQLite file, its transactions, and the queries about sandboxes and checkpoints.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use forkling_snapshot::{Checkpoint, CheckpointId, LayerId, Pins, failpoint};
use parking_lot::{Mutex, MutexGuard};
use rusqlite::{Connection, Params, Row};

use super::event_signal::EventSignal;
use super::lineage::Lineage;
use super::rows::{self, Parse};
use super::{Change, CheckpointRecord, Durable, Holding, Key, SandboxRecord};
use crate::{Error, EventInfo, Result, SandboxId};

/// What each version of the schema adds to the one before.
const MIGRATIONS: [&str; VERSION as usize] =
    [include_str!("schema-1.sql"), include_str!("schema-2.sql"), include_str!("schema-3.sql")];
const VERSION: u32 = 3;

const SANDBOXES: &str = "SELECT s.*, sealed_at FROM sandboxes s JOIN checkpoints c ON c.id = checkpoint";
const KEPT: &str = "SELECT kept.*, sealed_at FROM kept JOIN checkpoints ON id = checkpoint";
const INTERRUPT_RUNNING: &str =
    "UPDATE sandboxes SET state = 'interrupted', reason = ? WHERE state = 'running'";
/// The kind of the document that says that the home belongs to a fleet.
pub(super) const IN_FLEET: &str = "in fleet";
/// The reason of a sandbox that ran when the last daemon ended.
pub(crate) const DIED: &str = "the daemon died";

/// Set aside, so that on a full disk a removal can still be recorded.
const RESERVE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Survives {
    /// The death of the process. Enough for what promises no state and lets go of none.
    Crash,
    PowerCut,
}

pub(crate) struct Catalog {
    inner: Mutex<Inner>,
    /// Locked after `inner`, and never for long.
    lineage: Mutex<Lineage>,
    reserve: PathBuf,
    on_change: OnceLock<Box<dyn Fn(Vec<Key>) + Send + Sync>>,
    pub event_signal: EventSignal,
    pub(super) is_in_fleet: AtomicBool,
}

struct Inner {
    connection: Connection,
    checkpoints: HashSet<CheckpointId>,
    /// How many of those name each layer.
    layers: HashMap<LayerId, usize>,
}

impl Catalog {
    /// Opens or creates the catalog. Whatever it lists as running died with the last daemon.
    pub fn open(path: &Path, reserve: PathBuf) -> Result<Self> {
        // SQLite gives its log the database's permissions.
        let created = File::options().append(true).create(true).mode(0o600).open(path);
        created.map_err(Error::on_file("open", path))?;
        let connection = Connection::open(path).map_err(Error::on_file("open", path))?;
        // An exclusive lock lets the write-ahead log do without shared memory, which 9p lacks.
        let setup = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON";
        connection.execute_batch(setup).map_err(Error::on_file("open", path))?;
        connection.set_prepared_statement_cache_capacity(64);
        let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > VERSION {
            return Err(failed!(
                "{} has format version {version}, and this Forkling reads up to version {VERSION}; use a newer Forkling",
                path.display()
            ));
        }
        let in_fleet = "SELECT 1 FROM documents WHERE kind = ?";
        let is_in_fleet = version >= 3 && connection.prepare(in_fleet)?.exists([IN_FLEET])?;
        let inner = Inner { connection, checkpoints: HashSet::new(), layers: HashMap::new() };
        let catalog = Self {
            inner: inner.into(),
            lineage: Mutex::default(),
            reserve,
            on_change: OnceLock::new(),
            event_signal: EventSignal::default(),
            is_in_fleet: is_in_fleet.into(),
        };
        // What the last daemon wrote may not have been synced, and files are about to be collected by it.
        catalog.write_freeing(|change| {
            for migration in &MIGRATIONS[version as usize..] {
                change.transaction.execute_batch(migration)?;
            }
            change.transaction.pragma_update(None, "user_version", VERSION)?;
            for lost in
                change.query(&format!("{SANDBOXES} WHERE state = 'running'"), [], SandboxRecord::of)?
            {
                change.log(&lost.event("sandbox.interrupted").because(DIED))?;
            }
            change.execute(INTERRUPT_RUNNING, [DIED])?;
            let with_layers = |row: &Row<'_>| Ok((rows::checkpoint(row)?, rows::layers(row)?));
            change.added = change.query("SELECT id checkpoint, layers FROM checkpoints", [], with_layers)?;
            Ok(())
        })?;
        *catalog.lineage() = Lineage::load(&catalog.inner.lock().connection)?;
        Ok(catalog)
    }

    /// `notify` hears which records each write has touched, and must not use the catalog.
    pub fn on_change(&self, notify: impl Fn(Vec<Key>) + Send + Sync + 'static) {
        let _ = self.on_change.set(Box::new(notify));
    }

    /// Changes to it are stored with the next write.
    pub fn lineage(&self) -> MutexGuard<'_, Lineage> {
        self.lineage.lock()
    }

    pub fn write(&self, survives: Survives, edit: impl FnOnce(&mut Change<'_>) -> Result<()>) -> Result<()> {
        let _phase = tracing::debug_span!("catalog");
        let Inner { connection, checkpoints, layers } = &mut *self.inner.lock();
        connection.execute_batch(match survives {
            Survives::Crash => "PRAGMA synchronous = NORMAL",
            Survives::PowerCut => "PRAGMA synchronous = FULL",
        })?;
        let transaction = connection.transaction()?;
        let mut change = Change {
            transaction,
            added: Vec::new(),
            released: Vec::new(),
            touched: Vec::new(),
            has_logged: false,
            is_in_fleet: self.is_in_fleet(),
        };
        edit(&mut change)?;
        let failed = |error| failed!("the catalog failed: {error}");
        failpoint("commit").map_err(failed)?;
        // A commit that fails may yet be found on disk after a crash, so what it adds stays in any case.
        for (id, named) in change.added {
            if checkpoints.insert(id) {
                named.into_iter().for_each(|layer| *layers.entry(layer).or_default() += 1);
            }
        }
        let saved = self.lineage().save(&change.transaction)?;
        change.transaction.commit().inspect_err(|_| self.lineage().unsave(saved))?;
        let _ = failpoint("go on after a commit");
        if let Some(notify) = self.on_change.get()
            && !change.touched.is_empty()
        {
            notify(change.touched);
        }
        if change.has_logged {
            self.event_signal.raise();
        }
        for (id, named) in change.released {
            checkpoints.remove(&id);
            for layer in named {
                let Some(count) = layers.get_mut(&layer) else { continue };
                *count -= 1;
                if *count == 0 {
                    layers.remove(&layer);
                }
            }
        }
        Ok(())
    }

    /// Stores what has changed in the lineage.
    pub fn save_lineage(&self, survives: Survives) -> Result<()> {
        self.write(survives, |_| Ok(()))
    }

    /// Stores a sandbox's record durably, and adds to its console.
    pub fn save_sandbox(
        &self,
        record: &SandboxRecord,
        console: Option<&[u8]>,
        event: Option<&EventInfo>,
    ) -> Result<()> {
        self.write(Survives::PowerCut, |change| {
            change.update_sandbox(record, console)?;
            event.map_or(Ok(()), |event| change.log(event))
        })
    }

    /// The same for a guest that has stopped for good at `last`, which has all that it flushed.
    pub fn save_last_state(
        &self,
        record: &SandboxRecord,
        last: &Checkpoint,
        console: &[u8],
        event: Option<&EventInfo>,
    ) -> Result<()> {
        self.write(Survives::PowerCut, |change| {
            change.add_checkpoint(last, record.checkpoint.sealed_at)?;
            change.remove_flushed_disk(&record.id)?;
            change.update_sandbox(record, Some(console))?;
            event.map_or(Ok(()), |event| change.log(event))
        })
    }

    /// Puts `before` back after a failed commit, which may still be in the log, where a crash would bring it out.
    pub fn undo(&self, before: &SandboxRecord) {
        // If this fails too, the next daemon finds one of two states that are both whole.
        let _ = self.save_sandbox(before, None, None);
    }

    /// For a change that is on the way to freeing space, and so must work on a full disk.
    pub fn write_freeing(&self, edit: impl Fn(&mut Change<'_>) -> Result<()>) -> Result<()> {
        self.write(Survives::PowerCut, &edit).or_else(|error| {
            let has_freed = fs::remove_file(&self.reserve).is_ok();
            // Later writes then reuse the log's blocks from its start, even if the reserve cannot be restocked.
            let has_rewound =
                self.inner.lock().connection.execute_batch("PRAGMA wal_checkpoint(RESTART)").is_ok();
            if has_freed || has_rewound { self.write(Survives::PowerCut, &edit) } else { Err(error) }
        })
    }

    /// Sets the reserve aside again, as far as there is room.
    pub fn restock(&self) {
        if self.reserve.metadata().map_or(0, |found| found.len()) < RESERVE as u64 {
            let file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&self.reserve);
            let _ = file.and_then(|mut file| file.write_all(&vec![1; RESERVE]));
        }
    }

    pub(super) fn select<T>(&self, query: &str, values: impl Params, parse: Parse<T>) -> Result<Vec<T>> {
        Ok(rows::query(&self.inner.lock().connection, query, values, parse)?)
    }

    pub fn sandboxes(&self) -> Result<Vec<SandboxRecord>> {
        self.select(SANDBOXES, [], SandboxRecord::of)
    }

    pub fn sandbox(&self, id: &str) -> Result<Option<SandboxRecord>> {
        Ok(self.select(&format!("{SANDBOXES} WHERE s.id = ?"), [id], SandboxRecord::of)?.pop())
    }

    pub fn kept(&self) -> Result<Vec<CheckpointRecord>> {
        self.select(KEPT, [], CheckpointRecord::of)
    }

    pub fn one_kept(&self, id: CheckpointId) -> Result<Option<CheckpointRecord>> {
        Ok(self.select(&format!("{KEPT} WHERE id = ?"), [id.to_string()], CheckpointRecord::of)?.pop())
    }

    /// The sandbox's base, and where its part of the log ends if that is not at the log's end.
    pub fn flushed_disk(&self, sandbox: &SandboxId) -> Result<Option<(CheckpointId, Option<u64>)>> {
        let parse = |row: &Row<'_>| {
            Ok((rows::checkpoint(row)?, row.get::<_, Option<i64>>("log_end")?.map(i64::cast_unsigned)))
        };
        Ok(self.select("SELECT * FROM disks WHERE sandbox = ?", [sandbox.as_str()], parse)?.pop())
    }

    /// Everything that rests on a checkpoint.
    pub fn holdings(&self) -> Result<Vec<Holding>> {
        let query = "SELECT kind, holder, name, project, checkpoint, sealed_at, layers FROM (\
             SELECT 'sandbox' kind, id holder, name, project, checkpoint FROM sandboxes UNION ALL \
             SELECT 'sandbox', id, name, project, disks.checkpoint FROM disks JOIN sandboxes ON id = sandbox UNION ALL \
             SELECT 'checkpoint', checkpoint, name, project, checkpoint FROM kept UNION ALL \
             SELECT 'built_template', id, name, NULL, checkpoint FROM builds UNION ALL \
             SELECT 'built_template', id, name, NULL, files FROM builds UNION ALL \
             SELECT 'build_cache', 'steps', NULL, NULL, checkpoint FROM steps UNION ALL \
             SELECT 'template', key, NULL, NULL, checkpoint FROM templates) JOIN checkpoints ON id = checkpoint";
        self.select(query, [], Holding::of)
    }

    /// The layers of all templates.
    pub fn template_layers(&self) -> Result<HashSet<LayerId>> {
        let query = "SELECT layers FROM checkpoints WHERE id IN (SELECT checkpoint FROM templates \
             UNION ALL SELECT checkpoint FROM builds)";
        Ok(self.select(query, [], rows::layers)?.into_iter().flatten().collect())
    }

    /// The same for those that come with Forkling.
    pub fn built_in_layers(&self) -> Result<HashSet<LayerId>> {
        let query = "SELECT layers FROM checkpoints WHERE id IN (SELECT checkpoint FROM templates WHERE NOT instr(key, '@'))";
        Ok(self.select(query, [], rows::layers)?.into_iter().flatten().collect())
    }

    pub fn has(&self, id: CheckpointId) -> bool {
        self.inner.lock().checkpoints.contains(&id)
    }

    /// The console as it was when the sandbox last stopped.
    pub fn console(&self, id: &SandboxId) -> Result<Vec<u8>> {
        let query = "SELECT console FROM sandboxes WHERE id = ?";
        Ok(self.select(query, [id.as_str()], |row| row.get(0))?.pop().unwrap_or_default())
    }

    /// A template's recipe and checkpoint.
    pub fn template(&self, key: &str) -> Result<Option<(String, Durable)>> {
        let query = "SELECT recipe, checkpoint, sealed_at FROM templates JOIN checkpoints ON id = checkpoint WHERE key = ?";
        Ok(self.select(query, [key], |row| Ok((row.get("recipe")?, Durable::of(row)?)))?.pop())
    }

    /// The layers that would be freed if the one thing that rests on this checkpoint let go of it.
    pub fn unshared_layers(&self, id: CheckpointId) -> Result<HashSet<LayerId>> {
        let inner = self.inner.lock();
        let query = "SELECT layers FROM checkpoints WHERE id = ?1 AND 1 = (SELECT count(*) FROM (\
             SELECT 1 FROM sandboxes WHERE checkpoint = ?1 UNION ALL SELECT 1 FROM kept WHERE checkpoint = ?1 \
             UNION ALL SELECT 1 FROM builds WHERE checkpoint = ?1 \
             UNION ALL SELECT 1 FROM templates WHERE checkpoint = ?1 LIMIT 2))";
        let named = rows::query(&inner.connection, query, [id.to_string()], rows::layers)?;
        Ok(named.into_iter().flatten().filter(|layer| inner.layers.get(layer) == Some(&1)).collect())
    }

    /// What the catalog needs, added to `in_use`, which is called while the catalog cannot change.
    ///
    /// Only a change that survives a power cut lets go of a checkpoint, so its files may go at once.
    pub fn needed(&self, in_use: impl FnOnce() -> Pins) -> Pins {
        let inner = self.inner.lock();
        let mut needed = in_use();
        needed.checkpoints.extend(&inner.checkpoints);
        needed.layers.extend(inner.layers.keys());
        needed
    }

    /// Lets go of the file now, though threads that are winding down may hold on to `self` a little longer.
    pub fn close(&self) {
        if let Ok(empty) = Connection::open_in_memory() {
            self.inner.lock().connection = empty;
        }
    }
}
