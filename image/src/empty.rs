//! A disk with nothing on it, on which the agent boots to receive an image's layers.

use std::path::{Path, PathBuf};

use forkling_guest_kernel::cache::{self, Error, Job, Progress, Shelf, Step};

use crate::debian::PACK;

fn shelf(cache: &Path) -> Shelf {
    Shelf::new(&cache.join("images"), "empty", &[format_script()])
}

/// The last paragraph of the default disks' script, which makes the file system.
fn format_script() -> &'static str {
    PACK.rsplit("\n\n").next().unwrap_or(PACK)
}

/// The disk, if it has been built. This only reads the cache.
pub fn cached(cache: &Path) -> Option<PathBuf> {
    shelf(cache).latest()
}

/// Returns the disk as a sparse ext4 file of 128 MiB, building it unless it is cached. That takes
/// a moment, and no tool but mke2fs. The file's name holds a hash of its contents.
pub fn build(cache: &Path, progress: &dyn Fn(Progress)) -> Result<PathBuf, Error> {
    let shelf = shelf(cache);
    if let Some(path) = shelf.latest() {
        return Ok(path);
    }
    cache::require(cache::missing(&[("mke2fs", "e2fsprogs")]))?;
    let mut job = Job::start(&shelf, progress)?;
    if let Some(path) = shelf.latest() {
        return Ok(path);
    }
    let script = format!("mkdir -m 755 root\ntruncate --size=128M disk.ext4\n{}", format_script());
    job.run(Step { name: "making the file system", span: 0.0..0.9, lines: 1 }, &["sh", "-ec", &script])?;
    let key = cache::file_key(&job.scratch().join("disk.ext4"))?;
    job.publish("disk.ext4", &format!("empty-{key}.ext4"))
}
