"""What differs between two states."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

# A notebook shows no more lines than this.
MOST_SHOWN = 2000
LETTERS = {"added": "A", "changed": "M", "removed": "D"}
COLOURS = {"+": "#2da44e33", "-": "#cf222e33", "@": "#0969da22"}


class DiffOptions(TypedDict, total=False):
    exclude: Sequence[str]
    """Patterns as in a .gitignore."""
    gitignore: bool
    """Leave out what Git would."""
    relative: bool
    """Give paths from the one folder that is compared. The patch is then one that `git apply` takes."""
    patch: bool


@dataclass(frozen=True)
class FileChange:
    path: str
    change: Literal["added", "changed", "removed"]
    is_folder: bool


@dataclass(frozen=True, repr=False)
class Diff:
    """It is true if anything differs."""

    files: Sequence[FileChange]
    started: Sequence[str]
    """The command lines of the processes that only the second state has."""
    ended: Sequence[str]
    patch: str
    """Empty unless it was asked for."""

    @classmethod
    def _of(cls, answer: dict[str, Any]) -> Diff:
        files = [FileChange(file["path"], file["change"], file["folder"]) for file in answer["files"]]
        started, ended = ([process["command"] for process in answer[side]] for side in ("started", "ended"))
        patch = answer.get("patch") or "".join(file["patch"] or "" for file in answer["files"])
        return cls(files, started, ended, patch)

    def __bool__(self) -> bool:
        return bool(self.files or self.started or self.ended)

    def _lines(self) -> list[str]:
        lines = [f"{LETTERS[file.change]} {file.path}{'/' * file.is_folder}" for file in self.files]
        lines += [f"started {command}" for command in self.started]
        lines += [f"ended {command}" for command in self.ended]
        return lines + self.patch.split("\n")[:-1] or ["no differences"]

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _repr_html_(self) -> str:
        lines = self._lines()
        if len(lines) > MOST_SHOWN:
            lines[MOST_SHOWN:] = [f"[{len(lines) - MOST_SHOWN} more lines; print it to see them all]"]
        row = '<div style="background:{}">{}</div>'
        shown = (row.format(COLOURS.get(line[:1], "none"), html.escape(printable(line))) for line in lines)
        return f"<pre>{''.join(shown)}</pre>"


def printable(text: str) -> str:
    """Escapes whatever could steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\t" else c.encode("unicode_escape").decode() for c in text)
