"""The demo's steps inside the guest: loading the table, and reporting the sandbox's state."""

import hashlib
import json
import os
import re
import socket
import time
from typing import Any

import pandas

COUNT_FILE = "/run/count"
NOTE_FILE = "/root/note.txt"


def read_table(path: str) -> Any:
    """Reads a CSV file. The cells stay text, so no number or date can be misread."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            blank_lines, header = next((pair for pair in enumerate(file) if pair[1].strip()), (0, ""))
            check_header(header)
            file.seek(0)
            cells = pandas.read_csv(
                file,
                sep=None,
                engine="python",
                skiprows=blank_lines,
                header=None,
                dtype=str,
                na_filter=False,
                skipinitialspace=True,
            )
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as CSV UTF-8") from None
    except pandas.errors.ParserError as error:
        raise bad_header(f"a row does not fit ({error})") from None
    # A cell that a short row lacks is None, while an empty cell is "".
    if cells.iloc[1:, -1].isna().all():
        raise bad_header("no row has as many cells as the first line")

    # Spreadsheets save empty rows and columns around a table.
    filled = cells.fillna("").ne("")
    cells = cells.loc[filled.any(axis="columns"), filled.any(axis="index")]
    names = [name.strip() for name in cells.iloc[0].fillna("")] if len(cells) else []
    # Only the first column may lack a name, since pandas saves its index so.
    if not names or not all(names[1:]):
        raise bad_header("a column has no name")
    return cells.iloc[1:].set_axis(names, axis="columns").reset_index(drop=True)


def check_header(line: str) -> None:
    """pandas takes the separator from this line alone, and would split at a letter if it found no other."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    if '"' in unquoted:
        raise bad_header("a quote in the first line is not closed on that line")
    separators = set(unquoted) & set(",;\t")
    if not separators:
        raise bad_header("the first line has no comma, semicolon or tab")
    if len(separators) > 1:
        raise bad_header("the first line has several kinds of separator outside quotes")


def bad_header(cause: str) -> ValueError:
    return ValueError(f"{cause}; the first line must name two or more columns, with no title above it")


def digest(table: Any) -> str:
    hashes = pandas.util.hash_pandas_object(table).to_numpy()
    return hashlib.sha256(hashes.tobytes() + repr(list(table.columns)).encode()).hexdigest()[:16]


def read_counter() -> tuple[int, int]:
    while not os.path.exists(COUNT_FILE):
        time.sleep(0.05)
    with open(COUNT_FILE) as file:
        pid, count = file.read().split()
    return int(pid), int(count)


def report(table: Any, counter_past: int = -1) -> None:
    """Prints this sandbox's state, once its counter has passed the given number."""
    deadline = time.monotonic() + 60
    while (counter := read_counter())[1] <= counter_past and time.monotonic() < deadline:
        time.sleep(0.05)
    with open(NOTE_FILE) as file:
        note = file.read()
    state = {
        "rows": len(table),
        "columns": [str(name) for name in table.columns],
        "digest": digest(table),
        "note": note,
        "pid": counter[0],
        "count": counter[1],
        "host": socket.gethostname(),
    }
    print(json.dumps(state))


def write_note(text: str) -> None:
    with open(NOTE_FILE, "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
