"""The progress bar."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(wanted: bool | None, total: int | None, unit: str) -> Iterator[Callable[..., object]]:
    """Gives a function that counts one, with a note. By default there is a bar in terminals and notebooks."""
    if wanted is None:
        wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not wanted:
        yield lambda note: None
        return
    # Importing it takes longer than a fork.
    from tqdm import tqdm

    with tqdm(total=total, unit=unit) as bar:

        def advance(note: str) -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update()

        yield advance
