//! What a default template is booted from. The benchmark boots its peer from the same.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use forkling_guest_kernel::PROBE;
use forkling_guest_kernel::cache::key;
use forkling_image::Image;
use forkling_image::initramfs::Initramfs;
use rustix::fs::{MemfdFlags, memfd_create};

use super::cache::PackedDisk;
use crate::{Baseline, Cache, CreateOptions, Error, ErrorKind, Result, image_of};

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/forkling-agent"));

static PROGRAMS: LazyLock<String> =
    LazyLock::new(|| blake3::Hasher::new().update(AGENT).update(PROBE).finalize().to_string());

/// The files that a default template boots from.
pub struct Recipe {
    /// `None` for the probe guest that is built in.
    pub kernel: Option<PathBuf>,
    /// `None` for a probe guest, which has no disk and no agent.
    pub linux: Option<LinuxRecipe>,
}

pub struct LinuxRecipe {
    pub disk: PackedDisk,
    /// Python that leaves in memory what the first commands will need.
    pub warm_up: &'static str,
}

impl Recipe {
    /// A panic reboots at once, and a reboot goes to the keyboard controller, which ends the worker. The
    /// clock watchdog would take the few microseconds by which a restore parts the clocks for a broken TSC.
    pub const COMMAND_LINE: &str =
        "console=ttyS0 quiet panic=-1 reboot=k pci=off swiotlb=noforce tsc=nowatchdog";

    /// Finds them in the cache.
    pub fn of(cache: &Cache, options: &CreateOptions) -> Result<Self> {
        let CreateOptions { template, kernel, .. } = options;
        let Some(image) = image_of(template)? else {
            return Ok(Self { kernel: kernel.clone(), linux: None });
        };
        let Some((kernel, disk)) = kernel.clone().or_else(|| cache.kernel()).zip(cache.disk(image)) else {
            let message = format!(
                "the kernel or disk of {template} has not been built; run `forkling setup {template}`"
            );
            return Err(Error::new(ErrorKind::NeedsSetup, message));
        };
        Ok(Self { kernel: Some(kernel), linux: Some(LinuxRecipe { disk, warm_up: Self::warm_up(image) }) })
    }

    /// Stands for all that decides a template's contents. When it changes, the template boots anew. Files in
    /// the cache are named after their contents, and a user's kernel is part of the template's key.
    pub(crate) fn fingerprint(&self, is_users_kernel: bool, baseline: Option<Baseline>) -> String {
        let name = |path: Option<&Path>| {
            path.and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned()
        };
        let kernel = name(self.kernel.as_deref().filter(|_| !is_users_kernel));
        let disk = name(self.linux.as_ref().map(|linux| &*linux.disk.raw));
        let warm_up = self.linux.as_ref().map_or("", |linux| linux.warm_up);
        key(&[&PROGRAMS, Self::COMMAND_LINE, &kernel, &disk, warm_up, &format!("{baseline:?}")])
    }

    pub(crate) fn warm_up(image: Image) -> &'static str {
        match image {
            Image::Base | Image::Docker | Image::Desktop => include_str!("warm_up/base.py"),
            Image::CodeInterpreter => {
                concat!(include_str!("warm_up/base.py"), include_str!("warm_up/code_interpreter.py"))
            }
            Image::Demo => "import pandas",
        }
    }

    pub(crate) fn default_kernel(cache: &Cache) -> Result<PathBuf> {
        let missing =
            || Error::new(ErrorKind::NeedsSetup, "the kernel has not been built; run `forkling setup`");
        cache.kernel().ok_or_else(missing)
    }

    /// An initramfs that holds the agent, and the modules of `kernel` if it has any.
    pub fn initrd(kernel: &Path) -> Result<Vec<u8>> {
        let mut archive = Initramfs::default();
        archive.add("init", AGENT);
        archive.add_modules_of(kernel).map_err(Error::on_file("read the modules of", kernel))?;
        Ok(archive.finish())
    }
}

pub(crate) fn probe_file() -> Result<File> {
    let unpack = || {
        let mut file = File::from(memfd_create("forkling-probe", MemfdFlags::CLOEXEC)?);
        file.write_all(PROBE)?;
        file.rewind().map(|()| file)
    };
    unpack().map_err(|error: std::io::Error| failed!("cannot unpack the probe guest: {error}"))
}
