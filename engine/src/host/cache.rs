//! The cache of what can be rebuilt: the kernel and the default disks. All homes share it.

use std::fs::File;
use std::path::{Path, PathBuf};

pub use forkling_guest_kernel::Progress;
use forkling_image::{Image, StockKernel};
use forkling_snapshot::{Disk, LayerId, Store};

use super::home::folder_from_env;
use crate::{Error, Result, format_size, image_of};

/// The folder with the kernel and the default disks, which can be rebuilt. Homes may share it.
#[derive(Clone, Debug)]
pub struct Cache(PathBuf);

/// A default disk, compressed as a layer. That is done ahead because the emulated host is slow at it.
pub struct PackedDisk {
    pub raw: PathBuf,
    pub packed: PathBuf,
    pub id: LayerId,
}

impl PackedDisk {
    /// The raw file's name holds a hash of its contents, so the name can stand for them.
    fn of(raw: PathBuf) -> Self {
        let hash = blake3::hash(raw.file_name().unwrap_or_default().as_encoded_bytes());
        let id = LayerId(*hash.as_bytes().first_chunk().expect("a hash is longer than an id"));
        Self { packed: raw.with_extension("layer"), raw, id }
    }

    /// Adds it to `store`, and returns it as a disk of `size` bytes.
    pub(crate) fn open(&self, store: &Store, size: u64) -> Result<forkling_snapshot::Image> {
        let least = self.raw.metadata().map_err(Error::on_file("read", &self.raw))?.len();
        ensure!(size >= least, invalid!("its disk needs at least {}", format_size(least)));
        Ok(store.adopt(&self.packed, self.id, size)?)
    }
}

impl Cache {
    /// The cache in that folder, which need not exist yet.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        std::path::absolute(path).map(Self).map_err(Error::on_file("find", path))
    }

    /// `FORKLING_CACHE`, or `forkling` in the XDG cache folder.
    pub fn from_env() -> Result<Self> {
        Self::new(folder_from_env("FORKLING_CACHE", "XDG_CACHE_HOME", ".cache")?)
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The kernel, if it has been built.
    pub fn kernel(&self) -> Option<PathBuf> {
        forkling_guest_kernel::cached(&self.0)
    }

    /// The kernel of the emulated host: Forkling's own, or until that has been built Debian's, if the demo has fetched it.
    pub fn host_kernel(&self) -> Option<PathBuf> {
        self.kernel().or_else(|| StockKernel::Host.cached(&self.0))
    }

    /// Takes in the kernel of the installed package, if there is one that this cache has not had.
    pub fn take_packaged_kernel(&self) -> Result<()> {
        Ok(forkling_guest_kernel::take_packaged(&self.0)?)
    }

    /// Builds the kernel from a source tarball, or from the distribution's source package. It takes minutes,
    /// unless the cache has a build of the same source.
    pub fn build_kernel(&self, source: Option<&Path>, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        Ok(forkling_guest_kernel::build(&self.0, source, progress)?)
    }

    /// Whether `template` has its disk in the cache, or needs none.
    pub fn has_disk(&self, template: &str) -> bool {
        image_of(template).is_ok_and(|image| image.is_none_or(|image| self.disk(image).is_some()))
    }

    /// Builds the disk of a default template, unless the cache has it.
    pub fn build_disk(&self, template: &str, progress: &dyn Fn(Progress)) -> Result<()> {
        let Some(image) = image_of(template)? else { return Ok(()) };
        Self::pack(forkling_image::build(&self.0, image, progress)?)
    }

    /// The disk that an image's layers are put on.
    pub(crate) fn build_empty_disk(&self, progress: &dyn Fn(Progress)) -> Result<()> {
        Self::pack(forkling_image::empty::build(&self.0, progress)?)
    }

    pub(crate) fn empty_disk(&self) -> Option<PackedDisk> {
        forkling_image::empty::cached(&self.0).map(PackedDisk::of).filter(|disk| disk.packed.exists())
    }

    fn pack(raw: PathBuf) -> Result<()> {
        let PackedDisk { raw, packed, id } = PackedDisk::of(raw);
        let file = File::open(&raw).map_err(Error::on_file("open", &raw))?;
        file.lock().map_err(Error::on_file("lock", &raw))?;
        if !packed.exists() {
            Disk::pack(&raw, &packed, id)?;
        }
        Ok(())
    }

    pub(crate) fn disk(&self, image: Image) -> Option<PackedDisk> {
        forkling_image::cached(&self.0, image).map(PackedDisk::of).filter(|disk| disk.packed.exists())
    }
}
