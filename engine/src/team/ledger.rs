//! Adds up what sandboxes use, by project, day and labels, so that it is still known when they are gone.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::time::Duration;

use parking_lot::Mutex;

use crate::storage::{Catalog, Spent, Survives};
use crate::util::{now_ms, unix_ms};
use crate::{Project, ReportOptions, Result};

const DAY_MS: u64 = 24 * 60 * 60 * 1000;

pub(super) type Labels = BTreeMap<String, String>;

/// What has not been written yet.
#[derive(Default)]
pub(crate) struct Ledger(Mutex<HashMap<(Project, u32, Labels), Spent>>);

fn day(unix_ms: u64) -> u32 {
    (unix_ms / DAY_MS).try_into().unwrap_or(u32::MAX)
}

pub(super) fn today() -> u32 {
    day(now_ms())
}

/// The days that a report covers.
pub(crate) fn days(ReportOptions { since, until, .. }: &ReportOptions) -> Result<RangeInclusive<u32>> {
    let parse = |text: &String| {
        let time = humantime::parse_rfc3339(&format!("{text}T00:00:00Z"));
        time.map(|time| day(unix_ms(time))).map_err(|_| invalid!("{text:?} is not a day such as 2026-01-31"))
    };
    Ok(since.as_ref().map_or(Ok(0), parse)?..=until.as_ref().map_or(Ok(u32::MAX), parse)?)
}

impl Ledger {
    /// Books a guest that has used `cpu`, while it had `memory_bytes` for `time`.
    pub fn charge(
        &self,
        project: &Project,
        labels: &Labels,
        cpu: Duration,
        memory_bytes: u64,
        time: Duration,
    ) {
        let mut unsaved = self.0.lock();
        let spent = unsaved.entry((project.clone(), today(), labels.clone())).or_default();
        spent[0] += cpu.as_secs_f64();
        spent[1] += memory_bytes as f64 / f64::from(1 << 30) * time.as_secs_f64();
    }

    /// Returns the projects and days that have changed.
    pub(super) fn save(&self, catalog: &Catalog) -> Result<Vec<(Project, u32)>> {
        let taken = std::mem::take(&mut *self.0.lock());
        if taken.is_empty() {
            return Ok(Vec::new());
        }
        let days = taken.keys().map(|(project, day, _)| (project.clone(), *day)).collect();
        let saved = catalog.write(Survives::Crash, |change| {
            taken.iter().try_for_each(|((project, day, labels), spent)| {
                change.add_spent(project, *day, labels, *spent)
            })
        });
        saved.map(|()| days).inspect_err(|_| {
            let mut unsaved = self.0.lock();
            for (key, [cpu, memory]) in taken {
                let spent = unsaved.entry(key).or_default();
                *spent = [spent[0] + cpu, spent[1] + memory];
            }
        })
    }
}
