"""The update rules. Each is one fused kernel that updates a variable and its state in place."""

import math
from collections.abc import Callable
from typing import Any

from pullback.core.dtypes import int64
from pullback.core.op import Function
from pullback.core.sample import Sample
from pullback.core.tensor import Tensor
from pullback.core.variable import Variable
from pullback.ops.elementwise import Elementwise
from pullback.ops.exponential import expm1, sqrt
from pullback.ops.registry import builtin
from pullback.ops.update import update
from pullback.optim.base import Optimizer, in_range


def _rule(tensors: int, *numbers: float) -> Callable[[Function], Elementwise]:
    """Makes an op of a formula whose first inputs are tensors. `numbers` sample the rest."""

    def samples(rng: Any) -> list[Sample]:
        small, large = (rng.uniform(0.5, 2, (tensors, size)) for size in (5, 70001))
        return [Sample(*small, *numbers), Sample(*large, *numbers).values_only()]

    return lambda formula: builtin(Elementwise(formula.__name__, formula, samples=samples))


@_rule(2, 0.1)
def sgd_update(w: Tensor, g: Tensor, lr: Tensor) -> Tensor:
    return w - lr * g


@_rule(3, 0.1, 0.9)
def momentum_update(w: Tensor, velocity: Tensor, g: Tensor, lr: Tensor, momentum: Tensor) -> Any:
    velocity = momentum * velocity + g
    return w - lr * velocity, velocity


@_rule(1)
def count_step(steps: Tensor) -> Tensor:
    return steps + 1


@_rule(4, 3.0, 0.1, -0.1, -0.001, 1e-8)
def adam_update(
    w: Tensor,
    mean: Tensor,
    square: Tensor,
    g: Tensor,
    steps: Tensor,
    lr: Tensor,
    log_beta1: Tensor,
    log_beta2: Tensor,
    eps: Tensor,
) -> Any:
    # From logarithms, 1 - beta and 1 - beta**steps keep their precision in float32.
    mean = mean - expm1(log_beta1) * (g - mean)
    square = square - expm1(log_beta2) * (g * g - square)
    rate = lr / -expm1(steps * log_beta1)
    scale = 1 / sqrt(-expm1(steps * log_beta2))
    return w - rate * mean / (sqrt(square) * scale + eps), mean, square


class SGD(Optimizer):
    """`velocity = momentum * velocity + gradient`, then `variable -= lr * velocity`."""

    def __init__(self, lr: float, momentum: float = 0) -> None:
        super().__init__(lr)
        self.momentum = in_range(self, "momentum", momentum)

    def apply_dense(self, gradient: Tensor, variable: Variable) -> None:
        if not self.momentum:
            update([variable], sgd_update, variable, gradient, self.lr)
            return
        state = variable, self.slot(variable, "velocity")
        update(state, momentum_update, *state, gradient, self.lr, self.momentum)


class Adam(Optimizer):
    """Steps by a running mean of the gradient over the root of a running mean of its square."""

    def __init__(
        self, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(lr)
        self.betas = in_range(self, "beta1", betas[0], 1), in_range(self, "beta2", betas[1], 1)
        self.eps = in_range(self, "eps", eps)

    def apply_dense(self, gradient: Tensor, variable: Variable) -> None:
        steps = self.slot(variable, "steps", (), int64)
        update([steps], count_step, steps)
        state = variable, self.slot(variable, "mean"), self.slot(variable, "square")
        logs = (math.log(beta) if beta else -math.inf for beta in self.betas)
        update(state, adam_update, *state, gradient, steps, self.lr, *logs, self.eps)
