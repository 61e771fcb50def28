"""Index array `i` names places along axis `i`, from the end if negative. They broadcast."""

from collections.abc import Sequence

from pullback_kernels.runtime import faults
from pullback_kernels.runtime.arrays import Array, namespace

Shape = tuple[int, ...]

BAD_INDEX = faults.Check("gather: index {value} is out of range for an axis of size {limit}")
BAD_TARGET = faults.Check("scatter: index {value} is out of range for an axis of size {limit}")


def gather(x: Array, *indices: Array) -> Array:
    return x[_checked(BAD_INDEX, indices, x.shape)]


def scatter_add(values: Array, *indices: Array, shape: Shape) -> Array:
    """Zeros of `shape`, with `values` added at the indices."""
    xp, places = namespace(values), _checked(BAD_TARGET, indices, shape)
    if values.dtype.kind == "c":
        parts = (scatter_add(part, *indices, shape=shape) for part in (values.real, values.imag))
        return next(parts) + 1j * next(parts)
    total = xp.zeros(shape, values.dtype if values.itemsize >= 4 else "float32")
    xp.add.at(total, places, values.astype(total.dtype, copy=False))
    return total


def scatter_max(values: Array, *indices: Array, shape: Shape) -> Array:
    """Zeros of `shape`, raised to the unsigned `values` at the indices."""
    xp = namespace(values)
    largest = xp.zeros(shape, values.dtype)
    xp.maximum.at(largest, _checked(BAD_TARGET, indices, shape), values)
    return largest


def _checked(check: faults.Check, indices: Sequence[Array], shape: Shape) -> tuple[Array, ...]:
    return tuple(check.clamp(index, -n, n) for index, n in zip(indices, shape, strict=False))
