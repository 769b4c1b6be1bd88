"""The socket to the agent, whose frames neither an interrupt nor another thread may tear."""

from __future__ import annotations

import contextlib
import json
import os
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

HEADER = struct.Struct("<BI")
MESSAGE, DATA, END, INTERRUPTIBLE = 0, 3, 4, 255
CHUNK = 64 << 10


def output_flusher() -> Callable[[], None]:
    """Returns a function that empties Python's output buffers and the C library's."""
    try:
        import ctypes

        flush_c = ctypes.CDLL(None).fflush
    except (ImportError, OSError, AttributeError):
        flush_c = None

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            # A cell may have closed or replaced any of them.
            with contextlib.suppress(Exception):
                if stream is not None:
                    stream.flush()
        if flush_c is not None:
            flush_c(None)

    return flush


class Channel:
    def __init__(self) -> None:
        self.in_notebook = False
        self.interruptible = False
        self.sender: int | None = None
        self.interrupt_waits = False
        self.lock = threading.RLock()
        self.pid = os.getpid()
        self.flush_output = output_flusher()

    def open(self) -> None:
        """Takes the socket away from standard input, where a cell could read it."""
        self.requests = os.fdopen(os.dup(0), "rb")
        self.answers = os.fdopen(os.dup(0), "wb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

    def is_forked(self) -> bool:
        """The child of an os.fork() in a cell shares the socket, and must stay silent."""
        return os.getpid() != self.pid

    def receive(self) -> Any:
        header = self.requests.read(HEADER.size)
        return json.loads(self.requests.read(HEADER.unpack(header)[1])) if header else None

    def send(self, kind: int, payload: bytes = b"") -> None:
        self.answers.write(HEADER.pack(kind, len(payload)) + payload)
        self.answers.flush()

    def interrupt(self, *_: object) -> None:
        if self.sender == threading.get_ident():
            self.interrupt_waits = True
        elif self.interruptible:
            raise KeyboardInterrupt

    def send_result(self, result: bytes) -> None:
        if self.is_forked():
            return
        self.flush_output()
        with self.lock:
            # A thread may get here after its cell has ended.
            if not self.in_notebook:
                return
            self.sender = threading.get_ident()
            try:
                for start in range(0, len(result), CHUNK):
                    self.send(DATA, result[start : start + CHUNK])
                self.send(END)
            finally:
                self.sender = None
            if self.interrupt_waits:
                self.interrupt_waits = False
                self.interrupt()

    def answer(self, evaluation: dict[str, object]) -> None:
        outcome = {"evaluation": evaluation, "threads": len(sys._current_frames()) > 1}
        with self.lock:
            self.in_notebook = False
            self.send(MESSAGE, json.dumps(outcome, ensure_ascii=False).encode())


channel = Channel()
