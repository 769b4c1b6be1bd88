"""Finds the daemon: the one that was named, or else the home's, which is started if need be."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import shutil
import ssl
import subprocess
import threading
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ._errors import ForklingError
from ._tasks import current_scope


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: str = field(repr=False)
    tls: ssl.SSLContext | None = None
    pid: int | None = None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _remote(url: str, key: str | None, ca_file: str | os.PathLike[str] | None) -> Address:
    parts = urlsplit(url)
    is_bare = parts.path in ("", "/") and not parts.query and "@" not in url
    if parts.scheme not in ("http", "https") or not parts.hostname or not is_bare:
        raise ValueError(f"{url!r} is not a daemon's address; write https://HOST or https://HOST:PORT")
    if key is None:
        raise ValueError(f"{url} needs a key; pass one, or set FORKLING_KEY")
    if parts.scheme == "https":
        return Address(parts.hostname, parts.port or 443, key, ssl.create_default_context(cafile=ca_file))
    if not _is_loopback(parts.hostname):
        raise ValueError(f"{url} would send the key in the clear; use https://")
    return Address(parts.hostname, parts.port or 80, key)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def run_program(*arguments: str, is_long: bool = False) -> str:
    """A long one shows its progress, and can be cancelled."""
    name = variable("FORKLING_PROGRAM") or "forkling"
    program = shutil.which(name)
    if program is None:
        raise ForklingError(
            f"cannot find the program {name}; put it on the PATH, name it in FORKLING_PROGRAM, "
            "or set FORKLING_URL and FORKLING_KEY to use another machine's daemon"
        )
    with (
        subprocess.Popen(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if is_long else subprocess.PIPE,
            text=True,
            # So that Ctrl-C does not keep an interrupted program from reaching the daemon to clean up.
            start_new_session=not is_long,
        ) as process,
        current_scope().waking(process.terminate) if is_long else contextlib.nullcontext(),
    ):
        stdout, stderr = process.communicate()
        if process.returncode != 0:
            raise ForklingError((stderr or f"`forkling {arguments[0]}` failed").strip())
    return stdout


class Daemon:
    def __init__(self, url: str | None, key: str | None, ca_file: str | os.PathLike[str] | None) -> None:
        url = url or variable("FORKLING_URL")
        self._key = key or variable("FORKLING_KEY")
        self.is_local = url is None
        self._address = _remote(url, self._key, ca_file or variable("FORKLING_CA_FILE")) if url else None
        self._lock = threading.Lock()

    def address(self) -> Address:
        with self._lock:
            known = self._address
            # A dead daemon's port may be another user's by now, and must not be sent the key.
            if known is None or (known.pid is not None and not _is_alive(known.pid)):
                found = json.loads(run_program("start", "--json"))
                parts = urlsplit(found["url"])
                known = Address(parts.hostname, parts.port, self._key or found["key"], pid=found["pid"])
                self._address = known
            return known

    def forget(self, address: Address) -> None:
        """For an address that has refused a connection."""
        with self._lock:
            if self.is_local and self._address is address:
                self._address = None
