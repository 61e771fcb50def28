"""Comparisons and logic. None of these has a derivative."""

from typing import Any

from pullback.core.dtypes import Dtype, bool_
from pullback.ops.define import binary, unary


def _to_bool(dtype: Dtype) -> Dtype:
    return bool_


_ORDERED: dict[str, Any] = {"kinds": "biuf", "result": _to_bool}

equal = binary("equal", "x1 == x2", None, kinds="biufc", result=_to_bool)
not_equal = binary("not_equal", "x1 != x2", None, kinds="biufc", result=_to_bool)
less = binary("less", "x1 < x2", None, **_ORDERED)
less_equal = binary("less_equal", "x1 <= x2", None, **_ORDERED)
greater = binary("greater", "x1 > x2", None, **_ORDERED)
greater_equal = binary("greater_equal", "x1 >= x2", None, **_ORDERED)
isnan = unary("isnan", "Whether x is NaN.", None, result=_to_bool)

bitwise_and = binary("bitwise_and", "x1 & x2", None, kinds="biu")
bitwise_or = binary("bitwise_or", "x1 | x2", None, kinds="biu")
bitwise_xor = binary("bitwise_xor", "x1 ^ x2", None, kinds="biu")
bitwise_invert = unary("bitwise_invert", "~x", None, kinds="biu", primitive="invert")
