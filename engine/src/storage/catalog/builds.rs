//! The catalog's tables of built templates, their tags, and the build cache.

use std::time::SystemTime;

use forkling_snapshot::CheckpointId;
use rusqlite::{Row, params};

use super::records::micros;
use super::{BuildRecord, Catalog, Change, Key, rows};
use crate::Result;

/// Beyond this many, the steps that were used longest ago leave the cache.
const MAX_STEPS: u32 = 256;

impl Catalog {
    /// The builds of one template or of all, oldest first.
    pub fn builds(&self, name: Option<&str>) -> Result<Vec<BuildRecord>> {
        let query = "SELECT b.*, sealed_at FROM builds b JOIN checkpoints c ON c.id = checkpoint \
             WHERE ?1 IS NULL OR name = ?1 ORDER BY sealed_at";
        self.select(query, [name], BuildRecord::of)
    }

    /// The build that has this tag, or this id.
    pub fn build(&self, name: &str, tag: &str) -> Result<Option<BuildRecord>> {
        let query = "SELECT b.*, sealed_at FROM builds b JOIN checkpoints c ON c.id = checkpoint WHERE name = ?1 \
             AND b.id = coalesce((SELECT build FROM tags WHERE name = ?1 AND tag = ?2), ?2)";
        Ok(self.select(query, [name, tag], BuildRecord::of)?.pop())
    }

    pub fn tags(&self, BuildRecord { name, id, .. }: &BuildRecord) -> Result<Vec<(String, SystemTime)>> {
        let query = "SELECT tag, assigned_at FROM tags WHERE name = ? AND build = ? ORDER BY tag";
        self.select(query, [name, id], |row| Ok((row.get("tag")?, rows::time(row, "assigned_at")?)))
    }

    pub fn step(&self, key: &str) -> Result<Option<CheckpointId>> {
        Ok(self.select("SELECT checkpoint FROM steps WHERE key = ?", [key], rows::checkpoint)?.pop())
    }
}

impl Change<'_> {
    /// The same change must tag it.
    pub fn add_build(&self, BuildRecord { id, name, blueprint, warm, files }: &BuildRecord) -> Result<()> {
        let blueprint = serde_json::to_string(blueprint).expect("plain data always encodes");
        let values =
            params![id, name, blueprint, warm.id.to_string(), files.map(|files| files.id.to_string())];
        self.execute("INSERT OR IGNORE INTO builds VALUES (?, ?, ?, ?, ?)", values)
    }

    pub fn tag(&mut self, build: &BuildRecord, tags: &[String], time: SystemTime) -> Result<()> {
        let BuildRecord { name, id, .. } = build;
        for tag in tags {
            let values = params![name, tag, id, micros(time)];
            self.touched.push(Key::Tag(name.clone(), tag.clone()));
            self.execute("INSERT OR REPLACE INTO tags VALUES (?, ?, ?, ?)", values)?;
        }
        self.remove_untagged(name)
    }

    /// Without a tag, removes them all.
    pub fn untag(&mut self, name: &str, tag: Option<&str>) -> Result<()> {
        let statement = "DELETE FROM tags WHERE name = ?1 AND (?2 IS NULL OR tag = ?2) RETURNING name, tag";
        self.touched.extend(self.query(statement, params![name, tag], rows::tag)?);
        self.remove_untagged(name)
    }

    fn remove_untagged(&mut self, name: &str) -> Result<()> {
        let statement = "DELETE FROM builds WHERE name = ?1 AND id NOT IN (SELECT build FROM tags WHERE name = ?1) \
             RETURNING id, checkpoint, files";
        let parse = |row: &Row<'_>| {
            let files = row.get::<_, Option<String>>("files")?.and_then(|id| id.parse().ok());
            Ok((row.get::<_, String>("id")?, rows::checkpoint(row)?, files))
        };
        for (id, warm, files) in self.query(statement, [name], parse)? {
            [warm].into_iter().chain(files).try_for_each(|held| self.release(held))?;
            let shapes = "DELETE FROM templates WHERE instr(key, ?) = 1 RETURNING checkpoint";
            self.delete_holders(shapes, [format!("{name}@{id},")])?;
        }
        Ok(())
    }

    /// Fails if the build has been removed.
    pub fn check_build(&self, id: &str) -> Result<()> {
        Ok(self.transaction.query_row("SELECT 1 FROM builds WHERE id = ?", [id], |_| Ok(()))?)
    }

    pub fn put_step(&mut self, key: &str, checkpoint: CheckpointId) -> Result<()> {
        self.delete_holders("DELETE FROM steps WHERE key = ? RETURNING checkpoint", [key])?;
        let values = params![key, checkpoint.to_string(), micros(SystemTime::now())];
        self.execute("INSERT INTO steps VALUES (?, ?, ?)", values)?;
        self.keep_steps(MAX_STEPS)
    }

    pub fn touch_step(&self, key: &str) -> Result<()> {
        self.execute("UPDATE steps SET used_at = ? WHERE key = ?", params![micros(SystemTime::now()), key])
    }

    /// Empties the build cache but for the `count` steps that were used last.
    pub fn keep_steps(&mut self, count: u32) -> Result<()> {
        let statement = "DELETE FROM steps WHERE key NOT IN (SELECT key FROM steps ORDER BY used_at DESC LIMIT ?) \
             RETURNING checkpoint";
        self.delete_holders(statement, [count])
    }
}
