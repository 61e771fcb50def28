"""Launches the pooling kernels of cuda.cu."""

import functools
from pathlib import Path

import numpy as np

from pullback_kernels.runtime.arrays import Array
from pullback_kernels.runtime.cuda import CudaKernel
from pullback_kernels.runtime.cuda.common import THREADS, ceil_div, is_aligned, pack_size
from pullback_kernels.window import Pair, Window

SOURCE = Path(__file__).with_name("cuda.cu")
FORWARD = CudaKernel(SOURCE, "max_pool2d", THREADS=THREADS)
BACKWARD = CudaKernel(SOURCE, "max_pool2d_bp", THREADS=THREADS)
AVERAGE = CudaKernel(SOURCE, "avg_pool2d", THREADS=THREADS)
AVERAGE_BACKWARD = CudaKernel(SOURCE, "avg_pool2d_bp", THREADS=THREADS)

# The structs of the same names in cuda.cu.
DIVISOR = np.dtype([("value", "i8"), ("multiplier", "u8"), ("shift", "i8")])
AXIS = np.dtype(
    [
        ("extent", DIVISOR),
        ("positions", DIVISOR),
        ("stride", DIVISOR),
        ("size", "i8"),
        ("padding", "i8"),
    ]
)
POOL = np.dtype([("down", AXIS), ("across", AXIS), ("channels", DIVISOR)])


def max_pool2d(x: Array, y: Array, argmax: Array, *, window: Window) -> None:
    pack = pack_size(x.dtype.itemsize, is_aligned(x), x.shape[3])
    pool = _describe(window, *x.shape[1:])
    FORWARD[ceil_div(y.size, pack * THREADS), THREADS](x, y, argmax, y.size, pool, int(pack > 1))


def max_pool2d_bp(dy: Array, argmax: Array, dx: Array, *, window: Window, image: Pair) -> None:
    pack = pack_size(dy.dtype.itemsize, is_aligned(dy, argmax), dy.shape[3])
    pool = _describe(window, *image, dy.shape[3])
    blocks = ceil_div(dx.size, pack * THREADS)
    BACKWARD[blocks, THREADS](dy, argmax, dx, dx.size, pool, int(pack > 1))


def avg_pool2d(x: Array, y: Array, *, window: Window, count_include_pad: bool) -> None:
    _launch_average(AVERAGE, x, y, _describe(window, *x.shape[1:]), count_include_pad)


def avg_pool2d_bp(
    dy: Array, dx: Array, *, window: Window, count_include_pad: bool, image: Pair
) -> None:
    _launch_average(AVERAGE_BACKWARD, dy, dx, _describe(window, *dx.shape[1:]), count_include_pad)


def _launch_average(
    kernel: CudaKernel, source: Array, target: Array, pool: Array, with_padding: bool
) -> None:
    pack = pack_size(source.dtype.itemsize, is_aligned(source, target), source.shape[3])
    blocks = ceil_div(target.size, pack * THREADS)
    kernel[blocks, THREADS](source, target, target.size, pool, int(pack > 1), int(with_padding))


@functools.lru_cache(maxsize=1024)
def _describe(window: Window, height: int, width: int, channels: int) -> Array:
    positions = window.positions(height, width)
    axes = [
        (
            _divisor(extent),
            _divisor(positions[axis]),
            _divisor(window.stride[axis]),
            window.size[axis],
            window.padding[axis][0],
        )
        for axis, extent in enumerate((height, width))
    ]
    return np.array((*axes, _divisor(channels)), POOL)


def _divisor(value: int) -> tuple[int, int, int]:
    """Granlund and Montgomery's reciprocal, 2 ** (64 + shift) / value, less its leading bit."""
    shift = (value - 1).bit_length()
    return value, (1 << 64 + shift) // value + 1 - (1 << 64) if value > 0 else 0, shift
