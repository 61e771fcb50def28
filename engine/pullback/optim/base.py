"""What all optimizers share."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from pullback.autodiff.tape import Tape
from pullback.core import live
from pullback.core.tensor import Tensor
from pullback.core.variable import Variable
from pullback.errors import DtypeError
from pullback.ops.creation import zeros


def in_range(optimizer: object, name: str, value: float, below: float = math.inf) -> float:
    if not 0 <= value < below:
        raise ValueError(f"{type(optimizer).__name__}: {name} is {value}, not in [0, {below})")
    return float(value)


class Optimizer:
    """Moves variables against their gradients. A subclass defines `apply_dense`."""

    # The learning rate, which may be set between steps.
    lr = live.Number(in_range)

    def __init__(self, lr: float) -> None:
        self.lr = lr
        self._slots: dict[Variable, dict[str, Variable]] = {}

    def compute_gradients(
        self, loss_fn: Callable[[], Any], variables: Iterable[Variable]
    ) -> list[tuple[Tensor, Variable]]:
        """The pairs of gradient and variable for `loss_fn()`, to be edited or applied."""
        variables = list(variables)
        with Tape() as tape:
            loss = loss_fn()
        return list(zip(tape.gradient(loss, variables), variables, strict=True))

    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        """Takes one step for each `(gradient, variable)`. If any pair is wrong, none is applied."""
        for gradient, variable in [_checked(pair) for pair in pairs]:
            self.apply_dense(gradient, variable)

    def apply_dense(self, gradient: Tensor, variable: Variable) -> None:
        """Updates one variable from a gradient of its shape, dtype and device."""
        raise NotImplementedError(f"{type(self).__name__} must define apply_dense")

    def slot(self, variable: Variable, name: str, shape: Any = None, dtype: Any = None) -> Variable:
        """The state of this name that goes with a variable. It starts as zeros."""
        slots = self._slots.setdefault(variable, {})
        if name not in slots:
            shape = variable.shape if shape is None else shape
            slots[name] = Variable(zeros(shape, dtype or variable.dtype, device=variable.device))
        return slots[name]


def _checked(pair: tuple[Any, Variable]) -> tuple[Tensor, Variable]:
    gradient, variable = pair
    if not isinstance(variable, Variable):
        raise TypeError(
            "apply_gradients: takes pairs of (gradient, variable), but the second of a pair is "
            f"{type(variable).__name__}"
        )
    if not variable._spec.inexact:
        raise DtypeError(f"apply_gradients: {variable._label()} is {variable.dtype}, not a float")
    return variable._conform("apply_gradients", gradient), variable
