//! What a build starts from: nothing, an image, a template, a checkpoint or a sandbox.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use forkling_image::Image as DefaultDisk;
use forkling_protocol::{Defaults, client};
use forkling_snapshot::Image as Disk;
use forkling_sources::{Config, Digest, Image};

use super::{Builder, Product, Stage, agent, defaults};
use crate::runtime::{Saved, Vm, files_only};
use crate::storage::{Blueprint, Launch};
use crate::{Error, HostTask, HostTaskRunner, Project, Result, format_size, image_of};

/// The default template that stands in for one of E2B's own images.
pub(super) fn stand_in(reference: &str) -> Option<DefaultDisk> {
    let name = reference.strip_prefix("docker.io/").unwrap_or(reference);
    match name.strip_suffix(":latest").unwrap_or(name) {
        "e2bdev/base" => Some(DefaultDisk::Base),
        "e2bdev/code-interpreter" => Some(DefaultDisk::CodeInterpreter),
        "e2bdev/desktop" => Some(DefaultDisk::Desktop),
        _ => None,
    }
}

impl Builder<'_> {
    /// The disk is grown to the template's size, but never shrunk.
    fn stage_on(&self, disk: &Disk, origin: &str, config: Config, launch: Launch) -> Stage {
        let disk = disk.grown(self.shape.disk_bytes);
        let origin = format!("{origin},{}", disk.size());
        let files = files_only(&self.storage.store, disk, true);
        Stage { files, origin, config, launch, sets_command: false }
    }

    /// It cannot be interrupted, so it gets a thread, which a cancelled
    /// build leaves to finish alone.
    pub(super) fn run_host_task(&self, task: HostTask) -> Result<Option<Digest>> {
        let HostTaskRunner(run) = self.templates.host_task_runner.clone();
        let (lines, said) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("host task".into())
            .spawn(move || run(task, &|line| _ = lines.send(line)));
        let thread = thread.map_err(|error| failed!("cannot start a thread: {error}"))?;
        loop {
            self.cancel.check()?;
            match said.recv_timeout(Duration::from_millis(100)) {
                Ok(line) => self.note(line),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return thread.join().unwrap_or_else(|_| Err(failed!("the host task panicked")));
                }
            }
        }
    }

    /// A default template's disk, or else the empty one.
    pub(super) fn default_disk(&mut self, image: Option<DefaultDisk>) -> Result<Stage> {
        let cache = &self.runtime.cache;
        let name = image.map(|image| image.name().to_owned());
        let find = || image.map_or_else(|| cache.empty_disk(), |image| cache.disk(image));
        if find().is_none() {
            self.run_host_task(HostTask::BuildDisk(name.clone()))?;
        }
        let packed = find().ok_or_else(|| failed!("the disk is missing from the cache"))?;
        let disk = packed.open(&self.storage.store, self.shape.disk_bytes)?;
        let launch = Launch { warm_up: name, ..Launch::default() };
        Ok(self.stage_on(&disk, &packed.id.to_string(), Config::default(), launch))
    }

    pub(super) fn image(&mut self, reference: &str) -> Result<Stage> {
        if let Some(image) = stand_in(reference) {
            self.note(format_args!("using the template {}", image.name()));
            return self.default_disk(Some(image));
        }
        let login = self.options.logins.get(reference).cloned();
        let plain_http = self.options.plain_http;
        let digest = self.run_host_task(HostTask::Pull {
            project: self.project.clone(),
            reference: reference.to_owned(),
            login,
            plain_http,
            egress: self.templates.egress.entries(),
        })?;
        let digest = digest.ok_or_else(|| failed!("the pull gave no image"))?;
        self.unpack(&Image::reopen(&self.downloads(), &digest)?)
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
            Ok(client::set_defaults(agent(&guest)?, &defaults(&image.config))?)
        })?;
        // The next step gets a guest that has booted on the image's files.
        self.end_guest();
        Ok(stage)
    }

    pub(super) fn built_in_template(&mut self, name: &str) -> Result<Stage> {
        self.default_disk(Some(image_of(name)?.ok_or_else(|| no_files(name))?))
    }

    pub(super) fn built_template(&mut self, reference: &str) -> Result<Stage> {
        let built = self.templates.find(self.project, reference)?;
        let files = self.storage.store.load(built.files.ok_or_else(|| no_files(reference))?.id)?;
        self.note(format_args!("using the template {}, build {}", Project::split(&built.name).1, built.id));
        Ok(self.stage_on(&files.disk, &built.id, built.blueprint.config, built.blueprint.launch))
    }

    pub(super) fn template_or_checkpoint(&mut self, reference: &str) -> Result<Stage> {
        let sandboxes = &self.templates.sandboxes;
        let Some(found) = sandboxes.registry.exact_checkpoint(self.project, reference) else {
            return match self.templates.is_built_in(self.project, reference)? {
                true => self.built_in_template(reference),
                false => self.built_template(reference),
            };
        };
        let checkpoint = sandboxes.load(&found)?;
        let guest = self.start_offline(&checkpoint)?;
        let files = guest.seal_files(&self.storage.store)?;
        let config = config_of(&guest)?;
        self.end_guest();
        Ok(self.stage_on(&files.disk, &checkpoint.id().to_string(), config, Launch::default()))
    }

    /// The template of a sandbox or a checkpoint.
    pub(super) fn copy_state(&mut self, reference: &str) -> Result<Product> {
        let sandboxes = &self.templates.sandboxes;
        let source = self.templates.replicator.find_to_read(self.project, reference)?;
        let (state, record) = sandboxes.present_state(&source.named)?;
        let keeps_shape = self.options.shape(record.shape)? == record.shape;
        ensure!(keeps_shape, invalid!("its template will have its shape: {}", record.shape));
        self.shape = record.shape;
        // As nobody's, so that every sandbox made from it takes an identity of its own.
        let (saved, machine) = Saved::decode(&state.state)?;
        let anonymous = Saved { owner: None, ..saved }.encode(machine);
        let mut warm = self.storage.store.checkpoint(state.memory.clone(), state.disk.clone(), anonymous);

        let copy = self.start_offline(&warm)?;
        let (files, config) = if copy.has_agent {
            (Some(copy.seal_files(&self.storage.store)?), config_of(&copy)?)
        } else {
            (None, Config::default())
        };
        let launch = Launch::default().overridden(&self.options, &config, false)?;
        // A state that has only files is booted once, here.
        let has_only_files = copy.has_agent && warm.memory.size() == 0;
        if has_only_files || !launch.start.is_empty() || !launch.ready.is_empty() {
            ensure!(copy.has_agent, invalid!("a probe guest runs no commands"));
            let copy = self.start(&warm, &record.settings.traffic)?;
            warm = self.launch(&copy, &config, &launch)?;
        }
        Ok(Product { blueprint: Blueprint { shape: record.shape, config, launch }, warm, files })
    }
}

fn no_files(reference: &str) -> Error {
    invalid!("{reference} is a probe guest, which has no files")
}

fn config_of(guest: &Vm) -> Result<Config> {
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
