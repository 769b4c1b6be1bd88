//! Tells a fleet's project from an earlier one of the same name, whose events and usage it must not get.

use super::documents::{Documents, Keeper};
use crate::storage::{Catalog, Change};
use crate::util::random_name;
use crate::{Home, Project, Result};

/// The kind of the catalog's documents that say which epoch its events and usage are of.
const SEEN: &str = "epoch seen";

/// A project's name gets a new one each time it is removed.
pub(super) struct Epochs(Documents<String>);

/// Empties what the home has of an earlier epoch.
fn enter(catalog: &Catalog, home: &Home, name: &str, epoch: &str) -> Result<()> {
    if catalog.document(SEEN, name)?.as_deref() == Some(epoch) {
        return Ok(());
    }
    let project: Project = name.parse()?;
    home.remove_files_of(&project);
    catalog.write_freeing(|change: &mut Change<'_>| {
        change.remove_events(&project)?;
        change.remove_spent(&project, u32::MAX)?;
        change.put_document(SEEN, name, Some(epoch))
    })
}

impl Epochs {
    pub fn load(keeper: &Keeper, home: Home) -> Result<Self> {
        let catalog = keeper.catalog.clone();
        let watcher = move |name: &str, _: Option<&String>, epoch: Option<&String>| {
            let entered = epoch.map_or(Ok(()), |epoch| enter(&catalog, &home, name, epoch));
            entered
                .unwrap_or_else(|error| tracing::warn!("cannot forget the removed project {name}: {error}"));
        };
        Documents::load_and_watch(keeper, "epoch", watcher).map(Self)
    }

    /// The project's folder within `folder`.
    pub fn folder(&self, folder: &str, project: &Project) -> String {
        format!("{folder}/{project}/{}", self.0.get(project.as_str()).as_deref().map_or("0", String::as_str))
    }

    pub fn end(&self, project: &Project) -> Result<()> {
        self.0.edit()?.put(project.as_str(), Some(random_name()), None)
    }
}
