"""Each primitive as vector instructions, by the kinds of dtype that it takes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from pullback_kernels.runtime.cpu import simd, vector_math
from pullback_kernels.runtime.cpu.simd import Value, select

Emitters = dict[str, Callable[..., Any]]


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.intrinsic(name, *others)


def _c(name: str) -> Callable[..., Value]:
    return functools.partial(vector_math.c_library, name)


_ANY: Emitters = {
    "where": select,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "maximum": simd.maximum,
    "minimum": simd.minimum,
}
_NUMBERS: Emitters = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "strong_multiply": lambda a, b: select((a == 0) | (b == 0), 0, a * b),
    "negative": operator.neg,
    "abs": abs,
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, abs(x))),
}
_BITS: Emitters = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}
_FLOATS: Emitters = {
    "divide": operator.truediv,
    "conjugate": lambda x: x,
    "isnan": lambda x: x != x,
    "sqrt": _intrinsic("sqrt"),
    "floor": _intrinsic("floor"),
    "exp": vector_math.exp,
    "expm1": vector_math.expm1,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
    "tanh": vector_math.tanh,
    "sin": vector_math.sin,
    "cos": vector_math.cos,
    "erf": vector_math.erf,
    "erfc": vector_math.erfc,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "signbit": lambda x: x.view(f"i{x.dtype.itemsize}") < 0,
    **{name: _intrinsic(name) for name in ("ceil", "trunc", "rint", "copysign")},
    **{name: _c(name) for name in ("pow", "log2", "log10", "hypot", "nextafter", "atan2")},
    **{
        name: _c(name)
        for name in ("tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh")
    },
}

EMITTERS: dict[str, Emitters] = {
    "b": _ANY | _BITS,
    "i": _ANY | _NUMBERS | _BITS,
    "u": _ANY | _NUMBERS | _BITS,
    "f": _ANY | _NUMBERS | _FLOATS,
}
