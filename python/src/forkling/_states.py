"""Sandboxes and checkpoints: the two kinds of machine state."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypedDict, TypeVar, Unpack

from ._diff import Diff, DiffOptions
from ._errors import NotFound
from ._guest import Guest
from ._http import Transport, path_of
from ._lease import lease
from ._progress import progress_bar
from ._tasks import make_or_undo, parallelism, run_all
from ._tree import Tree, TreeFilter, tree_query

T = TypeVar("T")
Item = TypeVar("Item")
MAX_OUTPUT = 16 << 10


class HasId(Protocol):
    @property
    def id(self) -> str: ...


# A sandbox, a checkpoint or a node, or the id or name of one.
Reference = HasId | str


def id_of(reference: Reference) -> str:
    return reference if isinstance(reference, str) else reference.id


class CreateOptions(TypedDict, total=False):
    name: str
    """With the name, template and size of a sandbox that exists, that one is returned."""
    cpus: int
    memory_mib: int
    disk_mib: int
    env: Mapping[str, str]
    labels: Mapping[str, str]
    idle_seconds: float
    """It pauses after this long without work, and its next call wakes it."""
    cpu_budget_seconds: float


class Annotations(TypedDict, total=False):
    """What is left out stays as it is, and None removes it."""

    labels: Mapping[str, str | None]
    score: float | None
    output: str | None
    """What led to this state. Its last 16 KiB are kept."""


def annotations_of(given: Annotations) -> dict[str, Any]:
    body: dict[str, Any] = {**given, "labels": dict(given.get("labels", {}))}
    if (score := given.get("score")) is not None:
        if not math.isfinite(score):
            raise ValueError(f"a score must be a finite number, not {score}")
        body["score"] = float(score)
    if output := given.get("output"):
        body["output"] = output.encode(errors="replace")[-MAX_OUTPUT:].decode(errors="ignore")
    return body


@dataclass(frozen=True)
class Branch(Generic[Item, T]):
    """What came of one item of a `map`."""

    item: Item
    value: T | None = None
    error: Exception | None = None

    def result(self) -> T:
        """Its value, or raises its error."""
        if self.error is not None:
            raise self.error
        return self.value  # type: ignore[return-value]


class Context:
    """What a client's sandboxes and checkpoints share."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        # In a scratch client, the ids of what it has made and not yet removed or kept, oldest first.
        self.made: dict[str, None] | None = None

    def make(self, path: str, body: object, undoable: bool = True) -> list[dict[str, Any]]:
        """Makes one thing or several, which go again if the caller is interrupted meanwhile."""

        def make() -> list[dict[str, Any]]:
            answer = self.transport.call("POST", path, body)
            made = answer if isinstance(answer, list) else [answer]
            if self.made is not None and undoable:
                self.made.update((each["id"], None) for each in made)
            return made

        def undo(made: list[dict[str, Any]]) -> None:
            for each in made if undoable else []:
                self.remove(each["id"])

        return make_or_undo(make, undo)

    def release(self, reference: str) -> None:
        if self.made is not None:
            self.made.pop(reference, None)

    def remove(self, reference: str) -> None:
        with contextlib.suppress(NotFound):
            self.transport.call("DELETE", path_of(reference))
        self.release(reference)


