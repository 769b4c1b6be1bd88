"""Where things are, and how the tests run programs and wait."""

import json
import subprocess
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CHART = REPOSITORY / "deploy/helm/forkling"
LOGS = REPOSITORY / "target/cluster/logs"


class Failed(Exception):
    """A program or a request failed. The message has all that it said."""


def run(*command, stdin=None, **options):
    words = [str(word) for word in command]
    ended = subprocess.run(words, input=stdin or "", capture_output=True, text=True, **options)
    if ended.returncode:
        raise Failed(f"{' '.join(words)} exited with {ended.returncode}:\n{ended.stdout}{ended.stderr}")
    return ended.stdout


def get(*what):
    """What Kubernetes has, as JSON."""
    return json.loads(run("kubectl", "get", *what, "--output=json"))


def apply(*objects):
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    run("kubectl", "apply", "--filename=-", stdin=json.dumps(listed))


def eventually(what, condition, seconds=180):
    """Gives the condition's first true result. Until then, programs and requests may fail."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if last := condition():
                return last
        except (Failed, OSError) as error:
            last = error
        assert time.monotonic() < deadline, f"waited {seconds} s until {what}; last saw {last!r}; see {LOGS}"
        time.sleep(0.5)


def merged(values, changes):
    """Nested dictionaries, merged as Helm merges values."""
    result = dict(values)
    for name, change in changes.items():
        is_nested = isinstance(change, dict) and isinstance(result.get(name), dict)
        result[name] = merged(result[name], change) if is_nested else change
    return result
