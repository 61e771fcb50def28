"""Copies and zeros for launchers. They are kernels, so that a recording repeats them."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback_kernels.elementwise import cpu
from pullback_kernels.elementwise.formula import Dtype, Formula
from pullback_kernels.runtime.cpu import memory


@functools.cache
def _copy(dtype: Dtype) -> Formula:
    return Formula("copy", (dtype,), [], (0,))


def _filled(source: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    target = memory.empty(shape, source.dtype)
    cpu.run(_copy(source.dtype), source, target)
    return target


def contiguous(x: NDArray[Any]) -> NDArray[Any]:
    return x if x.flags.c_contiguous else _filled(x, x.shape)


def zeros(shape: tuple[int, ...], dtype: Dtype) -> NDArray[Any]:
    return _filled(np.zeros((), dtype)[()], shape)
