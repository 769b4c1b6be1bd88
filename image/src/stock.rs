//! Debian's own kernels. They are there in seconds, so the demo uses them until Forkling's has been built.

use std::path::{Path, PathBuf};

use forkling_guest_kernel::cache::{self, Error, Job, MissingTool, Progress, Shelf, Step};

use crate::apt;
use crate::initramfs::modules_of;

const SCRIPT: &str = include_str!("stock-kernel.sh");

/// A release's number, as in `6.1.0-59` or `6.12.122+deb12`.
const NUMBER: &str = r"[0-9.]+(-[0-9]+|\+deb[0-9]+)";

/// One of Debian's kernels, with the modules that it needs for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StockKernel {
    /// The cloud kernel, for a sandbox.
    Guest,
    /// The general kernel, for the emulated host. The cloud kernel has no 9p.
    Host,
}

impl StockKernel {
    /// The script's arguments.
    fn arguments(self) -> Vec<String> {
        let (flavour, modules) = match self {
            Self::Guest => (
                "cloud-amd64",
                "virtio_mmio virtio_blk virtio_net virtio_balloon virtio_rng vmw_vsock_virtio_transport",
            ),
            Self::Host => ("amd64", "virtio_pci virtio_net virtio_balloon 9pnet_virtio 9p kvm_amd"),
        };
        [format!("{NUMBER}-{flavour}")].into_iter().chain(modules.split(' ').map(str::to_owned)).collect()
    }

    fn shelf(self, cache: &Path) -> Shelf {
        let name = if self == Self::Guest { "debian-guest-kernel" } else { "debian-host-kernel" };
        Shelf::new(cache, name, &[SCRIPT, &self.arguments().join(" ")])
    }

    /// The kernel, if it has been fetched. This only reads the cache.
    pub fn cached(self, cache: &Path) -> Option<PathBuf> {
        self.shelf(cache).latest()
    }

    /// What is lacking to fetch one.
    pub fn missing_tools() -> Vec<MissingTool> {
        cache::missing(&[("apt-get", "apt"), ("xz", "xz-utils"), (apt::KEYRING, "debian-archive-keyring")])
    }

    /// Returns a bzImage, downloading it unless it is cached. Its modules are in the folder that [`modules_of`] names.
    pub fn fetch(self, cache: &Path, progress: &dyn Fn(Progress)) -> Result<PathBuf, Error> {
        let shelf = self.shelf(cache);
        if let Some(path) = shelf.latest() {
            return Ok(path);
        }
        cache::require(Self::missing_tools())?;
        let mut job = Job::start(&shelf, progress)?;
        if let Some(path) = shelf.latest() {
            return Ok(path);
        }
        job.write("apt.conf", &apt::network_settings())?;
        job.write("sources.list", &apt::sources_of(&apt::own_suite()).join("\n"))?;
        let script = ["sh", "-c", SCRIPT, "sh"].map(str::to_owned).into_iter().chain(self.arguments());
        job.run(Step { name: "downloading the kernel", span: 0.0..0.9, lines: 12 }, &Vec::from_iter(script))?;
        let kernel = cache::file_key(&job.scratch().join("vmlinuz"))?;
        let name = format!("vmlinuz-{}", cache::key(&[&kernel, &self.arguments().join(" ")]));
        job.publish_folder("modules", &modules_of(name.as_ref()))?;
        job.publish("vmlinuz", &name)
    }
}
