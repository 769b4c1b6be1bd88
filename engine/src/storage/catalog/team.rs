//! The catalog's tables of documents and of usage.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rusqlite::params;

use super::rows::parsed;
use super::{Catalog, Change};
use crate::{Project, Result};

pub(crate) const USAGE_DAYS: u32 = 400;

/// Processor seconds, and GiB of memory times seconds.
pub(crate) type Spent = [f64; 2];
type Labels = BTreeMap<String, String>;

impl Catalog {
    /// Each one's key and JSON.
    pub fn documents(&self, kind: &str) -> Result<Vec<(String, String)>> {
        self.select("SELECT key, json FROM documents WHERE kind = ?", [kind], |row| row.try_into())
    }

    pub fn document(&self, kind: &str, key: &str) -> Result<Option<String>> {
        Ok(self
            .select("SELECT json FROM documents WHERE kind = ? AND key = ?", [kind, key], |row| row.get(0))?
            .pop())
    }

    /// What was used on each of those days, for each set of labels.
    pub fn spent(&self, project: &Project, days: RangeInclusive<u32>) -> Result<Vec<(u32, Labels, Spent)>> {
        let query = "SELECT * FROM usage WHERE project = ? AND day BETWEEN ? AND ?";
        self.select(query, params![project.as_str(), days.start(), days.end()], |row| {
            let labels = parsed(row, "labels", |json| serde_json::from_str(json).ok())?;
            Ok((row.get("day")?, labels, [row.get("cpu_seconds")?, row.get("memory_gib_seconds")?]))
        })
    }

    pub fn days_with_usage(&self) -> Result<Vec<(Project, u32)>> {
        self.select("SELECT DISTINCT project, day FROM usage", [], |row| {
            Ok((parsed(row, "project", |name| name.parse().ok())?, row.get("day")?))
        })
    }
}

impl Change<'_> {
    pub fn put_document(&self, kind: &str, key: &str, json: Option<&str>) -> Result<()> {
        match json {
            Some(json) => self.execute("REPLACE INTO documents VALUES (?, ?, ?)", [kind, key, json]),
            None => self.execute("DELETE FROM documents WHERE kind = ? AND key = ?", [kind, key]),
        }
    }

    pub fn add_spent(
        &self,
        project: &Project,
        day: u32,
        labels: &Labels,
        [cpu, memory]: Spent,
    ) -> Result<()> {
        let labels = serde_json::to_string(labels).expect("plain data always encodes");
        let statement = "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE \
                         SET cpu_seconds = cpu_seconds + ?4, memory_gib_seconds = memory_gib_seconds + ?5";
        self.execute(statement, params![project.as_str(), day, labels, cpu, memory])?;
        self.remove_spent(project, day.saturating_sub(USAGE_DAYS))
    }

    /// Forgets the days up to `last`.
    pub fn remove_spent(&self, project: &Project, last: u32) -> Result<()> {
        self.execute("DELETE FROM usage WHERE project = ? AND day <= ?", params![project.as_str(), last])
    }
}
