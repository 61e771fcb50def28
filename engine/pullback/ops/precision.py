"""How `pb.precision` reaches a kernel: as a param, which backward rules and graphs then keep."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from pullback.core import dtypes, settings
from pullback.core.interpreter import NO_PARAMS, Params
from pullback.core.tensor import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def precision_params(*inputs: Tensor) -> Params:
    """`{"precision": ...}` where it lets a kernel do anything else, and otherwise nothing."""
    chosen = settings.current().precision
    if chosen == "full" or inputs[0].dtype != dtypes.float32:
        return NO_PARAMS
    on_gpu = any(x._device is not None and x._device.kind == "cuda" for x in inputs)
    return {"precision": chosen} if on_gpu else NO_PARAMS


def in_full_precision(f: Callable[P, T]) -> Callable[P, T]:
    """Products in `f` round only if their own params say so, whatever block `f` is called in."""

    @functools.wraps(f)
    def exact(*args: P.args, **kwargs: P.kwargs) -> T:
        if settings.current().precision == "full":
            return f(*args, **kwargs)
        with settings.changed(precision="full"):
            return f(*args, **kwargs)

    return exact
