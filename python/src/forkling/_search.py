"""What all searches share: taking steps, the budget, pruning, and going on after an interruption.

An algorithm decides from the results of whole rounds alone. So a second run that is given the journal's
results takes the same decisions, and arrives where the first one stopped.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypedDict, TypeVar

from ._errors import Disconnected, ForklingError, NotFound, SearchError, check_options
from ._journal import Journal, Record
from ._progress import progress_bar
from ._states import MAX_OUTPUT, Checkpoint, Sandbox, State
from ._tasks import parallelism, run_all, sleep

log = logging.getLogger("forkling")
Handle = TypeVar("Handle", covariant=True)

MOST_ACTIONS = 10_000
# How often a step is tried that the daemon's end cuts short.
ATTEMPTS = 4
# How long a fork waits for room while no other step runs.
ROOM_SECONDS = 5
# The labels by which leftovers are found. A fork has the search's id, and a checkpoint its key too.
WORKER, STEP = "search-worker", "search-step"


@dataclass(frozen=True)
class Budget:
    """A search ends when any of these is reached. They count over all runs with one journal."""

    steps: int | None = None
    seconds: float | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """A state that a search has reached."""

    id: str
    """Its checkpoint's. The checkpoint is gone once it is pruned, and a failed step has none."""
    parent: Node | None = field(repr=False)
    action: Any
    score: float
    """Minus infinity for the start, and for a failed step."""
    output: str = field(repr=False)
    """The text of what `apply` returned."""
    error: str | None
    depth: int
    _key: int = field(repr=False)

    def lineage(self) -> Iterator[Node]:
        """It and its ancestors, up to the start."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    @property
    def path(self) -> tuple[Any, ...]:
        """The actions that lead here."""
        return tuple(node.action for node in self.lineage())[-2::-1]


@dataclass(frozen=True)
class Outcome(Generic[Handle]):
    best: Node
    """The node with the highest score at any depth. Of equals, the one that was planned first."""
    checkpoint: Handle
    """Its state."""
    start: Handle
    nodes: Sequence[Node] = field(repr=False)
    """Every step, failed and pruned ones too."""
    seconds: float


class SearchOptions(TypedDict, total=False):
    budget: Budget
    goal: float
    """Stop once a node has this score."""
    parallel: int
    """How many steps run at a time. By default one for each processor of this machine."""
    prune: bool
    """Whether the checkpoints of nodes that have lost are removed. By default they are."""
    journal: str | os.PathLike[str]
    """A file. The same call with the same file goes on where the last one stopped."""
    progress: bool


Expand = Callable[[Node], Iterable[Any]]
Score = Callable[[Sandbox], float]
Apply = Callable[[Sandbox, Any], object]
# A node, and an action to take from it.
Move = tuple[Node, Any]


def run_command(sandbox: Sandbox, action: Any) -> object:
    """What an action means unless the search is given an `apply`."""
    return sandbox.run(action)


class Search:
    def __init__(
        self, journal: Journal, expand: Expand, score: Score, apply: Apply, options: SearchOptions
    ) -> None:
        self._journal, self._expand, self._score, self._apply = journal, expand, score, apply
        self._options = options
        self._budget = options.get("budget") or Budget()
        records = journal.records[1:]
        self._actions: dict[int, list[Any]] = {r["node"]: r["actions"] for r in records if "actions" in r}
        self._steps: dict[int, Record] = {r["step"]: r for r in records if "step" in r}
        self._is_over = any(r.get("done") or self._meets_goal(r) for r in records)
        self._began = time.monotonic() - max((r.get("seconds", 0.0) for r in records), default=0.0)
        self._keys = itertools.count(1)
        self._first_error: Exception | None = None
        self._advance: Callable[..., object] = lambda note: None
        self._high = -math.inf
        # Each node that has its checkpoint, with the number of its children that have theirs.
        self._alive: dict[Node, int] = {}
        self._unwanted: list[Node] = []
        self._doomed: set[str] = set()
        self._forks: set[Sandbox] = set()
        self.nodes: list[Node] = []
        self.best: Node | None = None

    def _meets_goal(self, record: Record) -> bool:
        goal = self._options.get("goal")
        return goal is not None and record.get("score") is not None and record["score"] >= goal

    def begin(self, start: State, method: Record) -> None:
        """Starts anew, or checks that the journal is of this search."""
        self._context = start._context
        if self._journal.records:
            header = self._journal.records[0]
            if (header["start"], header["method"]) != (start.id, method):
                raise SearchError(
                    f"{self._journal.path} is of another search, from {header['start']} "
                    f"with {header['method']}; delete it, or name another file"
                )
        else:
            size = parallelism(self._options.get("parallel"))
            root = start.checkpoint(wait=True) if isinstance(start, Sandbox) else start
            header = {"id": secrets.token_hex(6), "start": start.id, "root": root.id, "method": method}
            header["round"] = size
            self._journal.begin(header)
        self._id: str = header["id"]
        # What an algorithm plans by must not change between runs.
        self.round_size: int = header["round"]
        self.root = Node(header["root"], None, None, -math.inf, "", None, 0, 0)
        if self._journal.records:
            self._check_exists(self.root)
            self.sweep()

    def _check_exists(self, node: Node) -> None:
        try:
            self._checkpoint(node).info()
        except NotFound:
            raise SearchError(f"the checkpoints of {self._journal.path} were removed; delete it") from None

    def _checkpoint(self, node: Node) -> Checkpoint:
        return Checkpoint(self._context, {"id": node.id})

    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _is_spent(self, steps: int) -> bool:
        most, seconds = self._budget.steps, self._budget.seconds
        is_late = seconds is not None and self._seconds() >= seconds
        return self._is_over or is_late or (most is not None and steps >= most)

    def _run(
        self, work: Callable[[Any], Any], items: Iterable[Any], note: Callable[[Any, Any], None]
    ) -> None:
        deadline = None if self._budget.seconds is None else self._began + self._budget.seconds
        run_all(work, items, parallelism(self._options.get("parallel")), note, deadline)

    def actions(self, nodes: Sequence[Node], most: int | None = None) -> list[list[Any]]:
        """What `expand` gives for each node. Once the budget is spent, nothing."""

        def expand(node: Node) -> list[Any]:
            found = self._expand(node)
            if isinstance(found, str):
                raise SearchError("`expand` must give a list of actions, not one string")
            actions = list(itertools.islice(found, most or MOST_ACTIONS + 1))
            if len(actions) > MOST_ACTIONS:
                raise SearchError(f"`expand` may give at most {MOST_ACTIONS} actions")
            self._journal.check_holds(actions)
            return actions

        def note(node: Node, actions: list[Any]) -> None:
            self._actions[node._key] = actions
            self._journal.append({"node": node._key, "actions": actions})

        new = (n for n in nodes if n._key not in self._actions and not self._is_spent(len(self._steps)))
        self._run(expand, new, note)
        return [self._actions.get(node._key, []) for node in nodes]

    def step(self, moves: Sequence[Move]) -> list[Node]:
        """Takes as many of the moves as the budget allows, and gives their nodes in the same order."""
        planned = [(next(self._keys), move) for move in moves]

        def affordable() -> Iterator[tuple[int, Move]]:
            taken = itertools.count(len(self._steps))
            for key, move in planned:
                if key not in self._steps and not self._is_spent(next(taken)):
                    yield key, move

        def note(planned: tuple[int, Move], record: Record) -> None:
            self._steps[planned[0]] = record = {"step": planned[0], "seconds": self._seconds(), **record}
            self._journal.append(record)
            self._is_over |= self._meets_goal(record)
            self._high = max(self._high, record.get("score", -math.inf))
            self._advance(f"best {self._high:g}")

        try:
            self._run(lambda planned: self._take(*planned), affordable(), note)
        finally:
            nodes = [self._add(key, move) for key, move in planned if key in self._steps]
        return nodes

    def _add(self, key: int, move: Move) -> Node:
        (parent, action), record = move, self._steps[key]
        score, output = record.get("score", -math.inf), record.get("output", "")
        node = Node(
            record.get("id", ""), parent, action, score, output, record.get("error"), parent.depth + 1, key
        )
        self.nodes.append(node)
        if node.error is None:
            self._alive[node] = 0
            if parent in self._alive:
                self._alive[parent] += 1
            if self.best is None or score > self.best.score:
                self.best = node
        return node

    def _take(self, key: int, move: Move) -> Record:
        for _ in range(ATTEMPTS - 1):
            with contextlib.suppress(Disconnected):
                return self._attempt(key, move, is_last=False)
            # The daemon may have made a checkpoint whose id never arrived.
            for node in self._checkpoint(move[0]).tree():
                if node.labels.get(STEP) == f"{self._id}.{key}":
                    self._context.remove(node.id)
        return self._attempt(key, move, is_last=True)

    def _fork(self, parent: Node) -> Sandbox:
        """Waits for room, which other steps will free."""
        give_up = time.monotonic() + ROOM_SECONDS
        while True:
            taken = len(self._steps)
            try:
                fork = self._checkpoint(parent).fork(labels={WORKER: self._id, STEP: None, "action": None})
            except ForklingError as error:
                if error.kind not in ("quota", "exhausted") or time.monotonic() > give_up:
                    raise
                sleep(0.2)
                if self._forks or len(self._steps) > taken:
                    give_up = time.monotonic() + ROOM_SECONDS
            else:
                fork._own_labels = {WORKER: None}
                return fork

    @contextlib.contextmanager
    def _counted(self, fork: Sandbox) -> Iterator[None]:
        self._forks.add(fork)
        try:
            yield
        finally:
            self._forks.remove(fork)

    def _attempt(self, key: int, move: Move, is_last: bool) -> Record:
        """Raises `Disconnected` if the failure is the daemon's and not the step's."""
        parent, action = move
        with self._fork(parent)._leased() as fork, self._counted(fork):
            try:
                said = self._apply(fork, action)
                output = "" if said is None else str(said)[-MAX_OUTPUT:]
                labels = {STEP: f"{self._id}.{key}", "action": f"{action!s:.200}"}
                # Before the score, which may then do to the fork what it likes.
                with fork.checkpoint(labels=labels, output=output) as checkpoint:
                    score = float(self._score(fork))
                    checkpoint.annotate(score=score)
                    return {"id": checkpoint._borrowed().id, "score": score, "output": output}
            except Exception as error:
                if _was_cut_off(fork, error) and not is_last:
                    raise Disconnected("the daemon ended during a step") from error
                log.warning("the action %.200r failed: %.500r", action, error)
                self._first_error = self._first_error or error
                return {"error": f"{type(error).__name__}: {error}"[:MAX_OUTPUT]}

    def drop(self, nodes: Iterable[Node]) -> None:
        """Prunes nodes that will not be expanded again, once nothing that is wanted descends from them."""
        if not self._options.get("prune", True):
            return
        waiting = dict.fromkeys(node for node in [*self._unwanted, *nodes] if node in self._alive)
        for node in sorted(waiting, key=lambda node: -node.depth):
            if self._alive[node] == 0 and node is not self.best:
                del self._alive[node], waiting[node]
                if node.parent in self._alive:
                    self._alive[node.parent] -= 1
                self._doomed.add(node.id)
        self._unwanted = list(waiting)
        if self._doomed:
            if self._is_spent(len(self._steps)):
                # A later run with a larger budget would miss these.
                self._journal.append({"done": True})
            self._journal.sync()
            doomed = list(self._doomed)
            run_all(self._context.remove, doomed, self.round_size, lambda gone, _: self._doomed.remove(gone))

    def sweep(self) -> None:
        """Removes the forks and checkpoints of steps that were cut short."""
        # What users have made from a node inherits its label, and is theirs.
        finished = {f"{self._id}.{key}" for key, record in self._steps.items() if "id" in record}
        for node in self._checkpoint(self.root).tree():
            step = node.labels.get(STEP, "")
            is_unfinished = step.startswith(f"{self._id}.") and step not in finished
            if is_unfinished or (node.kind == "sandbox" and node.labels.get(WORKER) == self._id):
                self._context.remove(node.id)

    def break_off(self, start: State, cause: BaseException) -> None:
        """Keeps what the journal needs, or without one the best so far."""
        if self._journal.path:
            for reference in [self.root.id, *(record.get("id", "") for record in self._steps.values())]:
                self._context.release(reference)
        elif self.best is not None:
            cause.add_note(f"The best so far is the checkpoint {self.best.id}, with {self.best.score:g}.")
        self.sweep()
        if not self._journal.path:
            self.drop(self.nodes)
            if self.best is None and self.root.id != start.id:
                self._context.remove(self.root.id)

    @contextlib.contextmanager
    def showing_progress(self, most_steps: int | None) -> Iterator[None]:
        total = self._budget.steps or most_steps
        left = total and max(0, total - len(self._steps))
        with progress_bar(self._options.get("progress"), left, "step") as self._advance:
            yield

    def finish(self) -> Outcome[Checkpoint]:
        seconds = self._seconds()
        if self.best is None:
            failures = [node.error for node in self.nodes]
            why = (
                f"every step failed, the first with {failures[0]}" if failures else "the search took no step"
            )
            raise SearchError(why) from self._first_error
        if self._journal.records:
            self._check_exists(self.best)
        self._journal.append({"done": True})
        self.drop(self.nodes)
        return Outcome(
            self.best, self._checkpoint(self.best), self._checkpoint(self.root), self.nodes, seconds
        )


def _was_cut_off(fork: Sandbox, error: Exception) -> bool:
    try:
        state = fork.info()["state"]
    except NotFound:
        return True
    if state == "running":
        # In a fleet, it may have come to another daemon since.
        return isinstance(error, Disconnected) or (
            isinstance(error, ForklingError) and error.kind == "went_back"
        )
    # It may also be paused because it was idle.
    return bool(state == "interrupted" or (state == "paused" and isinstance(error, ForklingError)))


def run_search(
    algorithm: Callable[[Search], None],
    method: Record,
    start: State,
    functions: tuple[Expand, Score, Apply],
    options: SearchOptions,
) -> Outcome[Checkpoint]:
    check_options(options, SearchOptions, "a search")
    with contextlib.closing(Journal(options.get("journal"))) as journal:
        search = Search(journal, *functions, options)
        search.begin(start, method)
        try:
            with search.showing_progress(method.get("n")):
                algorithm(search)
            search.sweep()
            return search.finish()
        except BaseException as cause:
            with contextlib.suppress(ForklingError):
                search.break_off(start, cause)
            raise
