//! The calls on volumes.

use forkling_volume::Files;

use super::Engine;
use crate::{Project, Result, VolumeInfo, VolumeOptions};

impl Engine {
    /// Makes an empty volume. Sandboxes get it through [`Settings::mounts`](crate::Settings::mounts).
    pub fn create_volume(&self, options: VolumeOptions) -> Result<VolumeInfo> {
        let _actor = self.act();
        let team = &self.sandboxes.team;
        team.volumes.create(&self.project, options, |bytes| team.check_stored(&self.project, bytes))
    }

    /// Every volume, by name.
    pub fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        let volumes = &self.sandboxes.team.volumes;
        volumes.list(&self.project).into_iter().map(|info| volumes.measured(info)).collect()
    }

    /// The volume with this name or id.
    pub fn volume(&self, reference: &str) -> Result<VolumeInfo> {
        let volumes = &self.sandboxes.team.volumes;
        volumes.measured(volumes.find(&self.project, reference)?)
    }

    /// The project that has the volume with this id, whichever this handle's is.
    pub fn project_of_volume(&self, id: &str) -> Option<Project> {
        self.sandboxes.team.volumes.project_of(id)
    }

    /// Changes the most that a volume may hold. Guests see that at once.
    pub fn resize_volume(&self, reference: &str, size_bytes: u64) -> Result<VolumeInfo> {
        let _actor = self.act();
        let team = &self.sandboxes.team;
        team.volumes
            .resize(&self.project, reference, size_bytes, |bytes| team.check_stored(&self.project, bytes))
    }

    /// Deletes a volume and its files. Without `force`, it refuses one that a sandbox mounts.
    pub fn remove_volume(&self, reference: &str, force: bool) -> Result<()> {
        let _actor = self.act();
        let volumes = &self.sandboxes.team.volumes;
        let VolumeInfo { id, name, .. } = volumes.find(&self.project, reference)?;
        let mounts_it = |info: &crate::SandboxInfo| {
            info.settings.mounts.iter().any(|mount| [&id, &name].contains(&&mount.source))
        };
        if !force {
            self.replicator.refresh_from_all(&self.project)?;
        }
        if let Some(user) = self.list().into_iter().find(mounts_it).filter(|_| !force) {
            let user = user.name.unwrap_or(user.id.to_string());
            return Err(conflict!(
                "sandbox {user} mounts the volume {name}; remove that first, or use --force"
            ));
        }
        volumes.remove(&self.project, &id)
    }

    /// A volume's files, with no sandbox.
    pub fn volume_files(&self, reference: &str) -> Result<Files> {
        let volumes = &self.sandboxes.team.volumes;
        volumes.folder(&volumes.find(&self.project, reference)?).map(Files)
    }
}
