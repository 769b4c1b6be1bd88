//! The default guest disks: Debian, bootstrapped by mmdebstrap into an ext4 file, and cached.

use std::path::{Path, PathBuf};

use forkling_guest_kernel::cache::{self, Error, Job, MissingTool, Progress, Shelf, Step};

use crate::apt;

const CUSTOMIZE: &str = include_str!("customize.sh");
pub(crate) const PACK: &str = include_str!("pack.sh");

/// Files that dpkg leaves out, now and when the guest installs more. Licences stay.
const DPKG_OPTIONS: &str = "\
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*/LC_MESSAGES/*.mo
path-exclude=/usr/share/man/*/*.gz";

const BASE_PACKAGES: &str = "ca-certificates,curl,git,mount,netbase,passwd,procps,python-is-python3,python3-pip,python3-venv,sudo,tzdata";
/// With munkres installed, matplotlib's font tools do not pull in SciPy and a C++ compiler.
const DATA_PACKAGES: &str = "python3-munkres,python3-ipython,python3-matplotlib,python3-numpy,python3-pandas";

/// A disk that Forkling can build from Debian packages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Image {
    /// Bash, Python, pip, git, curl, sudo and the account `user`.
    Base,
    /// The same, with IPython, numpy, pandas and matplotlib.
    CodeInterpreter,
}

impl Image {
    /// Every default disk, the smallest first.
    pub const ALL: [Self; 2] = [Self::Base, Self::CodeInterpreter];

    /// The name of the template made from it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Base => "base",
            Self::CodeInterpreter => "code-interpreter-v1",
        }
    }

    /// The disk whose [`Self::name`] this is.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|image| image.name() == name)
    }

    fn packages(self) -> String {
        match self {
            Self::Base => BASE_PACKAGES.to_owned(),
            Self::CodeInterpreter => format!("{BASE_PACKAGES},{DATA_PACKAGES}"),
        }
    }

    fn shelf(self, cache: &Path) -> Shelf {
        Shelf::new(&cache.join("images"), self.name(), &[&self.packages(), DPKG_OPTIONS, CUSTOMIZE, PACK])
    }
}

/// The image, if it has been built. This only reads the cache.
pub fn cached(cache: &Path, image: Image) -> Option<PathBuf> {
    image.shelf(cache).latest()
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
    let shelf = image.shelf(cache);
    if let Some(path) = shelf.latest() {
        return Ok(path);
    }
    cache::require(missing_tools())?;
    let mut job = Job::start(&shelf, progress)?;
    if let Some(path) = shelf.latest() {
        return Ok(path);
    }

    let archive = apt::Archive::of_this_machine();
    job.write("apt.conf", &apt::network_settings())?;
    job.write("sources.list", &apt::public_sources(&archive.suite).join("\n"))?;
    job.write("customize.sh", CUSTOMIZE)?;
    // Files go in by `upload`, because an unprivileged mmdebstrap runs hooks as a user who may not
    // be able to read the cache.
    let mut bootstrap = [
        "mmdebstrap",
        "--verbose",
        "--variant=apt",
        "--architectures=amd64",
        // No package here needs /proc or /sys, and a mount would outlive a killed build.
        "--skip=chroot/mount",
        &format!("--keyring={}", apt::KEYRING),
        &format!("--include={}", image.packages()),
        &format!("--dpkgopt={DPKG_OPTIONS}"),
        "--setup-hook=upload apt.conf /etc/apt/apt.conf.d/99builder",
        "--customize-hook=upload sources.list /etc/apt/sources.list.public",
        "--customize-hook=upload customize.sh /customize.sh",
        r#"--customize-hook=chroot "$1" sh /customize.sh"#,
        &archive.suite,
        "root.tar",
    ]
    .map(str::to_owned)
    .to_vec();
    bootstrap.extend(archive.sources);
    // About how many mmdebstrap prints.
    let lines = if image == Image::Base { 1200 } else { 1900 };
    job.run(Step { name: "installing Debian packages", span: 0.0..0.85, lines }, &bootstrap)?;

    let step = Step { name: "making the file system", span: 0.85..0.97, lines: 50 };
    job.run(step, &["fakeroot", "sh", "-c", PACK])?;
    let key = cache::file_key(&job.scratch().join("disk.ext4"))?;
    job.publish("disk.ext4", &format!("{}-{key}.ext4", image.name()))
}
