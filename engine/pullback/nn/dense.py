"""The fully connected layer."""

from typing import Any

from pullback.core.tensor import Tensor
from pullback.ops.matmul import product_with_bias


def linear(x: Any, w: Any, b: Any = None) -> Tensor:
    """`x @ w + b` in one kernel, for `w` of shape (inputs, outputs) and `b` of shape (outputs,)."""
    return product_with_bias("linear", x, w, *(() if b is None else (b,)))
