"""`doctor --full` on each host: the main job, a restart and a loop of busy forks on two vCPUs."""

import os
import re
import subprocess

import parts
import pytest
from machine import Amd, Intel, Machine


def assert_proved(printed, vector_bits):
    assert re.findall(r"^ok +(boot|pause|restart|clocks|forks|speed) ", printed, re.MULTILINE) == [
        *("boot", "pause", "restart", "clocks", "forks", "speed")
    ]
    assert f"on 2 vCPUs with 16 vector registers of {vector_bits} bits; kernel at a random address" in printed
    assert re.search(r"mitigated: [\w ]*spectre_v1", printed)


@pytest.mark.parametrize(
    "host",
    [
        Amd("6.1"),
        Amd("6.12"),
        Amd("newest"),
        Intel("corei7_haswell_4770", "6.1"),
        Intel("corei7_skylake_x", "newest"),
    ],
    ids=["amd-6.1", "amd-6.12", "amd-newest", "intel-haswell", "intel-skylake"],
)
def test_root(folder, host):
    module, paging = ("kvm_amd", "npt") if isinstance(host, Amd) else ("kvm_intel", "ept")
    printed = Machine(folder).run(
        host, f"grep Y /sys/module/{module}/parameters/{paging}\nforkling doctor --full"
    )
    assert_proved(printed, 256)
    assert "guests are paged in lazily" in printed
    assert "native: /dev/kvm runs kernel code" in printed


def test_an_ordinary_user_with_userfaultfd_off(folder):
    printed = Machine(folder).run(
        Amd("6.12", systemd=True),
        """
        grep -x 0 /proc/sys/vm/unprivileged_userfaultfd
        useradd --create-home --groups kvm someone
        chown -R someone /test/cache
        runuser -l someone -c 'FORKLING_CACHE=/test/cache /test/forkling doctor --full'
        sed 's/^/report: /' /home/someone/forkling-doctor.txt
        """,
    )
    assert_proved(printed, 256)
    assert "memory is loaded before a guest starts" in printed
    assert "native: /dev/kvm runs kernel code" in printed
    report = "\n".join(re.findall("^report: .*", printed, re.MULTILINE))
    assert "forks of the busy guest" in report and "6.12." in report
    assert "someone" not in report and "/test" not in report


def test_the_emulated_host_with_several_processors(folder):
    assert len(os.sched_getaffinity(0)) > 1, "this needs two processors"
    path = f"{parts.qemu()}:{os.environ['PATH']}"
    environment = {
        **os.environ,
        "PATH": path,
        "FORKLING_HOST": "emulated",
        "FORKLING_HOME": str(folder / "home"),
    }
    doctor = subprocess.run(
        [parts.PROGRAM, "doctor", "--full"], cwd=folder, env=environment, text=True, stdout=subprocess.PIPE
    )
    print(doctor.stdout)
    assert doctor.returncode == 0
    assert_proved(doctor.stdout, 128)
    assert re.search(r"QEMU emulator version .*, with [2-8] processors", doctor.stdout)
