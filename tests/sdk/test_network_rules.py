"""Which network rules are accepted. No test here sends traffic."""

from typing import Any

import pytest
from e2b import ALL_TRAFFIC, Sandbox, SandboxException

REFUSED: list[tuple[Any, str]] = [
    ({"allow_out": ["a.example"]}, "restricts nothing"),
    ({"allow_out": ["*.a.example"], "deny_out": ["192.0.2.0/24"]}, "restricts nothing"),
    ({"deny_out": ["a.example"]}, "not domains"),
    ({"allow_out": ["a.example"], "deny_out": [ALL_TRAFFIC], "dns_servers": []}, "dnsServers"),
]


def test_rules_that_would_restrict_nothing_are_refused(sandbox: Sandbox) -> None:
    sandbox.update_network({"allow_out": ["a.example", "192.0.2.1"], "deny_out": [ALL_TRAFFIC]})
    for rules, cause in REFUSED:
        with pytest.raises(SandboxException, match=cause):
            Sandbox.create(network=rules)
        with pytest.raises(SandboxException, match=cause):
            sandbox.update_network(rules)
    network = sandbox.get_info().network
    assert network and network["allow_out"] == ["a.example", "192.0.2.1"]
