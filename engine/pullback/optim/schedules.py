"""Learning rates that depend on the count of steps taken. Pass one to an optimizer as its `lr`.

A schedule is any function from that count, a float64 tensor of shape (), to the rate. With a
`warmup` of n, the first n steps climb evenly to the starting rate, the first at 1/n of it.

`Schedule` is the type of such a function.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core import convert, dtypes
from pullback.core.tensor import Tensor
from pullback.ops.arithmetic import minimum, where
from pullback.ops.creation import full_like
from pullback.ops.exponential import cos
from pullback.ops.rounding import floor
from pullback.optim.checks import in_range

__all__ = ["Schedule", "constant", "cosine", "exponential", "linear", "piecewise"]

Schedule = Callable[[Any], Any]


def constant(rate: float, *, warmup: int = 0) -> Schedule:
    """`rate` for ever.

    >>> [constant(1.0, warmup=4)(step).item() for step in range(5)]
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    rate = in_range("constant", "rate", rate)
    return _after_warmup("constant", rate, warmup, lambda step: full_like(step, rate))


def linear(rate: float, steps: int, *, end: float = 0, warmup: int = 0) -> Schedule:
    """A straight line from `rate` to `end`, which it reaches after `steps`, warm-up included."""
    return _between("linear", rate, steps, end, warmup, lambda done: 1 - done)


def cosine(rate: float, steps: int, *, end: float = 0, warmup: int = 0) -> Schedule:
    """Half a cosine wave from `rate` to `end`, which it reaches after `steps`, warm-up included."""
    return _between("cosine", rate, steps, end, warmup, lambda done: (1 + cos(math.pi * done)) / 2)


def exponential(
    rate: float, factor: float, every: int = 1, *, staircase: bool = False, warmup: int = 0
) -> Schedule:
    """`rate * factor ** (step / every)`, counted from the end of the warm-up.

    With `staircase`, the exponent is rounded down.
    """
    rate, factor = in_range("exponential", "rate", rate), in_range("exponential", "factor", factor)
    _require_count("exponential", "every", every, 1)

    def curve(step: Tensor) -> Tensor:
        return rate * factor ** (floor(step / every) if staircase else step / every)

    return _after_warmup("exponential", rate, warmup, curve)


def piecewise(boundaries: Sequence[int], rates: Sequence[float], *, warmup: int = 0) -> Schedule:
    """`rates[0]` at first, and `rates[i + 1]` once `boundaries[i]` steps are taken.

    >>> [piecewise([2], [1.0, 0.5])(step).item() for step in range(4)]
    [1.0, 1.0, 0.5, 0.5]
    """
    boundaries, rates = list(boundaries), [in_range("piecewise", "a rate", rate) for rate in rates]
    if len(rates) != len(boundaries) + 1:
        raise ValueError(
            f"piecewise: {len(boundaries)} boundaries need {len(boundaries) + 1} rates, "
            f"not {len(rates)}"
        )
    for boundary in boundaries:
        _require_count("piecewise", "a boundary", boundary, warmup)
    if any(a >= b for a, b in itertools.pairwise(boundaries)):
        raise ValueError(f"piecewise: the boundaries {boundaries} do not ascend")

    def curve(step: Tensor) -> Tensor:
        found = full_like(step, rates[0])
        for boundary, rate in zip(boundaries, rates[1:], strict=True):
            found = where(step >= boundary - warmup, rate, found)
        return found

    return _after_warmup("piecewise", rates[0], warmup, curve)


def _between(
    name: str, rate: float, steps: int, end: float, warmup: int, remaining: Schedule
) -> Schedule:
    rate, end = in_range(name, "rate", rate), in_range(name, "end", end)
    _require_count(name, "warmup", warmup, 0)
    _require_count(name, "steps", steps, warmup + 1)

    def curve(step: Tensor) -> Tensor:
        return end + (rate - end) * remaining(minimum(step / (steps - warmup), 1))

    return _after_warmup(name, rate, warmup, curve)


def _after_warmup(name: str, rate: float, warmup: int, curve: Schedule) -> Schedule:
    _require_count(name, "warmup", warmup, 0)

    def schedule(step: Any) -> Tensor:
        step = convert.asarray(step, dtypes.float64, name=name)
        if not warmup:
            return curve(step)
        return where(step < warmup, (step + 1) / warmup * rate, curve(step - warmup))

    return schedule


def _require_count(who: str, name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{who}: {name} must be a whole number of steps, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{who}: {name} is {value}, but must be at least {least}")
