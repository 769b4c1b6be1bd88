//! Templates: checkpoints of a booted, warmed guest. Each shape of a template boots once.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use forkling_guest_kernel::PROBE;
use forkling_guest_kernel::cache::{file_key, key};
use forkling_guest_kernel::probe::Probe;
use forkling_image::Image as DefaultDisk;
use forkling_image::initramfs::Initramfs;
use forkling_protocol::client;
use forkling_snapshot::{Checkpoint, Image};
use forkling_vmm::Boot;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::catalog::Durable;
use crate::engine::Core;
use crate::guest::{Guest, identity};
use crate::{CreateOptions, Error, ErrorKind, KvmAbility, Result, Shape};

pub const DEFAULT_TEMPLATE: &str = "code-interpreter-v1";
/// The probe guest: no Linux and no agent, only commands on its serial port.
pub const PROBE_TEMPLATE: &str = "probe";

const AGENT: &[u8] = include_bytes!(env!("FORKLING_AGENT"));

/// A panic reboots at once, and a reboot goes to the keyboard controller, which ends the worker. The
/// clock watchdog would take the few microseconds by which a restore parts the clocks for a broken TSC.
const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 reboot=k pci=off swiotlb=noforce tsc=nowatchdog";

/// Ample for 64 GiB on the emulated host.
const BOOT_TIME: Duration = Duration::from_secs(300);

/// What of this program decides a template's contents. When it changes, templates boot anew.
static BUILD: LazyLock<String> = LazyLock::new(|| {
    let programs = blake3::Hasher::new().update(AGENT).update(PROBE).finalize().to_hex();
    key(&[&programs, COMMAND_LINE, warm_up(DefaultDisk::Base), warm_up(DefaultDisk::CodeInterpreter)])
});

/// Python that leaves in memory what the first commands will need.
fn warm_up(disk: DefaultDisk) -> &'static str {
    match disk {
        DefaultDisk::Base => include_str!("warm_up/base.py"),
        DefaultDisk::CodeInterpreter => {
            concat!(include_str!("warm_up/base.py"), include_str!("warm_up/code_interpreter.py"))
        }
    }
}

