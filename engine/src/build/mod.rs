//! Building templates. Each step runs in a guest that no listing shows, and leaves a checkpoint of the disk.

mod account;
mod base;
mod builder;
mod command;
mod dockerfile;
mod errand;
mod launch;
mod options;
mod stage;
mod steps;

use std::sync::Arc;
use std::time::SystemTime;

pub(crate) use builder::Builder;
pub use errand::{Courier, Errand};
use forkling_snapshot::Checkpoint;
use forkling_sources::Image;
pub(crate) use launch::Launch;
pub use options::{Action, Base, BuildOptions, LogLine, Login, Source, Step};

use crate::catalog::{Built, Durable, Survives};
use crate::library::Blueprint;
use crate::{Cancel, Engine, Error, Result, Shape, TemplateInfo};

/// What a build has made, not yet durable.
struct Product {
    blueprint: Blueprint,
    warm: Arc<Checkpoint>,
    files: Option<Arc<Checkpoint>>,
}

impl Engine {
    /// Builds a template, and returns once it is durable. Until then its tags stay where they were.
    pub fn build_template(
        &self,
        options: &BuildOptions,
        cancel: &Cancel,
        log: &(dyn Fn(LogLine) + Sync),
    ) -> Result<TemplateInfo> {
        options.check()?;
        let (core, (name, tags)) = (&*self.0, options.name_and_tags()?);
        let build = || {
            let shape = options.shape(Shape::default())?;
            core.admit()?;
            let mut builder = core.while_open().map(|_open| Builder::new(core, shape, cancel, log))?;
            builder.options = options.clone();
            let made = builder.make(options);
            // A guest that was ended on purpose fails in ways that say nothing.
            let Product { blueprint, warm, files } = cancel.check().and(made)?;

            let sealed_at = SystemTime::now();
            let built = Built {
                id: options.id.clone().unwrap_or_else(BuildOptions::new_id),
                name: name.to_owned(),
                blueprint,
                warm: Durable { id: warm.id(), sealed_at },
                files: files.as_ref().map(|files| Durable { id: files.id(), sealed_at }),
            };
            files.iter().chain([&warm]).try_for_each(|checkpoint| core.persist(checkpoint))?;
            cancel.check()?;
            core.catalog.write(Survives::PowerCut, |change| {
                files.iter().chain([&warm]).try_for_each(|made| change.add_checkpoint(made, sealed_at))?;
                change.add_build(&built)?;
                change.tag(&built, &tags, sealed_at)
            })?;
            core.hot.used(&warm);
            core.acknowledge("it is built", |key| key.is_of(name))?;
            core.describe(&built)
        };
        let result = build();
        core.collect.request();
        result.map_err(|error| error.during(format_args!("cannot build {}", options.name)))
    }
}

impl Builder<'_> {
    fn make(&mut self, options: &BuildOptions) -> Result<Product> {
        let limit = self.shape.disk_bytes;
        let stage = match options.source.as_ref().expect("the options were checked") {
            Source::Sandbox(sandbox) => {
                return self
                    .titled(&format!("FROM the sandbox {sandbox}"), |this| this.copy_sandbox(sandbox));
            }
            Source::Image(reference) => {
                self.titled(&format!("FROM {reference}"), |this| this.image(reference))
            }
            Source::ImageFile(path) => self.titled(&format!("FROM {}", path.display()), |this| {
                this.unpack(&Image::open(path, None, limit)?)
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

impl From<forkling_sources::Error> for Error {
    fn from(error: forkling_sources::Error) -> Self {
        use forkling_sources::Error::{Dockerfile, Invalid};
        if matches!(error, Invalid(_) | Dockerfile { .. }) {
            Self::invalid(error)
        } else {
            Self::failed(error)
        }
    }
}

impl From<forkling_protocol::Error> for Error {
    fn from(error: forkling_protocol::Error) -> Self {
        Self::failed(error)
    }
}
