"""The errors that the package raises."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._results import Completed, Execution


class ForklingError(Exception):
    """The base of them all. `kind` is the daemon's or the guest's word for the cause, such as `quota`."""

    def __init__(self, message: str, kind: str = "failed") -> None:
        super().__init__(message)
        self.kind = kind


class NotFound(ForklingError):
    """There is no such sandbox, checkpoint, template or file."""


class Disconnected(ForklingError):
    """The connection ended early: the daemon is gone, or the sandbox was paused, removed or stopped."""


class SearchError(ForklingError):
    """A search cannot start, or none of its steps succeeded."""


class CommandError(ForklingError):
    """A command exited with another code than 0."""

    def __init__(self, command: str, completed: Completed) -> None:
        ending = "timed out" if completed.timed_out else f"exited with {completed.exit_code}"
        super().__init__(f"{command} {ending}\n{(completed.stderr or completed.stdout)[-2000:]}".rstrip())
        self.completed = completed


class EvalError(ForklingError):
    """Code raised an exception in the guest."""

    def __init__(self, execution: Execution) -> None:
        super().__init__(str(execution.error).rstrip())
        self.execution = execution


def refusal(message: str, kind: str) -> ForklingError:
    return (NotFound if kind == "not_found" else ForklingError)(message, kind)


def check_options(given: Iterable[str], known: type, subject: str) -> None:
    """Refuses a keyword argument that the TypedDict `known` lacks, since Python does not."""
    if unknown := set(given) - set(known.__annotations__):
        raise TypeError(f"{subject} has no option {unknown.pop()!r}")
