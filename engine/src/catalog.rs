//! The catalog: which sandboxes and templates exist, and which durable checkpoint each rests on.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use forkling_snapshot::{Checkpoint, CheckpointId, LayerId, Pins};
use parking_lot::Mutex;
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Row, Transaction, params};

use crate::{Error, Result, SandboxId, Shape, State};

const VERSION: u32 = 1;

/// Times are microseconds since 1970. `layers` is the 16-byte ids of all layers that the checkpoint names.
const SCHEMA: &str = "
CREATE TABLE checkpoints (
    id TEXT PRIMARY KEY,
    sealed_at INTEGER NOT NULL,
    layers BLOB NOT NULL
) STRICT;
CREATE TABLE templates (
    key TEXT PRIMARY KEY,
    recipe TEXT NOT NULL,
    checkpoint TEXT NOT NULL REFERENCES checkpoints
) STRICT;
CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    name TEXT UNIQUE,
    template TEXT NOT NULL,
    cpus INTEGER NOT NULL,
    memory_bytes INTEGER NOT NULL,
    disk_bytes INTEGER NOT NULL,
    parent TEXT,
    created_at INTEGER NOT NULL,
    state TEXT NOT NULL,
    reason TEXT,
    checkpoint TEXT NOT NULL REFERENCES checkpoints,
    console BLOB NOT NULL DEFAULT x''
) STRICT;
CREATE INDEX sandboxes_by_checkpoint ON sandboxes (checkpoint);
";

/// A checkpoint that is whole on disk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Durable {
    pub id: CheckpointId,
    pub sealed_at: SystemTime,
}

#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub id: SandboxId,
    pub name: Option<String>,
    pub template: String,
    pub shape: Shape,
    pub parent: Option<SandboxId>,
    pub created_at: SystemTime,
    pub state: State,
    pub reason: Option<String>,
    pub checkpoint: Durable,
}

#[derive(Clone, Copy)]
enum Survives {
    /// The death of the process. Enough for what promises no state and lets go of none.
    Crash,
    PowerCut,
}

pub(crate) struct Catalog(Mutex<Connection>);

fn micros(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0, |since| since.as_micros().try_into().unwrap_or(i64::MAX))
}

