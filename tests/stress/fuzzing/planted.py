"""A reader with one of each fault, in turn, for the test of the harness."""

import ctypes
import itertools

READERS = [
    lambda: None,
    lambda: int("one"),
    lambda: {}["stray"],
    lambda: bytearray(3 << 30),
    lambda: ctypes.string_at(0),
    lambda: sum(itertools.count()),
]


def case(rng, path):
    """The file counts the cases so far, as the process does not outlive them."""
    with path.open("ab") as file:
        done = file.tell()
        file.write(b".")
    return READERS[done]


def is_clear(error):
    return type(error) is ValueError
