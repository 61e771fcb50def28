"""Bounds on the memory and the time that a few bytes of a model can ask for."""

import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from pullback.core.interpreter import Interpreter, Params, as_tuple
from pullback.core.op import Op
from pullback.core.tensor import Tensor
from pullback.onnx.errors import ModelError

MOST_AXES = 32


class Limits(NamedTuple):
    max_elements: int = 1 << 30
    max_steps: int = 1 << 20


LIMITS = ContextVar("onnx_limits", default=Limits())  # noqa: B039


def checked_shape(sizes: Iterable[Any]) -> tuple[int, ...]:
    """An empty axis excuses no other, since indices are made for each axis on its own."""
    shape, most = tuple(map(int, sizes)), LIMITS.get().max_elements
    if len(shape) > MOST_AXES or min(shape, default=0) < 0:
        raise ModelError(f"{shape[: MOST_AXES + 1]} is not a valid shape")
    if math.prod(filter(None, shape)) > most:
        raise ModelError(f"the shape {shape} is larger than max_elements, which is {most}")
    return shape


def checked_steps(steps: int) -> int:
    if steps > (most := LIMITS.get().max_steps):
        raise ModelError(f"{steps} steps are more than max_steps, which is {most}")
    return steps


class SizeGuard(Interpreter):
    """Refuses an op with too large a result before it runs. `passed` remembers the others."""

    def __init__(self, passed: set[Any]) -> None:
        self.passed = passed

    def apply(self, op: Op, inputs: Sequence[Tensor], params: Params) -> Any:
        specs = [x._spec for x in inputs]
        if (key := (op, *specs, *params.values())) not in self.passed:
            for spec in as_tuple(op._infer(specs, params)):
                checked_shape(spec.shape)
            if len(self.passed) >= 1 << 14:
                self.passed.clear()
            self.passed.add(key)
        return self.below.apply(op, inputs, params)
