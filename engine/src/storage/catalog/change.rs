//! The edits that make up one transaction. A checkpoint's row goes with the last row that rests on it.

use std::time::{Duration, SystemTime};

use forkling_snapshot::{Checkpoint, CheckpointId, Layer, LayerId};
use rusqlite::{Params, Transaction, params};

use super::Key;
use super::records::{CheckpointRecord, SandboxRecord, micros, span_micros};
use super::rows::{self, Parse};
use crate::runtime::join_tails;
use crate::{Project, Result, SandboxId};

pub(crate) struct Change<'a> {
    pub(super) transaction: Transaction<'a>,
    pub(super) added: Vec<(CheckpointId, Vec<LayerId>)>,
    pub(super) released: Vec<(CheckpointId, Vec<LayerId>)>,
    pub(super) touched: Vec<Key>,
    pub(super) has_logged: bool,
    pub(super) is_in_fleet: bool,
}

fn qualified(project: &Project, name: &Option<String>) -> Option<String> {
    name.as_deref().map(|name| project.qualify(name))
}

impl Change<'_> {
    pub(super) fn execute(&self, statement: &str, values: impl Params) -> Result<()> {
        Ok(self.transaction.prepare_cached(statement)?.execute(values).map(drop)?)
    }

    /// Runs a statement that yields rows.
    pub(super) fn query<T>(&self, statement: &str, values: impl Params, parse: Parse<T>) -> Result<Vec<T>> {
        Ok(rows::query(&self.transaction, statement, values, parse)?)
    }

    /// Runs a `DELETE` that returns the `checkpoint` of each row, and lets go of those.
    pub(super) fn delete_holders(&mut self, statement: &str, values: impl Params) -> Result<()> {
        self.query(statement, values, rows::checkpoint)?.into_iter().try_for_each(|id| self.release(id))
    }

    pub(super) fn release(&mut self, id: CheckpointId) -> Result<()> {
        let delete = "DELETE FROM checkpoints WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE checkpoint = ?1) \
             AND NOT EXISTS (SELECT 1 FROM kept WHERE checkpoint = ?1) \
             AND NOT EXISTS (SELECT 1 FROM disks WHERE checkpoint = ?1) \
             AND NOT EXISTS (SELECT 1 FROM builds WHERE checkpoint = ?1 OR files = ?1) \
             AND NOT EXISTS (SELECT 1 FROM templates WHERE checkpoint = ?1) RETURNING layers";
        let layers = self.query(delete, [id.to_string()], rows::layers)?.pop();
        self.released.extend(layers.map(|layers| (id, layers)));
        Ok(())
    }

    /// The same change must rest something on it.
    pub fn add_checkpoint(&mut self, checkpoint: &Checkpoint, sealed_at: SystemTime) -> Result<()> {
        let layers: Vec<_> = checkpoint.layers().into_iter().map(Layer::id).collect();
        let values = params![checkpoint.id().to_string(), micros(sealed_at), LayerId::pack(&layers)];
        self.execute("INSERT OR IGNORE INTO checkpoints VALUES (?, ?, ?)", values)?;
        self.added.push((checkpoint.id(), layers));
        Ok(())
    }

    pub fn add_sandbox(&mut self, record: &SandboxRecord) -> Result<()> {
        let SandboxRecord {
            id,
            project,
            name,
            template,
            shape,
            parent,
            created_at,
            state,
            reason,
            checkpoint,
            settings,
        } = record;
        self.touched.push(Key::Sandbox(id.to_string()));
        let values = params![
            id.as_str(),
            qualified(project, name),
            template,
            shape.cpus,
            shape.memory_bytes.cast_signed(),
            shape.disk_bytes.cast_signed(),
            parent.as_ref().map(SandboxId::as_str),
            micros(*created_at),
            state.as_str(),
            reason,
            checkpoint.id.to_string(),
            settings.json(),
            project.as_str(),
        ];
        self.execute("INSERT INTO sandboxes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, x'', ?, ?)", values)
    }

    /// Records a sandbox's new state, checkpoint and size, and adds to its console.
    pub fn update_sandbox(&mut self, record: &SandboxRecord, console: Option<&[u8]>) -> Result<()> {
        let SandboxRecord { id, state, reason, checkpoint, settings, shape, .. } = record;
        self.touched.push(Key::Sandbox(id.to_string()));
        let extend = |later| {
            let mut select = self.transaction.prepare_cached("SELECT console FROM sandboxes WHERE id = ?")?;
            select.query_row([id.as_str()], |row| row.get(0)).map(|earlier| join_tails(earlier, later))
        };
        let console = console.filter(|later| !later.is_empty()).map(extend).transpose()?;
        let select = "SELECT checkpoint FROM sandboxes WHERE id = ?";
        let before = self.query(select, [id.as_str()], rows::checkpoint)?.pop();
        self.execute(
            "UPDATE sandboxes SET state = ?, reason = ?, checkpoint = ?, console = coalesce(?, console), settings = ?, \
             memory_bytes = ?, disk_bytes = ? WHERE id = ?",
            params![
                state.as_str(),
                reason,
                checkpoint.id.to_string(),
                console,
                settings.json(),
                shape.memory_bytes.cast_signed(),
                shape.disk_bytes.cast_signed(),
                id.as_str(),
            ],
        )?;
        before.filter(|before| *before != checkpoint.id).map_or(Ok(()), |before| self.release(before))
    }

    pub fn name_sandbox(&self, SandboxRecord { id, project, name, .. }: &SandboxRecord) -> Result<()> {
        self.execute(
            "UPDATE sandboxes SET name = ? WHERE id = ?",
            params![qualified(project, name), id.as_str()],
        )
    }

    pub fn remove_sandbox(&mut self, id: &SandboxId) -> Result<()> {
        self.touched.push(Key::Sandbox(id.to_string()));
        self.remove_flushed_disk(id)?;
        self.delete_holders("DELETE FROM sandboxes WHERE id = ? RETURNING checkpoint", [id.as_str()])
    }

    pub fn put_flushed_disk(
        &mut self,
        sandbox: &SandboxId,
        base: CheckpointId,
        log_end: Option<u64>,
    ) -> Result<()> {
        self.remove_flushed_disk(sandbox)?;
        let values = params![sandbox.as_str(), base.to_string(), log_end.map(u64::cast_signed)];
        self.execute("INSERT INTO disks VALUES (?, ?, ?)", values)
    }

    pub fn remove_flushed_disk(&mut self, sandbox: &SandboxId) -> Result<()> {
        self.delete_holders("DELETE FROM disks WHERE sandbox = ? RETURNING checkpoint", [sandbox.as_str()])
    }

    pub fn add_kept(&mut self, record: &CheckpointRecord) -> Result<()> {
        let CheckpointRecord { checkpoint, project, name, sandbox, template, shape, settings, expires_ms } =
            record;
        self.touched.push(Key::Checkpoint(checkpoint.id));
        let values = params![
            checkpoint.id.to_string(),
            qualified(project, name),
            sandbox.as_str(),
            template,
            shape.cpus,
            shape.memory_bytes.cast_signed(),
            shape.disk_bytes.cast_signed(),
            settings.json(),
            expires_ms.map(|ms| i64::try_from(ms.saturating_mul(1000)).unwrap_or(i64::MAX)),
            project.as_str(),
        ];
        self.execute("INSERT INTO kept VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
    }

    pub fn update_kept(
        &mut self,
        CheckpointRecord { checkpoint, settings, .. }: &CheckpointRecord,
    ) -> Result<()> {
        self.touched.push(Key::Checkpoint(checkpoint.id));
        let values = params![settings.json(), checkpoint.id.to_string()];
        self.execute("UPDATE kept SET settings = ? WHERE checkpoint = ?", values)
    }

    pub fn name_kept(&mut self, id: CheckpointId, project: &Project, name: &str) -> Result<()> {
        self.touched.push(Key::Checkpoint(id));
        self.execute(
            "UPDATE kept SET name = ? WHERE checkpoint = ?",
            params![project.qualify(name), id.to_string()],
        )
    }

    pub fn postpone_expiry(&mut self, id: CheckpointId, delay: Duration) -> Result<()> {
        self.touched.push(Key::Checkpoint(id));
        let statement = "UPDATE kept SET expires_at = min(expires_at, ?3 - ?1) + ?1 WHERE checkpoint = ?2";
        self.execute(statement, params![span_micros(delay), id.to_string(), i64::MAX])
    }

    pub fn remove_kept(&mut self, id: CheckpointId) -> Result<()> {
        self.touched.push(Key::Checkpoint(id));
        self.delete_holders("DELETE FROM kept WHERE checkpoint = ? RETURNING checkpoint", [id.to_string()])
    }

    pub fn put_template(&mut self, key: &str, recipe: &str, checkpoint: CheckpointId) -> Result<()> {
        self.remove_template(key)?;
        self.execute("INSERT INTO templates VALUES (?, ?, ?)", params![key, recipe, checkpoint.to_string()])
    }

    pub fn remove_template(&mut self, key: &str) -> Result<()> {
        self.delete_holders("DELETE FROM templates WHERE key = ? RETURNING checkpoint", [key])
    }
}
