"""A busy sandbox that moves to another host keeps its clocks, timers and vector registers."""

import json
import re

from machine import Amd, Intel, Machine

TOOLS = """
depart() {
    forkling create -t base --name "$1" --cpus 2 --memory 256M
    forkling eval "$1" - </test/workload.py
    forkling eval "$1" 'start()'
    look "$1"
    forkling stop
}
look() {
    before=$(date +%s.%N)
    checked=$(forkling eval "$1" 'check(0.1)')
    echo "looked $1 $before $checked"
}
arrive() {
    forkling resume "$1"
    look "$1"
    sleep 10
    look "$1"
    forkling rm "$(forkling fork "$1")"
    look "$1"
    forkling stop
}
"""


def looks(printed, sandbox):
    """The host's time before each look, and the guest's clocks."""
    found = re.findall(rf"^looked {sandbox} (\S+) (.*)", printed, re.MULTILINE)
    return [{"host": float(host), **json.loads(guest)} for host, guest in found]


def assert_arrived(before, after, sandbox):
    left, (first, second, _) = looks(before, sandbox)[-1], looks(after, sandbox)
    assert 0 < first["monotonic"] - left["monotonic"] < 60
    # The wall clock was set over ten seconds before, so this tells its rate too.
    assert abs(second["wall"] - second["host"]) < 1.5
    assert abs((second["monotonic"] - first["monotonic"]) - (second["wall"] - first["wall"])) < 0.5
    assert 0.1 <= second["slept"] < 3


def test_from_each_kernel_to_the_next(folder):
    machine = Machine(folder)
    before = machine.run(Amd("6.1"), TOOLS + "depart work")
    for kernel in ["6.12", "newest"]:
        after = machine.run(Amd(kernel), TOOLS + "arrive work")
        assert_arrived(before, after, "work")
        before = after


def test_to_another_intel_processor_rate_and_kernel(folder):
    """One guest has a baseline, and takes its time from KVM. The other's counter must be scaled."""
    machine = Machine(folder)
    before = machine.run(
        Intel("corei7_haswell_4770", "6.1", tsc_mhz=100),
        TOOLS + "depart plain\nFORKLING_CPU_BASELINE=x86-64-v3 depart baseline",
    )
    after = machine.run(
        Intel("corei7_skylake_x", "newest", tsc_mhz=150), TOOLS + "arrive plain\narrive baseline"
    )
    assert_arrived(before, after, "plain")
    assert_arrived(before, after, "baseline")


def test_a_lost_feature_is_named_and_the_files_come_back_unsynced_ones_too(folder):
    machine = Machine(folder)
    machine.run(
        Amd("6.12"),
        """
        forkling create -t base --name work --memory 256M
        forkling exec work -- sh -c 'echo 0 >/proc/sys/vm/dirty_writeback_centisecs'
        forkling exec work -- sh -c 'echo unsynced >/root/note'
        forkling checkpoint work --name before
        forkling stop
        """,
    )
    printed = machine.run(
        Amd("6.12", features=",sse4a=off,erms=off"),
        """
        forkling resume work && exit 1
        forkling fork before && exit 1
        forkling resume --reboot work
        for sandbox in work "$(forkling fork --reboot before)"; do
            test "$(forkling exec "$sandbox" -- cat /root/note)" = unsynced
        done
        """,
    )
    assert printed.count("it uses sse4a, which this one lacks; `resume --reboot`") == 2
