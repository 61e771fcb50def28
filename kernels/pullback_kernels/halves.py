"""References that multiply matrices of float16 or bfloat16."""

import functools
from collections.abc import Callable
from typing import Any

from pullback_kernels.runtime.arrays import Array


def halves_in_float32(reference: Callable[..., Array]) -> Callable[..., Array]:
    """CuPy has no batched product of bfloat16. The engine rounds the result to the op's dtype."""

    @functools.wraps(reference)
    def widened(*arrays: Array, **params: Any) -> Array:
        if arrays[0].itemsize == 2 and arrays[0].dtype.kind not in "iu":
            arrays = tuple(x.astype("float32") for x in arrays)
        return reference(*arrays, **params)

    return widened
