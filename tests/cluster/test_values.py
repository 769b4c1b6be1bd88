"""The chart's values: bad ones name their field, and every option gives what Kubernetes accepts."""

import json
import tomllib

import pytest
import tools
import yaml
from tools import Failed, merged, run

LEAST = {
    "image": {"repository": "registry.test/forkling"},
    "domain": "sandboxes.test",
    "store": {"url": "s3://sandboxes"},
    "ingress": {"tlsSecret": "tls"},
}
BAD = [
    ("image.repository", ""),
    ("image.repository", "registry.test/forkling:1"),
    ("domain", ""),
    ("domain", "*.sandboxes.test"),
    ("domain", "https://sandboxes.test"),
    ("store.url", ""),
    ("store.url", "sandboxes"),
    ("store.endpoint", "s3.test"),
    ("store.endpoint", "http://s3.test"),
    ("store.bucket", "misspelt"),
    ("ingress.tlsSecret", ""),
    ("replica", 3),
    ("replicas", 0),
    ("replicas", "three"),
    ("memory", "16G"),
    ("memory", "512Mi"),
    ("cpu.limit", 1),
    ("host", "auto"),
    ("kvm.access", "hostPath"),
    ("kvm.access", "resource"),
    ("kvm.groups", [36]),
    ("cache.size", "1Ti"),
    ("volumes.storageClass", "shared"),
    ("daemon.cpuBaseline", "x86-64-v9"),
    ("daemon.memoryReserve", "16Gi"),
    ("daemon.recoveryDelay", "soon"),
    ("termination.graceSeconds", 90),
    ("disruptionBudget.maxUnavailable", 0),
    ("autoscaling.minReplicas", 11),
]
# These are good by themselves, and the message names the field that they need.
INCOMPLETE = [("volumes.enabled", "volumes.storageClass"), ("networkPolicy.enabled", "networkPolicy.from")]
OPTIONS = {
    "defaults": {},
    "emulated": {"host": "emulated", "cache": {"kind": "emptyDir"}, "ingress": {"enabled": False}},
    "privileged": {"kvm": {"access": "privileged"}, "termination": {"settleSeconds": 0}},
    "everything": {
        "image": {"pullSecrets": ["registry"]},
        "cpu": {"limit": 8},
        "kvm": {"access": "resource", "resources": ["devices.test/kvm"], "groups": [36]},
        "volumes": {"enabled": True, "storageClass": "shared"},
        "daemon": {
            "cpuBaseline": "x86-64-v3,-smap",
            "egress": ["*.sandboxes.test"],
            "memoryReserve": "1Gi",
            "recoveryDelay": "off",
            "extraArgs": ["--eager"],
            "extraEnv": [{"name": "SSL_CERT_FILE", "value": "/etc/authority/ca.pem"}],
            "extraVolumes": [{"name": "authority", "configMap": {"name": "authority"}}],
            "extraVolumeMounts": [{"name": "authority", "mountPath": "/etc/authority"}],
        },
        "disruptionBudget": {"maxUnavailable": "10%"},
        "ingress": {"className": "traefik"},
        "networkPolicy": {"enabled": True, "from": [{"namespaceSelector": {}}]},
        "autoscaling": {"enabled": True},
        "monitoring": {"dashboard": {"enabled": True}},
        "podLabels": {"team": "agents"},
        "podAnnotations": {"team": "agents"},
        "nodeSelector": {"pool": "kvm"},
        "tolerations": [{"operator": "Exists"}],
    },
}


def nested(field, value):
    for name in reversed(field.split(".")):
        value = {name: value}
    return value


def helm(command, values, *options):
    return run(
        "helm",
        command,
        "forkling",
        tools.CHART,
        "--values=-",
        *options,
        stdin=json.dumps(merged(LEAST, values)),
    )


def refusal(values, *options):
    with pytest.raises(Failed) as refused:
        helm("install", values, *options)
    assert not run("helm", "list", "--short", *options)
    # The schema's messages give a field as /store/url, and an unknown one as '/store' and then 'bucket'.
    return str(refused.value).replace("/", ".").replace("': additional properties '", ".")


@pytest.mark.parametrize(("field", "value"), BAD)
def test_a_bad_value_fails_the_install_and_is_named(cluster, field, value):
    assert field in refusal(nested(field, value))


@pytest.mark.parametrize(("switch", "needed"), INCOMPLETE)
def test_an_option_names_the_value_that_it_needs(cluster, switch, needed):
    assert needed in refusal(nested(switch, True))


def test_a_namespace_that_would_refuse_the_device_plugin_is_noticed(cluster):
    run("kubectl", "create", "namespace", "strict")
    run("kubectl", "label", "namespace", "strict", "pod-security.kubernetes.io/enforce=baseline")
    assert "kvm.plugin.namespace" in refusal({}, "--namespace=strict")


@pytest.mark.parametrize("name", OPTIONS)
def test_kubernetes_accepts_what_the_chart_makes(cluster, name):
    objects = helm("template", OPTIONS[name])
    accepted = run(
        "kubectl", "create", "--dry-run=server", "--validate=strict", "--filename=-", stdin=objects
    )
    assert "statefulset.apps/forkling created" in accepted
    assert ("daemonset.apps/forkling-kvm created" in accepted) == (name == "defaults")


def test_the_autoscaler_alone_sets_the_number_of_daemons():
    objects = yaml.safe_load_all(helm("template", {"autoscaling": {"enabled": True}}))
    specs = {each["kind"]: each.get("spec") for each in objects}
    assert "replicas" not in specs["StatefulSet"]
    [metric] = specs["HorizontalPodAutoscaler"]["metrics"]
    assert metric["pods"]["metric"]["name"] == "forkling_reserved_memory_ratio"
    assert metric["pods"]["target"]["averageValue"] == "600m"


def test_the_default_image_is_this_version():
    cargo = tomllib.loads((tools.REPOSITORY / "Cargo.toml").read_text())
    version = cargo["workspace"]["package"]["version"]
    assert f'image: "registry.test/forkling:{version}"' in helm("template", {})
    assert f'image: "registry.test/forkling:{version}-emulated"' in helm("template", {"host": "emulated"})
