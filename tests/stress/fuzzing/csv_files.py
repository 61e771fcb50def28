"""Tables with odd cells, shapes, encodings and options, for `read_csv` and `decode_csv`."""

import re

import numpy as np

import pullback as pb
from tests.stress.fuzzing.damage import edit, sometimes_damaged

COLUMNS = [
    ["1", "-20", "300"],
    ["0.5", "1e3", "-2.25", ""],
    ["true", "FALSE"],
    ["ann", "Zoë", '"a, b"', '"two\nlines"'],
]
CELLS = [
    *("", " ", "NA", "nan", "-inf", "007", "1,5", "1.234", "1,234", "1 000", "1'000.5", "−3", "+"),
    *("9" * 19, "9" * 20, "9" * 5000, "1e999", "1e-999", "0e999999999", "1e" + "9" * 30, "١٢", "²"),
    *('"', '""', '"a"b', "\r", "\n\n", "\0", "\ufeff", "\u2028", "\ud800", "#", "Total", "sep=;"),
    *("1,000" * 2000, "x" * 200_000, "İnf"),
]
DTYPES = [str, "bool", "int8", "uint64", "float16", "bfloat16", "float64", "complex64"]
OPTIONS = {
    "delimiter": [",", ";", " ", "\t", "1", "\0", "ab"],
    "decimal": [".", ","],
    "header": [1, 2, 3, 10**6, 10**30],
    "names": [["a"], ["a", "b", "c"]],
    "last_row": [1, 2, 5, 10**30],
    "blank_rows": ["skip", "missing"],
    "missing": ["1", ["ann", "x"]],
    "encoding": ["utf-8", "cp1252", "utf-16", "utf-7", "hex", "unheard of"],
}
DEFAULTS = [
    [0.0],
    [0],
    [False],
    [""],
    ["none"],
    [],
    np.int8([1]),
    np.float16([]),
    np.array([], str),
]


def table(rng):
    columns = rng.choices(COLUMNS, k=rng.randint(1, 4))
    rows = [[f"c{i}" for i in range(len(columns))]]
    rows += [[rng.choice(column) for column in columns] for _ in range(rng.randint(0, 6))]
    for _ in range(rng.randint(0, 3)):
        if rows and rng.random() < 0.7:
            edit(rng, rng.choice(rows), lambda _: rng.choice(CELLS))
        else:
            edit(rng, rows, lambda _: rng.choices(CELLS, k=rng.randint(0, 2)))
    return rows


def lopsided(rng):
    """A small file whose rows times columns, or rows times longest cell, is huge."""
    n = 20_000
    wide = rng.choice([["a", *[""] * n, "b"], [f"c{i}" for i in range(n)], ["x" * 100_000]])
    many = [rng.choice([[], ["a"], ["1"], ["a", "b"]])] * n
    return rng.choice([[wide, *many, wide], [["name"], wide, *many]])


def case(rng, path):
    rows = lopsided(rng) if rng.random() < 0.01 else table(rng)
    delimiter = rng.choice(",,;\t|")
    records = [delimiter.join(row) for row in rows]
    if rng.random() < 0.25:
        defaults = rng.choices(DEFAULTS, k=len(rows[-1]) if rows else 1)
        return lambda: pb.io.decode_csv(records[1:], defaults, delimiter)
    encoding = rng.choice(["utf-8"] * 5 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
    text = rng.choice(["\n", "\r\n", "\r"]).join([*records, ""])
    path.write_bytes(sometimes_damaged(rng, text.encode(encoding, "surrogatepass")))
    options = {key: rng.choice(values) for key, values in OPTIONS.items() if rng.random() < 0.1}
    if len(rows) > 1000:
        options = rng.choice([{}, {"header": 1}, {"header": 1, "blank_rows": "missing"}])
    elif rng.random() < 0.3:
        options["dtypes"] = {"c0": rng.choice(DTYPES)}

    def read():
        assert len({len(column) for column in pb.io.read_csv(path, **options).values()}) == 1

    return read


def is_clear(error):
    """It says where in the file, or which option."""
    words = "|".join(["row", "line", "zero bytes", "dtypes", "a column", *OPTIONS])
    clear = re.match(rf"(read_csv: \S+|decode_csv): .*({words})", str(error), re.S)
    return type(error) in (ValueError, TypeError) and bool(clear)
