"""Forkling's HTTP API, with no retries: a test sees every failure."""

import contextlib
import http.client
import json

from tools import Failed

PREFIX = "/forkling/v1"


class Api:
    """With `tls` it speaks to the ingress, and without to one daemon."""

    def __init__(self, host, key, tls=None):
        self.host, self.key, self.tls = host, key, tls

    @contextlib.contextmanager
    def _request(self, method, path, body=None, headers=None):
        if self.tls:
            connection = http.client.HTTPSConnection(self.host, context=self.tls, timeout=900)
        else:
            connection = http.client.HTTPConnection(self.host, 7410, timeout=900)
        with contextlib.closing(connection):
            connection.request(method, path, body, {"Authorization": f"Bearer {self.key}", **(headers or {})})
            stream = connection.sock
            with connection.getresponse() as response:
                if response.status not in (101, 200):
                    raise Failed(f"{method} {path}: {response.status} {response.read().decode()}")
                yield response, stream

    def text(self, path):
        with self._request("GET", path) as (response, _):
            return response.read().decode()

    def call(self, method, path, body=None):
        encoded = json.dumps(body or {}) if method == "POST" else None
        with self._request(method, PREFIX + path, encoded, {"Content-Type": "application/json"}) as (
            response,
            _,
        ):
            return json.load(response)

    @contextlib.contextmanager
    def tunnel(self, path):
        """Gives a socket to write to, and a file to read from."""
        headers = {"Connection": "upgrade", "Upgrade": "forkling"}
        with self._request("GET", PREFIX + path, headers=headers) as (response, stream):
            yield stream, response.fp
