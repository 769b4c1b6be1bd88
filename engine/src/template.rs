//! Templates: checkpoints of a booted, warmed guest. Each shape of a template boots once.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use forkling_guest_kernel::PROBE;
use forkling_guest_kernel::cache::{file_key, key};
use forkling_guest_kernel::probe::Probe;
use forkling_image::Image as DefaultDisk;
use forkling_protocol::client;
use forkling_snapshot::{Checkpoint, Image};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::assets::PackedDisk;
use crate::catalog::{Durable, Survives};
use crate::engine::Core;
use crate::guest::{BOOT_TIME, Guest};
use crate::recipe::AGENT;
use crate::{Baseline, Cancel, CreateOptions, Error, KvmAbility, Recipe, Result, Shape, format_size};

pub const DEFAULT_TEMPLATE: &str = "code-interpreter-v1";
/// The probe guest: no Linux and no agent, only commands on its serial port.
pub const PROBE_TEMPLATE: &str = "probe";

/// What a boot and its seal take at most, page structures aside.
pub(crate) const BOOT_MEMORY: u64 = 768 << 20;

static PROGRAMS: LazyLock<String> =
    LazyLock::new(|| blake3::Hasher::new().update(AGENT).update(PROBE).finalize().to_string());

/// The disk of a template, or `None` for the probe.
pub(crate) fn image_of(template: &str) -> Result<Option<DefaultDisk>> {
    match DefaultDisk::from_name(template) {
        None if template != PROBE_TEMPLATE => Err(Error::no_template(template)),
        image => Ok(image),
    }
}

/// Whether the template comes with Forkling, rather than from a build.
pub fn is_built_in(template: &str) -> bool {
    image_of(template).is_ok()
}

pub(crate) fn key_of(template: &str, Shape { cpus, memory_bytes, disk_bytes }: Shape) -> String {
    format!("{template},cpus={cpus},memory={}M,disk={}M", memory_bytes >> 20, disk_bytes >> 20)
}

/// Stands for all that decides a template's contents. When it changes, the template boots anew. Files in
/// the cache are named after their contents, and a user's kernel is part of the template's key.
pub(crate) fn fingerprint(
    Recipe { kernel, linux }: &Recipe,
    own_kernel: bool,
    baseline: Option<Baseline>,
) -> String {
    let name = |path: Option<&Path>| {
        path.and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned()
    };
    let (kernel, disk) =
        (kernel.as_deref().filter(|_| !own_kernel), linux.as_ref().map(|linux| &*linux.disk.raw));
    let warm_up = linux.as_ref().map_or("", |linux| linux.warm_up);
    key(&[&PROGRAMS, Recipe::COMMAND_LINE, &name(kernel), &name(disk), warm_up, &format!("{baseline:?}")])
}

impl Core {
    /// The checkpoint that sandboxes with these options start from. Boots it if need be.
    pub(crate) fn template(&self, options: &CreateOptions) -> Result<(Durable, Arc<Checkpoint>)> {
        let CreateOptions { template, shape, kernel, name: _, settings: _, cpu_budget_ms: _ } = options;
        if !is_built_in(template) {
            return self.built_template(options);
        }
        let kernel_key = kernel.as_deref().map(file_key).transpose()?.map(|key| format!(",kernel={key}"));
        let key = key_of(template, *shape) + &kernel_key.unwrap_or_default();

        let turn = self.template_turns.lock().entry(key.clone()).or_default().clone();
        let _turn = turn.lock();
        let recipe = Recipe::of(&self.cache, options)
            .map(|recipe| (fingerprint(&recipe, kernel.is_some(), self.cpu_baseline), recipe));

        // With the cache cleared, the template that there is beats none. One that this host cannot start
        // is replaced: unlike a sandbox, it holds nothing of the user's.
        let is_current = |built: &String| recipe.as_ref().map_or(true, |(wanted, _)| wanted == built);
        if let Some((_, durable)) = self.catalog.template(&key)?.filter(|(built, _)| is_current(built)) {
            let usable = self.store.load(durable.id).map_err(Error::from);
            match usable.and_then(|checkpoint| Guest::check(self, &checkpoint).map(|()| checkpoint)) {
                Ok(checkpoint) => return Ok((durable, checkpoint)),
                Err(error) => tracing::warn!("booting the template {template} anew: {error}"),
            }
        }
        image_of(template)?.map(|_| self.check_linux()).transpose()?;
        let (fingerprint, recipe) = recipe?;

        let build = || -> Result<_> {
            tracing::info!("booting the template {template} with {shape}");
            let _room = self.reserve_memory(shape.memory_bytes.min(BOOT_MEMORY))?;
            let checkpoint = self.boot(*shape, &recipe)?;
            let durable = Durable { id: checkpoint.id(), sealed_at: SystemTime::now() };
            self.persist(&checkpoint)?;
            self.catalog.write(Survives::PowerCut, |change| {
                change.add_checkpoint(&checkpoint, durable.sealed_at)?;
                change.put_template(&key, &fingerprint, durable.id)
            })?;
            Ok((durable, checkpoint))
        };
        build().map_err(|error| {
            self.collect_or_warn();
            error.during(format_args!("cannot boot the template {template} with {shape}"))
        })
    }

