"""The way to one daemon."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any, Unpack
from urllib.parse import urlencode

from ._daemon import Daemon, run_program, variable
from ._errors import ForklingError, check_options
from ._http import Transport, path_of
from ._states import Checkpoint, Context, CreateOptions, Reference, Sandbox, id_of
from ._tree import Tree, TreeFilter, label_query, tree_query

DEFAULT_TEMPLATE = "code-interpreter-v1"


def _create_body(template: str, options: CreateOptions) -> dict[str, Any]:
    check_options(options, CreateOptions, "a sandbox")

    def scaled(value: float | None, factor: int) -> int | None:
        return None if value is None else round(value * factor)

    shape = {
        "cpus": options.get("cpus"),
        "memory_bytes": scaled(options.get("memory_mib"), 1 << 20),
        "disk_bytes": scaled(options.get("disk_mib"), 1 << 20),
    }
    return {
        "template": template,
        "name": options.get("name"),
        "shape": {name: value for name, value in shape.items() if value is not None},
        "settings": {
            "env": dict(options.get("env") or {}),
            "metadata": dict(options.get("labels") or {}),
            "idle_ms": scaled(options.get("idle_seconds"), 1000),
        },
        "cpu_budget_ms": scaled(options.get("cpu_budget_seconds"), 1000),
    }


class Client:
    """Talks to the daemon at `url`, or else to this machine's, which it starts if need be.

    What is left out comes from FORKLING_URL, FORKLING_KEY, FORKLING_PROJECT and FORKLING_CA_FILE.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        project: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._transport = Transport(Daemon(url, key, ca_file), project or variable("FORKLING_PROJECT"))
        self._context = Context(self._transport)

    def create(self, template: str = DEFAULT_TEMPLATE, **options: Unpack[CreateOptions]) -> Sandbox:
        """Starts a sandbox. A built-in template is built at its first use, which takes minutes."""
        body = _create_body(template, options)
        # One that had the name already is not this call's to remove.
        is_new = not self._exists(options.get("name"))
        try:
            [made] = self._context.make("/sandboxes", body, is_new)
        except ForklingError as error:
            if error.kind != "needs_setup":
                raise
            if self._transport.daemon.is_local:
                run_program("setup", "--cache-only", template, is_long=True)
            self._transport.call("POST", "/prepare", body, cancellable=True)
            is_new = not self._exists(options.get("name"))
            [made] = self._context.make("/sandboxes", body, is_new)
        sandbox = Sandbox(self._context, made)
        return sandbox if is_new else sandbox._borrowed()

    def _exists(self, name: str | None) -> bool:
        try:
            return name is not None and self.sandbox(name).name == name
        except ForklingError as error:
            # Or it is the start of several ids.
            if error.kind in ("not_found", "invalid"):
                return False
            raise

    def sandbox(self, reference: Reference) -> Sandbox:
        """The sandbox with that id or name. A `with` block does not remove it."""
        return Sandbox(self._context, self._transport.call("GET", path_of(id_of(reference))))._borrowed()

    def checkpoint(self, reference: Reference) -> Checkpoint:
        """The checkpoint with that id or name. A `with` block does not remove it."""
        found = Checkpoint(self._context, {"id": id_of(reference)}).info()
        return Checkpoint(self._context, found)._borrowed()

    def sandboxes(self, labels: Mapping[str, str | None] | None = None) -> list[Sandbox]:
        """Those with all these labels, oldest first. None stands for any value."""
        found = self._transport.call("GET", "/sandboxes?" + urlencode(label_query(labels or {})))
        return [Sandbox(self._context, each)._borrowed() for each in found]

    def checkpoints(self) -> list[Checkpoint]:
        found = self._transport.call("GET", "/checkpoints")
        return [Checkpoint(self._context, each)._borrowed() for each in found]

    def tree(self, **wanted: Unpack[TreeFilter]) -> Tree:
        """All of the project's sandboxes and checkpoints."""
        return Tree._of(self._transport.call("GET", tree_query(wanted)))

    def _for_scratch(self) -> Client:
        own = copy.copy(self)
        own._context = Context(self._transport)
        own._context.made = {}
        return own

    def _remove_what_was_made(self) -> None:
        with contextlib.ExitStack() as removals:
            for reference in list(self._context.made or ()):
                removals.callback(self._context.remove, reference)


def create(template: str = DEFAULT_TEMPLATE, **options: Unpack[CreateOptions]) -> Sandbox:
    """`Client().create(…)`."""
    return Client().create(template, **options)


@contextlib.contextmanager
def scratch(client: Client | None = None) -> Iterator[Client]:
    """A client that at the end removes every sandbox and checkpoint that came of it, but those kept."""
    own = (client or Client())._for_scratch()
    try:
        yield own
    finally:
        own._remove_what_was_made()
