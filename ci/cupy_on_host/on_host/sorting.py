"""Thrust's sorts, which CuPy's wheel holds as machine code for GPUs, served by NumPy."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from on_host.driver import Array, Work, enqueue, view
from on_host.library import Dtype


def install() -> None:
    from cupy.cuda import thrust

    thrust.sort, thrust.argsort, thrust.lexsort = sort, argsort, lexsort


def sort(dtype: Dtype, data: int, keys: int, shape: Sequence[int]) -> None:
    @_queued(dtype)
    def run() -> None:
        rows = _rows(data, dtype, shape)
        rows[...] = np.take_along_axis(rows, _order(rows, len(shape)), -1)


def argsort(dtype: Dtype, indices: int, data: int, keys: int, shape: Sequence[int]) -> None:
    @_queued(dtype)
    def run() -> None:
        _rows(indices, np.dtype(np.intp), shape)[...] = _order(
            _rows(data, dtype, shape), len(shape)
        )


def lexsort(dtype: Dtype, indices: int, keys: int, count: int, length: int) -> None:
    @_queued(dtype)
    def run() -> None:
        view(indices, np.intp, [length])[:] = np.lexsort(_rows(keys, dtype, (count, length)))


def _order(rows: Array, ndim: int) -> Array:
    """One row of float32 or float64 gets a radix sort, which puts a negative NaN first."""
    if ndim > 1 or rows.dtype.char not in "fd":
        return rows.argsort(kind="stable")
    bits = rows.view(f"i{rows.itemsize}")
    return np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits).argsort(kind="stable")


def _rows(address: int, dtype: Dtype, shape: Sequence[int]) -> Array:
    return view(address, dtype, (math.prod(shape[:-1]), shape[-1]), (shape[-1], 1))


def _queued(dtype: Dtype) -> Callable[[Work], None]:
    from cupy.cuda import common, get_current_stream

    try:
        common._get_dtype_id(dtype)
    except ValueError:
        raise NotImplementedError(f"Sorting arrays with dtype '{dtype}' is not supported") from None
    return enqueue(get_current_stream().ptr)
