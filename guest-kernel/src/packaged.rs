//! The kernel that the Debian package brings, so that its users need no compiler.

use std::fs;
use std::path::Path;

use crate::cache::{Error, Job};
use crate::kernel::shelf;

/// A cache with only a kernel in it.
const PACKAGED: &str = "/usr/lib/forkling";

/// Makes the package's kernel the cache's, if it suits this program and the cache has not had it before. So an upgrade
/// of the package takes effect, and a kernel that the user has built since stays.
pub fn take_packaged(cache: &Path) -> Result<(), Error> {
    take_from(PACKAGED.as_ref(), cache)
}

/// Copies the cache's kernel into `folder`, which a package then installs as the place where [`take_packaged`] looks.
pub fn put_in_package(cache: &Path, folder: &Path) -> Result<(), Error> {
    shelf(cache).copy_latest_to(&shelf(folder))
}

fn take_from(package: &Path, cache: &Path) -> Result<(), Error> {
    let Some(kernel) = shelf(package).latest() else { return Ok(()) };
    let name = kernel.file_name().unwrap_or_default().to_string_lossy();
    let shelf = shelf(cache);
    if shelf.get(&name).is_some() && shelf.latest().is_some() {
        return Ok(());
    }
    let job = Job::start(&shelf, &|_| ())?;
    fs::copy(&kernel, job.scratch().join("vmlinuz")).map_err(Error::io("copy", &kernel))?;
    job.publish("vmlinuz", &name).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(cache: &Path, name: &str) {
        let shelf = shelf(cache);
        let job = Job::start(&shelf, &|_| ()).unwrap();
        job.write("vmlinuz", name).unwrap();
        job.publish("vmlinuz", name).unwrap();
    }

    #[test]
    fn each_packaged_kernel_is_taken_once() {
        let [builder, package, cache] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let take = || {
            take_from(package.path(), cache.path()).unwrap();
            crate::cached(cache.path()).map(|kernel| fs::read_to_string(kernel).unwrap())
        };
        assert_eq!(take(), None);
        put(builder.path(), "first");
        put_in_package(builder.path(), package.path()).unwrap();
        assert_eq!(take().unwrap(), "first");
        put(cache.path(), "the-users-own");
        assert_eq!(take().unwrap(), "the-users-own");
        put(package.path(), "upgraded");
        assert_eq!(take().unwrap(), "upgraded");
    }
}