    pub(crate) fn check_linux(&self) -> Result<()> {
        let KvmAbility::UserModeOnly(reason) = &self.ability else { return Ok(()) };
        Err(Error::failed(format!(
            "Linux cannot run here: {reason}; run `forkling stop` and unset FORKLING_HOST to use the emulated host"
        )))
    }

    pub(crate) fn disk(&self, PackedDisk { raw, packed, id }: &PackedDisk, size: u64) -> Result<Image> {
        let least = raw.metadata().map_err(Error::on_file("read", raw))?.len();
        if size < least {
            return Err(Error::invalid(format!("its disk needs at least {}", format_size(least))));
        }
        Ok(self.store.adopt(packed, *id, size)?)
    }

    fn boot(&self, shape: Shape, Recipe { kernel, linux }: &Recipe) -> Result<Arc<Checkpoint>> {
        let kernel = match kernel {
            Some(path) => File::open(path).map_err(Error::on_file("open", path))?,
            None => probe_file()?,
        };
        let disk = linux.as_ref().map_or_else(
            || Ok(Image::zeros(shape.disk_bytes)),
            |linux| self.disk(&linux.disk, shape.disk_bytes),
        )?;
        let worker = self.runtime.pool.take(&self.runtime.pool.spec(shape)?)?;
        let guest = Arc::new(Guest::new(self, worker, linux.is_some(), &crate::Traffic::default())?);
        let cancel = Cancel::default();
        let _job = self.jobs.enter(&cancel);

        let booted = || {
            self.check_open().and_then(|()| cancel.watch(&guest))?;
            match linux {
                Some(linux) => {
                    guest.boot_linux(kernel, disk, "template").and_then(|()| warm(&guest, linux.warm_up))?
                }
                None => {
                    guest.boot_probe(kernel, disk)?;
                    let console = guest.console.take_over()?;
                    console.socket().set_read_timeout(Some(BOOT_TIME)).map_err(Error::failed)?;
                    Probe::new(console)
                        .ping()
                        .map_err(|error| Error::failed(format!("it did not answer: {error}")))?;
                }
            }
            let mut stopped = guest.worker.stop()?;
            let checkpoint = guest.seal(self, &mut stopped, None)?;
            guest.worker.kill();
            guest.worker.wait();
            Ok(checkpoint)
        };
        booted().map_err(|error| cancel.check().err().unwrap_or_else(|| guest.abandon(error)))
    }
}

pub(crate) fn warm(guest: &Guest, code: &str) -> Result<()> {
    let failed = |cause: &dyn std::fmt::Display| Error::failed(format!("its Python did not start: {cause}"));
    // Or every sandbox would write out the same cached blocks, and store them.
    let code = &format!("{code}\n__import__('os').sync()");
    match client::eval(guest.agent(Some(BOOT_TIME))?, code, |_| {}).map_err(|error| failed(&error))?.error {
        Some(exception) => Err(failed(&format_args!("{}: {}", exception.name, exception.value))),
        None => Ok(()),
    }
}

pub(crate) fn probe_file() -> Result<File> {
    let unpack = || {
        let mut file = File::from(memfd_create("forkling-probe", MemfdFlags::CLOEXEC)?);
        file.write_all(PROBE)?;
        file.rewind().map(|()| file)
    };
    unpack().map_err(|error: std::io::Error| Error::failed(format!("cannot unpack the probe guest: {error}")))
}
