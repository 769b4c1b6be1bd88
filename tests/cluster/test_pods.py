"""What a daemon's pod may do, and what outlives it."""

import json
import re

import pytest
from fleet import Fleet
from probe import Probe
from tools import Failed, eventually, get, run

NO_CAPABILITIES = "0" * 16
MKNOD = f"{1 << 27:016x}"


def processes(namespace, pod):
    """The fields of /proc/PID/status, for each process in the pod."""
    script = "cat /proc/[0-9]*/status 2>/dev/null; true"
    text = run("kubectl", f"--namespace={namespace}", "exec", pod, "--", "sh", "-c", script)
    return [
        dict(re.findall(r"^(\w+):\s*(.*)$", part, re.M))
        for part in re.split(r"^(?=Name:)", text, flags=re.M)[1:]
    ]


def assert_runs_guests(api):
    """Lazy paging shows that the daemon has /dev/userfaultfd too."""
    probe = Probe.create(api)
    written = probe.write(seed=1)
    probe.post("pause")
    probe.post("resume")
    assert probe.checksum() == written
    assert probe.info()["worker"]["lazy"]
    probe.remove()


def test_a_daemon_has_no_privileges_and_still_runs_guests(fleet):
    labels = get(f"namespace/{fleet.name}")["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "restricted"
    for name, api in fleet.daemons().items():
        assert_runs_guests(api)
        found = processes(fleet.name, name)
        assert {"tini", "forkling"} <= {process["Name"] for process in found}
        for process in found:
            assert set(process["Uid"].split()) == {"7410"}
            assert (process["CapBnd"], process["NoNewPrivs"], process["Seccomp"]) == (
                NO_CAPABILITIES,
                "1",
                "2",
            )
        confinement = api.call("GET", "/confinement")
        assert confinement["refused"] and not confinement["escapes"]
    mounts = fleet.kubectl("exec", "forkling-0", "--", "cat", "/proc/mounts")
    assert re.search(r"^\S+ / \S+ ro,", mounts, re.M)
    assert "serviceaccount" not in mounts


def test_the_device_plugin_has_one_capability(fleet):
    [pod] = get("--namespace=kube-system", "pods", f"--selector=app.kubernetes.io/part-of={fleet.name}")[
        "items"
    ]
    assert {process["CapBnd"] for process in processes("kube-system", pod["metadata"]["name"])} == {MKNOD}


def test_new_pods_get_the_devices_after_the_kubelet_restarts(cluster, fleet):
    cluster.stop("kubelet")
    cluster.start_kubelet()
    fleet.kubectl("delete", "pod/forkling-2", "--timeout=180s")
    fleet.wait_until_ready()
    assert_runs_guests(fleet.daemons()["forkling-2"])


def test_the_peers_name_gives_every_daemon(fleet):
    name = f"forkling-peers.{fleet.name}.svc.cluster.local"
    found = fleet.kubectl("exec", "forkling-0", "--", "getent", "ahostsv4", name)
    assert {line.split()[0] for line in found.splitlines()} == {api.host for api in fleet.daemons().values()}


def test_the_budget_lets_one_daemon_be_evicted_at_a_time(fleet):
    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        route = f"/api/v1/namespaces/{fleet.name}/pods/{name}/eviction"
        run("kubectl", "create", f"--raw={route}", "--filename=-", stdin=json.dumps(eviction))

    old = get(fleet.namespace, "pod/forkling-0")["metadata"]["uid"]
    evict("forkling-0")
    with pytest.raises(Failed, match="disruption budget"):
        evict("forkling-1")
    eventually("it is replaced", lambda: get(fleet.namespace, "pod/forkling-0")["metadata"]["uid"] != old)
    fleet.wait_until_ready()


def test_secrets_and_sandboxes_outlive_an_uninstall(fleet):
    def secrets():
        return fleet.secret("forkling-fleet", "secret"), fleet.secret("forkling-key", "key")

    before = secrets()
    assert len(before[0]) >= 32 and re.fullmatch("e2b_[0-9a-f]{40}", before[1])
    probe = Probe.create(fleet.daemons()["forkling-0"])
    written = probe.write(seed=2)

    fleet.helm("upgrade")
    assert secrets() == before
    run("helm", "uninstall", "forkling", fleet.namespace)
    eventually("the pods are gone", lambda: not fleet.pods())
    fleet.install()
    assert secrets() == before
    probe.api = fleet.api
    probe.post("resume")
    assert probe.checksum() == written


def test_a_privileged_daemon_needs_no_plugin(cluster):
    values = {"replicas": 1, "kvm": {"access": "privileged"}, "cache": {"kind": "emptyDir"}}
    with Fleet(cluster, "privileged", values, pod_security="privileged") as fleet:
        assert_runs_guests(fleet.api)


def test_a_daemon_takes_another_plugins_resource_and_given_secrets(cluster, fleet):
    [resource] = [
        name for name in fleet.pods()[0]["spec"]["containers"][0]["resources"]["limits"] if "/" in name
    ]
    values = {
        "replicas": 1,
        "kvm": {"access": "resource", "resources": [resource]},
        "fleetSecret": {"existingSecret": "own"},
        "operatorKey": {"existingSecret": "own"},
    }
    own = {"secret": "s" * 32, "key": "e2b_" + "0123456789" * 4}
    with Fleet(cluster, "resource", values, secrets={"own": own}) as other:
        assert other.api.key == own["key"]
        assert_runs_guests(other.api)
        assert "forkling-fleet" not in other.kubectl("get", "secrets")