fn number(row: &Row<'_>, column: &str) -> rusqlite::Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}

fn time(row: &Row<'_>, column: &str) -> rusqlite::Result<SystemTime> {
    Ok(SystemTime::UNIX_EPOCH + Duration::from_micros(number(row, column)?))
}

fn parsed<T>(row: &Row<'_>, column: &str, parse: impl FnOnce(&str) -> Option<T>) -> rusqlite::Result<T> {
    let text: String = row.get(column)?;
    let invalid = || {
        rusqlite::Error::FromSqlConversionFailure(0, Type::Text, format!("{text:?} is no {column}").into())
    };
    parse(&text).ok_or_else(invalid)
}

fn durable(row: &Row<'_>) -> rusqlite::Result<Durable> {
    Ok(Durable { id: parsed(row, "checkpoint", |id| id.parse().ok())?, sealed_at: time(row, "sealed_at")? })
}

fn add_checkpoint(
    transaction: &Transaction<'_>,
    checkpoint: &Checkpoint,
    sealed_at: SystemTime,
) -> rusqlite::Result<()> {
    let layers: Vec<u8> = checkpoint.layers().iter().flat_map(|layer| layer.id().0).collect();
    let mut insert = transaction.prepare_cached("INSERT INTO checkpoints VALUES (?, ?, ?)")?;
    insert.execute(params![checkpoint.id().to_string(), micros(sealed_at), layers]).map(drop)
}

impl Catalog {
    /// Opens or creates the catalog. Whatever it lists as running died with the last daemon.
    pub fn open(path: &Path) -> Result<Self> {
        // SQLite gives its log the database's permissions.
        File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(path)
            .map_err(Error::on_file("open", path))?;
        let connection = Connection::open(path).map_err(Error::on_file("open", path))?;
        // An exclusive lock lets the write-ahead log do without shared memory, which 9p lacks.
        let setup = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON";
        connection.execute_batch(setup).map_err(Error::on_file("open", path))?;
        let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > VERSION {
            return Err(Error::failed(format!(
                "{} has format version {version}, and this Forkling reads up to version {VERSION}; use a newer Forkling",
                path.display()
            )));
        }
        let catalog = Self(connection.into());
        catalog.write(Survives::Crash, |transaction| {
            if version == 0 {
                transaction.execute_batch(SCHEMA)?;
                transaction.pragma_update(None, "user_version", VERSION)?;
            }
            let interrupt = "UPDATE sandboxes SET state = 'interrupted', reason = 'the daemon died' WHERE state = 'running'";
            transaction.execute_batch(interrupt)
        })?;
        Ok(catalog)
    }

    fn write(
        &self,
        survives: Survives,
        change: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<()>,
    ) -> Result<()> {
        let _phase = tracing::debug_span!("catalog");
        let mut connection = self.0.lock();
        connection.execute_batch(match survives {
            Survives::Crash => "PRAGMA synchronous = NORMAL",
            Survives::PowerCut => "PRAGMA synchronous = FULL",
        })?;
        let transaction = connection.transaction()?;
        change(&transaction)?;
        Ok(transaction.commit()?)
    }

    pub fn sandboxes(&self) -> Result<Vec<Record>> {
        let connection = self.0.lock();
        let mut select = connection.prepare(
            "SELECT s.id, name, template, cpus, memory_bytes, disk_bytes, parent, created_at, state, reason, \
             checkpoint, sealed_at FROM sandboxes s JOIN checkpoints c ON c.id = s.checkpoint",
        )?;
        let records = select.query_map([], |row| {
            Ok(Record {
                id: SandboxId(row.get("id")?),
                name: row.get("name")?,
                template: row.get("template")?,
                shape: Shape {
                    cpus: row.get("cpus")?,
                    memory_bytes: number(row, "memory_bytes")?,
                    disk_bytes: number(row, "disk_bytes")?,
                },
                parent: row.get::<_, Option<String>>("parent")?.map(SandboxId),
                created_at: time(row, "created_at")?,
                state: parsed(row, "state", |text| {
                    State::ALL.into_iter().find(|state| state.as_str() == text)
                })?,
                reason: row.get("reason")?,
                checkpoint: durable(row)?,
            })
        })?;
        Ok(records.collect::<Result<_, _>>()?)
    }

    pub fn add_sandboxes(&self, records: &[Record]) -> Result<()> {
        self.write(Survives::Crash, |transaction| {
            let mut insert = transaction
                .prepare_cached("INSERT INTO sandboxes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, x'')")?;
            records.iter().try_for_each(|record| {
                let Record { id, name, template, shape, parent, created_at, state, reason, checkpoint } =
                    record;
                let values = params![
                    id.as_str(),
                    name,
                    template,
                    shape.cpus,
                    shape.memory_bytes.cast_signed(),
                    shape.disk_bytes.cast_signed(),
                    parent.as_ref().map(SandboxId::as_str),
                    micros(*created_at),
                    state.as_str(),
                    reason,
                    checkpoint.id.to_string(),
                ];
                insert.execute(values).map(drop)
            })
        })
    }

    /// Records a sandbox's new state, with its checkpoint if that is new and its console if given.
    pub fn update(&self, record: &Record, new: Option<&Checkpoint>, console: Option<&[u8]>) -> Result<()> {
        self.write(Survives::PowerCut, |transaction| {
            new.map(|checkpoint| add_checkpoint(transaction, checkpoint, record.checkpoint.sealed_at)).transpose()?;
            let mut update = transaction.prepare_cached(
                "UPDATE sandboxes SET state = ?, reason = ?, checkpoint = ?, console = coalesce(?, console) WHERE id = ?",
            )?;
            let Record { id, state, reason, checkpoint, .. } = record;
            update.execute(params![state.as_str(), reason, checkpoint.id.to_string(), console, id.as_str()]).map(drop)
        })
    }

    pub fn remove_sandboxes<'a>(&self, ids: impl IntoIterator<Item = &'a SandboxId>) -> Result<()> {
        self.write(Survives::PowerCut, |transaction| {
            let mut delete = transaction.prepare_cached("DELETE FROM sandboxes WHERE id = ?")?;
            ids.into_iter().try_for_each(|id| delete.execute([id.as_str()]).map(drop))
        })
    }

    /// The console as it was when the sandbox last stopped.
    pub fn console(&self, id: &SandboxId) -> Result<Vec<u8>> {
        let connection = self.0.lock();
        let mut select = connection.prepare_cached("SELECT console FROM sandboxes WHERE id = ?")?;
        Ok(select.query_row([id.as_str()], |row| row.get(0)).optional()?.unwrap_or_default())
    }

    /// A template's recipe and checkpoint.
    pub fn template(&self, key: &str) -> Result<Option<(String, Durable)>> {
        let connection = self.0.lock();
        let mut select = connection.prepare_cached(
            "SELECT recipe, checkpoint, sealed_at FROM templates JOIN checkpoints ON id = checkpoint WHERE key = ?",
        )?;
        Ok(select.query_row([key], |row| Ok((row.get("recipe")?, durable(row)?))).optional()?)
    }

    pub fn put_template(
        &self,
        key: &str,
        recipe: &str,
        checkpoint: &Checkpoint,
        sealed_at: SystemTime,
    ) -> Result<()> {
        self.write(Survives::PowerCut, |transaction| {
            add_checkpoint(transaction, checkpoint, sealed_at)?;
            let values = params![key, recipe, checkpoint.id().to_string()];
            transaction.execute("INSERT OR REPLACE INTO templates VALUES (?, ?, ?)", values).map(drop)
        })
    }

    /// Forgets the checkpoints that nothing rests on, and returns what the others need.
    ///
    /// Only a change that survives a power cut lets go of a checkpoint, so its files may go at once.
    /// `meanwhile` runs while the catalog cannot change.
    pub fn needed<T>(&self, meanwhile: impl FnOnce() -> T) -> Result<(Pins, T)> {
        let connection = self.0.lock();
        connection.execute_batch(
            "PRAGMA synchronous = NORMAL; DELETE FROM checkpoints \
             WHERE id NOT IN (SELECT checkpoint FROM sandboxes UNION SELECT checkpoint FROM templates)",
        )?;
        let mut needed = Pins::default();
        let mut select = connection.prepare_cached("SELECT id, layers FROM checkpoints")?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            needed.checkpoints.insert(parsed(row, "id", |id| id.parse().ok())?);
            needed.layers.extend(row.get::<_, Vec<u8>>("layers")?.as_chunks().0.iter().copied().map(LayerId));
        }
        Ok((needed, meanwhile()))
    }

    /// Lets go of the file now, though threads that are winding down may hold on to `self` a little longer.
    pub fn close(&self) {
        if let Ok(empty) = Connection::open_in_memory() {
            *self.0.lock() = empty;
        }
    }
}
