//! The owner of all that projects have besides sandboxes and templates, and what a guest gets of it.

use std::sync::Arc;

use forkling_net::{Policy, Verdict};
use forkling_protocol::volume::MountPoint;

use super::keys::Keys;
use super::ledger::Ledger;
use super::projects::Projects;
use super::quotas::Quotas;
use super::secrets::Secrets;
use super::volumes::Volumes;
use super::webhooks::Webhooks;
use crate::runtime::{Attachment, Runtime, Surroundings, VmOptions};
use crate::storage::{SandboxRecord, Storage, Survives};
use crate::{Egress, EventInfo, Home, HostFolder, Mount, Project, Result, Settings};

pub(crate) struct Team {
    pub projects: Projects,
    pub keys: Keys,
    pub quotas: Quotas,
    pub ledger: Ledger,
    pub secrets: Arc<Secrets>,
    pub volumes: Volumes,
    pub webhooks: Arc<Webhooks>,
    storage: Arc<Storage>,
}

impl Team {
    pub fn open(
        home: &Home,
        runtime: &Arc<Runtime>,
        storage: &Arc<Storage>,
        host_folders: Vec<HostFolder>,
        webhook_targets: Egress,
    ) -> Result<Self> {
        let catalog = &storage.catalog;
        Ok(Self {
            projects: Projects::load(catalog)?,
            keys: Keys::load(catalog)?,
            quotas: Quotas::default(),
            ledger: Ledger::default(),
            secrets: Secrets::load(catalog)?.into(),
            volumes: Volumes::load(catalog, home, host_folders)?,
            webhooks: Webhooks::load(catalog, runtime, webhook_targets)?.into(),
            storage: storage.clone(),
        })
    }

    /// Refuses what would store `more` bytes beyond the project's quota, or with 0 anything new once that is used up.
    pub fn check_stored(&self, project: &Project, more: u64) -> Result<()> {
        self.quotas.check_stored(project, self.projects.quota(project), more, || {
            let stored = self.storage.stored_by(|holding| (holding.project == *project).then_some(()))?;
            let volumes = self.volumes.list(project).into_iter().map(|volume| volume.size_bytes);
            Ok(stored.into_values().chain(volumes).sum())
        })
    }

    /// Refuses settings that a caller gives, if they name what the project does not have.
    pub fn check_settings(&self, project: &Project, settings: &Settings) -> Result<()> {
        settings.mounts.iter().try_for_each(|mount| self.volumes.resolve(project, mount).map(drop))?;
        let missing = settings
            .secrets_in_headers()
            .find(|reference| self.secrets.vault(project).secret(reference).is_none());
        missing
            .map_or(Ok(()), |_| Err(invalid!("a header rule names a secret that the project does not have")))
    }

    /// The sandbox's rules for its way out, and the certificate that its guest must trust for them.
    pub fn policy(
        &self,
        SandboxRecord { project, settings, .. }: &SandboxRecord,
    ) -> Result<(Policy, Option<String>)> {
        let uses_proxy = settings.uses_proxy();
        let policy = settings.policy(uses_proxy.then(|| self.secrets.vault(project)))?;
        let authority = uses_proxy.then(|| self.secrets.authority()).transpose()?;
        Ok((policy, authority.map(|authority| authority.certificate().to_owned())))
    }

    /// Who the sandbox's guest is to be. A mount whose source is gone stays, and fails, so that nothing meant for it is
    /// written to the guest's own disk.
    pub fn vm_options<'a>(&self, record: &'a SandboxRecord) -> Result<VmOptions<'a>> {
        let SandboxRecord { id, project, shape, settings, .. } = record;
        let attachment = |mount: &Mount| {
            let resolved = self.volumes.resolve(project, mount);
            let source = resolved.as_ref().map(|(source, _)| source.clone()).unwrap_or_default();
            let point = MountPoint { path: mount.path.clone(), source, read_only: !mount.is_writable() };
            Attachment { point, folder: resolved.map(|(_, folder)| folder), holder: id.to_string() }
        };
        let (policy, authority) = self.policy(record)?;
        let mut surroundings = Surroundings {
            policy,
            authority,
            mounts: settings.mounts.iter().map(attachment).collect(),
            log: None,
        };
        if settings.traffic.log {
            let (catalog, project, id) = (self.storage.catalog.clone(), project.clone(), id.clone());
            surroundings.log = Some(Arc::new(move |verdict, line| {
                let kind = if verdict == Verdict::Reached { "network.reached" } else { "network.denied" };
                let event = EventInfo::of_network(&project, kind, &id, line);
                let logged = catalog.write(Survives::Crash, |change| change.log(&event));
                logged.unwrap_or_else(|error| {
                    tracing::warn!("cannot log a connection of sandbox {id}: {error}")
                });
            }));
        }
        Ok(VmOptions { id: Some(id), shape: *shape, surroundings, at_any_risk: false })
    }

    /// The first kind of thing that would be lost with the home, if there is any.
    pub fn only_in_the_home(&self) -> Option<&'static str> {
        let project = &Project::default();
        let counts = [
            ("projects", self.projects.list().len() - 1),
            ("volumes", self.volumes.list(project).len()),
            ("secrets", self.secrets.list(project).len()),
            ("keys", self.keys.list(project).len()),
            ("webhooks", self.webhooks.list(project).len()),
        ];
        counts.into_iter().find(|(_, count)| *count > 0).map(|(what, _)| what)
    }

    /// Removes what a project has here, once it has no volumes.
    pub fn remove_project(&self, project: &Project) -> Result<()> {
        self.keys.list(project).iter().try_for_each(|key| self.keys.revoke(project, &key.id))?;
        self.secrets.list(project).iter().try_for_each(|secret| self.secrets.remove(project, &secret.id))?;
        self.webhooks
            .list(project)
            .iter()
            .try_for_each(|webhook| self.webhooks.remove(project, &webhook.id))?;
        let catalog = &self.storage.catalog;
        self.ledger.save(catalog)?;
        catalog.write_freeing(|change| {
            change.remove_events(project).and(change.remove_spent(project, u32::MAX))
        })?;
        self.projects.remove(project)
    }
}
