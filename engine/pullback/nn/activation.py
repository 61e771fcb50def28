"""Activations."""

from typing import Any

from pullback.core import convert
from pullback.core.dtypes import float32, float64
from pullback.core.interpreter import top
from pullback.core.kernel import Kernel
from pullback.core.sample import Sample
from pullback.core.spec import Spec, broadcast
from pullback.core.tensor import Tensor
from pullback.core.variable import Variable
from pullback.errors import DtypeError, ShapeError
from pullback.ops.arithmetic import abs, strong_multiply, where
from pullback.ops.define import SPECIAL, unary
from pullback.ops.elementwise import Elementwise
from pullback.ops.exponential import exp
from pullback.ops.registry import builtin
from pullback.ops.update import update


def _numba_cuda(name: str) -> Kernel:
    def same_shapes(*specs: Spec) -> bool:
        return len({spec.shape for spec in specs[:-1]}) == 1 and not specs[-1].ndim

    path = f"pullback_kernels.activation.numba_cuda:{name}"
    return Kernel(path, dtypes=(float32, float64), accepts=same_shapes)


def _leaky_samples(tensors: int) -> Any:
    return lambda rng: [
        Sample(*rng.normal(size=(tensors, 3, 37)), 0.01),
        Sample(*rng.normal(size=(tensors, 5)), -0.5),
        Sample(*rng.normal(size=(tensors, 2, 3)), [3.0, 0.0, 0.2]),
        Sample(*[SPECIAL] * tensors, 0.1).values_only(),
        Sample(*rng.normal(size=(tensors, 2053)), 0.2).values_only(),
    ]


leaky_relu_op = builtin(
    Elementwise(
        "leaky_relu",
        lambda x, alpha: where(x > 0, x, alpha * x),
        (lambda dy, x, alpha: leaky_relu_bp(x, dy, alpha), lambda x: where(x > 0, 0, x)),
        numba_cuda=_numba_cuda("leaky_relu"),
        samples=_leaky_samples(1),
    )
)
leaky_relu_bp_op = builtin(
    Elementwise(
        "leaky_relu_bp",
        lambda x, g, alpha: where(x > 0, g, strong_multiply(alpha, g)),
        (0, lambda dy, x, alpha: leaky_relu_bp(x, dy, alpha), lambda x, g: where(x > 0, 0, g)),
        numba_cuda=_numba_cuda("leaky_relu_bp"),
        samples=_leaky_samples(2),
    )
)


def leaky_relu(x: Any, alpha: Any = 0.01) -> Tensor:
    """x where it is positive, and `alpha * x` elsewhere. The slope at 0 is `alpha`.

    >>> leaky_relu([-1.0, 2.0], alpha=3)
    Tensor([-3.,  2.], dtype=float32)
    """
    if type(x) is Tensor and x._spec.inexact and type(alpha) is float:
        return top().apply(leaky_relu_op, (x, convert.number(alpha, x._spec.dtype)), {})
    return leaky_relu_op(x, alpha)


def leaky_relu_bp(x: Any, dy: Any, alpha: Any = 0.01, *, out: Variable | None = None) -> Any:
    """The gradient of `leaky_relu` at x: `dy` where x is positive, and `alpha * dy` elsewhere.

    With `out`, a variable, the result is written there, and the variable is returned.
    """
    if out is None:
        return leaky_relu_bp_op(x, dy, alpha)
    if not isinstance(out, Variable):
        raise TypeError(f"leaky_relu_bp: out must be a Variable, not {type(out).__name__}")
    inputs: list[Any] = convert.promoted("leaky_relu_bp", x, dy, alpha, inexact=True, numbers=True)
    convert.one_device("leaky_relu_bp", [*inputs, out])
    if (shape := broadcast(*(each.shape for each in inputs))) != out.shape:
        raise ShapeError(f"leaky_relu_bp: out has shape {out.shape}, but the result {shape}")
    if inputs[0].dtype is not out.dtype:
        raise DtypeError(f"leaky_relu_bp: out is {out.dtype}, but the result {inputs[0].dtype}")
    # A read of `out` would count as someone else who can see its memory.
    inputs = [
        out if given is out else read for given, read in zip((x, dy, alpha), inputs, strict=True)
    ]
    update([out], leaky_relu_bp_op, *inputs)
    return out


def _sigmoid(x: Tensor) -> Tensor:
    small = exp(-abs(x))  # never overflows
    return where(x >= 0, 1, small) / (1 + small)


relu = unary(
    "relu",
    "max(x, 0). The slope at 0 is 0.",
    lambda out: where(out > 0, 1.0, 0.0),
    formula=lambda x: where(x <= 0, 0, x),
    kinds="f",
)
sigmoid = unary(
    "sigmoid", "1 / (1 + exp(-x))", lambda out: out * (1 - out), formula=_sigmoid, kinds="f"
)
