"""The file from which a search goes on after its process has ended: one JSON object a line."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from typing import Any

from ._errors import SearchError

VERSION = 1
# How its first line starts.
MARK = b'{"forkling_search": '

Record = dict[str, Any]


class Journal:
    """Without a path, it keeps nothing."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = path
        self.records: list[Record] = []
        self._file = None if path is None else open(path, "a+b")  # noqa: SIM115 (`close` does)
        try:
            self._read()
        except BaseException:
            self.close()
            raise

    def _read(self) -> None:
        if self._file is None:
            return
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SearchError(f"another search is using {self.path}") from None
        self._file.seek(0)
        if not MARK.startswith(self._file.read(len(MARK))):
            raise SearchError(f"{self.path} is not the journal of a search; name another file")
        self._file.seek(0)
        end = 0
        for number, line in enumerate(self._file, 1):
            # A kill can cut the last line short.
            if not line.endswith(b"\n"):
                break
            try:
                self.records.append(json.loads(line))
            except ValueError:
                raise SearchError(f"line {number} of {self.path} is damaged") from None
            end += len(line)
        if self.records and self.records[0]["forkling_search"] != VERSION:
            raise SearchError(f"{self.path} is from a newer Forkling")
        self._file.truncate(end)

    def begin(self, header: Record) -> None:
        self.append({"forkling_search": VERSION, **header})

    def append(self, record: Record) -> None:
        if self._file is not None:
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()

    def check_holds(self, actions: list[Any]) -> None:
        """Actions must be the same after an interruption as before it."""
        with contextlib.suppress(TypeError, ValueError):
            if self._file is None or json.loads(json.dumps(actions)) == actions:
                return
        raise SearchError(
            f"with a journal, actions must be text, numbers, lists or dicts, not {actions!r:.200}"
        )

    def sync(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
