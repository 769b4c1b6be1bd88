//! Builds the guest kernel from a source tarball and `kernel.config`.

use std::ffi::OsStr;
use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use crate::cache::{self, Error, Job, MissingTool, Progress, Shelf, Step};
use crate::{source, svm_fix};

const CONFIG: &str = include_str!("../kernel.config");

const FORK_RESEED: &str = include_str!("../fork_reseed.c");

/// Leaves out half of the files, which no virtual machine's kernel needs. Every `Kconfig` must stay.
const UNPACK: &str = "tar --extract --strip-components=1 --no-same-owner --checkpoint=1000 \
    --exclude=Documentation/devicetree --exclude=*.rst --exclude=boot/dts/* --exclude=tools/testing --exclude=tools/perf \
    --exclude=drivers/gpu/*.[ch] --exclude=drivers/media/*.[ch] --exclude=drivers/net/*/*/*.[ch] --file";

const CONFIGURE: &str = "echo 'obj-y += fork_reseed.o' >>drivers/virt/Makefile \
    && make tinyconfig && scripts/kconfig/merge_config.sh -m .config forkling.config && make olddefconfig";

/// Kconfig silently drops an option that a version lacks or whose dependencies differ. Without one
/// of these, a sandbox or the emulated host cannot work.
const ESSENTIAL: &str = "64BIT SMP ACPI KVM_GUEST RANDOMIZE_BASE BLK_DEV_INITRD BINFMT_ELF DEVTMPFS EXT4_FS UNIX98_PTYS \
    SERIAL_8250_CONSOLE VIRTIO_MMIO VIRTIO_BLK VIRTIO_VSOCKETS VIRTIO_BALLOON HW_RANDOM_VIRTIO VMGENID \
    KVM_AMD USERFAULTFD VIRTIO_PCI NET_9P_VIRTIO 9P_FS";

const TOOLS: [(&str, &str); 10] = [
    ("make", "make"),
    ("gcc", "gcc"),
    ("ld", "binutils"),
    ("flex", "flex"),
    ("bison", "bison"),
    ("bc", "bc"),
    ("lz4", "lz4"),
    ("tar", "tar"),
    ("/usr/include/stdio.h", "libc6-dev"),
    ("/usr/include/gelf.h", "libelf-dev"),
];

/// The kernel last built with this program's configuration, from whatever source. This only reads
/// the cache.
pub fn cached(cache: &Path) -> Option<PathBuf> {
    shelf(cache).latest()
}

/// What is lacking to build a kernel from the distribution's source package.
pub fn missing_tools() -> Vec<MissingTool> {
    let tarball = distribution_tarball();
    let mut missing = missing_for(tarball.as_deref());
    if tarball.is_none() {
        missing.push(MissingTool { tool: "the source of Linux 6.1 or later", package: "linux-source" });
    }
    missing
}

/// Returns a bzImage built from the tarball `source`, or else from the distribution's source
/// package. That takes minutes, unless the cache has the same source and configuration.
pub fn build(cache: &Path, source: Option<&Path>, progress: &dyn Fn(Progress)) -> Result<PathBuf, Error> {
    let tarball = match source {
        Some(path) => std::path::absolute(path).map_err(Error::io("find", path))?,
        None => distribution_tarball().ok_or(Error::NoKernelSource)?,
    };
    let name = format!(
        "vmlinuz-{}",
        cache::key(&[&cache::file_key(&tarball)?, CONFIG, CONFIGURE, svm_fix::ADDITION, FORK_RESEED])
    );
    let shelf = shelf(cache);
    if shelf.get(&name).is_none() {
        cache::require(missing_for(Some(&tarball)))?;
    }
    let mut job = Job::start(&shelf, progress)?;
    if shelf.get(&name).is_some() {
        return job.select(&name);
    }
    let unsuitable = |reason| Error::UnsuitableKernelSource { path: tarball.clone(), reason };

    let unpack: Vec<&OsStr> =
        UNPACK.split_whitespace().map(OsStr::new).chain([tarball.as_os_str()]).collect();
    job.run(Step { name: "unpacking the kernel source", span: 0.0..0.05, lines: 150 }, &unpack)?;
    match source::tree_version(job.scratch()) {
        Some(version) if version >= source::OLDEST_VERSION => {}
        Some([major, minor]) => return Err(unsuitable(format!("Linux {major}.{minor} is older than 6.1"))),
        None => return Err(unsuitable("it holds no Linux source tree".to_owned())),
    }

    let svm = job.scratch().join(svm_fix::FILE);
    let fixed = svm_fix::apply(&fs::read_to_string(&svm).map_err(Error::io("read", &svm))?);
    let fixed =
        fixed.ok_or_else(|| unsuitable(format!("its {} enters guests in an unknown way", svm_fix::FILE)))?;
    job.write(svm_fix::FILE, &fixed)?;

    job.write("drivers/virt/fork_reseed.c", FORK_RESEED)?;
    job.write("forkling.config", CONFIG)?;
    job.run(Step { name: "configuring the kernel", span: 0.05..0.07, lines: 350 }, &["sh", "-c", CONFIGURE])?;
    let config = job.scratch().join(".config");
    let lost = lost_options(&fs::read_to_string(&config).map_err(Error::io("read", &config))?);
    if !lost.is_empty() {
        return Err(unsuitable(format!("its configuration does not keep {}", lost.join(", "))));
    }

    let jobs = format!("-j{}", std::thread::available_parallelism().map_or(1, NonZero::get));
    // Guests can read these, and should not learn the builder's names.
    let make = ["make", &jobs, "KBUILD_BUILD_USER=forkling", "KBUILD_BUILD_HOST=forkling", "bzImage"];
    job.run(Step { name: "compiling the kernel", span: 0.07..0.99, lines: 2300 }, &make)?;
    // It is a bzImage's decompressor that picks the kernel's random address.
    job.publish("arch/x86/boot/bzImage", &name)
}

pub(crate) fn shelf(cache: &Path) -> Shelf {
    Shelf::new(cache, "kernel", &[CONFIG, CONFIGURE, svm_fix::ADDITION, FORK_RESEED])
}

fn distribution_tarball() -> Option<PathBuf> {
    source::newest_tarball(Path::new("/usr/src"))
}

fn missing_for(tarball: Option<&Path>) -> Vec<MissingTool> {
    let tools: Vec<_> = TOOLS.into_iter().chain(tarball.and_then(source::decompressor)).collect();
    cache::missing(&tools)
}

fn lost_options(config: &str) -> Vec<String> {
    let wanted = ESSENTIAL.split_whitespace().map(|option| format!("CONFIG_{option}=y"));
    wanted.filter(|setting| !config.lines().any(|line| line == setting)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dropped_essential_option_is_named() {
        assert_eq!(lost_options(CONFIG), [""; 0]);
        assert_eq!(lost_options(&CONFIG.replace("CONFIG_VMGENID=y", "")), ["CONFIG_VMGENID=y"]);
    }
}
