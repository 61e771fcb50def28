"""Elementwise ops that write straight into variables."""

from collections.abc import Sequence
from typing import Any

from pullback.core import convert
from pullback.core.interpreter import as_tuple, top
from pullback.core.tensor import Tensor
from pullback.core.variable import Variable
from pullback.ops.arithmetic import where
from pullback.ops.elementwise import Elementwise
from pullback.ops.registry import builtin

copy_op = builtin(
    Elementwise("copy", lambda x: x, 1, samples=lambda rng: [rng.normal(size=(3, 37))])
)
unless_faulty = builtin(
    Elementwise(
        "unless_faulty",
        lambda fault, old, new: where(fault != 0, old, new),
        samples=lambda rng: [(fault, *rng.normal(size=(2, 37))) for fault in (0, 3)],
    )
)

_guarded: dict[tuple[Elementwise, int], Elementwise] = {}


def update(targets: Sequence[Variable], op: Elementwise, *inputs: Any) -> None:
    """Gives each target an output of `op(*inputs)`, in place if nothing else can see its memory.

    Inputs are tensors, variables, and Python numbers, which take the first target's dtype.
    After an error on the device that the host has not yet seen, the targets keep their values.
    """
    first = targets[0]
    operands = [
        x if isinstance(x, (Tensor, Variable)) else convert.scalar(op.name, x, first.dtype)
        for x in inputs
    ]
    fault = first.device.fault_flag(first._value._data)
    if fault is not None:
        op = _unless_faulty(op, len(targets))
        operands = [convert.wrap(fault, first.device), *targets, *operands]
    top().update(targets, op, operands)


def _unless_faulty(op: Elementwise, targets: int) -> Elementwise:
    def formula(fault: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        new = as_tuple(top().apply(op, rest[targets:], {}))
        return tuple(where(fault != 0, *pair) for pair in zip(rest, new, strict=False))

    if (op, targets) not in _guarded:
        _guarded[op, targets] = Elementwise(op.name, formula)
    return _guarded[op, targets]
