"""Launching a Numba function on the pool."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback_kernels.runtime.cpu import jit, pool
from pullback_kernels.runtime.cpu.memory import address


class Kernel:
    """`kernel(tasks, *args)` runs `function(task, scratch, *args)` for each task.

    Arguments are ints, named tuples of ints, and arrays, which arrive as pointers.
    """

    def __init__(self, function: Callable[..., None], variant: Any = ()) -> None:
        self._function, self._variant = function, variant
        self._compiled: dict[tuple[Any, ...], int] = {}

    def __call__(self, tasks: int, *args: Any) -> None:
        kinds: list[Any] = []
        words: list[int] = []
        for arg in args:
            kind = type(arg)
            if kind is np.ndarray:
                kinds.append(arg.dtype)
                words.append(address(arg))
            else:
                kinds.append(kind)
                words.extend((arg,) if kind is int else arg)
        key = tuple(kinds)
        if key not in self._compiled:
            signature = (int, np.dtype(np.uint8), *key)
            self._compiled[key] = jit.load(self._function, signature, 2, self._variant)
        pool.run(self._compiled[key], tasks, struct.pack(f"{len(words)}q", *words), args)


def specialized(make: Callable[..., Callable[..., None]]) -> Callable[..., Kernel]:
    """Decorates a function that takes compile-time constants and defines a kernel over them."""
    return functools.cache(lambda *constants: Kernel(make(*constants), constants))


@jit.helper
def share(task: int, tasks: int, total: int) -> tuple[int, int]:
    """The part of `range(total)` that falls to this task."""
    return total * task // tasks, total * (task + 1) // tasks
