"""What commands and code give back, and how a notebook shows it."""

from __future__ import annotations

import base64
import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


def as_text(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>" if text else ""


def _picture(kind: str, encoded: str) -> str:
    return f'<img alt="A picture from the sandbox" src="data:image/{kind};base64,{html.escape(encoded)}">'


@dataclass(frozen=True)
class Completed:
    """A command that has ended."""

    exit_code: int
    """128+N for a signal, and 124 for the time-out."""
    stdout: str
    stderr: str
    timed_out: bool = False

    def __str__(self) -> str:
        return self.stdout + self.stderr


@dataclass(frozen=True)
class Result:
    """One value that a cell displayed or ended with."""

    formats: Mapping[str, Any] = field(repr=False)
    """By the names in docs/agent.md, such as `text`, `json`, `data` and `chart`."""

    def _string(self, name: str) -> str | None:
        value = self.formats.get(name)
        return value if isinstance(value, str) else None

    @property
    def text(self) -> str | None:
        return self._string("text")

    @property
    def html(self) -> str | None:
        """It comes from the guest, so do not put it in a page as it is."""
        return self._string("html")

    @property
    def png(self) -> bytes | None:
        encoded = self._string("png")
        return None if encoded is None else base64.b64decode(encoded)

    def __repr__(self) -> str:
        return f"Result({self.text!r}, formats={sorted(self.formats)})"

    def _repr_html_(self) -> str:
        for kind in ("png", "jpeg"):
            if encoded := self._string(kind):
                return _picture(kind, encoded)
        if svg := self._string("svg"):
            return _picture("svg+xml", base64.b64encode(svg.encode(errors="replace")).decode())
        if self.html is None:
            return as_text(self.text or "")
        # In the notebook's own page, a guest's script could run code on this machine.
        policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
        page = f'<meta http-equiv="Content-Security-Policy" content="{policy}">{self.html}'
        style = "width:100%;height:20em;border:0;background:white"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(page)}"></iframe>'


@dataclass(frozen=True)
class Execution:
    """A cell that has ended."""

    results: Sequence[Result]
    stdout: str
    stderr: str
    error: str | None = None
    """The traceback of what it raised."""

    @property
    def text(self) -> str | None:
        """The text of its last expression's value."""
        return next((result.text for result in self.results if result.formats.get("is_main_result")), None)

    def __str__(self) -> str:
        return self.stdout + self.stderr + (self.error or self.text or "")

    def _repr_html_(self) -> str:
        shown = "".join(result._repr_html_() for result in self.results)
        return as_text(self.stdout + self.stderr) + shown + as_text(self.error or "")
