//! A fleet's usage. Each daemon writes its own to the bucket, so that it outlasts the daemon's home.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use forkling_bucket::Listed;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::epochs::Epochs;
use super::ledger::{Labels, today};
use crate::cluster::{REQUESTS, Session};
use crate::storage::{Catalog, Spent, USAGE_DAYS};
use crate::util::try_on_threads;
use crate::{Project, Result};

const FOLDER: &str = "usage";
const FORMAT: u32 = 1;
/// The days in one object.
const PERIOD: u32 = 32;
const MAX_OBJECT: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Period {
    version: u32,
    rows: Vec<(u32, Labels, Spent)>,
}

pub(super) struct SharedUsage {
    session: Arc<Session>,
    catalog: Arc<Catalog>,
    epochs: Arc<Epochs>,
    /// The projects and periods that the catalog has more of than the bucket.
    unsaved: Mutex<HashSet<(Project, u32)>>,
    saving: Mutex<()>,
}

impl SharedUsage {
    pub fn new(session: Arc<Session>, catalog: Arc<Catalog>, epochs: Arc<Epochs>) -> Result<Self> {
        let days = catalog.days_with_usage()?;
        let shared = Self { session, catalog, epochs, unsaved: Mutex::default(), saving: Mutex::default() };
        shared.note(days);
        Ok(shared)
    }

    pub fn note(&self, days: impl IntoIterator<Item = (Project, u32)>) {
        self.unsaved.lock().extend(days.into_iter().map(|(project, day)| (project, day / PERIOD)));
    }

    pub fn save(&self) -> Result<()> {
        let _saving = self.saving.lock();
        let unsaved = Vec::from_iter(std::mem::take(&mut *self.unsaved.lock()));
        let save = |(project, period): &(Project, u32)| -> Result<()> {
            let rows = self.catalog.spent(project, period * PERIOD..=(period + 1) * PERIOD - 1)?;
            let key = format!("{}/{period}/{}", self.epochs.folder(FOLDER, project), self.session.daemon);
            let json =
                serde_json::to_vec(&Period { version: FORMAT, rows }).expect("plain data always encodes");
            Ok(self.session.bucket.put_transient(&key, json).map(drop)?)
        };
        try_on_threads(REQUESTS, &unsaved, save)
            .map(drop)
            .inspect_err(|_| self.unsaved.lock().extend(unsaved.clone()))
    }

    /// What all daemons have saved of those days. It also deletes what is too old to be reported.
    pub fn spent(&self, project: &Project, days: RangeInclusive<u32>) -> Result<Vec<(u32, Labels, Spent)>> {
        let (bucket, folder) = (&self.session.bucket, self.epochs.folder(FOLDER, project));
        let read = |found: &Listed| -> Result<_> {
            let key = format!("{folder}/{}", found.name);
            let period: u32 = found.name.split('/').next().and_then(|it| it.parse().ok()).unwrap_or(u32::MAX);
            if period < today().saturating_sub(USAGE_DAYS) / PERIOD {
                return Ok(bucket.delete(&key).map(|()| Vec::new())?);
            }
            let is_wanted = (days.start() / PERIOD..=days.end() / PERIOD).contains(&period);
            let found = if is_wanted { bucket.get(&key, MAX_OBJECT)? } else { None };
            let Some((bytes, _)) = found else { return Ok(Vec::new()) };
            let saved = serde_json::from_slice(&bytes).ok().filter(|saved: &Period| saved.version == FORMAT);
            Ok(saved.ok_or_else(|| failed!("{} is damaged, or of a newer format", bucket.url(&key)))?.rows)
        };
        let rows = try_on_threads(REQUESTS, &bucket.list(&folder)?, read)?.into_iter().flatten();
        Ok(rows.filter(|(day, ..)| days.contains(day)).collect())
    }

    pub fn remove_project(&self, project: &Project) -> Result<()> {
        self.session.delete_all(&format!("{FOLDER}/{project}"))
    }
}
