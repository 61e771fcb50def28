"""Launching a Numba function on the pool."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback_kernels.runtime.cpu import jit
from pullback_kernels.runtime.cpu.launches import launch
from pullback_kernels.runtime.cpu.simd import INT64


class Kernel:
    """`kernel(tasks, *args)` runs `function(task, scratch, *args)` for each task.

    Arguments are ints, named tuples of ints, arrays, which arrive as pointers, and lists of words,
    which arrive as a pointer to int64.
    """

    def __init__(self, function: Callable[..., None], variant: Any = ()) -> None:
        self._function, self._variant = function, variant
        self._compiled: dict[tuple[Any, ...], int] = {}

    def __call__(self, tasks: int, *args: Any) -> None:
        kinds: list[Any] = []
        words: list[Any] = []
        for arg in args:
            kind = type(arg)
            kinds.append(arg.dtype if kind is np.ndarray else INT64 if kind is list else kind)
            words.extend(arg if isinstance(arg, tuple) else (arg,))
        key = tuple(kinds)
        if key not in self._compiled:
            signature = (int, np.dtype(np.uint8), *key)
            self._compiled[key] = jit.load(self._function, signature, 2, self._variant)
        launch(self._compiled[key], tasks, words)


def specialized(make: Callable[..., Callable[..., None]]) -> Callable[..., Kernel]:
    """Decorates a function that takes compile-time constants and defines a kernel over them."""
    return functools.cache(lambda *constants: Kernel(make(*constants), constants))


@jit.helper
def share(task: int, tasks: int, total: int) -> tuple[int, int]:
    """The part of `range(total)` that falls to this task."""
    return total * task // tasks, total * (task + 1) // tasks
