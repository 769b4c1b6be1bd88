"""Hosts that users have, in emulators with no network: Debian's kernels on VMX and AMD-V."""

import os
import re
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass

import parts
from parts import HERE, PROGRAM, REPOSITORY, sh

# Only to turn a hang into a failure.
PATIENCE = 3600
OPTIONS = "console=ttyS0,115200 quiet panic=-1 mitigations=off nokaslr init_on_alloc=0 tsc=reliable"


@dataclass(frozen=True)
class Amd:
    """Two cores with AMD-V and XSAVE, in QEMU."""

    kernel: str
    features: str = ""
    systemd: bool = False

    def command(self, folder, vmlinuz, init):
        cpu = "max,la57=off,pause-filter=on,pfthreshold=on,x-force-features=on,check=off" + self.features
        # The counter is this machine's, and measured inside, its rate comes out differently at each boot.
        options = f"{OPTIONS} tsc_early_khz={tsc_khz()} -- {init}"
        command = [
            parts.qemu() / "qemu-system-x86_64",
            "-accel",
            "tcg,thread=multi",
            "-M",
            "q35",
            "-cpu",
            cpu,
        ]
        command += ["-smp", "2", "-m", "3G", "-nodefaults", "-no-reboot", "-display", "none"]
        command += ["-serial", "file:console", "-kernel", vmlinuz, "-initrd", "initrd", "-append", options]
        for disk in ["root", "test"]:
            command += ["-drive", f"file={disk}.disk,format=raw,if=virtio,cache=unsafe"]
        return command


@dataclass(frozen=True)
class Intel:
    """VMX with EPT, in Bochs. Its time stamp counter ticks once for each instruction."""

    model: str
    kernel: str
    tsc_mhz: int = 100
    systemd = False

    def command(self, folder, vmlinuz, init):
        # Bochs misreports the size of the XSAVE area with these, and Linux then crashes or does without.
        options = (
            f"{OPTIONS} clearcpuid=xsaves,xsavec,avx512f,pku tsc_early_khz={self.tsc_mhz * 1000} -- {init}"
        )
        script = """rm -rf iso && mkdir iso && cp "$1" initrd iso
            cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 iso
            echo "default /vmlinuz initrd=/initrd $2" >iso/isolinux.cfg
            xorriso -as mkisofs -quiet -o boot.iso -b isolinux.bin \\
                -no-emul-boot -boot-load-size 4 -boot-info-table iso"""
        sh(script, vmlinuz, options, cwd=folder)
        (folder / "bochsrc").write_text(f"""megs: 2048
            cpu: model={self.model}, ips={self.tsc_mhz * 1_000_000}
            clock: sync=none, time0=utc
            ata0-master: type=disk, path=root.disk, mode=flat
            ata0-slave: type=disk, path=test.disk, mode=flat
            ata1-master: type=cdrom, path=boot.iso, status=inserted
            boot: cdrom
            com1: enabled=1, mode=file, dev=console
            display_library: term, options="hideIPS"
            speaker: enabled=0
            sound: driver=dummy
            log: bochs.log
            error: action=ignore
            panic: action=fatal
            """)
        # Debian's build starts in its debugger, and needs a terminal. Its display is a second terminal,
        # and it stops once that is full.
        (folder / "continue").write_text("c\n")
        script = r"""script -qfec 'TERM=xterm exec bochs -q -unlock -f bochsrc -rc continue' /dev/null |
            sed -un 's/.*connected to screen "\(.*\)".*/\1/p' | xargs -I SCREEN cat SCREEN 2>&1"""
        return ["sh", "-c", script]


def tsc_khz():
    with open("/proc/cpuinfo") as info:
        return round(float(re.search(r"bogomips\s*: ([\d.]+)", info.read())[1]) * 500)


class Machine:
    """Two disks, which outlast each boot: Debian, and `/test` with the program, its cache and `files`."""

    def __init__(self, folder, files=()):
        self.folder = folder
        stage = folder / "stage"
        stage.mkdir()
        sh('cp -a "$@"', PROGRAM, REPOSITORY / "src/doctor/workload.py", *files, stage)
        # A daemon reads the packed disks, and of the raw ones only their sizes.
        script = """mkdir "$1" && tar -c --exclude='*.ext4' kernel $2 | tar -x -C "$1"
            for raw in $(find $2 -name '*.ext4'); do truncate --reference="$raw" "$1/$raw"; done"""
        sh(script, stage / "cache", "images/base images/code-interpreter-v1", cwd=parts.cache())
        # Bochs wants whole cylinders of 16 heads and 63 sectors, which any multiple of 63 MiB is.
        script = """cp --sparse=always "$1" root.disk && e2label root.disk root
            mke2fs -q -t ext4 -L test -d stage test.disk 8064M && rm -rf stage"""
        sh(script, parts.root_disk(), cwd=folder)

    def run(self, host, step):
        """Boots `host`, runs the shell script `step` there, and returns what it printed."""
        kernel = parts.kernel(host.kernel)
        self.write_initrd(kernel, "export FORKLING_CACHE=/test/cache FORKLING_HOME=/test/home\n" + step)
        command = host.command(self.folder, kernel / "vmlinuz", "/sbin/init" if host.systemd else "/step")
        console = self.folder / "console"
        console.write_text("")
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "start_new_session": True}
        with subprocess.Popen(command, cwd=self.folder, **quiet) as emulator:
            try:
                deadline = time.monotonic() + PATIENCE
                while emulator.poll() is None and time.monotonic() < deadline:
                    if re.search(rb"reboot: Power down|Kernel panic", console.read_bytes()):
                        break
                    time.sleep(0.5)
            finally:
                if emulator.poll() is None:
                    os.killpg(emulator.pid, signal.SIGTERM)
        printed = console.read_text(errors="replace")
        print(f"{host}, Linux {(kernel / 'release').read_text()}{printed}")
        assert "\nstep-exit 0\n" in printed
        return printed

    def write_initrd(self, kernel, step):
        tree = self.folder / "initrd.tree"
        shutil.rmtree(tree, ignore_errors=True)
        shutil.copytree(kernel / "modules", tree / "modules")
        (tree / "step.sh").write_text(step)
        script = """install -D /bin/busybox bin/busybox && ln -s busybox bin/sh
            install "$1/init.sh" init && install "$1/step.sh" step
            find . | cpio --quiet --create --format=newc --owner=0:0 >../initrd"""
        sh(script, HERE, cwd=tree)
