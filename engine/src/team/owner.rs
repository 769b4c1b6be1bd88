//! The owner of all that projects have besides sandboxes and templates, and what a guest gets of it.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use forkling_net::{Policy, Verdict};
use forkling_protocol::volume::MountPoint;

use super::documents::Keeper;
use super::in_fleet::InFleet;
use super::keys::Keys;
use super::ledger::{Labels, Ledger};
use super::projects::Projects;
use super::quotas::{Admission, Demand, Quotas};
use super::secrets::Secrets;
use super::volumes::{Volumes, check_shared_folder};
use super::webhooks::Webhooks;
use crate::cluster::{Body, Ownership, Question};
use crate::runtime::{Attachment, Runtime, Surroundings, VmOptions};
use crate::storage::{SandboxRecord, Spent, Storage, Survives};
use crate::{Egress, EventInfo, Home, HostFolder, Mount, Project, Result, Settings};

pub(crate) struct Team {
    pub projects: Projects,
    pub keys: Keys,
    pub quotas: Quotas,
    pub ledger: Ledger,
    pub secrets: Arc<Secrets>,
    pub volumes: Volumes,
    pub webhooks: Arc<Webhooks>,
    pub in_fleet: Option<Arc<InFleet>>,
    storage: Arc<Storage>,
}

impl Team {
    pub fn open(
        home: &Home,
        runtime: &Arc<Runtime>,
        storage: &Arc<Storage>,
        ownership: &Ownership,
        host_folders: Vec<HostFolder>,
        webhook_targets: Egress,
    ) -> Result<Self> {
        let catalog = &storage.catalog;
        if let Some(fleet) = ownership.fleet() {
            check_shared_folder(home, fleet.config.volumes.as_deref())?;
        }
        let in_fleet = InFleet::open(ownership.cluster.as_ref(), catalog, home)?;
        let keeper =
            &Keeper { catalog: catalog.clone(), shared: in_fleet.as_ref().map(|it| it.documents.clone()) };
        Ok(Self {
            projects: Projects::load(keeper)?,
            keys: Keys::load(keeper)?,
            quotas: Quotas::default(),
            ledger: Ledger::default(),
            secrets: Secrets::load(keeper)?.into(),
            volumes: Volumes::load(keeper, home, host_folders)?,
            webhooks: Webhooks::load(keeper, runtime, in_fleet.clone(), webhook_targets)?.into(),
            in_fleet,
            storage: storage.clone(),
        })
    }

    /// Starts the background threads.
    pub fn start(&self) -> Result<()> {
        self.in_fleet.iter().try_for_each(|in_fleet| in_fleet.start(&self.storage.catalog))?;
        self.webhooks.start()
    }

    pub fn stop(&self) {
        self.webhooks.stop();
        self.in_fleet.iter().for_each(|in_fleet| in_fleet.stop());
    }

    /// Refuses guests that would pass their project's quota. `running` gives those that it has on this daemon.
    pub fn admit(
        &self,
        project: &Project,
        wanted: Demand,
        running: impl Fn() -> Demand,
    ) -> Result<Admission<'_>> {
        let quota = self.projects.quota(project);
        match &self.in_fleet {
            Some(fleet) => {
                self.quotas.admit_among(project, quota, wanted, running, || fleet.guests_elsewhere(project))
            }
            None => self.quotas.admit(project, quota, wanted, running),
        }
    }

    /// The peer that counts the project's requests, if it has a rate and this daemon does not.
    pub fn counter_of(&self, project: &Project) -> Option<String> {
        self.projects.quota(project).requests_per_second?;
        self.in_fleet.as_ref()?.documents.fleet.peer_for(project.as_str())
    }

    pub fn count_request(&self, project: &Project) -> Result<()> {
        let question = || Question::CountRequest { project: project.clone() };
        let counter = self.in_fleet.as_ref().zip(self.counter_of(project));
        let counted = counter.and_then(|(it, peer)| it.documents.fleet.try_ask(&peer, &question()).ok());
        counted.unwrap_or_else(|| self.count_request_here(project))
    }

    pub fn count_request_here(&self, project: &Project) -> Result<()> {
        self.quotas.count_request(project, self.projects.quota(project), Instant::now())
    }

    /// Writes what has been booked to the catalog, and in a fleet to the bucket.
    pub fn save_usage(&self) -> Result<()> {
        let days = self.ledger.save(&self.storage.catalog)?;
        let Some(in_fleet) = &self.in_fleet else { return Ok(()) };
        in_fleet.usage.note(days);
        in_fleet.cluster.session.lease.trouble().map_or_else(|| in_fleet.usage.save(), Err)
    }

    /// What was used on each of those days, for each set of labels. This daemon's has been saved.
    pub fn spent(&self, project: &Project, days: RangeInclusive<u32>) -> Result<Vec<(u32, Labels, Spent)>> {
        let Some(in_fleet) = &self.in_fleet else { return self.storage.catalog.spent(project, days) };
        in_fleet.documents.fleet.ask_all::<()>(&Question::SaveUsage);
        in_fleet.usage.spent(project, days)
    }

    /// In a fleet, the bytes that the project has in the bucket, for each value of `label`.
    pub fn stored_in_fleet(
        &self,
        project: &Project,
        label: Option<&String>,
    ) -> Option<HashMap<Option<String>, u64>> {
        let value = |labels: &BTreeMap<String, String>| labels.get(label?).cloned();
        Some(self.in_fleet.as_ref()?.cluster.stored_by(project, |body| match body {
            Body::Sandbox(record) => value(&record.settings.metadata),
            Body::Checkpoint(record) => value(&record.settings.metadata),
            _ => None,
        }))
    }

    /// Refuses what would store `more` bytes beyond the project's quota, or with 0 anything new once that is used up.
    pub fn check_stored(&self, project: &Project, more: u64) -> Result<()> {
        self.quotas.check_stored(project, self.projects.quota(project), more, || {
            let stored = match self.stored_in_fleet(project, None) {
                Some(stored) => stored,
                None => self.storage.stored_by(|holding| (holding.project == *project).then_some(None))?,
            };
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
        if self.in_fleet.is_some() {
            return None;
        }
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
        self.in_fleet.iter().try_for_each(|in_fleet| in_fleet.remove_project(project))?;
        self.projects.remove(project)
    }
}
