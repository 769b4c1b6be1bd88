//! What a build starts from: nothing, an image, a template, a checkpoint or a sandbox.

use std::sync::Arc;

use forkling_image::Image as DefaultDisk;
use forkling_protocol::{Defaults, client};
use forkling_snapshot::Checkpoint;
use forkling_sources::{Config, Image};

use super::builder::agent;
use super::stage::{Stage, defaults};
use super::{Builder, Errand, Launch, Product};
use crate::guest::{Guest, files_only};
use crate::library::Blueprint;
use crate::sandbox::Status;
use crate::template::image_of;
use crate::{Error, Result, Settings, State, Traffic, format_size};

/// The default template that stands in for one of E2B's own images.
fn stand_in(reference: &str) -> Option<DefaultDisk> {
    let name = reference.strip_prefix("docker.io/").unwrap_or(reference);
    match name.strip_suffix(":latest").unwrap_or(name) {
        "e2bdev/base" => Some(DefaultDisk::Base),
        "e2bdev/code-interpreter" => Some(DefaultDisk::CodeInterpreter),
        _ => None,
    }
}

impl Builder<'_> {
    /// The disk is grown to the template's size, but never shrunk.
    fn stage_on(
        &self,
        disk: &forkling_snapshot::Image,
        origin: &str,
        config: Config,
        launch: Launch,
    ) -> Stage {
        let disk = disk.grown(self.shape.disk_bytes);
        let origin = format!("{origin},{}", disk.size());
        Stage { files: files_only(&self.core.store, disk, true), origin, config, launch, sets_command: false }
    }

    /// A default template's disk, or else the empty one.
    pub(super) fn default_disk(&mut self, image: Option<DefaultDisk>) -> Result<Stage> {
        let (cache, name) = (&self.core.cache, image.map(|image| image.name().to_owned()));
        let find = || image.map_or_else(|| cache.empty_disk(), |image| cache.disk(image));
        if find().is_none() {
            self.errand(Errand::BuildDisk(name.clone()))?;
        }
        let packed = find().ok_or_else(|| Error::failed("the disk is missing from the cache"))?;
        let disk = self.core.disk(&packed, self.shape.disk_bytes)?;
        let launch = Launch { warm_up: name, ..Launch::default() };
        Ok(self.stage_on(&disk, &packed.id.to_string(), Config::default(), launch))
    }

    pub(super) fn image(&mut self, reference: &str) -> Result<Stage> {
        if let Some(image) = stand_in(reference) {
            self.note(format_args!("using the template {}", image.name()));
            return self.default_disk(Some(image));
        }
        let (login, plain_http) = (self.options.logins.get(reference).cloned(), self.options.plain_http);
        let digest = self.errand(Errand::Pull { reference: reference.to_owned(), login, plain_http })?;
        let digest = digest.ok_or_else(|| Error::failed("the pull gave no image"))?;
        self.unpack(&Image::reopen(&self.core.home.downloads(), &digest)?)
    }

    pub(super) fn unpack(&mut self, image: &Image) -> Result<Stage> {
        let mut stage = Stage { config: image.config.clone(), ..self.default_disk(None)? };
        self.change(&mut stage, &("image", image.digest), |this, files| {
            let guest = this.guest_at(files)?;
            for (layer, number) in image.layers.iter().zip(1..) {
                let label = format!("layer {number} of {}", image.layers.len());
                this.note(format_args!("{label}, {}", format_size(layer.bytes)));
                client::apply_layer(agent(&guest)?, layer.open(this.shape.disk_bytes)?)
                    .map_err(|error| Error::from(error).during(label))?;
            }
            client::set_defaults(agent(&guest)?, &defaults(&image.config))?;
            Ok(guest)
        })?;
        // The next step gets a guest that has booted on the image's files.
        self.end_guest();
        Ok(stage)
    }

    /// A default template, or one that a user built.
    pub(super) fn template(&mut self, reference: &str) -> Result<Stage> {
        let no_files = || Error::invalid(format!("{reference} is a probe guest, which has no files"));
        if let Ok(image) = image_of(reference) {
            return self.default_disk(Some(image.ok_or_else(no_files)?));
        }
        let built = self.core.built(reference)?;
        let files = self.core.store.load(built.files.ok_or_else(no_files)?.id)?;
        self.note(format_args!("using the template {}, build {}", built.name, built.id));
        Ok(self.stage_on(&files.disk, &built.id, built.blueprint.config, built.blueprint.launch))
    }

    pub(super) fn template_or_checkpoint(&mut self, reference: &str) -> Result<Stage> {
        let core = self.core;
        let Some(entry) = core.checkpoints.read().exactly(reference) else { return self.template(reference) };
        let checkpoint = core.with_durable(&entry, || Ok(core.store.load(entry.kept.checkpoint.id)?))?;
        let guest = self.start_offline(&checkpoint)?;
        let (files, config) = (self.seal_files(&guest)?, config_of(&guest)?);
        self.end_guest();
        Ok(self.stage_on(&files.disk, &checkpoint.id().to_string(), config, Launch::default()))
    }

    /// A copy that runs only to make its disk whole. Its processes must not act on the world meanwhile.
    fn start_offline(&mut self, checkpoint: &Checkpoint) -> Result<Arc<Guest>> {
        let mut settings = Settings::default();
        settings.traffic.deny_out.push(Traffic::EVERYWHERE.to_owned());
        self.start(checkpoint, settings)
    }

    pub(super) fn copy_sandbox(&mut self, reference: &str) -> Result<Product> {
        let (core, sandbox) = (self.core, self.core.find(reference)?);
        let turn = core.turn(&sandbox)?;
        let Status { record, guest } = turn.status();
        if self.options.shape(record.shape)? != record.shape {
            return Err(Error::invalid(format!("its template will have its shape: {}", record.shape)));
        }
        self.shape = record.shape;
        let mut warm = match guest {
            Some(guest) => guest.seal_briefly(core, None, guest.room_to_seal(core))?.checkpoint,
            None if record.state == State::Paused => {
                let Checkpoint { memory, disk, state, .. } = &*core.store.load(record.checkpoint.id)?;
                core.store.checkpoint(memory.clone(), disk.clone(), state.clone())
            }
            None => return Err(record.refusal()),
        };
        drop(turn);

        let copy = self.start_offline(&warm)?;
        let (files, config) = match copy.has_agent {
            true => (Some(self.seal_files(&copy)?), config_of(&copy)?),
            false => (None, Config::default()),
        };
        let launch = Launch::default().overridden(&self.options, &config, false)?;
        if !launch.start.is_empty() || !launch.ready.is_empty() {
            if !copy.has_agent {
                return Err(Error::invalid("a probe guest runs no commands"));
            }
            let copy = self.start(&warm, record.settings.inherited())?;
            warm = self.launch(&copy, &config, &launch)?;
        }
        Ok(Product { blueprint: Blueprint { shape: record.shape, config, launch }, warm, files })
    }
}

fn config_of(guest: &Guest) -> Result<Config> {
    let Defaults { env, user, workdir } = client::defaults(agent(guest)?)?;
    Ok(Config { env, user, workdir, ..Config::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_e2bs_own_images_have_stand_ins() {
        let name = |reference| stand_in(reference).map(DefaultDisk::name);
        assert_eq!(name("e2bdev/base"), Some("base"));
        assert_eq!(name("docker.io/e2bdev/code-interpreter:latest"), Some("code-interpreter-v1"));
        assert_eq!(name("registry.example/e2bdev/base"), None);
    }
}
