"""The SDKs read every error's body as JSON."""

import os

import httpx
from e2b import Sandbox

URL, KEY = os.environ["E2B_API_URL"], {"X-API-KEY": os.environ["E2B_API_KEY"]}


def test_a_request_that_reaches_no_handler_is_refused_in_json(sandbox: Sandbox) -> None:
    interpreter = {**sandbox.connection_config.sandbox_headers, "E2b-Sandbox-Port": "49999"}
    for status, answer in [
        (413, httpx.post(f"{URL}/sandboxes", content=bytes((1 << 20) + 1), headers=KEY, timeout=60)),
        (413, httpx.post(f"{URL}/execute", content=bytes((4 << 20) + 1), headers=interpreter, timeout=60)),
        (400, httpx.get(f"{URL}/sandboxes/%FF", headers=KEY, timeout=60)),
    ]:
        assert (answer.status_code, answer.json()["code"]) == (status, status)
        assert answer.json()["message"]
