"""A Python float whose value is not known yet, because the function that has it is being traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pullback.core import dtypes, settings
from pullback.core.dtypes import Dtype
from pullback.core.tensor import Operand, Tensor
from pullback.devices import Device

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class WeakFloat(Operand):
    """It behaves as the float would: in float64 among numbers, and beside a tensor in its dtype."""

    __slots__ = ("_exact",)

    def __init__(self, exact: Tensor) -> None:
        # A float64 on the host, with no device.
        self._exact = exact
        self._spec = exact._spec.replace(dtype=settings.current().default_float)
        self._device = None

    def _number_in(self, dtype: Dtype) -> Tensor:
        return self._exact.astype(dtype)

    def _beside(self, other: Operand | None, dtype: Dtype | None, device: Device | None) -> Tensor:
        like = self if other is None else other
        dtype = dtype or (like if like._spec.inexact else self).dtype
        return self._number_in(dtype).to_device(device or like._device or settings.current().device)

    def _tensor(self) -> Tensor:
        return self._beside(None, None, None)

    def _become(self, value: Tensor) -> None:
        raise TypeError("a float does not support item assignment")

    def __neg__(self) -> Any:
        return WeakFloat(-self._exact)

    def __abs__(self) -> Any:
        return WeakFloat(abs(self._exact))


def _among_numbers(name: str) -> Callable[[WeakFloat, Any], Any]:
    def method(self: WeakFloat, other: Any) -> Any:
        if not isinstance(other, int | float | WeakFloat):
            return getattr(Operand, name)(self, other)
        result = getattr(self._exact, name)(other._exact if type(other) is WeakFloat else other)
        if result.dtype is dtypes.float64:
            return WeakFloat(result)
        return result.to_device(settings.current().device)

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(WeakFloat, f"__{_name}__", _among_numbers(f"__{_name}__"))
for _name in _ARITHMETIC:
    setattr(WeakFloat, f"__i{_name}__", _among_numbers(f"__{_name}__"))
