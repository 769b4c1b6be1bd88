"""Tables as people save them. This runs in a guest, after the demo's table.py has defined `read_table`."""

import tempfile

CLEAN = 'city,rain mm\nKöln,12.5\n"Bonn, Süd",007\n'
SAME = [
    CLEAN,
    "\ufeff" + CLEAN.replace("\n", "\r\n"),
    CLEAN.replace("\n", "\r"),
    "\n" + CLEAN + "\n\n",
    "city;rain mm\nKöln;12.5\nBonn, Süd;007",
    "city\train mm\nKöln\t12.5\nBonn, Süd\t007\n",
    '"city", "rain mm"\n"Köln", "12.5"\n"Bonn, Süd", "007"\n',
    ',,\ncity ,rain mm,\nKöln,12.5,\n,,\n"Bonn, Süd",007,\n',
]
REFUSED = [
    (CLEAN.encode("cp1252"), "not UTF-8"),
    (CLEAN.encode("utf-16"), "not UTF-8"),
    (b"name\nann\nnina\n", "no comma, semicolon or tab"),
    (b"Rainfall 2024\ncity,mm\nUlm,3\n", "no title above"),
    (b"Rainfall 2024,\ncity,mm\nUlm,3\n", "a column has no name"),
    (b"Rainfall, 2024\ncity;mm\nUlm;3\n", "no row has as many cells"),
    (b"city;rain, mm\nUlm;3,5\n", "several kinds of separator"),
    (b'city,"rain\nmm"\nUlm,3\n', "quote in the first line"),
    (b"city,mm\nUlm,3\nBonn,7,25\n", "line 3"),
    (b",\n,\n", "a column has no name"),
]


def outcome(contents):
    with tempfile.NamedTemporaryFile() as file:
        file.write(contents)
        file.flush()
        try:
            table = read_table(file.name)  # noqa: F821
        except ValueError as error:
            return str(error)
    return [list(table.columns), *table.values.tolist()]


for text in SAME:
    found = outcome(text.encode())
    assert found == [["city", "rain mm"], ["Köln", "12.5"], ["Bonn, Süd", "007"]], (text, found)
for contents, cause in REFUSED:
    found = outcome(contents)
    assert cause in found, (contents, found)
print("checked")
