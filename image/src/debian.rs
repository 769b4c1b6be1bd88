//! The default guest disks: Debian, bootstrapped by mmdebstrap into an ext4 file, and cached.

use std::path::{Path, PathBuf};

use forkling_guest_kernel::cache::{self, Error, Job, MissingTool, Progress, Shelf, Step};

use crate::contents::{Contents, Image};
use crate::{apt, pip};

/// Debian 13, whatever the machine runs.
const SUITE: &str = "trixie";
const BOOTSTRAP: &str = include_str!("bootstrap.sh");
pub(crate) const PACK: &str = include_str!("pack.sh");

/// Files that dpkg leaves out, now and when the guest installs more. Licences stay.
const DPKG_OPTIONS: &str = "\
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*/LC_MESSAGES/*.mo
path-exclude=/usr/share/man/*/*.gz";

fn shelf(cache: &Path, image: Image) -> Shelf {
    let Contents { packages, script, requirements, lines: _ } = image.contents();
    Shelf::new(
        &cache.join("images"),
        image.name(),
        &[SUITE, &packages, DPKG_OPTIONS, &script, requirements, PACK],
    )
}

/// The image, if it has been built. This only reads the cache.
pub fn cached(cache: &Path, image: Image) -> Option<PathBuf> {
    shelf(cache, image).latest()
}

/// What is lacking to build an image.
pub fn missing_tools() -> Vec<MissingTool> {
    cache::missing(&[
        ("mmdebstrap", "mmdebstrap"),
        ("apt-get", "apt"),
        ("fakeroot", "fakeroot"),
        ("mke2fs", "e2fsprogs"),
        (apt::KEYRING, "debian-archive-keyring"),
    ])
}

/// Returns the image as a sparse ext4 file, building it unless it is cached. The file's name holds a
/// hash of its contents.
pub fn build(cache: &Path, image: Image, progress: &dyn Fn(Progress)) -> Result<PathBuf, Error> {
    let shelf = shelf(cache, image);
    if let Some(path) = shelf.latest() {
        return Ok(path);
    }
    cache::require(missing_tools())?;
    let mut job = Job::start(&shelf, progress)?;
    if let Some(path) = shelf.latest() {
        return Ok(path);
    }

    let Contents { packages, script, requirements, lines } = image.contents();
    job.write("apt.conf", &apt::network_settings())?;
    job.write("sources.list", &apt::public_sources(SUITE).join("\n"))?;
    let mut files = vec![("customize.sh", script)];
    if !requirements.is_empty() {
        files.push(("requirements.txt", requirements.to_owned()));
        files.extend([("index-url", pip::index_url()), ("certificates.pem", pip::certificates())]);
    }
    // Files go in by `upload`, because an unprivileged mmdebstrap runs hooks as a user who may not
    // be able to read the cache.
    let mut bootstrap = [
        "sh",
        "-c",
        BOOTSTRAP,
        "sh",
        "--verbose",
        "--variant=apt",
        "--architectures=amd64",
        // No package here needs /proc or /sys, and a mount would outlive a killed build.
        "--skip=chroot/mount",
        &format!("--include={packages}"),
        &format!("--dpkgopt={DPKG_OPTIONS}"),
        "--setup-hook=upload apt.conf /etc/apt/apt.conf.d/99builder",
        // A build that is cut short starts again, so dpkg need not sync each file. A guest's must.
        r#"--setup-hook=echo force-unsafe-io >"$1/etc/dpkg/dpkg.cfg.d/builder""#,
        r#"--customize-hook=rm "$1/etc/dpkg/dpkg.cfg.d/builder""#,
        "--customize-hook=upload sources.list /etc/apt/sources.list.public",
        "--customize-hook=upload /etc/hosts /etc/hosts",
        r#"--customize-hook=mkdir "$1/builder""#,
    ]
    .map(str::to_owned)
    .to_vec();
    for (name, contents) in files {
        job.write(name, &contents)?;
        bootstrap.push(format!("--customize-hook=upload {name} /builder/{name}"));
    }
    let customize = r#"--customize-hook=chroot "$1" sh /builder/customize.sh && rm -r "$1/builder""#;
    bootstrap.extend([customize, SUITE, "root.tar"].map(str::to_owned));
    bootstrap.extend(apt::sources_of(SUITE));
    job.run(Step { name: "installing packages", span: 0.0..0.8, lines }, &bootstrap)?;

    let step = Step { name: "making the file system", span: 0.8..0.97, lines: lines / 40 };
    job.run(step, &["fakeroot", "sh", "-c", PACK])?;
    let key = cache::file_key(&job.scratch().join("disk.ext4"))?;
    job.publish("disk.ext4", &format!("{}-{key}.ext4", image.name()))
}
