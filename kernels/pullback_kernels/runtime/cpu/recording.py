"""Launchers, run once in Python and from then on repeated in one call of native code.

A recording is a table with a row for each launch: the kernel, its tasks, the counts of its words
and of its patches, and then those. A patch adds the address of one of the replay's arrays to a
word, so a recording can serve other arrays than it was made with, and several threads at once.
"""

import bisect
import ctypes
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from pullback_kernels.runtime import faults
from pullback_kernels.runtime.cpu import jit, launches, memory, pool
from pullback_kernels.runtime.cpu.launches import CHECK, Notes, Words
from pullback_kernels.runtime.cpu.memory import DATA_FIELD
from pullback_kernels.runtime.cpu.pointers import address_of, pointer_at
from pullback_kernels.runtime.cpu.pool import call_address
from pullback_kernels.runtime.cpu.simd import INT64

Array = NDArray[Any]
Launcher = Callable[..., None]

# The most words of one launch.
MOST_WORDS = 1 << 13
# A patch's source that is no array: the launch's own words.
OWN_WORDS = -1
# A launcher keeps a recording for this many sets of strides.
MOST_LAYOUTS = 8
# Beside the time that kernels take over more bytes than this, Python's does not matter.
MOST_BYTES_TO_RECORD = 1 << 27

_FIRST_ITEM = tuple.__basicsize__


def _replay(table: Any, arrays: Any, context: Any) -> None:
    """`arrays` are Python objects. `context` is the thread's, as `_Context` lays it out."""
    fault, words, row = context + 3, context + 6, table + 1
    for _ in range(table[0]):
        count, patches = row[2], row + 4 + row[2]
        for i in range(count):
            words[i] = row[4 + i]
        for i in range(0, 2 * row[3], 2):
            if patches[i + 1] == OWN_WORDS:
                words[patches[i]] += address_of(words)
            else:
                words[patches[i]] += pointer_at(arrays[patches[i + 1]] + DATA_FIELD, table)[0]
        if row[0] != CHECK:
            call_address(context[0], context[1], context[2], row[0], row[1], words)
        else:
            indices = pointer_at(words[4], table)
            for i in range(words[3]):
                if indices[i] < words[1] or indices[i] >= words[2]:
                    fault[0], fault[1], fault[2] = words[0], indices[i], words[2]
                    return
        row = patches + 2 * row[3]


@functools.cache
def _native_replay() -> Any:
    word = ctypes.c_int64
    return ctypes.CFUNCTYPE(None, word, word, word)(jit.load(_replay, (INT64,) * 3, direct=3))


class _Context(threading.local):
    """How to reach the pool (three words), the fault that a check found (three), then a launch."""

    def __init__(self) -> None:
        self.words = np.zeros(6 + MOST_WORDS, INT64)
        self.address = memory.address(self.words)
        self.pool: Any = None


_context = _Context()


