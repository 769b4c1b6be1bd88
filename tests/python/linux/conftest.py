"""These tests share the daemon that `tests/sdk/main.rs` has started, and leave it as they found it."""

import pytest

import forkling


@pytest.fixture
def client():
    with forkling.scratch() as client:
        yield client


@pytest.fixture
def sandbox(client):
    return client.create("base", env={"GIVEN": "at the start"})
