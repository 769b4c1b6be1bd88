"""One release of the chart, with a namespace, a domain and a part of the bucket of its own."""

import base64
import contextlib
import json
import os
import shutil
import ssl
import subprocess

import tools
from api import Api
from cluster import AUTHORITY, BUCKET, IMAGES, S3_ENDPOINT, STATE, certificate_for, ctr
from tools import eventually, get, merged, run

DAEMONS = "--selector=app.kubernetes.io/component=daemon"


class Fleet:
    def __init__(self, cluster, name, values=None, pod_security="restricted", secrets=None):
        self.cluster, self.name, self.pod_security = cluster, name, pod_security
        self.secrets = {"s3": cluster.s3_keys, **(secrets or {})}
        self.domain = f"{name}.sandboxes.test"
        self.namespace = f"--namespace={name}"
        usual = {
            "image": {"repository": IMAGES, "tag": "first", "pullPolicy": "Never"},
            "domain": self.domain,
            "store": {
                "url": f"s3://{BUCKET}/{name}",
                "region": "us-east-1",
                "endpoint": S3_ENDPOINT,
                "allowHttp": True,
                "existingSecret": "s3",
            },
            "ingress": {"tlsSecret": "tls"},
            "memory": "2Gi",
            "cpu": {"request": 0.1},
            "kvm": {"plugin": {"namespace": "kube-system"}},
            "cache": {"storageClass": name},
            "volumes": {"enabled": True, "storageClass": name},
            # This cluster's DNS has no cache.
            "minReadySeconds": 5,
        }
        self.values = merged(usual, values or {})

    def __enter__(self):
        run("kubectl", "create", "namespace", self.name)
        run(
            "kubectl",
            "label",
            "namespace",
            self.name,
            f"pod-security.kubernetes.io/enforce={self.pod_security}",
        )
        for name, data in self.secrets.items():
            self.kubectl(
                "create", "secret", "generic", name, *(f"--from-literal={key}={data[key]}" for key in data)
            )
        certificate, key = certificate_for(self.domain)
        self.kubectl("create", "secret", "tls", "tls", f"--cert={certificate}", f"--key={key}")
        self.cluster.add_volume(self.name, "ReadWriteMany")
        for _ in range(self.replicas):
            self.cluster.add_volume(self.name, "ReadWriteOnce")
        try:
            self.install()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        (tools.LOGS / f"{self.name}.txt").write_text(self.kubectl("describe", "pods,pvc,statefulsets"))
        run("helm", "uninstall", "forkling", self.namespace, "--ignore-not-found")
        # No peer is left to hand over to, and a daemon that hangs must not hold up the next test.
        self.kubectl("delete", "pods", DAEMONS, "--grace-period=1", "--ignore-not-found")
        for folder in (STATE / "volumes" / self.name, STATE / "s3" / BUCKET / self.name):
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def replicas(self):
        return self.values.get("replicas", 3)

    def kubectl(self, *arguments):
        return run("kubectl", self.namespace, *arguments)

    def helm(self, command, *options):
        values = json.dumps(self.values)
        return run(
            "helm", command, "forkling", tools.CHART, self.namespace, "--values=-", *options, stdin=values
        )

    def install(self):
        self.helm("install")
        key = self.secret(self.values.get("operatorKey", {}).get("existingSecret", "forkling-key"), "key")
        self.api = Api(f"api.{self.domain}", key, ssl.create_default_context(cafile=AUTHORITY))
        self.wait_until_ready()

    def wait_until_ready(self):
        def is_rolled_out():
            found = get(self.namespace, "statefulset/forkling")
            status = found["status"]
            counts = {status.get(name) for name in ("replicas", "updatedReplicas", "availableReplicas")}
            return status.get("observedGeneration") == found["metadata"]["generation"] and counts == {
                self.replicas
            }

        eventually("every daemon is new and ready", is_rolled_out, seconds=self.replicas * 300)
        eventually("the ingress leads to the daemons", lambda: self.api.text("/ready"))

    def upgrade(self):
        """Replaces every pod with one of the other image. Gives the old daemons' exit codes."""
        old = {pod["metadata"]["uid"] for pod in self.pods()}
        self.values["image"]["tag"] = {"first": "second", "second": "first"}[self.values["image"]["tag"]]
        fields = '{.metadata.uid} {.status.containerStatuses[0].state.terminated.exitCode}{"\\n"}'
        command = [
            "kubectl",
            self.namespace,
            "get",
            "pods",
            DAEMONS,
            "--watch",
            f"--output=jsonpath={fields}",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
            try:
                assert watch.stdout.readline(), "cannot watch the pods"
                self.helm("upgrade")
                self.wait_until_ready()
            finally:
                watch.terminate()
            ended = dict(words for words in map(str.split, watch.stdout) if len(words) == 2)
        new = self.pods()
        assert not old & {pod["metadata"]["uid"] for pod in new}
        assert [container(pod)["restartCount"] for pod in new] == [0] * self.replicas
        return [int(ended[uid]) for uid in old]

    def pods(self):
        return get(self.namespace, "pods", DAEMONS)["items"]

    def pod_of(self, sandbox):
        """The name of the pod that runs a sandbox, given its JSON."""
        [name] = [name for name in self.daemons() if sandbox["daemon"].startswith(name)]
        return name

    def daemons(self):
        """Each running pod's name, and the API at its own address."""
        addresses = {pod["metadata"]["name"]: pod["status"].get("podIP") for pod in self.pods()}
        return {name: Api(address, self.api.key) for name, address in addresses.items() if address}

    def secret(self, name, key):
        return base64.b64decode(get(self.namespace, f"secret/{name}")["data"][key]).decode()

    def signal(self, pod, name):
        """Signals every process of a pod's daemon, from the node."""
        ctr("tasks", "kill", "--all", f"--signal={name}", container(pod)["containerID"].split("//")[1])

    @contextlib.contextmanager
    def without(self, name):
        """Loses a pod and its disk, with no drain. A new one comes after the block."""
        pod = get(self.namespace, f"pod/{name}")
        run("kubectl", "cordon", "node")
        try:
            # Stopped first, or the kubelet would restart it.
            self.signal(pod, "STOP")
            self.kubectl("delete", f"pvc/cache-{name}", "--wait=false")
            self.kubectl("delete", f"pod/{name}", "--force", "--grace-period=0")
            self.signal(pod, "KILL")
            yield
        finally:
            self.cluster.add_volume(self.name, "ReadWriteOnce")
            run("kubectl", "uncordon", "node")
        self.wait_until_ready()

    @contextlib.contextmanager
    def failing_no_request(self):
        """Asks the ingress, which also sees the failures that a client hides by trying again."""
        before = len(self.cluster.requests())
        yield
        answered = [
            row for row in self.cluster.requests()[before:] if row["RequestHost"].endswith(self.domain)
        ]
        failed = [
            [
                row[name]
                for name in ("StartUTC", "RequestMethod", "RequestHost", "RequestPath", "DownstreamStatus")
            ]
            for row in answered
            if row["DownstreamStatus"] >= 500 or row["DownstreamStatus"] in (401, 409, 429)
        ]
        assert answered
        assert not failed

    def client_variables(self):
        """All that E2B's SDKs, the Python package and the command line are told."""
        return {
            "PATH": os.environ["PATH"],
            "HOME": os.environ["HOME"],
            "PYTHONPATH": str(tools.REPOSITORY / "python/src"),
            "SSL_CERT_FILE": str(AUTHORITY),
            "E2B_DOMAIN": self.domain,
            "E2B_API_KEY": self.api.key,
            "FORKLING_URL": f"https://{self.api.host}",
            "FORKLING_KEY": self.api.key,
            "FORKLING_CA_FILE": str(AUTHORITY),
        }

    def forkling(self, *arguments):
        """Runs the command line on the node, against the one address."""
        return run(os.environ["FORKLING_PROGRAM"], *arguments, env=self.client_variables()).strip()


def container(pod):
    return pod["status"]["containerStatuses"][0]
