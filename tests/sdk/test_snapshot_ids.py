"""A snapshot's id, outside the SDK that it was given to."""

import json
import uuid
from collections.abc import Callable

from e2b import Sandbox


def test_the_command_line_takes_a_snapshots_id(sandbox: Sandbox, forkling: Callable[..., str]) -> None:
    for name in (None, f"team/{uuid.uuid4()}"):
        sandbox.files.write("note", "before")
        snapshot = sandbox.create_snapshot(name=name).snapshot_id
        assert snapshot.endswith(":default")
        sandbox.files.write("note", "after")
        forkling("rollback", sandbox.sandbox_id, snapshot)
        assert sandbox.files.read("note") == "before"
        assert name in [node["name"] for node in json.loads(forkling("tree", snapshot, "--json"))]
        forkling("rm", snapshot)
        assert not Sandbox.delete_snapshot(snapshot)


def test_the_sdk_takes_the_id_of_a_checkpoint_whose_name_has_the_default_tag(
    sandbox: Sandbox, forkling: Callable[..., str]
) -> None:
    forkling("checkpoint", sandbox.sandbox_id, "--name", f"{uuid.uuid4()}:default")
    (snapshot,) = Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id).next_items()
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
