"""Requests to the daemon, over connections that are kept for the next one."""

from __future__ import annotations

import contextlib
import http.client
import io
import json
import os
import select
import socket
import ssl
import time
import weakref
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from ._daemon import Address, Daemon
from ._errors import Disconnected, ForklingError, refusal
from ._tasks import current_scope

PREFIX = "/forkling/v1"
CONNECT_SECONDS = 30
# How long a daemon that has answered before gets to come back, and how long a rate quota is waited for.
PATIENCE_SECONDS = 120
# The daemon closes a connection after twice this.
IDLE_SECONDS = 300
MOST_IDLE = 64
REPEATS = 4


def path_of(reference: str, rest: str = "") -> str:
    """The route of a sandbox or a checkpoint."""
    if not reference.strip("."):
        raise refusal(f"there is no sandbox or checkpoint {reference!r}", "not_found")
    return f"/sandboxes/{quote(reference, safe='')}{rest}"


def is_readable(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def cut(connection: socket.socket) -> None:
    """Wakes another thread's read. An SSLSocket's own `shutdown` would take its state away beneath that."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class _Connection(http.client.HTTPConnection):
    def __init__(self, address: Address) -> None:
        super().__init__(address.host, address.port, timeout=CONNECT_SECONDS)
        self.address = address
        self.owner = os.getpid()
        self.used_at = time.monotonic()
        self.connect()
        if address.tls:
            self.sock = address.tls.wrap_socket(self.sock, server_hostname=address.host)
        self.sock.settimeout(None)
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def is_usable(self) -> bool:
        is_fresh = time.monotonic() - self.used_at < IDLE_SECONDS
        return self.owner == os.getpid() and is_fresh and not is_readable(self.sock)


def _close_all(connections: list[_Connection]) -> None:
    for connection in connections:
        connection.close()


def _decode(response: http.client.HTTPResponse) -> Any:
    body = response.read()
    try:
        answer = json.loads(body)
    except ValueError:
        # A proxy answers so for a daemon that is gone.
        kind = Disconnected if response.status in (502, 503, 504) else ForklingError
        raise kind(f"the answer is not a daemon's: {response.status} {body[:200]!r}") from None
    if response.status == 502:
        # In a fleet, the daemon that the request was passed on to is gone.
        raise Disconnected(answer.get("message", response.reason))
    if response.status != 200:
        raise refusal(answer.get("message", response.reason), answer.get("kind", "failed"))
    return answer


class Transport:
    """May be used from many threads."""

    def __init__(self, daemon: Daemon, project: str | None) -> None:
        self.daemon = daemon
        self._headers = {"Forkling-Project": project} if project else {}
        self._idle: list[_Connection] = []
        self._has_connected = False
        self._unreachable_since: float | None = None
        weakref.finalize(self, _close_all, self._idle)

    def _connect(self) -> _Connection:
        with contextlib.suppress(IndexError):
            while not (connection := self._idle.pop()).is_usable():
                connection.close()
            return connection
        patience = PATIENCE_SECONDS if self._has_connected or self.daemon.is_local else 0
        while True:
            address = self.daemon.address()
            try:
                connection = _Connection(address)
            except OSError as error:
                # All calls share the wait, or cleaning up would take that long for each thing.
                since = self._unreachable_since = self._unreachable_since or time.monotonic()
                if isinstance(error, ssl.SSLCertVerificationError) or time.monotonic() >= since + patience:
                    where = f"{address.host}:{address.port}"
                    raise Disconnected(f"cannot reach the daemon at {where}: {error}") from error
                self.daemon.forget(address)
                time.sleep(0.25)
            else:
                self._has_connected, self._unreachable_since = True, None
                return connection

    def _exchange(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str], cancellable: bool
    ) -> Any:
        """Gives the answer's JSON, or after an upgrade the socket and its reader."""
        connection = self._connect()
        stream = connection.sock
        headers = {**headers, **self._headers, "X-API-Key": connection.address.key}
        try:
            with current_scope().waking(lambda: cut(stream)) if cancellable else contextlib.nullcontext():
                connection.request(method, PREFIX + path, body, headers)
                response = connection.getresponse()
                if response.status == 101:
                    # The reader may have read past the head already, so it goes on being used.
                    reader, response.fp, connection.sock = response.fp, io.BufferedReader(io.BytesIO()), None
                    return stream, reader
                answer = _decode(response)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError | http.client.HTTPException):
                raise Disconnected(f"lost the daemon: {error}") from error
            raise
        if connection.sock is not None and len(self._idle) < MOST_IDLE:
            connection.used_at = time.monotonic()
            self._idle.append(connection)
        else:
            connection.close()
        return answer

    def _ask(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str], cancellable: bool
    ) -> Any:
        give_up = time.monotonic() + PATIENCE_SECONDS
        # A request that was cut off may have been carried out, so only those that can be are repeated.
        repeats = REPEATS if method in ("GET", "DELETE") and self._has_connected else 0
        while True:
            try:
                return self._exchange(method, path, body, headers, cancellable)
            except ForklingError as error:
                repeats -= isinstance(error, Disconnected)
                is_stopping = error.kind == "conflict" and str(error).endswith("the daemon is stopping")
                may_repeat = isinstance(error, Disconnected) and repeats >= 0 and not self._unreachable_since
                if (
                    not (may_repeat or is_stopping or error.kind == "rate_limited")
                    or time.monotonic() >= give_up
                ):
                    raise
                time.sleep(1 if error.kind == "rate_limited" else 0.25)

    def call(self, method: str, path: str, body: object = None, *, cancellable: bool = False) -> Any:
        encoded = None if body is None else json.dumps(body, allow_nan=False).encode()
        return self._ask(method, path, encoded, {"Content-Type": "application/json"}, cancellable)

    def upgrade(self, path: str) -> tuple[socket.socket, io.BufferedReader]:
        """The caller closes both."""
        stream, reader = self._ask("GET", path, None, {"Connection": "upgrade", "Upgrade": "forkling"}, False)
        return stream, reader

    @contextlib.contextmanager
    def tunnel(self, path: str) -> Iterator[tuple[socket.socket, io.BufferedReader]]:
        stream, reader = self.upgrade(path)
        with stream, reader:
            yield stream, reader
