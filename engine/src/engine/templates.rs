//! The calls on templates.

use super::Engine;
use crate::{
    BuildOptions, Cancel, CreateOptions, HostTask, HostTaskRunner, LogLine, Project, Result, SandboxId,
    Shape, TemplateInfo,
};

impl Engine {
    /// Boots the template for these options now, unless that has been done.
    pub fn prepare(&self, options: CreateOptions) -> Result<()> {
        let _open = self.sandboxes.gate.enter()?;
        let options = options.validated()?;
        let _admission =
            self.sandboxes.admit_guests(&self.project, vec![(SandboxId::random(), options.shape)])?;
        self.sandboxes.ownership.admit()?;
        self.templates.checkpoint_for(&self.project, &options).map(drop)
    }

    /// Builds the disk of a template that comes with Forkling, unless the cache has it. That takes minutes, and
    /// `log` gets its progress.
    pub fn build_disk(&self, template: &str, log: &dyn Fn(String)) -> Result<()> {
        let HostTaskRunner(run) = &self.templates.host_task_runner;
        run(HostTask::BuildDisk(Some(template.to_owned())), log).map(drop)
    }

    /// Builds a template, and returns once it is durable. Until then its tags stay where they were.
    pub fn build_template(
        &self,
        options: &BuildOptions,
        cancel: &Cancel,
        log: &(dyn Fn(LogLine) + Sync),
    ) -> Result<TemplateInfo> {
        let _actor = self.act();
        options.check()?;
        let built = self.templates.build(&self.project, options, cancel, log);
        self.storage.gc.request();
        built.map_err(|error| error.during(format_args!("cannot build {}", options.name)))
    }

    /// Every build of the templates that users made, oldest first.
    pub fn templates(&self) -> Result<Vec<TemplateInfo>> {
        let all = self.storage.catalog.builds(None)?;
        all.iter()
            .filter(|build| Project::split(&build.name).0 == self.project)
            .map(|build| self.templates.describe(build))
            .collect()
    }

    /// The build that `NAME[:TAG]` stands for.
    pub fn template(&self, reference: &str) -> Result<TemplateInfo> {
        self.templates.describe(&self.templates.find(&self.project, reference)?)
    }

    /// The options for a sandbox in the template's own shape.
    pub fn options_for(&self, template: &str) -> Result<CreateOptions> {
        let shape = if self.templates.is_built_in(&self.project, template)? {
            Shape::of_built_in(template)
        } else {
            self.templates.find(&self.project, template)?.blueprint.shape
        };
        Ok(CreateOptions { template: template.to_owned(), shape, ..CreateOptions::default() })
    }

    /// Gives the build more tags, and takes them from the builds that had them. A build goes with its last tag.
    pub fn tag_template(&self, reference: &str, tags: &[String]) -> Result<TemplateInfo> {
        self.templates.tag(&self.project, reference, tags)
    }

    /// Removes the tag in `NAME:TAG`, or all of `NAME`. Sandboxes that were made from it are not affected.
    pub fn remove_template(&self, reference: &str) -> Result<()> {
        let _actor = self.act();
        self.templates.remove(&self.project, reference)
    }
}
