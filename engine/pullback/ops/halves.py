"""Lets a function of several ops take half precision, and round only its result."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from pullback.core import convert, dtypes
from pullback.core.tensor import Tensor
from pullback.core.variable import Variable

Function = TypeVar("Function", bound=Callable[..., Any])


def in_float32(f: Function) -> Function:
    """Where the float arrays among the arguments are all of one half dtype, `f` gets float32."""

    def is_float(x: Any) -> bool:
        return isinstance(x, Tensor | Variable | np.ndarray) and x.dtype.kind in "fcV"

    def wide(x: Any) -> Any:
        return x.astype(dtypes.float32) if is_float(x) else x

    @functools.wraps(f)
    def rounded_once(*args: Any, **named: Any) -> Any:
        found = {x.dtype for x in (*args, *named.values()) if is_float(x)}
        if len(found) != 1 or (dtype := found.pop()).itemsize != 2:
            return f(*args, **named)
        result = f(*map(wide, args), **{name: wide(x) for name, x in named.items()})
        return convert.narrowed(result, dtypes.as_dtype(dtype))

    return cast(Function, rounded_once)
