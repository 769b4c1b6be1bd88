"""The alerts and the dashboard, against a real Prometheus that scrapes real daemons."""

import json
import re
import urllib.parse
import urllib.request

import pytest
import yaml
from cluster import STATE, write
from probe import Probe
from tools import CHART, eventually, get, run

MONITORING = (
    "--set=monitoring.podMonitor.enabled=true,monitoring.rules.enabled=true,monitoring.dashboard.enabled=true"
)
PROMETHEUS = "127.0.0.1:9090"


def ask(route, **query):
    with urllib.request.urlopen(
        f"http://{PROMETHEUS}/api/v1/{route}?{urllib.parse.urlencode(query)}"
    ) as answer:
        return json.load(answer)["data"]


@pytest.fixture(scope="module")
def rendered(fleet):
    """The chart's objects by kind. This cluster has no Prometheus Operator to install them for."""
    return {each["kind"]: each for each in yaml.safe_load_all(fleet.helm("template", MONITORING))}


@pytest.fixture(scope="module")
def job(cluster, fleet, rendered):
    """Has Prometheus scrape what the PodMonitor describes, as the operator would. Gives the job."""
    monitor = rendered["PodMonitor"]
    name = "{namespace}/{name}".format(**monitor["metadata"])
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    selector = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
    targets = [
        {
            "targets": [f"{pod['status']['podIP']}:{port['containerPort']}"],
            "labels": {"pod": pod["metadata"]["name"]},
        }
        for pod in get(fleet.namespace, "pods", f"--selector={selector}")["items"]
        for port in pod["spec"]["containers"][0]["ports"]
        if port["name"] == endpoint["port"]
    ]
    secret = endpoint["authorization"]["credentials"]
    scrape = {
        "job_name": name,
        "metrics_path": endpoint["path"],
        "authorization": {"credentials": fleet.secret(secret["name"], secret["key"])},
        "static_configs": targets,
    }
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(write("rules.json", rendered["PrometheusRule"]["spec"]))],
        "scrape_configs": [scrape],
    }
    config = f"--config.file={write('prometheus.json', settings)}"
    cluster.spawn(
        "prometheus", config, f"--web.listen-address={PROMETHEUS}", f"--storage.tsdb.path={STATE}/tsdb"
    )
    eventually("all are scraped", lambda: len(ask("query", query="up == 1")["result"]) == fleet.replicas)
    for api in fleet.daemons().values():
        Probe.create(api).post("checkpoint", wait=True)
    yield name
    cluster.stop("prometheus")


def panel_queries(rendered):
    dashboard = json.loads(rendered["ConfigMap"]["data"]["forkling.json"])
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]


def test_every_metric_that_is_named_exists(rendered, job):
    text = json.dumps([rendered["PrometheusRule"]["spec"], rendered["ConfigMap"]["data"]])
    named = set(re.findall(r"forkling_\w+", text))
    assert "forkling_reserved_memory_ratio" in named
    eventually(
        "operations were scraped", lambda: ask("query", query="forkling_phase_seconds_bucket")["result"]
    )
    missing = named - set(ask("label/__name__/values"))
    assert not missing, sorted(missing)


def test_every_panel_has_data(rendered, job):
    for query in panel_queries(rendered):
        filled = query.replace("$job", job).replace("$__rate_interval", "1m")
        eventually(
            f"{filled} has data", lambda filled=filled: ask("query", query=filled)["result"], seconds=20
        )


def test_no_alert_is_raised_for_a_healthy_fleet(job):
    def rules():
        return [rule for group in ask("rules")["groups"] for rule in group["rules"]]

    assert all(f'job="{job}"' in rule["query"] for rule in rules())
    # The disk is the machine's, and may be nearly full.
    healthy = [rule["name"] for rule in rules() if rule["name"] != "ForklingDiskLow"]
    assert healthy

    def are_quiet():
        return [rule["name"] for rule in rules() if (rule["health"], rule["state"]) == ("ok", "inactive")]

    eventually("no alert is pending", lambda: set(healthy) <= set(are_quiet()), seconds=30)


def test_every_alert_is_raised_by_its_fault():
    rules = CHART / "files/rules.yaml"
    run("promtool", "check", "rules", "--lint-fatal", rules)
    faults = {
        "ForklingFleetDown": {"up": "0x30"},
        "ForklingDaemonDown": {"up": "0x30"},
        "ForklingStoreUnreachable": {"forkling_store_reachable": "0x30"},
        "ForklingUploadsBehind": {"forkling_unpublished_records": "4x30"},
        "ForklingPeersUnreachable": {'forkling_peers,state="unreachable"': "1x30"},
        "ForklingSandboxesRecovered": {"forkling_recoveries_total": "0x25 1x4"},
        "ForklingHandOversPaused": {'forkling_hand_overs_total,outcome="paused"': "0x25 1x4"},
        "ForklingFleetNearlyFull": {
            "forkling_guest_memory_bytes": "95x30",
            "forkling_memory_bytes": "100x30",
        },
        "ForklingMemoryLow": {
            "forkling_host_available_memory_bytes": "5x30",
            "forkling_memory_bytes": "100x30",
        },
        "ForklingDiskLow": {"forkling_store_available_bytes": "5x30", "forkling_store_bytes": "95x30"},
        "ForklingRequestsFailing": {'forkling_requests_total,status="500"': "0+10x30"},
    }
    assert list(faults) == re.findall(r"alert: (\w+)", rules.read_text())

    def series(name, values):
        metric, _, label = name.partition(",")
        return {"series": f'{metric}{{job="forkling",{label}}}', "values": values}

    def case(alert, inputs):
        firing = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}})'
        return {
            "interval": "1m",
            "input_series": [series(*each) for each in inputs.items()],
            "promql_expr_test": [{"expr": firing, "eval_time": "30m", "exp_samples": [{"value": 1}]}],
        }

    cases = {"rule_files": [str(rules)], "tests": [case(*fault) for fault in faults.items()]}
    assert "SUCCESS" in run("promtool", "test", "rules", write("rule-tests.json", cases))
