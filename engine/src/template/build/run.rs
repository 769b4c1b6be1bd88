//! A whole build, from its source to a tagged template.

use std::time::SystemTime;

use forkling_sources::Image;
use forkling_sources::dockerfile::Dockerfile;

use super::base::stand_in;
use super::{Builder, Product};
use crate::sandbox::Sandboxes;
use crate::storage::{BuildRecord, Durable, Survives};
use crate::template::{Log, Templates};
use crate::{Base, BuildOptions, Cancel, EventInfo, Project, Result, SandboxId, Shape, Source, TemplateInfo};

impl Templates {
    /// Returns once the template is durable. `options` have been checked.
    pub fn build(
        &self,
        project: &Project,
        options: &BuildOptions,
        cancel: &Cancel,
        log: Log<'_>,
    ) -> Result<TemplateInfo> {
        let Sandboxes { storage, ownership, gate, team, .. } = &*self.sandboxes;
        let (name, tags) = options.name_and_tags()?;
        let shape = options.shape(self.usual_shape(options))?;
        team.check_stored(project, 0)?;
        let _admission = self.sandboxes.admit_guests(project, vec![(SandboxId::random(), shape)])?;
        ownership.admit()?;
        let open = gate.enter()?;
        let mut builder = Builder::new(self, project, shape, cancel, log);
        drop(open);
        builder.options = options.clone();
        let made = builder.make(options);
        // A guest that was ended on purpose fails in ways that say nothing.
        let Product { blueprint, warm, files } = cancel.check().and(made)?;

        let sealed_at = SystemTime::now();
        let build = BuildRecord {
            id: options.id.clone().unwrap_or_else(BuildOptions::new_id),
            name: project.qualify(name),
            blueprint,
            warm: Durable { id: warm.id(), sealed_at },
            files: files.as_ref().map(|files| Durable { id: files.id(), sealed_at }),
        };
        files.iter().chain([&warm]).try_for_each(|checkpoint| storage.persist(checkpoint))?;
        cancel.check()?;
        storage.catalog.write(Survives::PowerCut, |change| {
            files.iter().chain([&warm]).try_for_each(|made| change.add_checkpoint(made, sealed_at))?;
            change.add_build(&build)?;
            change.tag(&build, &tags, sealed_at)?;
            change.log(&EventInfo::new(project, "template.built", &build.id, Some(name)))
        })?;
        storage.hot.used(&warm);
        self.replicator.push("it is built", |key| key.is_of(&build.name))?;
        self.describe(&build)
    }

    /// A build on a default template has that one's shape, unless it asks for another.
    fn usual_shape(&self, options: &BuildOptions) -> Shape {
        let bases = match &options.source {
            Some(
                Source::Steps { base: Base::Template(name) | Base::Image(name), .. } | Source::Image(name),
            ) => {
                vec![name.clone()]
            }
            Some(Source::Dockerfile { text, .. }) => {
                let stages = Dockerfile::parse(text.as_bytes()).into_iter().flat_map(|file| file.stages);
                stages.map(|stage| stage.from).collect()
            }
            _ => Vec::new(),
        };
        let shapes =
            bases.iter().map(|name| Shape::of_built_in(stand_in(name).map_or(name, |image| image.name())));
        shapes.max_by_key(|shape| shape.memory_bytes).unwrap_or_default()
    }
}

impl Builder<'_> {
    fn make(&mut self, options: &BuildOptions) -> Result<Product> {
        let limit = self.shape.disk_bytes;
        let stage = match options.source.as_ref().expect("the options were checked") {
            Source::Sandbox(sandbox) => {
                return self.titled(&format!("FROM {sandbox}"), |this| this.copy_state(sandbox));
            }
            Source::Image(reference) => {
                self.titled(&format!("FROM {reference}"), |this| this.image(reference))
            }
            Source::ImageFile(path) => self.titled(&format!("FROM {}", path.display()), |this| {
                this.unpack(&Image::open(path, options.image_name.as_deref(), limit)?)
            }),
            Source::StoredImage { folder, digest } => {
                self.titled(&format!("FROM {digest}"), |this| this.unpack(&Image::reopen(folder, digest)?))
            }
            Source::Dockerfile { text, context, args, target } => {
                self.dockerfile(text, context.as_deref(), args, target.as_deref())
            }
            Source::Steps { base, steps } => self.steps(base, steps),
        }?;
        self.titled("starting the template", |this| this.finish(stage))
    }
}
