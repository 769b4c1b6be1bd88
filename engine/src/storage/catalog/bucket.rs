//! The catalog's notes of what a bucket holds.

use forkling_snapshot::Object;
use rusqlite::params;

use super::rows::{checkpoint, number, tag};
use super::{Catalog, Change, HEARD, Key};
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
        let mut keys = self.select("SELECT name, tag FROM tags", [], tag)?;
        keys.extend(self.select("SELECT id FROM sandboxes", [], |row| row.get(0).map(Key::Sandbox))?);
        let kept = self.select("SELECT checkpoint FROM kept", [], checkpoint)?;
        keys.extend(kept.into_iter().map(Key::Checkpoint));
        Ok(keys)
    }
}

impl Change<'_> {
    pub fn put_record(&self, key: &Key, found: Option<(&str, String)>) -> Result<()> {
        self.put_document(HEARD, &key.to_string(), None)?;
        match found {
            Some((etag, json)) => {
                self.execute("REPLACE INTO records VALUES (?, ?, ?)", params![key.to_string(), etag, json])
            }
            None => self.execute("DELETE FROM records WHERE key = ?", [key.to_string()]),
        }
    }

    pub fn put_object(&self, key: &str, Object { len, head, .. }: Object) -> Result<()> {
        let values = params![key, len.cast_signed(), head.cast_signed()];
        self.execute("REPLACE INTO objects VALUES (?, ?, ?)", values)
    }

    pub fn remove_object(&self, key: &str) -> Result<()> {
        self.execute("DELETE FROM objects WHERE key = ?", [key])
    }
}
