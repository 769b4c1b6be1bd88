"""Threads that can be cancelled. Ctrl-C, budgets and asyncio all stop work through these."""

from __future__ import annotations

import contextlib
import contextvars
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")
Item = TypeVar("Item")


class Cancelled(BaseException):
    """Unwinds a cancelled thread. Like KeyboardInterrupt, it passes `except Exception`."""


class Scope:
    """Work that is cancelled together."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._lock = threading.Lock()
        self._wakers: list[Callable[[], object]] = []

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True
            for wake in self._wakers:
                wake()

    @contextlib.contextmanager
    def waking(self, wake: Callable[[], object]) -> Iterator[None]:
        """A cancellation calls `wake`, which must make the block fail. Its failure becomes `Cancelled`."""
        with self._lock:
            if self.is_cancelled:
                raise Cancelled
            self._wakers.append(wake)
        try:
            yield
        except Exception:
            if self.is_cancelled:
                raise Cancelled from None
            raise
        finally:
            with self._lock:
                self._wakers.remove(wake)


_NEVER_CANCELLED = Scope()
_scope = contextvars.ContextVar("scope", default=_NEVER_CANCELLED)


def current_scope() -> Scope:
    return _scope.get()


def sleep(seconds: float) -> None:
    """Raises `Cancelled` as soon as the scope is."""
    woken = threading.Event()
    with current_scope().waking(woken.set):
        if woken.wait(seconds):
            raise Cancelled


class Task(Generic[T]):
    """Runs `work` on a thread and in a scope of its own."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.scope = Scope()
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        threading.Thread(target=contextvars.copy_context().run, args=(self._run, work), daemon=True).start()

    def _run(self, work: Callable[[], T]) -> None:
        _scope.set(self.scope)
        try:
            self.future.set_result(work())
        except BaseException as error:
            self.future.set_exception(error)


def make_or_undo(make: Callable[[], T], undo: Callable[[T], object]) -> T:
    """The daemon cannot stop halfway through making something, so an interrupted caller undoes it."""
    if threading.current_thread() is threading.main_thread():
        # Ctrl-C would end the wait for the answer, and so lose the id.
        future = Task(make).future
        try:
            return future.result()
        except BaseException:
            if future.exception() is None:
                undo(future.result())
            raise
    scope = current_scope()
    if not scope.is_cancelled:
        made = make()
        if not scope.is_cancelled:
            return made
        undo(made)
    raise Cancelled


def parallelism(asked: int | None) -> int:
    if asked is not None and asked < 1:
        raise ValueError(f"parallel must be at least 1, not {asked}")
    return asked or os.cpu_count() or 1


def run_all(
    work: Callable[[Item], T],
    items: Iterable[Item],
    parallel: int,
    on_result: Callable[[Item, T], object],
    deadline: float | None = None,
) -> None:
    """Works on `parallel` items at a time, and takes each from `items` only when its turn comes.

    `on_result` runs on the caller's thread. An exception, or the deadline by `time.monotonic`, cancels the
    rest. No work is left running when this returns.
    """
    waiting = iter(items)
    running: dict[Future[T], tuple[Task[T], Item]] = {}
    finished: queue.SimpleQueue[Future[T] | None] = queue.SimpleQueue()

    def start_next() -> bool:
        for item in waiting:
            task = Task(lambda: work(item))  # noqa: B023 (the loop ends here)
            running[task.future] = task, item
            task.future.add_done_callback(finished.put)
            return True
        return False

    try:
        with current_scope().waking(lambda: finished.put(None)):
            while True:
                while len(running) < parallel and start_next():
                    pass
                if not running:
                    return
                try:
                    left = None if deadline is None else max(0.0, deadline - time.monotonic())
                    future = finished.get(timeout=left)
                except queue.Empty:
                    return
                if future is None:
                    raise Cancelled
                on_result(running.pop(future)[1], future.result())
    finally:
        for task, _ in running.values():
            task.scope.cancel()
        for late, (_, item) in running.items():
            if late.exception() is None:
                on_result(item, late.result())
