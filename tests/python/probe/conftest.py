"""Each of these tests has a home of its own, whose daemon the package starts. Their guests are probes."""

import pytest

import forkling


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("FORKLING_HOME", str(tmp_path / "home"))
    yield
    cli("stop")


@pytest.fixture
def client():
    return forkling.Client()


@pytest.fixture
def sandbox(client):
    return client.create("probe", memory_mib=128, name="start")
