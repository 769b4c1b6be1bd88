"""Turns a value into a result: all the formats in which it can be shown, as one JSON object."""

from __future__ import annotations

import binascii
import contextlib
import io
import json
import sys
from collections.abc import Callable
from typing import Any

from .channel import channel

# By MIME type, as in Jupyter.
Formats = dict[str, Any]

# The protocol's MAX_RESULT, less room for the names of the fields.
MAX_RESULT = (32 << 20) - 1024
# As Python objects, the cells of a larger table could take all of the guest's memory.
MAX_TABLE_CELLS = 1_000_000

# Each of these fields has a method `_repr_FIELD_`.
REPR_FIELDS = {
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/json": "json",
    "application/javascript": "javascript",
}
FIELDS = {"text/plain": "text", "e2b/data": "data", "e2b/chart": "chart", **REPR_FIELDS}


def ask_value(value: Any) -> Formats:
    """What IPython's formatter finds, for an interpreter that has none."""
    formats = {"text/plain": repr(value)}
    kind = type(value)
    for mime, field in REPR_FIELDS.items():
        if hasattr(kind, f"_repr_{field}_"):
            formats[mime] = without_metadata(getattr(value, f"_repr_{field}_")())
    if hasattr(kind, "_repr_mimebundle_"):
        formats.update(without_metadata(value._repr_mimebundle_(include=None, exclude=None)) or {})
    return {mime: content for mime, content in formats.items() if content is not None}


def without_metadata(content: Any) -> Any:
    return content[0] if isinstance(content, tuple) else content


def is_a(value: object, module: str, name: str) -> bool:
    """Imports nothing: a value cannot be of a class that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def enrich(value: Any, formats: Formats) -> Formats:
    """Adds the formats that a value does not offer by itself."""
    if isinstance(value, dict | list):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            check_keys(value)
            formats.setdefault("application/json", Encoded(to_json(value, plain)))
    elif is_a(value, "pandas", "DataFrame"):
        if value.size > MAX_TABLE_CELLS:
            warn(f"The result has no `data`: the table has over {MAX_TABLE_CELLS:,} cells.")
        elif len({str(name) for name in value.columns}) < len(value.columns):
            warn("The result has no `data`: two of the table's columns have one name.")
        else:
            formats["e2b/data"] = {str(name): column.tolist() for name, column in value.items()}
    elif is_a(value, "matplotlib.figure", "Figure"):
        from . import charts

        picture = io.BytesIO()
        value.savefig(picture, format="png", bbox_inches="tight")
        formats["image/png"] = picture.getvalue()
        try:
            formats["e2b/chart"] = charts.describe(value)
        except Exception as error:
            warn(f"The result has no `chart`: {error!r}")
    return formats


def check_keys(value: object) -> None:
    """Raises ValueError if two keys of a dict, such as 1 and "1", are one key in JSON."""

    def check(pairs: list[tuple[str, Any]]) -> None:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("two keys are the same as text")

    text = json.dumps(value, default=plain)
    if "{" in text:
        json.loads(text, object_pairs_hook=check)


def warn(text: str) -> None:
    print(text, file=sys.stderr)


def own_formats(value: object) -> Formats:
    return enrich(value, ask_value(value))


formats_of: Callable[[object], Formats] = own_formats


class Encoded(str):
    """Text that is JSON already."""


def plain(value: Any) -> Any:
    """The nearest thing that JSON has to a date, an array or one of NumPy's numbers."""
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NaT or value is pandas.NA):
        return None
    if is_a(value, "datetime", "date") or is_a(value, "datetime", "time"):
        return value.isoformat()
    if is_a(value, "numpy", "datetime64"):
        return str(value)
    if is_a(value, "numpy", "floating"):
        return float(value)
    if is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "integer") or is_a(value, "numpy", "bool_"):
        return value.tolist()
    raise TypeError(f"JSON has nothing like {type(value).__name__}")


def plain_or_text(value: object) -> Any:
    if isinstance(value, bytes):
        return binascii.b2a_base64(value, newline=False).decode()
    try:
        return plain(value)
    except TypeError:
        return str(value)


def to_json(value: object, convert: Callable[[Any], Any] = plain_or_text) -> str:
    if isinstance(value, Encoded):
        return value
    try:
        return json.dumps(value, default=convert, allow_nan=False)
    except ValueError:
        # JSON has no NaN or infinity, so they become null.
        return json.dumps(json.loads(json.dumps(value, default=convert), parse_constant=lambda _: None))


def encode(formats: Formats, is_main: bool) -> bytes:
    fields = {FIELDS[mime]: content for mime, content in formats.items() if mime in FIELDS}
    fields["extra"] = {mime: content for mime, content in formats.items() if mime not in FIELDS}
    # E2B gives a string's text without its quotes.
    text = fields.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        fields["text"] = text[1:-1]
    parts = {field: to_json(content) for field, content in fields.items()}
    while sum(map(len, parts.values())) > MAX_RESULT:
        largest = max(parts, key=lambda field: len(parts[field]))
        del parts[largest]
        warn(f"The result has no `{largest}`: a result may take 32 MiB.")
    parts["is_main_result"] = to_json(is_main)
    return ("{" + ",".join(f'"{field}":{part}' for field, part in parts.items()) + "}").encode()


def publish(formats: Formats, is_main: bool = False) -> None:
    if formats:
        channel.send_result(encode(formats, is_main))


def display(*values: Any, raw: bool = False) -> None:
    """Shows values as results of the cell that runs."""
    for value in values:
        if channel.in_notebook:
            publish(value if raw else formats_of(value))
        else:
            print(value.get("text/plain", "") if raw else repr(value))


def connect(shell: Any) -> None:
    """Has IPython find the formats, and sends on what it displays. Outside a notebook it keeps to text."""
    global formats_of
    find, print_text = shell.display_formatter.format, shell.display_pub.publish

    def format_value(value: object, include: Any = None, exclude: Any = None) -> tuple[Formats, Any]:
        if not channel.in_notebook:
            include = ["text/plain"]
        formats, metadata = find(value, include=include, exclude=exclude)
        # Without formats, the value has displayed itself.
        return enrich(value, formats) if formats and not include else formats, metadata

    def publish_data(data: Formats, *args: Any, **kwargs: Any) -> None:
        if channel.in_notebook:
            publish(data)
        else:
            print_text(data, *args, **kwargs)

    def ipython_formats(value: object) -> Formats:
        return format_value(value)[0]

    shell.display_formatter.format, shell.display_pub.publish = format_value, publish_data
    formats_of = ipython_formats
