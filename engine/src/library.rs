//! The templates that users built: their names and tags, and the checkpoint that each shape starts from.

use std::sync::Arc;
use std::time::SystemTime;

use forkling_snapshot::Checkpoint;
use forkling_sources::Config;
use serde::{Deserialize, Serialize};

use crate::build::{Builder, Launch};
use crate::catalog::{Built, Durable, Survives};
use crate::engine::Core;
use crate::guest::Guest;
use crate::sandbox::rfc3339;
use crate::template::{fingerprint, is_built_in, key_of};
use crate::types::check_name;
use crate::{Cancel, CreateOptions, Engine, Error, ErrorKind, Recipe, Result, Shape};

/// The tag that a template's bare name stands for.
pub const DEFAULT_TAG: &str = "default";

/// All that a build keeps besides its checkpoints.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Blueprint {
    pub shape: Shape,
    /// What a template that is built on this one inherits.
    pub config: Config,
    pub launch: Launch,
}

/// One build of a template.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TemplateInfo {
    pub name: String,
    /// A UUID, which also serves as a tag.
    pub build: String,
    pub tags: Vec<TagInfo>,
    /// The shape that starts at once.
    pub shape: Shape,
    /// RFC 3339, in UTC.
    pub built_at: String,
    /// A program and its arguments, or empty.
    pub start_command: Vec<String>,
    pub ready_command: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TagInfo {
    pub name: String,
    /// RFC 3339, in UTC.
    pub assigned_at: String,
}

/// Splits `NAME[:TAG]`, where the name may be `NAMESPACE/NAME`.
pub fn split_template(reference: &str) -> Result<(&str, Option<&str>)> {
    let (name, tag) = reference.split_once(':').map_or((reference, None), |(name, tag)| (name, Some(tag)));
    name.splitn(2, '/').chain(tag).try_for_each(check_name).map(|()| (name, tag))
}

impl Engine {
    /// Every build of the templates that users made, oldest first.
    pub fn templates(&self) -> Result<Vec<TemplateInfo>> {
        self.0.catalog.builds(None)?.iter().map(|built| self.0.describe(built)).collect()
    }

    /// The build that `NAME[:TAG]` stands for.
    pub fn template(&self, reference: &str) -> Result<TemplateInfo> {
        self.0.describe(&self.0.built(reference)?)
    }

    /// The options for a sandbox in the template's own shape.
    pub fn options_for(&self, template: &str) -> Result<CreateOptions> {
        let shape =
            if is_built_in(template) { Shape::default() } else { self.0.built(template)?.blueprint.shape };
        Ok(CreateOptions { template: template.to_owned(), shape, ..CreateOptions::default() })
    }

    /// Gives the build more tags, and takes them from the builds that had them. A build goes with its last tag.
    pub fn tag_template(&self, reference: &str, tags: &[String]) -> Result<TemplateInfo> {
        tags.iter().try_for_each(|tag| check_name(tag))?;
        let built = self.0.built(reference)?;
        self.0.catalog.write(Survives::PowerCut, |change| change.tag(&built, tags, SystemTime::now()))?;
        self.0.collect.request();
        self.0.acknowledge("it is tagged", |key| key.is_of(&built.name))?;
        self.0.describe(&built)
    }

    /// Removes the tag in `NAME:TAG`, or all of `NAME`. Sandboxes that were made from it are not affected.
    pub fn remove_template(&self, reference: &str) -> Result<()> {
        let (name, tag) = split_template(reference)?;
        if is_built_in(name) {
            return Err(Error::invalid(format!("the template {name} is built in, and cannot be removed")));
        }
        self.0.pull_all()?;
        let tags = match tag {
            Some(tag) => {
                let built = self.0.built(reference)?;
                let all = self.0.catalog.tags(&built)?.into_iter().map(|(tag, _)| tag);
                all.filter(|found| found == tag || built.id == tag).map(Some).collect()
            }
            None if self.0.catalog.builds(Some(name))?.is_empty() => return Err(Error::no_template(name)),
            None => vec![None],
        };
        self.0
            .catalog
            .write_freeing(|change| tags.iter().try_for_each(|tag| change.untag(name, tag.as_deref())))?;
        self.0.collect.request();
        self.0.acknowledge(format_args!("{reference} is removed"), |key| key.is_of(name))
    }
}

