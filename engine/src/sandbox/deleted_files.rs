//! Gives each copy of a guest the files in volumes that it has deleted and still has open.

use std::sync::Arc;

use forkling_volume::{Folder, Unlinked};

use super::Sandboxes;
use crate::{Project, Settings};

/// The volumes that can have such files. A failure costs only those files, so it fails no operation.
pub(super) struct DeletedFiles(Vec<Arc<Folder>>);

impl Sandboxes {
    pub(super) fn deleted_files(&self, project: &Project, settings: &Settings) -> DeletedFiles {
        DeletedFiles(self.team.volumes.writable(project, &settings.mounts))
    }
}

impl DeletedFiles {
    fn all(&self) -> impl Iterator<Item = &Unlinked> {
        self.0.iter().filter_map(|folder| folder.unlinked())
    }

    /// To be held from before the guest is sealed until [`Self::share`].
    pub fn hold(&self) -> impl Sized {
        Vec::from_iter(self.all().map(Unlinked::hold))
    }

    pub fn share(&self, from: &str, to: &str) {
        for error in self.all().filter_map(|unlinked| unlinked.share(from, to).err()) {
            tracing::warn!("{to} goes without files that {from} has deleted and still has open: {error}");
        }
    }

    /// What to call once the guest of `holder` has given way to a copy of `source`, to let go of what only it had.
    pub fn replacing<'a>(&'a self, holder: &'a str, source: &str) -> impl FnOnce() + use<'a> {
        let only_own = |unlinked: &'a Unlinked| {
            let [own, kept] = [holder, source].map(|it| unlinked.ids(it).ok());
            let (own, kept) = own.zip(kept).unwrap_or_default();
            own.into_iter().filter(move |id| !kept.contains(id)).map(move |id| (unlinked, id))
        };
        let old = Vec::from_iter(self.all().flat_map(only_own));
        move || old.into_iter().for_each(|(unlinked, id)| _ = unlinked.release(holder, id))
    }

    pub fn forget(&self, holder: &str) {
        for error in self.all().filter_map(|unlinked| unlinked.forget(holder).err()) {
            tracing::warn!("the deleted files of {holder} stay until the daemon's next start: {error}");
        }
    }
}
