//! The calls on projects, keys and quotas, and the usage report.

use std::collections::{BTreeMap, HashMap};

use super::Engine;
use crate::cluster::Question;
use crate::storage::{Holding, Key};
use crate::team::{Guests, days};
use crate::{
    KeyInfo, KeyOptions, NewKey, Project, ProjectInfo, Quota, ReportOptions, ReportRow, Result, Settings,
};

impl Engine {
    /// Every project.
    pub fn projects(&self) -> Vec<ProjectInfo> {
        self.sandboxes.team.projects.list()
    }

    /// This handle's project, with its quota.
    pub fn project_info(&self) -> Result<ProjectInfo> {
        self.sandboxes.team.projects.find(&self.project)
    }

    /// Makes an empty project. [`Self::in_project`] gives a handle on it.
    pub fn create_project(&self, name: &Project, quota: Quota) -> Result<ProjectInfo> {
        let _actor = self.act();
        self.sandboxes.team.projects.create(name, quota)
    }

    /// Replaces a project's quota. What is already over it runs on and stays.
    pub fn set_quota(&self, project: &Project, quota: Quota) -> Result<ProjectInfo> {
        let _actor = self.act();
        self.sandboxes.team.projects.set_quota(project, quota)
    }

    /// Removes a project with its keys, secrets, webhooks, events and usage. Refuses one that has anything else.
    pub fn remove_project(&self, project: &Project) -> Result<()> {
        let _actor = self.act();
        ensure!(!project.is_default(), invalid!("the default project cannot be removed"));
        let own = self.in_project(project)?;
        let question = Question::Guests { project: project.clone() };
        let elsewhere =
            self.fleet().map_or(Ok(Vec::new()), |(fleet, _)| fleet.ask_every::<Guests>(&question))?;
        let starting = elsewhere.iter().map(|guests| guests.starting.len()).sum::<usize>();
        self.replicator.refresh_from_all(project)?;
        let counts = [
            ("builds or starts under way", starting + self.sandboxes.team.quotas.starting(project)),
            ("sandboxes", own.list().len()),
            ("checkpoints", own.checkpoints().len()),
            ("templates", own.templates()?.len()),
            ("volumes", self.sandboxes.team.volumes.list(project).len()),
        ];
        if let Some((what, _)) = counts.into_iter().find(|(_, count)| *count > 0) {
            return Err(conflict!("the project {project} has {what}; remove those first"));
        }
        self.home.remove_files_of(project);
        self.sandboxes.team.remove_project(project)
    }

    /// The project that has the sandbox with this whole id, whichever this handle's is.
    pub fn project_of(&self, sandbox: &str) -> Option<Project> {
        Some(self.sandboxes.registry.sandbox_by_id(sandbox)?.record().project)
    }

    /// Whether the sandbox with this whole id runs on this engine, whichever project has it.
    pub fn runs(&self, sandbox: &str) -> bool {
        self.sandboxes.registry.sandbox_by_id(sandbox).is_some_and(|found| found.is_running())
    }

    /// With a store, brings that sandbox up to date.
    pub fn refresh_by_id(&self, sandbox: &str) -> Result<()> {
        self.sandboxes.ownership.check_in_touch()?;
        let key = Key::of_id(sandbox).filter(|key| matches!(key, Key::Sandbox(_)) && !self.runs(sandbox));
        key.map_or(Ok(()), |key| self.replicator.pull_key(&key))
    }

    /// Makes a key for this handle's project.
    pub fn create_key(&self, options: KeyOptions) -> Result<NewKey> {
        let _actor = self.act();
        self.sandboxes.team.keys.create(&self.project, options)
    }

    /// Its keys, oldest first.
    pub fn keys(&self) -> Vec<KeyInfo> {
        self.sandboxes.team.keys.list(&self.project)
    }

    /// Revokes the key with this id or name, at once and for good.
    pub fn revoke_key(&self, reference: &str) -> Result<()> {
        let _actor = self.act();
        self.sandboxes.team.keys.revoke(&self.project, reference)
    }

    /// Describes `key`, if it is one of any project's. The engine itself checks no role.
    pub fn authenticate(&self, key: &[u8]) -> Option<KeyInfo> {
        self.sandboxes.team.keys.authenticate(key)
    }

    /// The same by its id.
    pub fn key_by_id(&self, id: &str) -> Option<KeyInfo> {
        self.sandboxes.team.keys.by_id(id)
    }

    /// Counts one request against the project's rate, or refuses it.
    pub fn count_request(&self) -> Result<()> {
        self.sandboxes.team.count_request(&self.project)
    }

    /// The same on this daemon, even if it should fall to another. It never waits.
    #[doc(hidden)]
    pub fn count_request_here(&self) -> Result<()> {
        self.sandboxes.team.count_request_here(&self.project)
    }

    /// Whether [`Self::count_request`] would wait for another daemon.
    pub fn counts_requests_elsewhere(&self) -> bool {
        self.sandboxes.team.counter_of(&self.project).is_some()
    }

    /// What this handle's project has used and holds.
    pub fn report(&self, options: &ReportOptions) -> Result<Vec<ReportRow>> {
        let (project, days) = (&self.project, days(options)?);
        let value = |labels: &BTreeMap<String, String>| labels.get(options.label.as_ref()?).cloned();
        let mut rows = BTreeMap::<_, ReportRow>::from([(None, ReportRow::default())]);
        self.sandboxes.save_usage()?;
        self.refresh();
        for (_, labels, [cpu, memory]) in self.sandboxes.team.spent(project, days)? {
            let row = rows.entry(value(&labels)).or_default();
            row.cpu_seconds += cpu;
            row.memory_gib_seconds += memory;
        }
        let mut values = HashMap::new();
        let mut note = |id: String, settings: &Settings| values.insert(id, value(&settings.metadata));
        self.checkpoints().into_iter().for_each(|info| _ = note(info.id, &info.settings));
        for info in self.list() {
            note(info.id.to_string(), &info.settings);
            if info.state == crate::State::Running {
                let row = rows.entry(value(&info.settings.metadata)).or_default();
                row.running += 1;
                row.vcpus += u64::from(info.shape.cpus);
                row.memory_bytes += info.shape.memory_bytes;
            }
        }
        let group =
            |it: &Holding| (it.project == *project).then(|| values.get(&it.holder.id).cloned().flatten());
        let stored = self.sandboxes.team.stored_in_fleet(project, options.label.as_ref());
        let stored = stored.map_or_else(|| self.storage.stored_by(group), Ok)?;
        stored.into_iter().for_each(|(value, bytes)| rows.entry(value).or_default().stored_bytes = bytes);
        rows.entry(None).or_default().volume_bytes =
            self.volumes()?.iter().map(|volume| volume.used_bytes).sum();
        Ok(rows
            .into_iter()
            .map(|(label, row)| ReportRow { project: project.clone(), label, ..row })
            .collect())
    }
}