impl Core {
    pub(crate) fn built(&self, reference: &str) -> Result<Built> {
        let (name, tag) = split_template(reference).map_err(|_| Error::no_template(reference))?;
        let tag = tag.unwrap_or(DEFAULT_TAG);
        self.catch_up_on_template(name, tag)?;
        match self.catalog.build(name, tag)? {
            Some(built) => Ok(built),
            None if self.catalog.builds(Some(name))?.is_empty() => Err(Error::no_template(reference)),
            None => Err(Error::new(
                ErrorKind::NotFound,
                format!("the template {name} has no tag {tag:?}; `forkling template ls` lists its tags"),
            )),
        }
    }

    pub(crate) fn describe(&self, built: &Built) -> Result<TemplateInfo> {
        let tags = self.catalog.tags(built)?.into_iter();
        let Built { id, name, blueprint: Blueprint { shape, launch, .. }, warm, .. } = built.clone();
        Ok(TemplateInfo {
            name,
            build: id,
            tags: tags.map(|(name, time)| TagInfo { name, assigned_at: rfc3339(time) }).collect(),
            shape,
            built_at: rfc3339(warm.sealed_at),
            start_command: launch.start,
            ready_command: launch.ready,
        })
    }

    /// As [`Self::template`], for one that a user built.
    pub(crate) fn built_template(&self, options: &CreateOptions) -> Result<(Durable, Arc<Checkpoint>)> {
        let CreateOptions { template, shape, kernel, .. } = options;
        let built = self.built(template)?;
        if kernel.is_some() {
            return Err(Error::invalid(format!(
                "{template} was built with Forkling's kernel, and takes no other"
            )));
        }
        let startable = |durable: Durable| {
            let checkpoint = self.store.load(durable.id)?;
            Guest::check(self, &checkpoint).map(|()| (durable, checkpoint))
        };
        let obstacle = match (*shape == built.blueprint.shape).then(|| startable(built.warm)) {
            Some(Ok(found)) => return Ok(found),
            Some(Err(error)) => {
                tracing::warn!("cannot resume the template {template}, so its files will be booted: {error}");
                error
            }
            None => Error::invalid(format!(
                "{template} is a probe guest, so it has only {}",
                built.blueprint.shape
            )),
        };
        let files = built.files.ok_or(obstacle)?;

        let key = key_of(&format!("{}@{}", built.name, built.id), *shape);
        let turn = self.template_turns.lock().entry(key.clone()).or_default().clone();
        let _turn = turn.lock();
        let recipe = Recipe { kernel: self.cache.kernel(), linux: None };
        let wanted = fingerprint(&recipe, false, self.cpu_baseline);
        let cached =
            self.catalog.template(&key)?.filter(|(found, _)| *found == wanted || recipe.kernel.is_none());
        if let Some(Ok(found)) = cached.map(|(_, durable)| startable(durable)) {
            return Ok(found);
        }
        let boot = || -> Result<_> {
            let checkpoint = Builder::new(self, *shape, &Cancel::default(), &|_| ())
                .reshape(&*self.store.load(files.id)?, &built.blueprint)?;
            let durable = Durable { id: checkpoint.id(), sealed_at: SystemTime::now() };
            self.persist(&checkpoint)?;
            self.catalog.write(Survives::PowerCut, |change| {
                // If it was replaced meanwhile, this shape serves only the sandbox that is waiting for it.
                if change.check_build(&built.id).is_ok() {
                    change.add_checkpoint(&checkpoint, durable.sealed_at)?;
                    change.put_template(&key, &wanted, durable.id)?;
                }
                Ok(())
            })?;
            Ok((durable, checkpoint))
        };
        boot().map_err(|error| error.during(format_args!("cannot boot the template {template} with {shape}")))
    }
}
