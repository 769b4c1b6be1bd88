"""One cluster serves all tests. A fleet serves one file's tests, since an idle one takes memory too."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import Cluster
from fleet import Fleet


@pytest.fixture(scope="session")
def cluster():
    cluster = Cluster()
    cluster.start(os.environ["FORKLING_IMAGE"])
    return cluster


def name_of(request):
    return request.path.stem.removeprefix("test_").replace("_", "-")


@pytest.fixture(scope="module")
def fleet(cluster, request):
    """Three daemons on the machine's own KVM, for the probe guest."""
    with Fleet(cluster, name_of(request)) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def linux_fleet(cluster, request):
    """Three daemons on emulated hosts, which have booted `base`."""
    values = {
        "host": "emulated",
        "memory": "4Gi",
        # Each emulated host then has one processor. Two would spin on locks while they wait for a core.
        "cpu": {"limit": 1},
        "termination": {"drainSeconds": 180},
    }
    with Fleet(cluster, name_of(request), values) as fleet:
        # A first boot takes longer than E2B's SDK waits.
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    lambda api: api.call("POST", "/prepare", {"template": "base"}), fleet.daemons().values()
                )
            )
        yield fleet
