"""Fixtures for the tests that use E2B's Python SDKs. `main.rs` starts the daemon and runs them."""

import os
import subprocess
import time

import e2b
import e2b_code_interpreter
import pytest

for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"):
    assert os.environ.get(name, "").startswith("http://127.0.0.1:"), f"{name} must point at a local daemon"


@pytest.fixture
def sized():
    """Picks the long or the short form of a test, as `tests/common/size.rs` does."""
    return lambda long, short: long if os.environ.get("FORKLING_TEST_SIZE") == "long" else short


@pytest.fixture
def create():
    made = []

    def create(*arguments, **options):
        made.append(e2b.Sandbox.create(*arguments, **{"timeout": 900, **options}))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture
def sandbox(create):
    return create()


@pytest.fixture
def interpreter():
    with e2b_code_interpreter.Sandbox.create(timeout=900) as sandbox:
        yield sandbox


@pytest.fixture
def eventually():
    def eventually(condition):
        while not (result := condition()):
            time.sleep(0.1)
        return result

    return eventually


@pytest.fixture
def forkling():
    """Runs the command line on the daemon's home."""

    def forkling(*arguments):
        return subprocess.check_output([os.environ["FORKLING_PROGRAM"], *arguments], text=True).strip()

    return forkling
