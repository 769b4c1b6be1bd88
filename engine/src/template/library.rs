//! The owner of all templates. It finds those that users built by name and tag.

use std::sync::Arc;
use std::time::SystemTime;

use super::HostTaskRunner;
use crate::replication::Replicator;
use crate::sandbox::Sandboxes;
use crate::storage::{Blueprint, BuildRecord, Survives};
use crate::util::{KeyedLocks, rfc3339};
use crate::{
    Baseline, DEFAULT_TAG, Egress, Error, EventInfo, Home, Project, Result, TagInfo, TemplateInfo,
    check_name, is_built_in, is_reserved, split_template,
};

pub(crate) struct Templates {
    pub home: Home,
    pub sandboxes: Arc<Sandboxes>,
    pub replicator: Replicator,
    pub host_task_runner: HostTaskRunner,
    pub egress: Egress,
    pub cpu_baseline: Option<Baseline>,
    /// One for each template and shape, held while it boots.
    pub boots: KeyedLocks<String>,
}

impl Templates {
    /// Whether `reference` stands for a template that comes with Forkling, and not for a user's of that name.
    pub fn is_built_in(&self, project: &Project, reference: &str) -> Result<bool> {
        if !is_built_in(reference) || is_reserved(reference) {
            return Ok(is_reserved(reference));
        }
        let name = &project.qualify(reference);
        self.replicator.pull_tag(name, DEFAULT_TAG)?;
        Ok(self.sandboxes.storage.catalog.build(name, DEFAULT_TAG)?.is_none())
    }

    /// The build that `NAME[:TAG]` stands for.
    pub fn find(&self, project: &Project, reference: &str) -> Result<BuildRecord> {
        let catalog = &self.sandboxes.storage.catalog;
        let (name, tag) = split_template(reference).map_err(|_| Error::no_template(reference))?;
        let tag = tag.unwrap_or(DEFAULT_TAG);
        let stored = &project.qualify(name);
        self.replicator.pull_template(stored, tag)?;
        match catalog.build(stored, tag)? {
            Some(build) => Ok(build),
            None if catalog.builds(Some(stored))?.is_empty() => Err(Error::no_template(reference)),
            None => Err(Error::not_found(format!(
                "the template {name} has no tag {tag:?}; `forkling template ls` lists its tags"
            ))),
        }
    }

    pub fn describe(&self, build: &BuildRecord) -> Result<TemplateInfo> {
        let tags = self.sandboxes.storage.catalog.tags(build)?.into_iter();
        let BuildRecord { id, name, blueprint: Blueprint { shape, launch, .. }, warm, .. } = build.clone();
        Ok(TemplateInfo {
            name: Project::split(&name).1.to_owned(),
            build: id,
            tags: tags.map(|(name, time)| TagInfo { name, assigned_at: rfc3339(time) }).collect(),
            shape,
            built_at: rfc3339(warm.sealed_at),
            start_command: launch.start,
            ready_command: launch.ready,
        })
    }

    pub fn tag(&self, project: &Project, reference: &str, tags: &[String]) -> Result<TemplateInfo> {
        tags.iter().try_for_each(|tag| check_name(tag))?;
        let build = self.find(project, reference)?;
        let storage = &self.sandboxes.storage;
        storage.catalog.write(Survives::PowerCut, |change| change.tag(&build, tags, SystemTime::now()))?;
        storage.gc.request();
        self.replicator.push("it is tagged", |key| key.is_of(&build.name))?;
        self.describe(&build)
    }

    pub fn remove(&self, project: &Project, reference: &str) -> Result<()> {
        let catalog = &self.sandboxes.storage.catalog;
        let (name, tag) = split_template(reference)?;
        let stored = &project.qualify(name);
        self.replicator.refresh(Some(project))?;
        let is_own = !is_built_in(name) || !catalog.builds(Some(stored))?.is_empty();
        ensure!(is_own, invalid!("the template {name} is built in, and cannot be removed"));
        let tags = match tag {
            Some(tag) => {
                let build = self.find(project, reference)?;
                let all = catalog.tags(&build)?.into_iter().map(|(tag, _)| tag);
                all.filter(|found| found == tag || build.id == tag).map(Some).collect()
            }
            None if catalog.builds(Some(stored))?.is_empty() => return Err(Error::no_template(name)),
            None => vec![None],
        };
        let event = EventInfo::new(project, "template.removed", reference, Some(name));
        catalog.write_freeing(|change| {
            tags.iter().try_for_each(|tag| change.untag(stored, tag.as_deref()))?;
            change.log(&event)
        })?;
        self.sandboxes.storage.gc.request();
        self.replicator.push(format_args!("{reference} is removed"), |key| key.is_of(stored))
    }
}
