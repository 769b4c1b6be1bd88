"""One conversation with a guest's agent, in the frames of docs/agent.md. Nothing in them is trusted."""

from __future__ import annotations

import contextlib
import io
import json
import socket
import struct
from collections.abc import Iterator
from typing import Any

from ._errors import Disconnected, ForklingError, refusal
from ._http import Transport, cut, path_of
from ._tasks import current_scope

VERSION = 2
MESSAGE, STDOUT, STDERR, DATA, END = range(5)
HEAD = struct.Struct("<BI")
MAX_PAYLOAD = 4 << 20
CHUNK = 64 << 10
ENDED = "the connection to the guest ended early: the sandbox was paused, removed or stopped"

Message = dict[str, Any]


def unexpected() -> ForklingError:
    return ForklingError("the guest's agent sent an answer that does not fit the request")


class Conversation:
    def __init__(self, stream: socket.socket, reader: io.BufferedReader) -> None:
        self.stream = stream
        self._reader = reader

    def send(self, kind: int, payload: bytes = b"") -> None:
        if len(payload) > MAX_PAYLOAD:
            raise ForklingError(f"a request of {len(payload)} bytes is over the limit of 4 MiB", "invalid")
        # If the other side has hung up, what it said first is still to be read, and says why.
        with contextlib.suppress(OSError):
            self.stream.sendall(HEAD.pack(kind, len(payload)) + payload)

    def say(self, message: Message) -> None:
        self.send(MESSAGE, json.dumps(message, ensure_ascii=False).encode())

    def write(self, data: bytes) -> int:
        """Sends `DATA`, so that a conversation can stand in for a file."""
        for start in range(0, len(data), CHUNK):
            self.send(DATA, data[start : start + CHUNK])
        return len(data)

    def _read(self, length: int) -> bytes:
        try:
            data = self._reader.read(length)
        except OSError as error:
            raise Disconnected(ENDED) from error
        if len(data) < length:
            raise Disconnected(ENDED)
        return data

    def frame(self) -> tuple[int, bytes, Message]:
        """The next frame's kind and payload, and the message if it is one. A failure is raised."""
        kind, length = HEAD.unpack(self._read(HEAD.size))
        if length > MAX_PAYLOAD:
            raise unexpected()
        payload = self._read(length)
        message = parse(payload) if kind == MESSAGE else {}
        if message.get("type") == "failed":
            raise refusal(str(message.get("message")), str(message.get("kind")))
        return kind, payload, message

    def reply(self, *types: str) -> Message:
        """The next message of one of these types. Others may be from a newer agent."""
        while (message := self.frame()[2]).get("type") not in types:
            pass
        return message


def parse(payload: bytes) -> Message:
    try:
        message = json.loads(payload)
    except (ValueError, RecursionError):
        raise unexpected() from None
    if not isinstance(message, dict):
        raise unexpected()
    return message


@contextlib.contextmanager
def converse(
    transport: Transport, sandbox: str, request: Message, *, cancellable: bool = True
) -> Iterator[Conversation]:
    with (
        transport.tunnel(path_of(sandbox, "/agent")) as (stream, reader),
        current_scope().waking(lambda: cut(stream)) if cancellable else contextlib.nullcontext(),
    ):
        conversation = Conversation(stream, reader)
        conversation.say({"version": VERSION, "request": request})
        yield conversation
