"""Where the values of a sandbox's variables appear, and where they do not."""

import json
import os
from collections.abc import Callable

import httpx
from e2b import Sandbox


def test_answers_name_variables_and_hide_their_values(
    create: Callable[..., Sandbox], forkling: Callable[..., str]
) -> None:
    sandbox = create(envs={"TOKEN": "s3cret-value"})
    checkpoint = forkling("checkpoint", sandbox.sandbox_id)
    for command in (["ls"], ["ls", "--checkpoints"], ["inspect", sandbox.sandbox_id]):
        printed = forkling(*command, "--json")
        assert "TOKEN" in printed and "s3cret-value" not in printed
    forkling("rm", checkpoint)

    url = f"{os.environ['E2B_API_URL']}/forkling/v1/sandboxes/{sandbox.sandbox_id}"
    with httpx.Client(headers={"X-API-KEY": os.environ["E2B_API_KEY"]}, timeout=120) as client:
        settings = client.post(f"{url}/pause").json()["settings"]
        assert settings["env"] == {"TOKEN": "<hidden>"}
        copied = client.post(f"{url}/fork", content=json.dumps({"settings": settings}))
        assert copied.status_code == 400 and "real value" in copied.json()["message"]
    assert sandbox.connect().commands.run("echo $TOKEN").stdout == "s3cret-value\n"
