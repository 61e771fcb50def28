"""NumPy's own functions on tensors. It loads when NumPy first meets one."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pullback.core import convert
from pullback.core.tensor import Operand
from pullback.devices import CPU
from pullback.errors import DeviceError
from pullback.numpy_api.functions import FUNCTIONS
from pullback.numpy_api.ufuncs import ufunc_method

Function = Callable[..., Any]

_signature = functools.cache(inspect.signature)


def array_ufunc(ufunc: Any, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    ours = ufunc_method(ufunc, method)
    if ours and not options:
        return ours(*inputs)
    if method == "__call__":
        return _call(f"np.{ufunc.__name__}", ours, ufunc, inputs, options)
    if method == "at" and isinstance(inputs[0], Operand):
        raise TypeError(f"np.{ufunc.__name__}.at: cannot write into a tensor; use t[i] = ...")
    return _call(f"np.{ufunc.__name__}.{method}", ours, getattr(ufunc, method), inputs, options)


def array_function(function: Function, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
    return _call(name, FUNCTIONS.get(function), function, args, options)


def _call(
    name: str,
    ours: Function | None,
    theirs: Function,
    args: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    rest = {key: value for key, value in options.items() if key != "out"}
    if ours is None or not _takes(ours, args, rest):
        use = f"{name} (which Pullback lacks{' with these arguments' if ours else ''})"
        return theirs(*_on_host(use, args), **{k: _on_host(use, v) for k, v in options.items()})
    result, out = ours(*args, **rest), options.get("out")
    if out is None:
        return result
    if not isinstance(out, tuple):
        return _stored(name, result, out)
    if len(out) == 1:
        return _stored(name, result, out[0])
    return tuple(_stored(name, *pair) for pair in zip(result, out, strict=True))


def _takes(function: Function, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    try:
        _signature(function).bind(*args, **options)
    except TypeError:
        return False
    return True


def _stored(name: str, result: Any, out: Any) -> Any:
    if out is None or out is ...:
        return result
    if isinstance(out, Operand):
        out[...] = result
    else:
        np.copyto(out, convert.tensor(name, result)._to_host(f"{name} into a NumPy array"))
    return out


def _on_host(use: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_on_host(use, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, Operand):
        return value
    if value.device is not CPU:
        raise DeviceError(f"{use} cannot run on {value.device}. Copy to the host with .numpy()")
    copy = value._to_host(use)
    copy.flags.writeable = False  # a write to the copy would be lost
    return copy
