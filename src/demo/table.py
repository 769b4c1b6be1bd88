"""Reads a CSV file as people and spreadsheets save them, and defines the demo's steps."""

import codecs
import csv
import hashlib
import itertools
import json
import os
import re
import socket
import time
import unicodedata
from collections import Counter
from typing import Any

import pandas

SAMPLE_LINES = 200
COUNT_FILE = "/run/count"
NOTE_FILE = "/root/note.txt"
# Digits that can only be read with the first mark as decimal, and the second between thousands.
DECIMAL = r"[-\u2212(]?(\d+{0}(\d{{1,2}}|\d{{4,}})|\d{{1,3}}([{1}\s]\d{{3}})+{0}\d+)[-)]?"


def encoding_of(path: str) -> str:
    with open(path, "rb") as file:
        if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return "utf-16"
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while block := file.read(1 << 20):
                if b"\0" in block:
                    raise ValueError("it is not text; save it as CSV")
                decoder.decode(block)
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8-sig"


def layout_of(lines: list[str]) -> tuple[str, int, str | None]:
    """Returns the separator, the number of records above the header, and the decimal mark if it shows."""
    candidates = []
    for preference, separator in enumerate(",|;\t"):
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        widths = Counter(len(row) for row in rows if any(cell.strip() for cell in row))
        if not widths:
            raise ValueError("it has no rows")
        width, agreeing = max(widths.items(), key=lambda item: (item[0] > 1, item[1], item[0]))
        # A separator that splits only a few rows is just a character in the text.
        splits = width > 1 and 2 * agreeing >= min(sum(widths.values()), 20)
        score = (splits, agreeing * splits, preference if splits else -preference)
        candidates.append((score, separator, width if splits else 1, rows))
    _, separator, width, rows = max(candidates)

    # A title fills one cell of its row, and a header at least half.
    least = 1 if width == 1 else max(2, width // 2)
    # pandas saves its index under a header cell that is empty.
    filled = (
        sum(1 for cell in row if cell.strip()) + (len(row) == 2 and not row[0] and bool(row[1]))
        for row in rows
    )
    header = next((number for number, cells in enumerate(filled) if cells >= least), 0)
    if is_group_row(rows[header : header + 3]):
        header += 1
    cells = [cell.strip() for row in rows[header + 1 :] for cell in row]
    with_comma = any(re.fullmatch(DECIMAL.format(",", "."), cell) for cell in cells)
    with_point = any(re.fullmatch(DECIMAL.format(r"\.", ","), cell) for cell in cells)
    return separator, header, None if with_comma == with_point else "," if with_comma else "."


def is_group_row(rows: list[list[str]]) -> bool:
    """Whether the first of three rows is merged cells above the header, which has words above numbers."""
    if len(rows) < 3:
        return False
    groups, names, values = ([cell.strip() for cell in row] for row in rows)
    numbers = [any(re.fullmatch(r"-?[\d.,]+", cell) for cell in row) for row in (names, values)]
    return not all(groups[1:]) and len(names) == len(groups) and all(names) and numbers == [False, True]


def as_numbers(column: Any, decimal: str | None) -> Any:
    """Reads a column of numbers as spreadsheets show them. Any doubt, as over 1,234, leaves it as text."""
    marks = {".": ", ", ",": ". ", None: " "}[decimal]
    digits = rf"(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{marks}][0-9]{{3}})+)"
    if decimal:
        digits += rf"(?:[{decimal}][0-9]+)?"
    pattern = re.compile(rf"-?{digits}|{digits}-|\({digits}\)")
    numbers = {}
    for cell in column.dropna().unique():
        text = unicodedata.normalize("NFKC", str(cell)).strip().replace("\u2212", "-")
        # NFKC would also turn a superscript into a digit.
        if not pattern.fullmatch(text) or any(c.isdigit() and not c.isdecimal() for c in str(cell)):
            return column
        sign = "-" if text != text.strip("-(") else ""
        numbers[cell] = sign + re.sub(rf"[-(){marks}]", "", text).replace(",", ".")
    return pandas.to_numeric(column.map(numbers))


def without_filler(table: Any) -> Any:
    """Drops empty rows, and those with only a rule or a Markdown fence."""
    first = table.iloc[:, 0]
    alone = table.iloc[:, 1:].isna().all(axis="columns")
    rules = first[alone].astype(str).str.fullmatch(r"```\w*|[-=_]{3,}", na=False)
    filler = alone & (first.isna() | rules.astype(bool).reindex(table.index, fill_value=False))
    if not filler.any():
        return table
    table = table[~filler].reset_index(drop=True)
    # Their gaps made pandas read whole numbers as floats.
    floats = table.select_dtypes("float")
    whole = (floats.mod(1).eq(0) & floats.abs().lt(2**53)).all()
    return table.astype(dict.fromkeys(whole.index[whole], "int64"))


def read_table(path: str) -> Any:
    encoding = encoding_of(path)
    with open(path, encoding=encoding, errors="replace") as file:
        lines = list(itertools.islice(file, SAMPLE_LINES))
        # Excel's hint at the separator.
        hint = int(bool(lines) and re.fullmatch(r"sep=.\s*", lines[0]) is not None)
        separator, header, decimal = layout_of(lines[hint:])
        file.seek(0)
        table = pandas.read_csv(
            file,
            sep=separator,
            skiprows=hint + header,
            skipinitialspace=True,
            index_col=False,
            decimal=decimal or ".",
        )
    table = without_filler(table)
    for name in table:
        if pandas.api.types.infer_dtype(table[name]) == "string":
            table[name] = as_numbers(table[name], decimal)
    padding = [name for name in table if str(name).startswith("Unnamed: ") and table[name].isna().all()]
    return table.drop(columns=padding).rename(columns=lambda name: str(name).strip())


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
