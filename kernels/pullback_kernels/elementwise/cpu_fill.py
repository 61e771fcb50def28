"""Copies and zeros for launchers. They are kernels, so that a recording repeats them."""

import functools
from typing import Any

from numpy.typing import NDArray

from pullback_kernels.elementwise import cpu
from pullback_kernels.elementwise.formula import Dtype, Formula
from pullback_kernels.runtime.cpu.launches import workspace


@functools.cache
def _copy(dtype: Dtype) -> Formula:
    return Formula("copy", (dtype,), [], (0,))


def assign(target: NDArray[Any], source: Any) -> NDArray[Any]:
    """`target[...] = source`, for a contiguous target."""
    cpu.run(_copy(target.dtype), source, target)
    return target


def clear(target: NDArray[Any]) -> NDArray[Any]:
    return assign(target, target.dtype.type(0))


def contiguous(x: NDArray[Any]) -> NDArray[Any]:
    return x if x.flags.c_contiguous else assign(workspace(x.shape, x.dtype), x)


def zeros(shape: tuple[int, ...], dtype: Dtype) -> NDArray[Any]:
    return clear(workspace(shape, dtype))
