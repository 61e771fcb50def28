"""NumPy's functions, with NumPy's names for their parameters, in terms of ours."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import pullback as pb
from pullback import fft, linalg
from pullback.core import convert
from pullback.core.tensor import Operand, Tensor
from pullback.numpy_api.ufuncs import cast
from pullback.ops.matmul import dot
from pullback.ops.shape import swapaxes

Function = Callable[..., Any]


def _reduction(ours: Function) -> Function:
    return lambda a, axis=None, *, keepdims=False: ours(a, axis, keepdims=keepdims)


def _accumulation(ours: Function) -> Function:
    return lambda a, axis=None, dtype=None, *, keepdims=False: ours(
        a, axis, dtype=dtype, keepdims=keepdims
    )


def _spread(ours: Function) -> Function:
    return lambda a, axis=None, dtype=None, *, ddof=0, correction=0, keepdims=False: ours(
        cast(a, dtype), axis, correction=ddof or correction, keepdims=keepdims
    )


def _at_least(ndim: int, x: Any) -> Any:
    return np.reshape(x, (1,) * (ndim - np.ndim(x)) + np.shape(x))


def _hstack(tup: Any) -> Tensor:
    parts = [_at_least(1, x) for x in tup]
    return pb.concat(parts, axis=min(parts[0].ndim - 1, 1))


def _split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    cuts, size = indices_or_sections, ary.shape[axis]
    if not np.ndim(cuts):
        if cuts < 1 or size % cuts:
            raise pb.ShapeError(f"np.split: cannot cut {size} slices into {cuts} equal parts")
        cuts = [size // cuts * i for i in range(1, cuts)]
    before = (slice(None),) * (axis % ary.ndim)
    return [ary[*before, start:stop] for start, stop in itertools.pairwise([0, *cuts, size])]


def _diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return linalg.diagonal(pb.moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset)


def _diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim == 2:
        return _diagonal(v, k)
    if v.ndim != 1:
        raise pb.ShapeError(f"np.diag: needs one axis or two, but the shape is {v.shape}")
    row = pb.pad(v, (max(k, 0), max(-k, 0)))
    return pb.where(pb.eye(row.size, k=k, dtype=pb.bool, device=v.device), row, False)


def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    if axis is None and ord is not None and x.ndim > 1:
        axis = tuple(range(x.ndim))
    if ord is None or np.size(axis) == 1:
        return linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
    result = linalg.matrix_norm(pb.moveaxis(x, axis, (-2, -1)), ord=ord)
    return pb.expand_dims(result, axis) if keepdims else result


def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return pb.mean(a, axis, keepdims=keepdims)
    a, weights = convert.promoted("np.average", a, weights, inexact=True)
    if weights.shape != a.shape:
        if axis is None or weights.ndim != 1:
            raise pb.ShapeError(f"np.average: weights {weights.shape} do not fit {a.shape}")
        weights = pb.moveaxis(_at_least(a.ndim, weights), -1, axis)
    return pb.sum(a * weights, axis, keepdims=keepdims) / pb.sum(weights, axis, keepdims=keepdims)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    if not isinstance(a, Operand):
        a = convert.operands("np.clip", a, *(x for x in (a_min, a_max, min, max) if x is not None))[
            0
        ]
    return pb.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _transform(ours: Function) -> Function:
    return lambda a, n=None, axis=-1, norm=None: ours(a, n=n, axis=axis, norm=norm or "backward")


def _transforms(ours: Function, default: Any) -> Function:
    return lambda a, s=None, axes=default, norm=None: ours(
        a, s=s, axes=axes, norm=norm or "backward"
    )


def _lower(a: Tensor, triangle: str) -> Tensor:
    return pb.conj(a.mT) if triangle.upper() == "U" else a


_SAME = """astype broadcast_arrays broadcast_to cumulative_prod cumulative_sum imag real
    matrix_transpose meshgrid moveaxis nonzero pad squeeze tensordot tile unique_all unique_counts
    unique_inverse unique_values unstack"""
_SAME_IN_LINALG = """cholesky cross det diagonal eig eigvals inv matmul matrix_norm matrix_power
    matrix_transpose outer slogdet solve svdvals tensordot trace vecdot vector_norm"""
_REDUCTIONS = "all any argmax argmin count_nonzero max min"
_TRANSFORMS = "fft ifft rfft irfft"

# With `Any` for keys, mypy infers a type common to all these overloads, which takes minutes.
FUNCTIONS: dict[object, Function] = {
    **{getattr(np, name): getattr(pb, name) for name in _SAME.split()},
    **{getattr(np, name): _reduction(getattr(pb, name)) for name in _REDUCTIONS.split()},
    np.amax: _reduction(pb.max),
    np.amin: _reduction(pb.min),
    np.sum: _accumulation(pb.sum),
    np.prod: _accumulation(pb.prod),
    np.mean: lambda a, axis=None, dtype=None, *, keepdims=False: pb.mean(
        cast(a, dtype), axis, keepdims=keepdims
    ),
    np.average: _average,
    np.var: _spread(pb.var),
    np.std: _spread(pb.std),
    np.cumsum: lambda a, axis=None, dtype=None: a.cumsum(axis, dtype),
    np.cumprod: lambda a, axis=None, dtype=None: a.cumprod(axis, dtype),
    np.diff: lambda a, n=1, axis=-1, prepend=None, append=None: pb.diff(
        a, n=n, axis=axis, prepend=prepend, append=append
    ),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
    np.result_type: lambda *xs: np.result_type(
        *(x.dtype if isinstance(x, Operand) else x for x in xs)
    ),
    np.zeros_like: lambda a, dtype=None: pb.zeros_like(a, dtype=dtype),
    np.empty_like: lambda a, dtype=None: pb.zeros_like(a, dtype=dtype),
    np.ones_like: lambda a, dtype=None: pb.ones_like(a, dtype=dtype),
    np.full_like: lambda a, fill_value, dtype=None: pb.full_like(a, fill_value, dtype=dtype),
    np.linspace: lambda start, stop, num=50, endpoint=True, *, dtype=None: pb.linspace(
        start, stop, num, dtype=dtype, endpoint=endpoint
    ),
    np.copy: lambda a: a.copy(),
    np.ravel: lambda a: a.ravel(),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.swapaxes: swapaxes,
    np.expand_dims: pb.expand_dims,
    np.atleast_1d: lambda x: _at_least(1, x),
    np.atleast_2d: lambda x: _at_least(2, x),
    np.concatenate: lambda arrays, axis=0: pb.concat(arrays, axis=axis),
    np.stack: lambda arrays, axis=0: pb.stack(arrays, axis=axis),
    np.append: lambda arr, values, axis=None: pb.concat([arr, values], axis=axis),
    np.hstack: _hstack,
    np.vstack: lambda tup: pb.concat([_at_least(2, x) for x in tup]),
    np.column_stack: lambda tup: pb.concat(
        [x if np.ndim(x) > 1 else np.reshape(x, (-1, 1)) for x in tup], axis=1
    ),
    np.split: _split,
    np.flip: lambda m, axis=None: pb.flip(m, axis=axis),
    np.roll: lambda a, shift, axis=None: pb.roll(a, shift, axis=axis),
    np.repeat: lambda a, repeats, axis=None: pb.repeat(a, repeats, axis=axis),
    np.take: lambda a, indices, axis=None: pb.take(a, indices, axis=axis),
    np.take_along_axis: lambda arr, indices, axis=-1: pb.take_along_axis(arr, indices, axis=axis),
    np.where: lambda condition, *xs: pb.where(condition, *xs) if xs else pb.nonzero(condition),
    np.sort: lambda a, axis=-1, kind=None, *, stable=None: (
        pb.sort(a.ravel()) if axis is None else pb.sort(a, axis=axis)
    ),
    np.argsort: lambda a, axis=-1, kind=None, *, stable=None: (
        pb.argsort(a.ravel()) if axis is None else pb.argsort(a, axis=axis)
    ),
    np.searchsorted: lambda a, v, side="left", sorter=None: pb.searchsorted(
        a, v, side=side, sorter=sorter
    ),
    np.isin: lambda element, test_elements, *, invert=False: pb.isin(
        element, test_elements, invert=invert
    ),
    np.clip: _clip,
    np.round: lambda a: pb.round(a),
    np.angle: lambda z, deg=False: pb.atan2(pb.imag(z), pb.real(z)) * (180 / math.pi if deg else 1),
    np.tril: lambda m, k=0: pb.tril(m, k=k),
    np.triu: lambda m, k=0: pb.triu(m, k=k),
    np.diag: _diag,
    np.diagonal: _diagonal,
    np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None: pb.sum(
        _diagonal(a, offset, axis1, axis2), -1, dtype=dtype
    ),
    np.dot: dot,
    np.vdot: lambda a, b: pb.vecdot(np.ravel(a), np.ravel(b)),
    np.inner: lambda a, b: pb.tensordot(a, b, ([-1], [-1]) if np.ndim(a) and np.ndim(b) else 0),
    np.outer: lambda a, b: pb.multiply(np.reshape(a, (-1, 1)), np.ravel(b)),
    np.cross: lambda a, b, *, axis=-1: linalg.cross(a, b, axis=axis),
    np.einsum: lambda *operands, optimize=False: pb.einsum(*operands),
    **{getattr(np.linalg, name): getattr(linalg, name) for name in _SAME_IN_LINALG.split()},
    np.linalg.norm: _norm,
    np.linalg.eigh: lambda a, UPLO="L": linalg.eigh(_lower(a, UPLO)),
    np.linalg.eigvalsh: lambda a, UPLO="L": linalg.eigvalsh(_lower(a, UPLO)),
    np.linalg.qr: lambda a, mode="reduced": (
        linalg.qr(a)[1] if mode == "r" else linalg.qr(a, mode=mode)
    ),
    np.linalg.svd: lambda a, full_matrices=True, compute_uv=True: (
        linalg.svd(a, full_matrices=full_matrices) if compute_uv else linalg.svdvals(a)
    ),
    np.linalg.pinv: lambda a, rcond=None, *, rtol=None: linalg.pinv(
        a, rtol=rtol if rcond is None else rcond
    ),
    np.linalg.matrix_rank: linalg.matrix_rank,
    **{
        getattr(np.fft, name): _transform(getattr(fft, name))
        for name in (*_TRANSFORMS.split(), "hfft", "ihfft")
    },
    **{
        getattr(np.fft, name + suffix): _transforms(getattr(fft, name + "n"), axes)
        for name in _TRANSFORMS.split()
        for suffix, axes in (("n", None), ("2", (-2, -1)))
    },
    np.fft.fftshift: lambda x, axes=None: fft.fftshift(x, axes=axes),
    np.fft.ifftshift: lambda x, axes=None: fft.ifftshift(x, axes=axes),
}
