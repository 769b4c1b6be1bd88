"""A pod that is killed loses nothing that was acknowledged as being in the bucket."""

from collections import defaultdict
from datetime import UTC, datetime

import pytest
from fleet import container
from probe import Probe
from tools import Failed, eventually, get


def busiest_pod(fleet):
    """Makes sandboxes until one pod runs three. Gives its name and those, and all the others."""
    by_pod = defaultdict(list)
    while True:
        probe = Probe.create(fleet.api)
        name = fleet.pod_of(probe.info())
        by_pod[name].append(probe)
        if len(by_pod[name]) == 3:
            return name, by_pod.pop(name), [other for others in by_pod.values() for other in others]


def write_to_the_bucket(probe, seed):
    """Leaves it running, and waits until the bucket has a recovery point with what was written."""
    written = probe.write(seed)
    now = datetime.now(UTC)

    def is_acknowledged():
        info = probe.info()
        return info["in_bucket"] and datetime.fromisoformat(info["checkpoint"]["sealed_at"]) > now

    eventually("the bucket has a later recovery point", is_acknowledged)
    return written


def test_a_pod_that_is_lost_with_its_disk_loses_nothing_acknowledged(fleet):
    victim, [running, checkpointed, paused], others = busiest_pod(fleet)
    written = {probe: probe.write(seed) for seed, probe in enumerate([checkpointed, paused, *others])}
    written[running] = write_to_the_bucket(running, seed=100)
    point = running.info()["checkpoint"]["id"]
    checkpoint = checkpointed.post("checkpoint", wait=True)
    assert checkpoint["in_bucket"]
    assert paused.post("pause")["in_bucket"]

    with fleet.without(victim):
        # The ingress and the peers need a moment to notice, and the lease must run out.
        def has_come_back():
            info = running.info()
            return info["state"] == "running" and not info["daemon"].startswith(victim) and info

        assert point in eventually("its running sandbox is back elsewhere", has_come_back)["reason"]
        # The first request that would use it is told so instead.
        with pytest.raises(Failed, match=f"409 .*recovery point {point}"):
            running.checksum()
        assert running.checksum() == written[running]
        paused.post("resume")
        assert paused.checksum() == written[paused]
        copy = Probe(fleet.api, checkpoint).fork()
        assert copy.checksum() == written[checkpointed]
        assert [probe.checksum() for probe in others] == [written[probe] for probe in others]

    running.api = fleet.daemons()[victim]
    assert running.checksum() == written[running]


def test_a_daemon_that_is_killed_and_restarts_loses_nothing_acknowledged(fleet):
    victim, [running, paused, _], _ = busiest_pod(fleet)
    written = {paused: paused.write(seed=1), running: write_to_the_bucket(running, seed=2)}
    assert paused.post("pause")["in_bucket"]

    fleet.signal(get(fleet.namespace, f"pod/{victim}"), "KILL")

    eventually("it has restarted", lambda: container(get(fleet.namespace, f"pod/{victim}"))["restartCount"])
    fleet.wait_until_ready()
    for probe, checksum in written.items():
        eventually("it resumes", lambda probe=probe: probe.post("resume"))
        assert probe.checksum() == checksum
