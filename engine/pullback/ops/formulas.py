"""Turns a function written in elementwise ops into a formula, by running it on placeholders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from pullback.core import convert, dtypes, settings
from pullback.core.dtypes import Dtype
from pullback.core.interpreter import BOTTOM, Interpreter, Params, Tracer, as_tuple, on_top
from pullback.core.op import Op
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor, new_id
from pullback.devices import CPU
from pullback.errors import NoValueError
from pullback.ops.creation import full_op, identity_op, stop_gradient_op
from pullback_kernels.elementwise.formula import Formula, Step


class _Placeholder(Tracer):
    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


class _Recorder(Interpreter):
    def __init__(self, inputs: int) -> None:
        self.inputs, self.first_id = inputs, new_id()
        # In order, and equal steps are one.
        self.steps: dict[Step, int] = {}

    def apply(self, op: Op, inputs: Sequence[Tensor], params: Params) -> Any:
        from pullback.ops.elementwise import Elementwise, Primitive  # which imports this module

        if isinstance(op, Primitive):
            dtype = op.result_dtype([x.dtype for x in inputs], params)
            step = Step(op.primitive, tuple(map(self.number_of, inputs)), dtype)
            return _placeholder(self._add(step), dtype)
        if op is identity_op or op is stop_gradient_op:
            return inputs[0]._holding(inputs[0]._data)
        if isinstance(op, Elementwise):
            # So that `where(c, 0.1, 1.0)` loses nothing in a float64 formula.
            floats = [dtypes.real_part(x.dtype) for x in inputs if x._spec.inexact]
            widest = max(floats, key=lambda dtype: dtype.itemsize, default=dtypes.float32)
            with settings.changed(default_float=widest):
                return op._compose(inputs, params)
        if op is full_op and not params["shape"]:
            step = Step("constant", (), params["dtype"], params["value"])
            return _placeholder(self._add(step), step.dtype)
        raise TypeError(f"a formula may only use elementwise ops, and {op.name} is not one")

    def number_of(self, tensor: Tensor) -> int:
        if isinstance(tensor._data, _Placeholder):
            return tensor._data.number
        # An older tensor could be one whose gradient is wanted.
        if tensor.ndim or (tensor._device is not None and tensor._id < self.first_id):
            raise TypeError("a formula cannot close over a tensor: make it one of its inputs")
        value = np.asarray(BOTTOM.concrete(tensor, None)._data)
        return self._add(Step("constant", (), tensor.dtype, value.tobytes()))

    def _add(self, step: Step) -> int:
        return self.steps.setdefault(step, self.inputs + len(self.steps))

    def read(self, variable: Any) -> NoReturn:
        raise TypeError("a formula cannot close over a variable: make it one of its inputs")

    def concrete(self, tensor: Tensor, use: str | None) -> NoReturn:
        raise NoValueError(
            "a formula has no values to branch on or convert. "
            "Use pb.where instead of `if`, and pb.exp instead of math.exp"
        )

    def follows(self, tensor: Tensor) -> bool:
        return False


def _placeholder(number: int, dtype: Dtype) -> Tensor:
    return Tensor(_Placeholder(number), Spec.of((), dtype), CPU, new_id())


def trace_formula(op: Op, inputs: Sequence[Dtype], params: Params) -> Formula:
    recorder = _Recorder(len(inputs))
    recorder.below = BOTTOM
    with on_top(recorder), settings.changed(device=CPU):
        placeholders = [_placeholder(number, dtype) for number, dtype in enumerate(inputs)]
        results = as_tuple(recorder.apply(op, placeholders, params))
        outputs = tuple(map(recorder.number_of, convert.operands(op.name, *results)))
    return Formula(op.name, tuple(inputs), list(recorder.steps), outputs)
