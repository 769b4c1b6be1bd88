"""What the test hosts are made of. Each part is fetched or built once, and kept in `target/hosts`."""

import fcntl
import os
import platform
import shutil
import subprocess
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
HERE = Path(__file__).parent
PROGRAM = Path(os.environ.get("FORKLING_PROGRAM", REPOSITORY / "target/release/forkling"))
PARTS = REPOSITORY / "target/hosts"
DEBIAN = "deb http://deb.debian.org/debian"

# The release's number, and where to look for it.
KERNELS = {
    "6.1": (r"6\.1\.0-[0-9]+", [f"{DEBIAN} bookworm main", f"{DEBIAN}-security bookworm-security main"]),
    "6.12": (r"6\.12\.[0-9]+\+deb13", [f"{DEBIAN} trixie main", f"{DEBIAN}-security trixie-security main"]),
    "newest": (r"[0-9.]+\+deb[0-9]+", [f"{DEBIAN} trixie-backports main"]),
}
MODULES = "virtio_pci virtio_blk ata_piix sd_mod kvm_amd kvm_intel"
ROOT_PACKAGES = "systemd-sysv,udev,dbus,libpam-systemd,adduser,ca-certificates,e2fsprogs,curl"


def sh(script, *arguments, **options):
    environment = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    command = ["bash", "-euo", "pipefail", "-c", script, "bash", *map(str, arguments)]
    return subprocess.run(
        command, check=True, text=True, stdout=subprocess.PIPE, env=environment, **options
    ).stdout


def part(name, make):
    """The folder `name`, once `make` has filled it."""
    folder, unfinished = PARTS / name, PARTS / f"{name}.unfinished"
    PARTS.mkdir(parents=True, exist_ok=True)
    with open(PARTS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            make(unfinished)
            unfinished.rename(folder)
    return folder


def kernel(name):
    """A folder with `vmlinuz`, `modules` and `release`."""
    number, sources = KERNELS[name]

    def fetch(folder):
        (folder / "sources.list").write_text("\n".join(sources))
        sh("apt-config dump --no-empty Acquire::http Acquire::https >apt.conf", cwd=folder)
        script = REPOSITORY / "image/src/stock-kernel.sh"
        sh(
            f'sh "$1" "$2" {MODULES}; rm -rf apt tree ./*.deb ./*.ko',
            script,
            f"{number}-cloud-amd64",
            cwd=folder,
        )

    return part(f"linux-{name}", fetch)


def qemu():
    """A folder with QEMU 10 or later: the installed one, or else Debian's backport."""
    installed = Path(shutil.which("qemu-system-x86_64"))
    if int(sh('"$1" --version', installed).split()[3].split(".")[0]) >= 10:
        return installed.parent
    return part("qemu", lambda folder: sh('sh "$1" "$2"', HERE / "fetch-qemu.sh", suite(), cwd=folder))


def suite():
    """The release whose libraries the program was built against."""
    release = platform.freedesktop_os_release()
    return release["VERSION_CODENAME"] if release["ID"] == "debian" else "trixie"


def root_disk():
    """Debian with systemd, which runs a test's step at each boot."""

    def build(folder):
        sh(
            f'mmdebstrap --variant=apt --skip=chroot/mount --include={ROOT_PACKAGES} "$1" root.tar',
            suite(),
            cwd=folder,
        )
        script = """mkdir root && tar -xpf root.tar -C root --numeric-owner --same-owner && rm root.tar
            install -D -m 644 -t root/etc/systemd/system "$1/step.service"
            ln -s ../step.service root/etc/systemd/system/multi-user.target.wants/
            ln -s /dev/null root/etc/systemd/system/serial-getty@ttyS0.service
            mke2fs -q -t ext4 -d root disk 4032M && rm -rf root"""
        sh('fakeroot sh -ec "$1" sh "$2"', script, HERE, cwd=folder)

    return part("root", build) / "disk"


def cache():
    """The machine's own cache, with the kernel and the default disks in it."""
    sh('"$1" setup --cache-only', PROGRAM)
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "forkling"
    return Path(os.environ.get("FORKLING_CACHE", default))
