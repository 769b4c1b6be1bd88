//! Small records that are all kept in RAM, and written through to the catalog.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard, RwLock};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::storage::{Catalog, Change, Survives};
use crate::{EventInfo, Project, Result};

/// Those of one kind. Their JSON is part of the home's format.
pub(super) struct Documents<T> {
    kind: &'static str,
    catalog: Arc<Catalog>,
    all: RwLock<BTreeMap<String, Arc<T>>>,
    writing: Mutex<()>,
}

/// The right to change them. Readers do not wait for it.
pub(super) struct Editor<'a, T> {
    documents: &'a Documents<T>,
    _writing: MutexGuard<'a, ()>,
}

/// The key of one that belongs to a project.
pub(super) fn key_in(project: &Project, name: &str) -> String {
    format!("{project}/{name}")
}

impl<T: Serialize + DeserializeOwned> Documents<T> {
    pub fn load(catalog: &Arc<Catalog>, kind: &'static str) -> Result<Self> {
        let parse = |(key, json): (String, String)| {
            // The parser's own words could quote a secret.
            let parsed =
                serde_json::from_str(&json).map_err(|_| failed!("the catalog's {kind} {key} is damaged"))?;
            Ok((key, Arc::new(parsed)))
        };
        let all = catalog.documents(kind)?.into_iter().map(parse).collect::<Result<_>>()?;
        Ok(Self { kind, catalog: catalog.clone(), all: RwLock::new(all), writing: Mutex::default() })
    }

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

    pub fn edit(&self) -> Editor<'_, T> {
        Editor { documents: self, _writing: self.writing.lock() }
    }
}

impl<T: Serialize> Editor<'_, T> {
    /// Stores a document, or with `None` removes it. Without an event, a power cut may take that back.
    pub fn put(&self, key: &str, document: Option<T>, event: Option<EventInfo>) -> Result<()> {
        let Documents { kind, catalog, all, .. } = self.documents;
        let json = document.as_ref().map(|it| serde_json::to_string(it).expect("plain data always encodes"));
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
