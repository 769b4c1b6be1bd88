"""A rolling upgrade under load, with the probe guest on the machine's own KVM."""

import threading
from concurrent.futures import ThreadPoolExecutor

from probe import Probe

CLIENTS = 4
BYSTANDERS = 12


def work(api, first_seed, has_upgraded):
    """Writes, forks, pauses and resumes until a whole round has run on the new daemons. Gives the rounds."""
    probe = Probe.create(api)
    rounds = 0
    while True:
        is_last = has_upgraded.is_set()
        written = probe.write(first_seed + rounds)
        child = probe.fork()
        assert child.checksum() == written
        child.remove()
        if rounds % 4 == 0:
            assert probe.post("pause")["in_bucket"]
            probe.post("resume")
        assert probe.checksum() == written
        rounds += 1
        if is_last:
            return rounds


def test_a_rolling_upgrade_under_load_fails_no_request_and_loses_nothing(fleet):
    bystanders = [Probe.create(fleet.api) for _ in range(BYSTANDERS)]
    written = [probe.write(seed) for seed, probe in enumerate(bystanders)]
    has_upgraded = threading.Event()

    with fleet.failing_no_request(), ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(work, fleet.api, (1 + n) << 20, has_upgraded) for n in range(CLIENTS)]
        try:
            exit_codes = fleet.upgrade()
        finally:
            has_upgraded.set()
        rounds = [client.result() for client in clients]

    print(f"rounds of each client: {rounds}")
    assert min(rounds) > fleet.replicas
    assert exit_codes == [0] * fleet.replicas
    # No request has woken these, so they run because they were handed over.
    assert [probe.info()["state"] for probe in bystanders] == ["running"] * BYSTANDERS
    assert [probe.checksum() for probe in bystanders] == written
    for api in fleet.daemons().values():
        assert "\nforkling_recoveries_total 0\n" in api.text("/metrics")
