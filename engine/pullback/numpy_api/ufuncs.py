"""NumPy's ufuncs and their methods, as our functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import pullback as pb

Function = Callable[..., Any]

# NumPy has the standard's names too.
_CALLS: dict[Any, Function] = {
    getattr(np, name): getattr(pb, name)
    for name in pb.__all__
    if isinstance(vars(np).get(name), np.ufunc)
}
_CALLS |= {
    np.fabs: pb.abs,
    np.rint: pb.round,
    np.exp2: lambda x: pb.pow(2.0, x),
    np.divmod: lambda a, b: (pb.floor_divide(a, b), pb.remainder(a, b)),
}
_CALLS[np.deg2rad] = _CALLS[np.radians] = lambda x: x * (math.pi / 180)
_CALLS[np.rad2deg] = _CALLS[np.degrees] = lambda x: x * (180 / math.pi)
_REDUCTIONS: dict[Any, Function] = {
    np.add: pb.sum,
    np.multiply: pb.prod,
    np.maximum: pb.max,
    np.minimum: pb.min,
    np.logical_and: pb.all,
    np.logical_or: pb.any,
    np.logaddexp: pb.logsumexp,
}
_SCANS: dict[Any, Function] = {np.add: pb.cumulative_sum, np.multiply: pb.cumulative_prod}


def cast(x: Any, dtype: Any) -> Any:
    return x if dtype is None else pb.astype(x, dtype)


@functools.cache
def ufunc_method(ufunc: Any, method: str) -> Function | None:
    if method == "__call__":
        return _CALLS.get(ufunc)
    if method == "reduce" and ufunc in _REDUCTIONS:
        return lambda x, axis=0, dtype=None, keepdims=False: _REDUCTIONS[ufunc](
            cast(x, dtype), axis=axis, keepdims=keepdims
        )
    if method == "accumulate" and ufunc in _SCANS:
        return lambda x, axis=0, dtype=None: _SCANS[ufunc](x, axis=axis, dtype=dtype)
    if method == "outer" and ufunc in _CALLS:
        return lambda a, b: _CALLS[ufunc](np.reshape(a, np.shape(a) + (1,) * np.ndim(b)), b)
    return None
