//! The checkpoint that each shape of a template starts from. Each boots once.

use std::sync::Arc;

use forkling_guest_kernel::cache::file_key;
use forkling_guest_kernel::probe::Probe;
use forkling_snapshot::{Checkpoint, Image};

use super::Templates;
use super::build::Builder;
use crate::runtime::{BOOT_MEMORY, BOOT_TIME, Surroundings, Vm};
use crate::sandbox::Sandboxes;
use crate::storage::{BuildRecord, Durable, Survives};
use crate::{Cancel, CreateOptions, Error, Project, Recipe, Result, Shape, image_of};

/// A template's checkpoint, stored and loaded.
type Booted = (Durable, Arc<Checkpoint>);

fn key_of(template: &str, Shape { cpus, memory_bytes, disk_bytes }: Shape) -> String {
    format!("{template},cpus={cpus},memory={}M,disk={}M", memory_bytes >> 20, disk_bytes >> 20)
}

fn cannot_boot(CreateOptions { template, shape, .. }: &CreateOptions, error: Error) -> Error {
    error.during(format_args!("cannot boot the template {template} with {shape}"))
}

impl Templates {
    /// The checkpoint that sandboxes with these options start from. Boots it if need be.
    pub fn checkpoint_for(&self, project: &Project, options: &CreateOptions) -> Result<Booted> {
        if self.is_built_in(project, &options.template)? {
            self.built_in(options)
        } else {
            self.built_by_a_user(project, options)
        }
    }

    /// Fails if this host cannot start it.
    fn load(&self, durable: Durable) -> Result<Booted> {
        let checkpoint = self.sandboxes.storage.store.load(durable.id)?;
        self.sandboxes.runtime.check_startable(&checkpoint)?;
        Ok((durable, checkpoint))
    }

    /// `build` is the user's build that the shape is of.
    fn save(
        &self,
        key: &str,
        fingerprint: &str,
        checkpoint: Arc<Checkpoint>,
        build: Option<&BuildRecord>,
    ) -> Result<Booted> {
        let storage = &self.sandboxes.storage;
        let durable = Durable::now(&checkpoint);
        storage.persist(&checkpoint)?;
        storage.catalog.write(Survives::PowerCut, |change| {
            // If the build was replaced meanwhile, this shape serves only the sandbox that is waiting for it.
            if build.is_some_and(|build| change.check_build(&build.id).is_err()) {
                return Ok(());
            }
            change.add_checkpoint(&checkpoint, durable.sealed_at)?;
            change.put_template(key, fingerprint, durable.id)
        })?;
        Ok((durable, checkpoint))
    }

    fn built_in(&self, options: &CreateOptions) -> Result<Booted> {
        let Sandboxes { runtime, storage, .. } = &*self.sandboxes;
        let CreateOptions { template, shape, kernel, name: _, settings: _, cpu_budget_ms: _ } = options;
        let mut key = key_of(template, *shape);
        if let Some(kernel) = kernel {
            key += &format!(",kernel={}", file_key(kernel)?);
        }
        let _booting = self.boots.lock(&key);
        let recipe = Recipe::of(&runtime.cache, options);
        let fingerprint = |recipe: &Recipe| recipe.fingerprint(kernel.is_some(), self.cpu_baseline);

        // With the cache cleared, the template that there is beats none. One that this host cannot start
        // is replaced: unlike a sandbox, it holds nothing of the user's.
        if let Some((stored, durable)) = storage.catalog.template(&key)?
            && recipe.as_ref().ok().is_none_or(|recipe| fingerprint(recipe) == stored)
        {
            match self.load(durable) {
                Ok(booted) => return Ok(booted),
                Err(error) => tracing::warn!("booting the template {template} anew: {error}"),
            }
        }
        if image_of(template)?.is_some() {
            runtime.check_linux()?;
        }
        let recipe = recipe?;
        tracing::info!("booting the template {template} with {shape}");
        let boot = || {
            let _reservation = self.sandboxes.reserve_memory(shape.memory_bytes.min(BOOT_MEMORY))?;
            self.save(&key, &fingerprint(&recipe), self.boot(*shape, &recipe)?, None)
        };
        boot().map_err(|error| {
            storage.collect_or_warn();
            cannot_boot(options, error)
        })
    }

    fn boot(&self, shape: Shape, Recipe { kernel, linux }: &Recipe) -> Result<Arc<Checkpoint>> {
        let Sandboxes { runtime, storage, gate, .. } = &*self.sandboxes;
        let disk = match linux {
            Some(linux) => linux.disk.open(&storage.store, shape.disk_bytes)?,
            None => Image::zeros(shape.disk_bytes),
        };
        let pool = &runtime.workers.pool;
        let vm = runtime.attach(pool.take(&pool.spec(shape)?)?, linux.is_some(), Surroundings::default())?;
        let cancel = Cancel::default();
        let _job = runtime.jobs.enter(&cancel);
        let boot = || {
            gate.check_open()?;
            cancel.watch(&vm)?;
            vm.boot(kernel.as_deref(), disk, "template")?;
            match linux {
                Some(linux) => vm.warm_up(linux.warm_up)?,
                None => ping_probe(&vm)?,
            }
            runtime.seal_template(&storage.store, &vm)
        };
        boot().map_err(|error| cancel.check().err().unwrap_or_else(|| vm.abandon(error)))
    }

    fn built_by_a_user(&self, project: &Project, options: &CreateOptions) -> Result<Booted> {
        let Sandboxes { runtime, storage, .. } = &*self.sandboxes;
        let CreateOptions { template, shape, kernel, .. } = options;
        let build = self.find(project, template)?;
        if kernel.is_some() {
            return Err(invalid!("{template} was built with Forkling's kernel, and takes no other"));
        }
        let own_shape = build.blueprint.shape;
        let mut obstacle = invalid!("{template} is a probe guest, so it has only {own_shape}");
        if *shape == own_shape {
            obstacle = match self.load(build.warm) {
                Ok(booted) => return Ok(booted),
                Err(error) => error,
            };
            tracing::warn!("cannot resume the template {template}, so its files will be booted: {obstacle}");
        }
        let files = build.files.ok_or(obstacle)?;

        let key = key_of(&format!("{}@{}", build.name, build.id), *shape);
        let _booting = self.boots.lock(&key);
        let recipe = Recipe { kernel: runtime.cache.kernel(), linux: None };
        let fingerprint = recipe.fingerprint(false, self.cpu_baseline);
        if let Some((stored, durable)) = storage.catalog.template(&key)?
            && (stored == fingerprint || recipe.kernel.is_none())
            && let Ok(booted) = self.load(durable)
        {
            return Ok(booted);
        }
        let boot = || {
            let checkpoint = {
                let files = storage.store.load(files.id)?;
                Builder::new(self, project, *shape, &Cancel::default(), &|_| ())
                    .reshape(&files, &build.blueprint)?
            };
            self.save(&key, &fingerprint, checkpoint, Some(&build))
        };
        boot().map_err(|error| cannot_boot(options, error))
    }
}

fn ping_probe(vm: &Vm) -> Result<()> {
    let console = vm.console.take_over()?;
    console.socket().set_read_timeout(Some(BOOT_TIME)).map_err(Error::failed)?;
    Probe::new(console).ping().map(drop).map_err(|error| failed!("it did not answer: {error}"))
}
