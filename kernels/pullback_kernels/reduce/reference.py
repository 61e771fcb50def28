"""Reductions by the array library. `axes` is sorted and not negative."""

from typing import Any

import numpy as np

from pullback_kernels.runtime.arrays import Array

Axes = tuple[int, ...]

# So few terms lose no accuracy that matters, and widening them would double the time.
SHORT_SUM = 64
_add_up = np.add.reduce


def sum(x: Array, *, axes: Axes, keepdims: bool) -> Array:
    if type(x) is np.ndarray and x.size <= SHORT_SUM and x.dtype.char in "fd":
        return _add_up(x, axes, out=..., keepdims=keepdims)
    return x.sum(axis=axes, dtype=_wide(x), keepdims=keepdims).astype(x.dtype, copy=False)


def cumulative_sum(x: Array, *, axis: int) -> Array:
    return x.cumsum(axis=axis, dtype=_wide(x)).astype(x.dtype, copy=False)


def cumulative_prod(x: Array, *, axis: int) -> Array:
    return x.cumprod(axis=axis, dtype=x.dtype)


def _wide(x: Array) -> Any:
    # NumPy adds along outer axes one row at a time, which stalls in float32 at 2**24.
    return x.dtype if x.dtype.kind in "biu" else np.promote_types(x.dtype, np.float64)


def max(x: Array, *, axes: Axes, keepdims: bool) -> Array:
    return x.max(axis=axes, keepdims=keepdims)


def min(x: Array, *, axes: Axes, keepdims: bool) -> Array:
    return x.min(axis=axes, keepdims=keepdims)