class State:
    """What sandboxes and checkpoints have in common. Leaving a `with` block removes it."""

    def __init__(self, context: Context, described: Mapping[str, Any]) -> None:
        self._context = context
        self._transport = context.transport
        self._is_kept = False
        # The labels that what is made from it is not to inherit.
        self._own_labels: dict[str, str | None] = {}
        self.id: str = described["id"]
        self.name: str | None = described.get("name")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name or self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_kept:
            self.remove()

    def _borrowed(self) -> Self:
        self._is_kept = True
        return self

    def keep(self) -> Self:
        """Spares it at the end of its `with` block, and of a scratch client."""
        self._context.release(self.id)
        return self._borrowed()

    def remove(self) -> None:
        """Deletes it, if it is still there. What was made from it stays."""
        self._context.remove(self.id)

    def remove_tree(self, *, keep: Reference | None = None) -> list[str]:
        """Deletes it and all that descends from it, but for `keep` and its ancestors. Returns their ids."""
        body = {"keep": None if keep is None else id_of(keep)}
        return list(self._transport.call("DELETE", path_of(self.id, "/tree"), body))

    def fork(self, *, labels: Mapping[str, str | None] | None = None) -> Sandbox:
        """Starts a copy, with its memory, processes and files."""
        return self.forks(1, labels=labels)[0]

    def forks(self, count: int, *, labels: Mapping[str, str | None] | None = None) -> list[Sandbox]:
        """Starts several copies of one instant. All start or none does."""
        body = {"count": count, "labels": {**self._own_labels, **(labels or {})}}
        made = self._context.make(path_of(self.id, "/fork"), body)
        return [Sandbox(self._context, each) for each in made]

    @contextlib.contextmanager
    def _leased(self) -> Iterator[Self]:
        """Removes it at the end. The daemon does so if this process is killed."""
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(lease(self._transport, self.id))
                yield self
            finally:
                self.remove()

    def annotate(self, **changes: Unpack[Annotations]) -> None:
        """Changes its labels, its score or its output, durably."""
        self._transport.call("POST", path_of(self.id, "/annotations"), annotations_of(changes))

    def diff(self, other: Reference, *paths: str, **options: Unpack[DiffOptions]) -> Diff:
        """What it takes to get from this state to the other. Naming paths is quicker than the whole disk."""
        body = {"patches" if name == "patch" else name: value for name, value in options.items()}
        if isinstance(body.get("exclude"), str):
            body["exclude"] = [body["exclude"]]
        route = path_of(self.id, path_of(id_of(other)).replace("sandboxes", "diff", 1))
        return Diff._of(self._transport.call("POST", route, {**body, "paths": paths}, cancellable=True))

    def tree(self, **wanted: Unpack[TreeFilter]) -> Tree:
        """It and its descendants."""
        return Tree._of(self._transport.call("GET", path_of(self.id, tree_query(wanted))))

    def _instant(self) -> contextlib.AbstractContextManager[State]:
        """A state that does not change while it is forked."""
        return contextlib.nullcontext(self)

    def map(
        self,
        function: Callable[[Sandbox, Item], T],
        items: Iterable[Item],
        *,
        parallel: int | None = None,
        progress: bool | None = None,
    ) -> list[Branch[Item, T]]:
        """Calls `function(fork, item)` for each item, each in its own fork of the state that this has now.

        An exception ends only its own branch. The forks are removed; to keep a state, return a checkpoint.
        """
        at_once = parallelism(parallel)
        branches: dict[int, Branch[Item, T]] = {}
        failed = 0

        def attempt(numbered: tuple[int, Item]) -> Branch[Item, T]:
            item = numbered[1]
            try:
                with source.fork()._leased() as fork:
                    return Branch(item, function(fork, item))
            except Exception as error:
                return Branch(item, error=error)

        def note(numbered: tuple[int, Item], branch: Branch[Item, T]) -> None:
            nonlocal failed
            branches[numbered[0]] = branch
            failed += branch.error is not None
            advance(f"{failed} failed" if failed else "")

        total = len(items) if isinstance(items, Sized) else None
        with self._instant() as source, progress_bar(progress, total, "fork") as advance:
            run_all(attempt, enumerate(items), at_once, note)
        return [branches[place] for place in range(len(branches))]


class Checkpoint(State):
    """A state that never changes."""

    def info(self) -> dict[str, Any]:
        """As the HTTP API describes it."""
        return dict(self._transport.call("GET", path_of(self.id).replace("sandboxes", "checkpoints", 1)))


class Sandbox(State, Guest):
    """A Linux machine."""

    def info(self) -> dict[str, Any]:
        """As `forkling inspect --json` describes it."""
        return dict(self._transport.call("GET", path_of(self.id)))

    def pause(self) -> None:
        """Returns once its state is durable."""
        self._transport.call("POST", path_of(self.id, "/pause"))

    def resume(self) -> None:
        """Continues it, or takes an interrupted one back to its last recovery point."""
        self._transport.call("POST", path_of(self.id, "/resume"))

    def checkpoint(
        self, name: str | None = None, *, wait: bool = False, **annotations: Unpack[Annotations]
    ) -> Checkpoint:
        """Keeps its present state. With `wait`, this returns only once that would survive a crash."""
        annotations["labels"] = {**self._own_labels, **annotations.get("labels", {})}
        body = {"name": name, "wait": wait, "annotations": annotations_of(annotations)}
        return Checkpoint(self._context, self._context.make(path_of(self.id, "/checkpoint"), body)[0])

    def rollback(self, checkpoint: Reference) -> None:
        """Replaces its memory, processes and files with a checkpoint's."""
        self._transport.call("POST", path_of(self.id, "/rollback"), {"checkpoint": id_of(checkpoint)})

    def _instant(self) -> contextlib.AbstractContextManager[State]:
        return self.checkpoint()._leased()
