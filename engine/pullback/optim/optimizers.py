"""The built-in optimizers, with PyTorch's rules and defaults."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

from pullback.core import convert, dtypes, live
from pullback.core.interpreter import NO_PARAMS, as_tuple, top
from pullback.core.spec import Spec
from pullback.core.tensor import Operand, Tensor
from pullback.core.variable import Variable
from pullback.core.weak import WeakFloat
from pullback.ops.elementwise import Elementwise
from pullback.ops.gather import gather_op
from pullback.ops.update import update
from pullback.optim import checks, rules
from pullback.optim.base import Optimizer
from pullback.optim.rows import totals, write_rows
from pullback.optim.schedules import Schedule
from pullback.optim.state import Record, entry, require_match

# An op of `rules`, the names of its slots, and its numbers after the rate and the weight decay.
Step = tuple[Elementwise, tuple[str, ...], tuple[Any, ...]]


class _Fused(Optimizer):
    """Applies one elementwise rule, to a whole variable or to some of its rows."""

    weight_decay = live.Setting(checks.not_negative)
    # The slots that every step makes, whatever the hyperparameters.
    _always_kept: ClassVar[tuple[str, ...]] = ()

    def __init__(self, lr: float | Schedule, weight_decay: float) -> None:
        super().__init__(lr)
        self.weight_decay = weight_decay

    @abstractmethod
    def _begin_step(self, variable: Variable) -> Step: ...

    def apply_dense(self, gradient: Tensor, variable: Variable) -> None:
        op, state, numbers = self._prepare(variable)
        update(state, op, *state, gradient, *numbers)

    def apply_sparse(self, rows: Tensor, values: Tensor, variable: Variable) -> None:
        op, state, numbers = self._prepare(variable)
        old = [gather_op(each, rows) for each in state]
        new = top().apply(op, [*old, values, *(x._tensor() for x in numbers)], NO_PARAMS)
        for each, changed in zip(state, as_tuple(new), strict=True):
            write_rows(each, rows, changed)

    def _apply_repeated_rows(self, rows: Tensor, values: Tensor, variable: Variable) -> None:
        if getattr(self.apply_sparse, "__func__", None) is not _Fused.apply_sparse:
            super()._apply_repeated_rows(rows, values, variable)
            return
        # Equal rows get the same sum and write the same result, so no shape depends on the data.
        self.apply_sparse(rows, totals(rows, values), variable)

    def _prepare(self, variable: Variable) -> tuple[Elementwise, list[Variable], list[Operand]]:
        op, slots, rest = self._begin_step(variable)
        dtype = dtypes.real_part(checks.working_dtype(variable.dtype))
        numbers = [_in_dtype(x, dtype) for x in (self.lr, self.weight_decay, *rest)]
        return op, [variable, *(self.slot(variable, name) for name in slots)], numbers

    def _check_record(self, number: int, record: Record) -> None:
        for name in self._always_kept if record.slots else ():
            entry(record.slots, name, f"variable {number}")
        like = record.spec.replace(dtype=checks.working_dtype(record.spec.dtype))
        for name in record.slots.keys() & {*self._always_kept, "velocity"}:
            spec = Spec.of((), dtypes.int64) if name == "steps" else like
            what = f"the slot {name!r} of variable {number}"
            require_match("load_state", what, record.slots[name]._spec, spec)


def _in_dtype(number: Any, dtype: dtypes.Dtype) -> Operand:
    if isinstance(number, WeakFloat):  # or it would be rounded to the variable's dtype
        return number._number_in(dtype)
    return number if isinstance(number, Operand) else convert.number(number, dtype)


def _log(decay_rate: float) -> float:
    return math.log(decay_rate) if decay_rate else -math.inf


class SGD(_Fused):
    """`velocity = momentum * velocity + g`, then `variable -= lr * velocity`.

    `g` is `gradient + weight_decay * variable`. With `nesterov`, the variable moves by
    `lr * (g + momentum * velocity)`.

    >>> w, sgd = Variable([1.0, 2.0]), SGD(0.25)
    >>> sgd.apply_gradients(sgd.compute_gradients(lambda: (w * w).sum(), [w]))
    >>> w.tolist()
    [0.5, 1.0]
    """

    momentum = live.Setting(checks.not_negative)
    nesterov = live.Setting(checks.flag)

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        momentum: float = 0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(lr, weight_decay)
        self.momentum, self.nesterov = momentum, nesterov
        if nesterov and not momentum:
            raise ValueError(f"{type(self).__name__}: nesterov needs a momentum above 0")

    def _begin_step(self, variable: Variable) -> Step:
        if not self.momentum:
            return rules.sgd_update, (), ()
        op = rules.nesterov_update if self.nesterov else rules.momentum_update
        return op, ("velocity",), (self.momentum,)


class Adam(_Fused):
    """Steps by a running mean of the gradient over the root of a running mean of its square.

    Both means are corrected for having started at zero. `weight_decay * variable` is added to the
    gradient; `AdamW` keeps the two apart.
    """

    betas = live.Setting(checks.two_fractions)
    eps = live.Setting(checks.not_negative)
    _always_kept = ("steps", "mean", "square")
    _op: ClassVar[Elementwise] = rules.adam_update

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(lr, weight_decay)
        self.betas, self.eps = betas, eps

    def _begin_step(self, variable: Variable) -> Step:
        # Each variable has its own count, since one may join the training late.
        steps = self.slot(variable, "steps", (), dtypes.int64)
        update([steps], rules.count_step, steps)
        return self._op, ("mean", "square"), (steps, *map(_log, self.betas), self.eps)


class AdamW(Adam):
    """`variable *= 1 - lr * weight_decay`, then Adam's step on the plain gradient."""

    _op = rules.adamw_update

    def __init__(
        self,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay)


class RMSprop(_Fused):
    """`square = alpha * square + (1 - alpha) * g**2`; `variable -= lr * g / (sqrt(square) + eps)`.

    `g` is `gradient + weight_decay * variable`. `momentum` acts on the quotient.
    """

    alpha = live.Setting(checks.fraction)
    eps = live.Setting(checks.not_negative)
    momentum = live.Setting(checks.not_negative)
    _always_kept = ("square",)

    def __init__(
        self,
        lr: float | Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
    ) -> None:
        super().__init__(lr, weight_decay)
        self.alpha, self.eps, self.momentum = alpha, eps, momentum

    def _begin_step(self, variable: Variable) -> Step:
        numbers = _log(self.alpha), self.eps
        if not self.momentum:
            return rules.rmsprop_update, ("square",), numbers
        return rules.rmsprop_momentum_update, ("square", "velocity"), (*numbers, self.momentum)


class Adagrad(_Fused):
    """`square += g**2`, then `variable -= lr * g / (sqrt(square) + eps)`.

    `g` is `gradient + weight_decay * variable`, and the sum starts at `initial_accumulator_value`.
    """

    initial_accumulator_value = live.Setting(checks.not_negative)
    eps = live.Setting(checks.not_negative)
    _always_kept = ("square",)

    def __init__(
        self,
        lr: float | Schedule = 1e-2,
        *,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
    ) -> None:
        super().__init__(lr, weight_decay)
        self.initial_accumulator_value, self.eps = initial_accumulator_value, eps

    def _begin_step(self, variable: Variable) -> Step:
        return rules.adagrad_update, ("square",), (self.initial_accumulator_value, self.eps)
