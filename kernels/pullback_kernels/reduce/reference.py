"""Reductions by the array library. `axes` is sorted and not negative."""

import numpy as np

from pullback_kernels.runtime.arrays import Array

Axes = tuple[int, ...]


def sum(x: Array, *, axes: Axes, keepdims: bool) -> Array:
    # NumPy adds along outer axes one row at a time, which stalls in float32 at 2**24.
    wide = np.promote_types(x.dtype, np.float64) if x.dtype.kind in "fc" else x.dtype
    return x.sum(axis=axes, dtype=wide, keepdims=keepdims).astype(x.dtype, copy=False)


def max(x: Array, *, axes: Axes, keepdims: bool) -> Array:
    return x.max(axis=axes, keepdims=keepdims)


def min(x: Array, *, axes: Axes, keepdims: bool) -> Array:
    return x.min(axis=axes, keepdims=keepdims)
