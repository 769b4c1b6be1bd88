"""The same for asyncio. The classes and functions of `forkling` say what each call does.

Cancelling a task kills its command or interrupts its code, and removes what it was making.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
import math
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar, Unpack

from . import _algorithms, _client, _guest, _states
from ._client import DEFAULT_TEMPLATE
from ._diff import Diff, DiffOptions
from ._guest import FileInfo, Language, RunOptions
from ._results import Completed, Execution
from ._search import Node, Outcome, SearchOptions
from ._states import Annotations, Branch, CreateOptions, Reference
from ._tasks import Task, current_scope
from ._tree import Tree, TreeFilter

__all__ = [
    "Checkpoint",
    "Client",
    "Process",
    "Sandbox",
    "beam_search",
    "best_of_n",
    "create",
    "mcts",
    "scratch",
]

T = TypeVar("T")
Item = TypeVar("Item")
Blocking = TypeVar("Blocking", bound=_states.State, covariant=True)
Labels = Mapping[str, str | None] | None


async def _call(work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """Runs blocking work on a thread. If cancelled, this waits until that has stopped and cleaned up."""
    task = Task(work)
    future = asyncio.wrap_future(task.future)
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        task.scope.cancel()
        await asyncio.wait([future])
        if future.exception() is None and undo is not None:
            await _call(lambda: undo(future.result()))
        raise
    return future.result()


def _blocking(function: Callable[..., T | Awaitable[T]]) -> Callable[..., T]:
    """Lets another thread call `function` on this loop, with the sandboxes among its arguments converted."""
    loop = asyncio.get_running_loop()

    async def on_loop(arguments: Iterable[object], begun: asyncio.Future[asyncio.Task[Any]]) -> T:
        if (task := asyncio.current_task()) is not None:
            begun.set_result(task)
        result = function(*(Sandbox(a) if isinstance(a, _states.Sandbox) else a for a in arguments))
        return await result if inspect.isawaitable(result) else result

    def call(*arguments: object) -> T:
        begun: asyncio.Future[asyncio.Task[Any]] = loop.create_future()

        # Cancelling the task and not its future has this thread wait for the task's own cleaning up.
        def cancel() -> None:
            loop.call_soon_threadsafe(begun.add_done_callback, lambda begun: begun.result().cancel())

        with current_scope().waking(cancel):
            return asyncio.run_coroutine_threadsafe(on_loop(arguments, begun), loop).result()

    return call


def _leave(state: _states.State) -> None:
    state.__exit__()


class Process:
    def __init__(self, blocking: _guest.Process) -> None:
        self.blocking = blocking
        self.pid = blocking.pid

    async def wait(self) -> Completed:
        return await _call(self.blocking.wait)

    async def kill(self, number: int = signal.SIGKILL) -> None:
        await _call(lambda: self.blocking.kill(number))


class State(Generic[Blocking]):
    def __init__(self, blocking: Blocking) -> None:
        self.blocking = blocking
        self.id = blocking.id
        self.name = blocking.name

    def __repr__(self) -> str:
        return repr(self.blocking)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await _call(self.blocking.__exit__)

    def keep(self) -> Self:
        self.blocking.keep()
        return self

    async def remove(self) -> None:
        await _call(self.blocking.remove)

    async def remove_tree(self, *, keep: Reference | None = None) -> list[str]:
        return await _call(lambda: self.blocking.remove_tree(keep=keep))

    async def fork(self, *, labels: Labels = None) -> Sandbox:
        return (await self.forks(1, labels=labels))[0]

    async def forks(self, count: int, *, labels: Labels = None) -> list[Sandbox]:
        def undo(made: list[_states.Sandbox]) -> None:
            for fork in made:
                fork.remove()

        return [
            Sandbox(fork) for fork in await _call(lambda: self.blocking.forks(count, labels=labels), undo)
        ]

    async def annotate(self, **changes: Unpack[Annotations]) -> None:
        await _call(lambda: self.blocking.annotate(**changes))

    async def diff(self, other: Reference, *paths: str, **options: Unpack[DiffOptions]) -> Diff:
        return await _call(lambda: self.blocking.diff(other, *paths, **options))

    async def tree(self, **wanted: Unpack[TreeFilter]) -> Tree:
        return await _call(lambda: self.blocking.tree(**wanted))

    async def map(
        self,
        function: Callable[[Sandbox, Item], Awaitable[T]],
        items: Iterable[Item],
        *,
        parallel: int | None = None,
        progress: bool | None = None,
    ) -> list[Branch[Item, T]]:
        call: Callable[..., T] = _blocking(function)
        return await _call(lambda: self.blocking.map(call, items, parallel=parallel, progress=progress))


class Checkpoint(State[_states.Checkpoint]):
    async def info(self) -> dict[str, Any]:
        return await _call(self.blocking.info)


class Sandbox(State[_states.Sandbox]):
    async def info(self) -> dict[str, Any]:
        return await _call(self.blocking.info)

    async def pause(self) -> None:
        await _call(self.blocking.pause)

    async def resume(self) -> None:
        await _call(self.blocking.resume)

    async def checkpoint(
        self, name: str | None = None, *, wait: bool = False, **annotations: Unpack[Annotations]
    ) -> Checkpoint:
        return Checkpoint(
            await _call(lambda: self.blocking.checkpoint(name, wait=wait, **annotations), _leave)
        )

    async def rollback(self, checkpoint: Reference) -> None:
        await _call(lambda: self.blocking.rollback(checkpoint))

    async def run(
        self,
        command: str | Sequence[str],
        *,
        check: bool = True,
        stdin: str | bytes | None = None,
        **options: Unpack[RunOptions],
    ) -> Completed:
        return await _call(lambda: self.blocking.run(command, check=check, stdin=stdin, **options))

    async def start(self, command: str | Sequence[str], **options: Unpack[RunOptions]) -> Process:
        return Process(await _call(lambda: self.blocking.start(command, **options), _guest.Process.kill))

    async def eval(
        self, code: str, *, check: bool = True, language: Language = "python", timeout: float | None = None
    ) -> Execution:
        return await _call(lambda: self.blocking.eval(code, check=check, language=language, timeout=timeout))

    async def value(self, code: str, *, timeout: float | None = None) -> Any:
        return await _call(lambda: self.blocking.value(code, timeout=timeout))

    async def read_bytes(self, path: str) -> bytes:
        return await _call(lambda: self.blocking.read_bytes(path))

    async def read_text(self, path: str, encoding: str = "utf-8") -> str:
        return await _call(lambda: self.blocking.read_text(path, encoding))

    async def write(self, path: str, data: str | bytes) -> None:
        await _call(lambda: self.blocking.write(path, data))

    async def upload(self, source: str | os.PathLike[str], path: str) -> None:
        await _call(lambda: self.blocking.upload(source, path))

    async def files(self, path: str, *, depth: int = 1) -> list[FileInfo]:
        return await _call(lambda: self.blocking.files(path, depth=depth))


class Client:
    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        project: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self.blocking = _client.Client(url, key, project=project, ca_file=ca_file)

    async def create(self, template: str = DEFAULT_TEMPLATE, **options: Unpack[CreateOptions]) -> Sandbox:
        return Sandbox(await _call(lambda: self.blocking.create(template, **options), _leave))

    async def sandbox(self, reference: Reference) -> Sandbox:
        return Sandbox(await _call(lambda: self.blocking.sandbox(reference)))

    async def checkpoint(self, reference: Reference) -> Checkpoint:
        return Checkpoint(await _call(lambda: self.blocking.checkpoint(reference)))

    async def sandboxes(self, labels: Labels = None) -> list[Sandbox]:
        return [Sandbox(each) for each in await _call(lambda: self.blocking.sandboxes(labels))]

    async def checkpoints(self) -> list[Checkpoint]:
        return [Checkpoint(each) for each in await _call(self.blocking.checkpoints)]

    async def tree(self, **wanted: Unpack[TreeFilter]) -> Tree:
        return await _call(lambda: self.blocking.tree(**wanted))


async def create(template: str = DEFAULT_TEMPLATE, **options: Unpack[CreateOptions]) -> Sandbox:
    return await Client().create(template, **options)


@contextlib.asynccontextmanager
async def scratch(client: Client | None = None) -> AsyncIterator[Client]:
    own = copy.copy(client) if client else Client()
    own.blocking = own.blocking._for_scratch()
    try:
        yield own
    finally:
        await _call(own.blocking._remove_what_was_made)


Expand = Callable[[Node], Iterable[Any] | Awaitable[Iterable[Any]]]
Score = Callable[[Sandbox], Awaitable[float]]
Apply = Callable[[Sandbox, Any], Awaitable[object]]


async def _run_command(sandbox: Sandbox, action: Any) -> object:
    return await sandbox.run(action)


async def _search(
    method: Callable[..., Outcome[_states.Checkpoint]],
    start: State[_states.State],
    functions: tuple[Expand, Score, Apply],
    **settings: object,
) -> Outcome[Checkpoint]:
    given: Iterable[Callable[..., Any]] = functions
    expand, score, apply = (_blocking(function) for function in given)
    found = await _call(lambda: method(start.blocking, expand, score, apply=apply, **settings))
    return Outcome(
        found.best, Checkpoint(found.checkpoint), Checkpoint(found.start), found.nodes, found.seconds
    )


async def best_of_n(
    start: State[_states.State],
    expand: Expand,
    score: Score,
    *,
    n: int,
    apply: Apply = _run_command,
    **options: Unpack[SearchOptions],
) -> Outcome[Checkpoint]:
    return await _search(_algorithms.best_of_n, start, (expand, score, apply), n=n, **options)


async def beam_search(
    start: State[_states.State],
    expand: Expand,
    score: Score,
    *,
    width: int,
    depth: int,
    apply: Apply = _run_command,
    **options: Unpack[SearchOptions],
) -> Outcome[Checkpoint]:
    functions = expand, score, apply
    return await _search(_algorithms.beam_search, start, functions, width=width, depth=depth, **options)


async def mcts(
    start: State[_states.State],
    expand: Expand,
    score: Score,
    *,
    depth: int | None = None,
    exploration: float = math.sqrt(2),
    apply: Apply = _run_command,
    **options: Unpack[SearchOptions],
) -> Outcome[Checkpoint]:
    functions = expand, score, apply
    return await _search(_algorithms.mcts, start, functions, depth=depth, exploration=exploration, **options)
