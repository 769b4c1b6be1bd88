"""The network settings of a sandbox that is made from a snapshot."""

from collections.abc import Callable
from typing import Any

from e2b import ALL_TRAFFIC, Sandbox


def test_a_snapshots_rules_are_inherited_unless_the_request_has_its_own(
    create: Callable[..., Sandbox],
) -> None:
    rules = {"allow_out": ["192.0.2.1"], "deny_out": [ALL_TRAFFIC], "allow_public_traffic": False}
    snapshot = create(network=rules).create_snapshot().snapshot_id

    def settings(**options: Any) -> tuple[list[str], list[str], bool]:
        with create(snapshot, **options) as copy:
            network = copy.get_info().network
        assert network
        return network["allow_out"], network["deny_out"], network["allow_public_traffic"]

    assert settings() == (["192.0.2.1"], [ALL_TRAFFIC], False)
    assert settings(allow_internet_access=False) == ([], [ALL_TRAFFIC], False)
    assert settings(network={"deny_out": [], "allow_public_traffic": True}) == ([], [], True)
    assert Sandbox.delete_snapshot(snapshot)