/// The disk of a template, or `None` for the probe.
pub(crate) fn image_of(template: &str) -> Result<Option<DefaultDisk>> {
    match DefaultDisk::from_name(template) {
        None if template != PROBE_TEMPLATE => {
            let known = DefaultDisk::ALL.map(DefaultDisk::name).join(", ");
            let message =
                format!("there is no template {template:?}; the templates are {known} and {PROBE_TEMPLATE}");
            Err(Error::new(ErrorKind::NotFound, message))
        }
        image => Ok(image),
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Core {
    /// The checkpoint that sandboxes with these options start from. Boots it if need be.
    pub(crate) fn template(&self, options: &CreateOptions) -> Result<(Durable, Arc<Checkpoint>)> {
        let CreateOptions { template, shape, kernel: own_kernel, name: _ } = options;
        let image = image_of(template)?;
        let own_key = own_kernel.as_deref().map(file_key).transpose()?;
        let Shape { cpus, memory_bytes, disk_bytes } = shape;
        let name = format!(
            "{template} {cpus} {memory_bytes} {disk_bytes} {}",
            own_key.as_deref().unwrap_or("default")
        );

        let turn = self.template_turns.lock().entry(name.clone()).or_default().clone();
        let _turn = turn.lock();
        let kernel = own_kernel.clone().or_else(|| image.and_then(|_| self.cache.kernel()));
        let disk = image.and_then(|image| self.cache.disk(image));
        let in_cache = image.is_none() || kernel.is_some() && disk.is_some();
        let kernel_key = own_key.or(kernel.as_deref().map(file_name)).unwrap_or_default();
        let recipe =
            key(&[&BUILD, &kernel_key, &disk.as_ref().map(|disk| file_name(&disk.raw)).unwrap_or_default()]);

        // With the cache cleared, the template that there is beats none. One that this host cannot start
        // is replaced: unlike a sandbox, it holds nothing of the user's.
        if let Some((_, durable)) =
            self.catalog.template(&name)?.filter(|(built, _)| !in_cache || *built == recipe)
        {
            let usable = self.store.load(durable.id).map_err(Error::from);
            match usable.and_then(|checkpoint| Guest::check(self, &checkpoint).map(|()| checkpoint)) {
                Ok(checkpoint) => return Ok((durable, checkpoint)),
                Err(error) => tracing::warn!("booting the template {template} anew: {error}"),
            }
        }
        if let (Some(_), KvmAbility::UserModeOnly(reason)) = (image, &self.ability) {
            return Err(Error::failed(format!(
                "Linux cannot run here: {reason}; run `forkling stop` and unset FORKLING_HOST to use the emulated host"
            )));
        }
        if !in_cache {
            let message =
                format!("the kernel or disk of {template} has not been built; run `forkling setup`");
            return Err(Error::new(ErrorKind::NeedsSetup, message));
        }

        let build = || {
            let disk = match &disk {
                Some(disk) => {
                    let least = disk.raw.metadata().map_err(Error::on_file("read", &disk.raw))?.len();
                    if *disk_bytes < least {
                        return Err(Error::invalid(format!(
                            "its disk needs at least {}",
                            crate::format_size(least)
                        )));
                    }
                    self.store.adopt(&disk.packed, disk.id, *disk_bytes)?
                }
                None => Image::zeros(*disk_bytes),
            };
            let checkpoint = self.boot(*shape, kernel.as_deref(), disk, image.map(warm_up))?;
            let durable = Durable { id: checkpoint.id(), sealed_at: SystemTime::now() };
            self.store.persist(&checkpoint)?;
            self.catalog.put_template(&name, &recipe, &checkpoint, durable.sealed_at)?;
            Ok((durable, checkpoint))
        };
        build().map_err(|error| {
            self.collect_now();
            error.during(format_args!("cannot boot the template {template} with {shape}"))
        })
    }

    /// Boots Linux with the agent and runs `warm_up` in it, or without that boots a probe guest.
    fn boot(
        &self,
        shape: Shape,
        kernel: Option<&Path>,
        disk: Image,
        warm_up: Option<&str>,
    ) -> Result<Arc<Checkpoint>> {
        let kernel = match kernel {
            Some(path) => File::open(path).map_err(Error::on_file("open", path))?,
            None => probe_file()
                .map_err(|error| Error::failed(format!("cannot unpack the probe guest: {error}")))?,
        };
        let initrd = warm_up.map_or_else(Vec::new, |_| {
            let mut archive = Initramfs::default();
            archive.add("init", AGENT);
            archive.finish()
        });
        let cpus = shape.cpus.try_into().expect("the shape was validated");
        let worker = self.pool.take(&self.pool.launcher.spec(cpus, shape.memory_bytes)?)?;
        let guest = Guest {
            console: self.consoles.watch(&worker, Vec::new())?,
            worker,
            has_agent: warm_up.is_some(),
        };

        let booted = || {
            // The probe's answer must not go to the log.
            let console = warm_up.is_none().then(|| guest.console.take_over()).transpose()?;
            guest.worker.boot(Boot { kernel, initrd, command_line: COMMAND_LINE.to_owned() }, disk)?;
            if let Some(console) = console {
                console.socket().set_read_timeout(Some(BOOT_TIME)).map_err(Error::failed)?;
                Probe::new(console)
                    .ping()
                    .map_err(|error| Error::failed(format!("it did not answer: {error}")))?;
            }
            warm_up.map(|code| warm(&guest, code)).transpose()?;
            let mut stopped = guest.worker.stop()?;
            let checkpoint = guest.seal(&self.store, &mut stopped, None)?;
            guest.worker.kill();
            guest.worker.wait();
            Ok(checkpoint)
        };
        booted().map_err(|error| guest.abandon(error))
    }
}

fn warm(guest: &Guest, code: &str) -> Result<()> {
    // The guest refuses connections until the agent listens.
    let deadline = Instant::now() + BOOT_TIME;
    while let Err(error) = guest.greet(Some(identity("template"))) {
        if guest.worker.has_exited() || Instant::now() > deadline {
            return Err(error);
        }
        sleep(Duration::from_millis(10));
    }
    let failed = |cause: &dyn std::fmt::Display| Error::failed(format!("its Python did not start: {cause}"));
    match client::eval(guest.agent(Some(BOOT_TIME))?, code, |_| {}).map_err(|error| failed(&error))?.error {
        Some(exception) => Err(failed(&format_args!("{}: {}", exception.name, exception.value))),
        None => Ok(()),
    }
}

fn probe_file() -> std::io::Result<File> {
    let mut file = File::from(memfd_create("forkling-probe", MemfdFlags::CLOEXEC)?);
    file.write_all(PROBE)?;
    file.rewind()?;
    Ok(file)
}
