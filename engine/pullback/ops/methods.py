"""Gives tensors and variables their operators and the methods that call ops."""

from collections.abc import Callable
from typing import Any

from pullback.core.dtypes import KINDS
from pullback.core.tensor import Operand, Tensor
from pullback.errors import DtypeError, ShapeError
from pullback.ops import arithmetic, creation, exponential, indexing, logic, reduce, shape
from pullback.ops.matmul import matmul

Binary = Callable[[Any, Any], Tensor]

ARITHMETIC: dict[str, Binary] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.divide,
    "pow": exponential.pow,
    "matmul": matmul,
    "and": logic.bitwise_and,
    "or": logic.bitwise_or,
    "xor": logic.bitwise_xor,
}


def _reflected(function: Binary) -> Binary:
    return lambda self, other: function(other, self)


def _in_place(function: Binary) -> Callable[[Operand, Any], Operand]:
    def method(self: Operand, other: Any) -> Operand:
        result, name = function(self, other), f"in-place {function.__name__}"
        if result.shape != self.shape:
            raise ShapeError(f"{name}: the shape {self.shape} cannot become {result.shape}")
        if KINDS[result.dtype].replace("u", "i") != KINDS[self.dtype].replace("u", "i"):
            raise DtypeError(f"{name}: a {self.dtype} tensor cannot hold a {result.dtype} result")
        self._become(result.astype(self.dtype))
        return self

    return method


def _equality(function: Binary) -> Callable[[Operand, Any], Any]:
    # So that `t in [None, "a"]` works.
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else function(self, other)
    )


def _sizes(given: tuple[Any, ...]) -> Any:
    return given[0] if len(given) == 1 else given


def _transpose(self: Operand, *axes: Any) -> Tensor:
    """Reorders the axes, by default into their reverse."""
    order = _sizes(axes) if axes and axes[0] is not None else range(self.ndim)[::-1]
    return shape.permute_dims(self, order)


def _reshape(self: Operand, *sizes: Any) -> Tensor:
    """`t.reshape(2, -1)` or `t.reshape((2, -1))`."""
    return shape.reshape(self, sizes[0] if len(sizes) == 1 else sizes)


METHODS: dict[str, Any] = {
    **{f"__{name}__": function for name, function in ARITHMETIC.items()},
    **{f"__r{name}__": _reflected(function) for name, function in ARITHMETIC.items()},
    **{f"__i{name}__": _in_place(function) for name, function in ARITHMETIC.items()},
    "__neg__": arithmetic.negative,
    "__pos__": lambda self: self._tensor()._alias(),
    "__abs__": arithmetic.abs,
    "__invert__": logic.bitwise_invert,
    "__lt__": logic.less,
    "__le__": logic.less_equal,
    "__gt__": logic.greater,
    "__ge__": logic.greater_equal,
    "__eq__": _equality(logic.equal),
    "__ne__": _equality(logic.not_equal),
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__array_ufunc__": None,
    "astype": arithmetic.astype,
    "to_device": creation.to_device,
    "reshape": _reshape,
    "transpose": _transpose,
    "T": property(_transpose),
    "mT": property(shape.matrix_transpose),
    "sum": reduce.sum,
    "mean": reduce.mean,
    "max": reduce.max,
    "min": reduce.min,
    "_stack": staticmethod(shape.stack),
    "_broadcast_to": shape.broadcast_to,
    "_conj": arithmetic.conj,
    "_strong_multiply": arithmetic.strong_multiply,
    "_fresh": lambda self: creation.identity_op(self),
}


def install() -> None:
    for name, method in METHODS.items():
        setattr(Operand, name, method)
