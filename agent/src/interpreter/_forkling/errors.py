"""Describes an exception, without the frames of the machinery that ran the cell."""

from __future__ import annotations

import os
import traceback

# In characters. Even at six bytes of JSON each, all that an outcome holds fits in one frame.
MAX_VALUE = 500_000
MAX_ERROR = 50_000

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def clip(text: str, limit: int) -> str:
    """Bounds the text, keeping both ends, and makes it valid Unicode."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> dict[str, str]:
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not frame.filename.startswith(OWN_FOLDER)]
    # What comes before the cell's own frame is the machinery that ran it.
    while frames and not frames[0].filename.startswith(("<cell-", "<ipython-input-")):
        del frames[0]
    report.stack[:] = frames
    try:
        value = str(error)
    except Exception:
        value = "<unprintable>"
    return {
        "name": clip(type(error).__name__, 1000),
        "value": clip(value, MAX_ERROR),
        "traceback": clip("".join(report.format()), MAX_ERROR),
    }
