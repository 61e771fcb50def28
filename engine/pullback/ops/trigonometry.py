"""Tangents, hyperbolic functions, their inverses, and angles in the plane."""

from pullback.core.tensor import Tensor
from pullback.ops.arithmetic import strong_multiply
from pullback.ops.define import Binary, Unary, binary, unary
from pullback.ops.exponential import sqrt

_INSIDE = (-0.7, 0.7)

tan = unary("tan", "The tangent of x, in radians.", lambda out: 1 + out * out, domain=_INSIDE)
sinh = unary("sinh", "The hyperbolic sine.", lambda x: cosh(x))
cosh: Unary = unary("cosh", "The hyperbolic cosine.", lambda x: sinh(x))
asin = unary("asin", "The inverse sine.", lambda x: 1 / sqrt((1 - x) * (1 + x)), domain=_INSIDE)
acos = unary("acos", "The inverse cosine.", lambda x: -1 / sqrt((1 - x) * (1 + x)), domain=_INSIDE)
atan = unary("atan", "The inverse tangent.", lambda x: 1 / (1 + x * x))
asinh = unary("asinh", "The inverse of sinh.", lambda out: 1 / cosh(out))
# Two roots, which keep the slope on the function's own branch if x is complex.
acosh = unary(
    "acosh", "The inverse of cosh.", lambda x: 1 / (sqrt(x - 1) * sqrt(x + 1)), domain=(1.3, 4.0)
)
atanh = unary("atanh", "The inverse of tanh.", lambda x: 1 / ((1 - x) * (1 + x)), domain=_INSIDE)

hypot: Binary = binary(
    "hypot",
    "sqrt(x1 * x1 + x2 * x2), without overflow. Its slopes at the origin are 0.",
    (lambda x1, out: strong_multiply(x1, 1 / out), lambda x2, out: strong_multiply(x2, 1 / out)),
    kinds="f",
)


def _over_squared_distance(a: Tensor, b: Tensor) -> Tensor:
    inverse = 1 / hypot(a, b)
    return strong_multiply(strong_multiply(a, inverse), inverse)


atan2 = binary(
    "atan2",
    "The angle of the point (x2, x1), from -pi to pi. Its slopes at the origin are 0.",
    (lambda x1, x2: _over_squared_distance(x2, x1), lambda x1, x2: -_over_squared_distance(x1, x2)),
    kinds="f",
    domain=(0.2, 4.0),
)
