//! The catalog's table of flushed disks.

use forkling_snapshot::CheckpointId;
use rusqlite::params;

use super::{Catalog, Change, rows};
use crate::{Result, SandboxId};

impl Catalog {
    /// The sandbox's base, and where its part of the log ends if that is not at the log's end.
    pub fn flushed_disk(&self, sandbox: &SandboxId) -> Result<Option<(CheckpointId, Option<u64>)>> {
        let parse = |row: &rusqlite::Row<'_>| {
            Ok((rows::checkpoint(row)?, row.get::<_, Option<i64>>("log_end")?.map(i64::cast_unsigned)))
        };
        Ok(self.select("SELECT * FROM disks WHERE sandbox = ?", [sandbox.as_str()], parse)?.pop())
    }
}

impl Change<'_> {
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
}
