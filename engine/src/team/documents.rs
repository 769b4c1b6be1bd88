//! Small records that are all kept in RAM, and written through to the catalog, or in a fleet to the bucket.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use forkling_bucket::Version;
use parking_lot::{Mutex, MutexGuard, RwLock};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::shared::SharedDocuments;
use crate::storage::{Catalog, Change, Survives};
use crate::{EventInfo, Project, Result};

/// Where documents are kept.
#[derive(Clone)]
pub(super) struct Keeper {
    pub catalog: Arc<Catalog>,
    pub shared: Option<Arc<SharedDocuments>>,
}

/// Those of one kind. Their JSON is part of the home's and the bucket's formats.
pub(super) struct Documents<T> {
    kind: &'static str,
    keeper: Keeper,
    all: Arc<RwLock<BTreeMap<String, Arc<T>>>>,
    writing: Mutex<()>,
}

/// The right to change them. Readers do not wait for it.
pub(super) struct Editor<'a, T> {
    documents: &'a Documents<T>,
    /// In a fleet, those from before the caller looked at the documents.
    versions: HashMap<String, Version>,
    _writing: MutexGuard<'a, ()>,
}

/// The key of one that belongs to a project.
pub(super) fn key_in(project: &Project, name: &str) -> String {
    format!("{project}/{name}")
}

pub(super) fn parse<T: DeserializeOwned>(kind: &str, key: &str, json: &str) -> Result<Arc<T>> {
    // The parser's own words could quote a secret.
    serde_json::from_str(json).map(Arc::new).map_err(|_| failed!("the stored {kind} {key} is damaged"))
}

pub(super) fn encode(document: &impl Serialize) -> String {
    serde_json::to_string(document).expect("plain data always encodes")
}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Documents<T> {
    pub fn load(keeper: &Keeper, kind: &'static str) -> Result<Self> {
        Self::load_and_watch(keeper, kind, |_, _, _| ())
    }

    /// In a fleet, `watcher` hears of each document with its key, as it was and as it is: now, and at each change.
    pub fn load_and_watch(
        keeper: &Keeper,
        kind: &'static str,
        watcher: impl Fn(&str, Option<&T>, Option<&T>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let documents = Self { kind, keeper: keeper.clone(), all: Arc::default(), writing: Mutex::default() };
        let mut own = BTreeMap::new();
        for (key, json) in keeper.catalog.documents(kind)? {
            own.insert(key.clone(), parse::<T>(kind, &key, &json)?);
        }
        let Some(shared) = &keeper.shared else {
            *documents.all.write() = own;
            return Ok(documents);
        };
        let all = documents.all.clone();
        shared.listen(kind, move |key, json| {
            let new = json
                .and_then(|json| parse(kind, key, json).inspect_err(|error| tracing::warn!("{error}")).ok());
            let old = all.read().get(key).cloned();
            watcher(key, old.as_deref(), new.as_deref());
            match new {
                Some(new) => all.write().insert(key.to_owned(), new),
                None => all.write().remove(key),
            };
        });
        // The home has just joined.
        for (key, document) in own {
            if documents.get(&key).is_none() {
                shared.put(kind, &key, None, Some(encode(&document)))?;
            }
            keeper.catalog.write_freeing(|change| change.put_document(kind, &key, None))?;
        }
        Ok(documents)
    }
}

impl<T> Documents<T> {
    pub fn get(&self, key: &str) -> Option<Arc<T>> {
        self.all.read().get(key).cloned()
    }

    pub fn is_empty(&self) -> bool {
        self.all.read().is_empty()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.all.read().values().cloned().collect()
    }

    /// Those whose keys are from [`key_in`] that project.
    pub fn of(&self, project: &Project) -> Vec<Arc<T>> {
        let start = key_in(project, "");
        let all = self.all.read();
        all.range(start.clone()..)
            .take_while(|(key, _)| key.starts_with(&start))
            .map(|(_, it)| it.clone())
            .collect()
    }

    /// In a fleet, it first reads what other daemons have changed.
    pub fn edit(&self) -> Result<Editor<'_, T>> {
        let _writing = self.writing.lock();
        let versions =
            self.keeper.shared.as_ref().map(|shared| shared.sync().map(|()| shared.versions(self.kind)));
        Ok(Editor { documents: self, versions: versions.transpose()?.unwrap_or_default(), _writing })
    }
}

impl<T: Serialize> Editor<'_, T> {
    /// Stores a document, or with `None` removes it. Without an event, a power cut may take that back.
    pub fn put(&self, key: &str, document: Option<T>, event: Option<EventInfo>) -> Result<()> {
        let Documents { kind, keeper: Keeper { catalog, shared }, all, .. } = self.documents;
        let json = document.as_ref().map(encode);
        if let Some(shared) = shared {
            shared.put(kind, key, self.versions.get(key).map(String::as_str), json)?;
            return event.iter().try_for_each(|event| catalog.write_freeing(|change| change.log(event)));
        }
        let edit = |change: &mut Change<'_>| {
            change.put_document(kind, key, json.as_deref())?;
            event.iter().try_for_each(|event| change.log(event))
        };
        match (&document, &event) {
            (None, _) => catalog.write_freeing(edit)?,
            (_, Some(_)) => catalog.write(Survives::PowerCut, edit)?,
            (_, None) => catalog.write(Survives::Crash, edit)?,
        }
        match document {
            Some(document) => all.write().insert(key.to_owned(), document.into()),
            None => all.write().remove(key),
        };
        Ok(())
    }
}
