"""A formula as one call of the array library for each step.

A primitive is the NumPy function of its name, unless it is defined here.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback_kernels.elementwise import error_function
from pullback_kernels.elementwise.formula import Formula, Step
from pullback_kernels.runtime.arrays import Array, namespace


def _strong_multiply(xp: Any, a: Array, b: Array) -> Array:
    product = xp.multiply(a, b)
    return xp.where(xp.logical_or(a == 0, b == 0), product.dtype.type(0), product)


def _strong_multiply_on_host(a: Array, b: Array) -> Array:
    """It differs from the plain product only where that is NaN, which is rare and quick to find."""
    product = a * b
    probe = _vdot(product, product) if product.size < 4096 else product.min()
    return product if probe == probe else _strong_multiply(np, a, b)


# Without the dispatch to other array libraries.
_vdot, _where = inspect.unwrap(np.vdot), inspect.unwrap(np.where)


def _astype(dtype: Any, x: Array) -> Array:
    return (x.real if x.dtype.kind == "c" and dtype.kind not in "cb" else x).astype(dtype)


def _pow(xp: Any, base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "i":
        return xp.power(base, exponent)
    # NumPy refuses negative powers of integers, and a GPU cannot. They truncate, as in C.
    whole = xp.power(base, xp.where(exponent < 0, exponent & 1, exponent))
    return xp.where(xp.logical_and(exponent < 0, xp.abs(base) != 1), base.dtype.type(0), whole)


def _divmod(xp: Any, a: Array, b: Array) -> tuple[Array, Array]:
    """NumPy's, for floats. CuPy's rounds the quotient first, and is wrong at infinities."""
    dtype = np.promote_types(a.dtype, np.float32)
    a, b = a.astype(dtype), b.astype(dtype)
    rest = xp.fmod(a, b)
    crosses = xp.logical_and(rest != 0, (rest < 0) != (b < 0))
    quotient = xp.copysign(xp.rint((a - rest) / b - crosses), a / b)
    return xp.where(b == 0, a / b, quotient), xp.copysign(xp.where(crosses, rest + b, rest), b)


def _complex_expm1(xp: Any, x: Array) -> Array:
    """NumPy's gives NaN at infinities, and -0 at 0, where the standard does not."""
    return xp.where(xp.logical_and(xp.isfinite(x), x != 0), xp.expm1(x), xp.exp(x) - 1)


def _from_parts(xp: Any, real: Array, imag: Array) -> Array:
    """Without arithmetic, where an infinite part would make the other NaN."""
    parts = xp.stack(xp.broadcast_arrays(xp.asarray(real), xp.asarray(imag)), axis=-1)
    return xp.ascontiguousarray(parts).view(f"c{2 * parts.itemsize}")[..., 0]


_DIVMOD = "floor_divide", "remainder"
_DEFINED_HERE: dict[str, Callable[..., Array]] = {
    "strong_multiply": _strong_multiply,
    "pow": _pow,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
}


def _on_device(step: Step, xp: Any, on_host: Sequence[bool]) -> Callable[..., Array]:
    """CuPy takes a host number only in some places, and widens bfloat16 where it has no kernel."""
    function = _function(step, xp)
    moves = any(on_host) and step.primitive in (*_DEFINED_HERE, *_DIVMOD, "where", "from_parts")

    def evaluate(*args: Array) -> Array:
        if moves:
            args = tuple(x if namespace(x) is xp else xp.asarray(x[None])[0] for x in args)
        return function(*args).astype(step.dtype, copy=False)

    return evaluate


def _function(step: Step, xp: Any) -> Callable[..., Array]:
    if step.primitive == "astype":
        return functools.partial(_astype, step.dtype)
    if step.primitive == "expm1" and step.dtype.kind == "c":
        return functools.partial(_complex_expm1, xp)
    if step.primitive in _DIVMOD and xp is not np and step.dtype.kind not in "iu":
        return lambda a, b: _divmod(xp, a, b)[_DIVMOD.index(step.primitive)].astype(step.dtype)
    if step.primitive == "from_parts":
        return lambda *parts: _from_parts(xp, *(p.astype(step.dtype.char.lower()) for p in parts))
    if step.primitive == "strong_multiply" and xp is np and step.dtype.char in "fd":
        return _strong_multiply_on_host
    if step.primitive in _DEFINED_HERE:
        return functools.partial(_DEFINED_HERE[step.primitive], xp)
    if step.primitive == "where" and xp is np:
        return _where
    return getattr(xp, step.primitive)


def evaluator(formula: Formula, xp: Any, on_host: tuple[bool, ...]) -> Callable[..., Any]:
    """A function from the inputs to the output, or to a tuple of several.

    Inputs marked `on_host` are NumPy scalars. An output has the shape of the inputs it needs.
    """
    if (xp, on_host) not in formula.code:
        formula.code[xp, on_host] = _written(formula, xp, on_host)
    return formula.code[xp, on_host]


def _written(formula: Formula, xp: Any, on_host: tuple[bool, ...]) -> Callable[..., Any]:
    arity = len(formula.inputs)
    scope: dict[str, Any] = {}
    lines = [f"def evaluate({', '.join(f'v{i}' for i in range(arity))}):"]
    last_use = {arg: value for value, step in formula.steps.items() for arg in step.args}
    for value, step in formula.steps.items():
        if step.primitive == "constant":
            # NumPy takes an array sooner than a scalar.
            scope[f"v{value}"] = np.asarray(step.number) if xp is np else step.number
            continue
        numbers = [all(on_host[source] for source in formula.sources[arg]) for arg in step.args]
        on_device = xp is not np and not all(numbers)
        scope[f"f{value}"] = _on_device(step, xp, numbers) if on_device else _function(step, np)
        if step.args == tuple(range(arity)) and formula.outputs == (value,):
            return scope[f"f{value}"]
        lines.append(f"    v{value} = f{value}({', '.join(f'v{arg}' for arg in step.args)})")
        spent = {a for a in step.args if last_use[a] == value and f"f{a}" in scope}
        lines += [f"    del v{arg}" for arg in spent.difference(formula.outputs)]
    lines.append(f"    return {', '.join(f'v{value}' for value in formula.outputs)}")
    exec("\n".join(lines), scope)
    return scope["evaluate"]
