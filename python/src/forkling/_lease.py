"""A stream whose end has the daemon remove a sandbox or a checkpoint."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator

from ._errors import ForklingError, NotFound
from ._http import Transport, cut, path_of

GRACE_SECONDS = 30
# The daemon sends a line break in a third of this.
SILENCE_SECONDS = 60
RETRY_SECONDS = 0.25


class _Renewed:
    """Opens the stream again whenever it is cut, as when a proxy restarts or a fleet's daemon stops."""

    def __init__(self, transport: Transport, reference: str) -> None:
        self._transport, self._path = transport, path_of(reference, f"/lease?grace={GRACE_SECONDS}")
        self._ended = threading.Event()
        self._stream, reader = transport.upgrade(self._path)
        threading.Thread(target=self._keep, args=(reader,), name="forkling lease", daemon=True).start()

    def _keep(self, reader: io.BufferedReader | None) -> None:
        while reader is not None:
            with contextlib.suppress(OSError), self._stream, reader:
                self._stream.settimeout(SILENCE_SECONDS)
                while not self._ended.is_set() and reader.read1():
                    pass
            reader = self._open_again()

    def _open_again(self) -> io.BufferedReader | None:
        while not self._ended.wait(RETRY_SECONDS):
            try:
                self._stream, reader = self._transport.upgrade(self._path)
            except NotFound:
                break
            except ForklingError:
                continue
            return reader
        return None

    def close(self) -> None:
        self._ended.set()
        cut(self._stream)


@contextlib.contextmanager
def lease(transport: Transport, reference: str) -> Iterator[None]:
    # No proxy stands before the home's daemon, and a new request would start it after a stop.
    with (
        transport.tunnel(path_of(reference, "/lease"))
        if transport.daemon.is_local
        else contextlib.closing(_Renewed(transport, reference))
    ):
        yield
