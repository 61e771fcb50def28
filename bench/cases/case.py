"""One row of the benchmark, and pieces to make it from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Run = Callable[[], Any]

LARGE = 1 << 24


class Case(NamedTuple):
    """`ours` and `peer` take the inputs on their device, do any setup, and give what to time."""

    name: str
    inputs: Callable[[], list[Array]]
    ours: Callable[..., Run]
    peer: Callable[..., Run]
    # The bytes that must be read and written, or else the floating-point operations.
    bytes: int = 0
    flops: int = 0


def normal(*shapes: tuple[int, ...]) -> Callable[[], list[Array]]:
    return lambda: [
        np.random.default_rng(len(s) + i).standard_normal(s, "f") for i, s in enumerate(shapes)
    ]


def call(function: Callable[..., Any]) -> Callable[..., Run]:
    return lambda *inputs: lambda: function(*inputs)
