"""Copies and zeros for launchers. They are kernels, so that a recording repeats them."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback_kernels.elementwise import cpu
from pullback_kernels.elementwise.formula import Formula
from pullback_kernels.elementwise.layout import Access, Layout
from pullback_kernels.runtime.cpu import simd
from pullback_kernels.runtime.cpu.launches import workspace
from pullback_kernels.runtime.cpu.pointers import Pointer, store
from pullback_kernels.runtime.cpu.simd import Value


def assign(target: NDArray[Any], source: Any) -> NDArray[Any]:
    """`target[...] = source`, for any strides, and one dtype of up to 8 bytes."""
    if target.size:
        bits = np.dtype(f"u{target.itemsize}")
        arrays = source.view(bits), target.view(bits)
        cpu.prepare(_copy(bits), target.shape, cpu.described(arrays), _Placing, math.inf).start(
            arrays
        )
    return target


def clear(target: NDArray[Any]) -> NDArray[Any]:
    return assign(target, target.dtype.type(0))


def contiguous(x: NDArray[Any]) -> NDArray[Any]:
    return x if x.flags.c_contiguous else assign(workspace(x.shape, x.dtype), x)


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return clear(workspace(shape, dtype))


@functools.cache
def _copy(dtype: np.dtype[Any]) -> Formula:
    return Formula("copy", (dtype,), [], (0,))


class _Placing(cpu.Loop):
    """The layout describes the target as one more input."""

    def __init__(self, formula: Formula, layout: Layout, words: Pointer) -> None:
        super().__init__(formula, layout, words)
        self.target, self.has_gaps = self.arrays.pop(), layout.access[1] is Access.STRIDED

    def row(self, task: Value, offsets: dict[int, Any], position: Value, length: Value) -> None:
        target = self.target + offsets.get(1, 0)
        if not self.has_gaps:
            for column, count in self.vectors(length):
                store(target + column, self.results(offsets, column, count)[0], count)
            return
        source, steps = self.arrays[0] + offsets.get(0, 0), self.strides.get(0, [0])
        for column in simd.loop(0, length):
            target[column * self.strides[1][-1]] = source[column * steps[-1]]
