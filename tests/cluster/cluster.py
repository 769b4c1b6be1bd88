"""A one-node Kubernetes cluster under isolate.sh, with DNS, an ingress controller and an S3 server."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

import yaml
from tools import LOGS, REPOSITORY, apply, eventually, run

ADDRESS = "10.77.0.1"
STATE = Path("/var/lib/cluster")
PKI = STATE / "pki"
KUBECONFIG = STATE / "admin.conf"
AUTHORITY = STATE / "ingress-ca.pem"
IMAGES = "localhost/forkling"
BUCKET = "sandboxes"
S3_ENDPOINT = "http://s3.test:9000"

CONTAINERD = f"""
version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "{STATE}/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{REPOSITORY}/target/cluster/debian/usr/lib/cni"
conf_dir = "{STATE}/cni"
"""

# Every name under .test is the node's.
COREFILE = f"""
.:53 {{
    bind {ADDRESS}
    errors
    template IN A test {{
        answer "{{{{ .Name }}}} 60 IN A {ADDRESS}"
    }}
    template IN ANY test {{
        rcode NOERROR
    }}
    kubernetes cluster.local {{
        kubeconfig {KUBECONFIG} tests
    }}
}}
"""


def write(name, text):
    path = STATE / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


def ctr(*arguments):
    return run("ctr", "--namespace=k8s.io", *arguments)


def is_listening(port):
    with socket.create_connection((ADDRESS, port), timeout=5):
        return True


class Cluster:
    """Its processes end with the namespaces."""

    def __init__(self):
        assert socket.gethostname() == "node", "these tests need namespaces; use `make test-cluster`"
        os.environ["KUBECONFIG"] = str(KUBECONFIG)
        self.processes = {}
        self.s3_keys = {"AWS_ACCESS_KEY_ID": "forkling", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}

    def start(self, image):
        self._start_runtime()
        importing = threading.Thread(target=self._import_images, args=[image])
        importing.start()
        self._start_control_plane()
        self._start_s3()
        self._start_ingress()
        self.spawn("coredns", f"-conf={write('Corefile', COREFILE)}")
        importing.join()
        assert f"{IMAGES}:first" in ctr("images", "list", "--quiet")
        self.start_kubelet()
        threading.Thread(target=self._keep_logs, daemon=True).start()
        run("kubectl", "wait", "--for=create", "node/node", "--timeout=180s")
        run("kubectl", "wait", "--for=condition=Ready", "node/node", "--timeout=180s")
        eventually(
            "cluster DNS answers", lambda: socket.gethostbyname("kubernetes.default.svc.cluster.local")
        )

    def spawn(self, program, *arguments, **variables):
        with open(LOGS / f"{program}.log", "a") as log:
            self.processes[program] = subprocess.Popen(
                [program, *arguments],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=STATE,
            )

    def stop(self, program):
        process = self.processes.pop(program)
        process.terminate()
        process.wait()

    def _start_runtime(self):
        addresses = {"type": "host-local", "subnet": f"{ADDRESS[:-1]}0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": "pods", "ipMasq": False, "ipam": addresses}
        write("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
        self.spawn("containerd", f"--config={write('containerd.toml', CONTAINERD)}")
        eventually("containerd answers", lambda: ctr("version"))

    def _import_images(self, archive):
        """The image gets the tags `first` and `second`, so that an upgrade has one to go to."""
        layout = STATE / "pause"
        run("umoci", "init", "--layout", layout)
        run("umoci", "new", "--image", f"{layout}:1")
        run(
            "tar",
            "--create",
            "--file",
            STATE / "busybox.tar",
            "-C",
            Path(shutil.which("busybox")).parent,
            "busybox",
        )
        run("umoci", "raw", "add-layer", "--image", f"{layout}:1", STATE / "busybox.tar")
        command = [f"--config.entrypoint={word}" for word in ("/busybox", "sleep", "1000000")]
        run("umoci", "config", "--image", f"{layout}:1", *command)
        run("tar", "--create", "--file", STATE / "pause.tar", "-C", layout, ".")
        ctr("images", "import", "--base-name=localhost/pause", STATE / "pause.tar")
        ctr("images", "import", f"--base-name={IMAGES}", archive)
        [imported] = [name for name in ctr("images", "list", "--quiet").split() if name.startswith(IMAGES)]
        ctr("images", "tag", imported, f"{IMAGES}:first", f"{IMAGES}:second")

    def _start_control_plane(self):
        settings = [
            {
                "kind": "InitConfiguration",
                "localAPIEndpoint": {"advertiseAddress": ADDRESS},
                "nodeRegistration": {"name": "node"},
            },
            {
                "kind": "ClusterConfiguration",
                "kubernetesVersion": run("kubeadm", "version", "--output=short").strip(),
                "certificatesDir": str(PKI),
                "encryptionAlgorithm": "ECDSA-P256",
            },
        ]
        documents = yaml.dump_all({"apiVersion": "kubeadm.k8s.io/v1beta4", **part} for part in settings)
        config = f"--config={write('kubeadm.yaml', documents)}"
        run("kubeadm", "init", "phase", "certs", "all", config)
        run("kubeadm", "init", "phase", "kubeconfig", "super-admin", config, f"--kubeconfig-dir={STATE}")
        (STATE / "super-admin.conf").rename(KUBECONFIG)
        run(
            "kubectl",
            "config",
            "rename-context",
            run("kubectl", "config", "current-context").strip(),
            "tests",
        )
        self.spawn("etcd", "--data-dir=/run/etcd")
        self.spawn(
            "kube-apiserver",
            f"--advertise-address={ADDRESS}",
            f"--bind-address={ADDRESS}",
            "--etcd-servers=http://127.0.0.1:2379",
            "--allow-privileged",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--client-ca-file={PKI}/ca.crt",
            f"--tls-cert-file={PKI}/apiserver.crt",
            f"--tls-private-key-file={PKI}/apiserver.key",
            "--kubelet-preferred-address-types=InternalIP",
            f"--kubelet-client-certificate={PKI}/apiserver-kubelet-client.crt",
            f"--kubelet-client-key={PKI}/apiserver-kubelet-client.key",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            f"--service-account-key-file={PKI}/sa.pub",
            f"--service-account-signing-key-file={PKI}/sa.key",
        )
        eventually("the API server is ready", lambda: run("kubectl", "get", "--raw=/readyz"))
        common = [f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0"]
        self.spawn("kube-scheduler", *common)
        self.spawn(
            "kube-controller-manager",
            *common,
            f"--root-ca-file={PKI}/ca.crt",
            f"--flex-volume-plugin-dir={STATE}/flex",
            # Emulated hosts can starve the kubelet for a while.
            "--node-monitor-grace-period=10m",
            "--pvclaimbinder-sync-period=2s",
        )

    def start_kubelet(self):
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": f"{PKI}/ca.crt"}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [ADDRESS],
            "clusterDomain": "cluster.local",
            "cgroupDriver": "cgroupfs",
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": 0,
            "volumePluginDir": f"{STATE}/flex",
            # The disk is the machine's, and there is no registry to pull an image from again.
            "evictionHard": {"nodefs.available": "500Mi"},
            "imageGCHighThresholdPercent": 100,
        }
        config = write("kubelet.json", settings)
        self.spawn("kubelet", f"--config={config}", f"--kubeconfig={KUBECONFIG}", f"--node-ip={ADDRESS}")

    def _start_s3(self):
        (STATE / "s3" / BUCKET).mkdir(parents=True)
        self.spawn(
            "minio",
            "server",
            "--quiet",
            f"--address={ADDRESS}:9000",
            STATE / "s3",
            MINIO_ROOT_USER=self.s3_keys["AWS_ACCESS_KEY_ID"],
            MINIO_ROOT_PASSWORD=self.s3_keys["AWS_SECRET_ACCESS_KEY"],
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
        )
        health = f"http://{ADDRESS}:9000/minio/health/cluster"
        eventually("MinIO is ready", lambda: urllib.request.urlopen(health, timeout=5).status == 200)

    def _start_ingress(self):
        usage = "keyUsage=critical,keyCertSign"
        make_certificate("ingress-ca", "-subj", "/CN=Forkling's cluster tests", "-addext", usage)
        self.spawn(
            "traefik",
            "--global.checkNewVersion=false",
            "--providers.kubernetesIngress",
            f"--entryPoints.websecure.address={ADDRESS}:443",
            "--entryPoints.websecure.http.tls",
            "--entryPoints.websecure.transport.respondingTimeouts.readTimeout=0",
            f"--accessLog.filePath={LOGS}/requests.log",
            "--accessLog.format=json",
        )
        eventually("Traefik listens", lambda: is_listening(443))

    def _keep_logs(self):
        """The kubelet deletes a pod's log with the pod. A second link keeps it."""
        (LOGS / "containers-kept").mkdir()
        while True:
            time.sleep(1)
            for log in LOGS.glob("pods/*/*/*.log"):
                with contextlib.suppress(OSError):
                    (LOGS / "containers-kept" / f"{log.parts[-3]}_{log.name}").hardlink_to(log)

    def requests(self):
        """All that the ingress has answered so far."""
        lines = (LOGS / "requests.log").read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def add_volume(self, storage_class, mode):
        """Stands in for a provisioner: offers one folder of the node to a claim of that class."""
        name = f"{storage_class}-{secrets.token_hex(4)}"
        folder = STATE / "volumes" / storage_class / name
        folder.mkdir(parents=True)
        on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}
        spec = {
            "storageClassName": storage_class,
            "accessModes": [mode],
            "capacity": {"storage": "1Ti"},
            "local": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        }
        apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})


def make_certificate(name, *options):
    certificate, key = STATE / f"{name}.pem", STATE / f"{name}.key"
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key]
    run("openssl", "req", "-x509", "-days", "2", *new_key, "-out", certificate, *options)
    return certificate, key


def certificate_for(domain):
    """A wildcard certificate from AUTHORITY, and its key."""
    signer = ["-CA", AUTHORITY, "-CAkey", AUTHORITY.with_suffix(".key")]
    extensions = ["-addext", f"subjectAltName=DNS:*.{domain}", "-addext", "basicConstraints=CA:FALSE"]
    return make_certificate(domain, "-subj", f"/CN={domain}", *signer, *extensions)
