//! The catalog's notes of what a bucket holds.

use forkling_snapshot::{CheckpointId, Object};
use rusqlite::params;

use super::rows::number;
use super::{Catalog, Change, CheckpointRecord, Key, SandboxRecord};
use crate::Result;

impl Catalog {
    /// Each record's key, entity tag and JSON.
    pub fn records(&self) -> Result<Vec<(String, String, String)>> {
        self.select("SELECT key, etag, json FROM records", [], |row| row.try_into())
    }

    /// Each object's key, length and head.
    pub fn objects(&self) -> Result<Vec<(String, u64, u64)>> {
        self.select("SELECT * FROM objects", [], |row| {
            Ok((row.get("key")?, number(row, "len")?, number(row, "head")?))
        })
    }

    /// All that should have a record.
    pub fn keys(&self) -> Result<Vec<Key>> {
        let mut keys =
            self.select("SELECT name, tag FROM tags", [], |row| Ok(Key::Tag(row.get(0)?, row.get(1)?)))?;
        keys.extend(self.select("SELECT id FROM sandboxes", [], |row| row.get(0).map(Key::Sandbox))?);
        keys.extend(self.select("SELECT checkpoint FROM kept", [], |row| {
            super::rows::checkpoint(row).map(Key::Checkpoint)
        })?);
        Ok(keys)
    }

    pub fn sandbox(&self, id: &str) -> Result<Option<SandboxRecord>> {
        let query =
            "SELECT s.*, sealed_at FROM sandboxes s JOIN checkpoints c ON c.id = checkpoint WHERE s.id = ?";
        Ok(self.select(query, [id], SandboxRecord::of)?.pop())
    }

    pub fn one_kept(&self, id: CheckpointId) -> Result<Option<CheckpointRecord>> {
        let query = "SELECT kept.*, sealed_at FROM kept JOIN checkpoints ON id = checkpoint WHERE id = ?";
        Ok(self.select(query, [id.to_string()], CheckpointRecord::of)?.pop())
    }
}

impl Change<'_> {
    pub fn put_record(&self, key: &Key, found: Option<(&str, String)>) -> rusqlite::Result<()> {
        match found {
            Some((etag, json)) => {
                self.execute("REPLACE INTO records VALUES (?, ?, ?)", params![key.to_string(), etag, json])
            }
            None => self.execute("DELETE FROM records WHERE key = ?", [key.to_string()]),
        }
    }

    pub fn put_object(&self, key: &str, Object { len, head, .. }: Object) -> rusqlite::Result<()> {
        self.execute(
            "REPLACE INTO objects VALUES (?, ?, ?)",
            params![key, len.cast_signed(), head.cast_signed()],
        )
    }

    pub fn remove_object(&self, key: &str) -> rusqlite::Result<()> {
        self.execute("DELETE FROM objects WHERE key = ?", [key])
    }
}