class _Spans:
    """Finds which of some disjoint arrays holds an address."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        self.spans = sorted((*byte_bounds(x), i) for i, x in enumerate(arrays) if x.size)

    def find(self, array: Array) -> int | None:
        at = bisect.bisect(self.spans, (memory.address(array), math.inf))
        inside = at and memory.address(array) < self.spans[at - 1][1]
        return self.spans[at - 1][2] if inside else None


class Recording:
    """The launches that these functions would make. None is made now.

    `replay(arrays)` makes them with other arrays and scalars in place of those in `moving`, which
    are disjoint. It keeps every other array alive, apart from those that are `borrowed`.
    """

    def __init__(
        self,
        launchers: Sequence[Callable[[], None]],
        moving: Sequence[Any] = (),
        borrowed: Sequence[Array] = (),
    ) -> None:
        self._kept: list[Array] = []
        self._moving, self._borrowed = moving, _Spans(borrowed)
        self._moving_spans = _Spans([x if type(x) is np.ndarray else np.empty(0) for x in moving])
        rows, most_bytes = [], 0
        for launcher in launchers:
            launches.thread.notes = notes = Notes()
            try:
                launcher()
            finally:
                launches.thread.notes = None
            # One launcher's workspace is free when the next starts.
            sizes = [x.nbytes + -x.nbytes % memory.ALIGNMENT for x in notes.workspaces]
            starts, most_bytes = np.cumsum([0, *sizes]).tolist(), max(most_bytes, sum(sizes))
            rows += [self._row(*launch, notes.workspaces, starts) for launch in notes.launches]
        del self._moving, self._borrowed, self._moving_spans
        self._table = np.array([len(rows), *(word for row in rows for word in row)], INT64)
        self._address, self._checks = memory.address(self._table), CHECK in [r[0] for r in rows]
        shape = (max(most_bytes, memory.SMALLEST_POOLED),)
        self._workspace = memory.allocator(shape, np.dtype(np.uint8)) if most_bytes else None
        self._run = _native_replay()

    def _row(
        self, function: int, tasks: int, given: Words, workspaces: list[Array], starts: list[int]
    ) -> list[int]:
        words, patches, temporary = list(given), [], _Spans(workspaces)
        for i, word in enumerate(words):  # which grows by each nested list
            source: int | None = None
            if type(word) is list:
                words[i], source = 8 * len(words), OWN_WORDS
                words += word
            elif type(word) is not np.ndarray:
                found = (n for n, x in enumerate(self._moving) if x is word)
                source = None if isinstance(word, int) else next(found, None)
                words[i] = launches.as_integer(word) if source is None else 0
            elif (source := self._moving_spans.find(word)) is not None:
                words[i] = memory.address(word) - memory.address(self._moving[source])
            elif (own := temporary.find(word)) is not None:
                offset = memory.address(word) - memory.address(workspaces[own])
                words[i], source = starts[own] + offset, len(self._moving)
            else:
                words[i] = memory.address(word)
                self._kept += [word] * (self._borrowed.find(word) is None)
            patches += [] if source is None else [i, source]
        assert len(words) <= MOST_WORDS
        return [function, tasks, len(words), len(patches) // 2, *words, *patches]

    def replay(self, arrays: tuple[Any, ...] = ()) -> None:
        context = _context
        if context.pool is not pool.current or context.pool is None:
            context.words[:3], context.pool = pool.entry(), pool.current
        if self._workspace is not None:
            arrays = (*arrays, self._workspace())
        self._run(self._address, id(arrays) + _FIRST_ITEM, context.address)
        if self._checks and context.words[3]:
            code, value, limit = context.words[3:6].tolist()
            context.words[3] = 0
            faults.raise_fault(code, value, limit)


def shortcut(launcher: Launcher) -> Callable[[tuple[Any, ...]], None]:
    """`launcher(*arrays)` for arrays of one set of shapes and dtypes, without its Python.

    The first call with each set of strides is a plain one, since many are never repeated.
    """
    replays: dict[tuple[Any, ...], Any] = {}

    def run(arrays: tuple[Any, ...]) -> None:
        layout = tuple([x.strides for x in arrays])
        replay = replays.get(layout)
        if replay is None:
            spans = (byte_bounds(x) for x in arrays if type(x) is np.ndarray)
            if layout not in replays or sum(b - a for a, b in spans) > MOST_BYTES_TO_RECORD:
                if len(replays) >= MOST_LAYOUTS:
                    replays.clear()
                replays[layout] = None
                return launcher(*arrays)
            moving = [*map(_stand_in, arrays)]
            replay = replays[layout] = Recording([lambda: launcher(*moving)], moving).replay
        return replay(arrays)

    return run


def _stand_in(x: Any) -> Any:
    """The same layout, over memory of its own that is never touched."""
    if type(x) is not np.ndarray:
        # A scalar is known by its identity, which NumPy's two booleans do not have to themselves.
        return np.uint8(x) if x.dtype == bool else np.array(x)[()]
    low, high = byte_bounds(x)
    buffer = np.empty(high - low, np.uint8)
    return np.ndarray(x.shape, x.dtype, buffer, memory.address(x) - low, x.strides)
