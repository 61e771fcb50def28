"""Max and average pooling, with the channels of a pixel across the lanes of a vector.

Forward, a task takes rows of the output. Backward, it takes rows of the input and adds into each
from the windows that hold it, so no two tasks write the same place and the argmax, which is only
compared, never becomes an address.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from pullback_kernels.runtime.cpu import host, pool, simd
from pullback_kernels.runtime.cpu.jit import helper
from pullback_kernels.runtime.cpu.kernel import share, specialized
from pullback_kernels.runtime.cpu.pointers import load, store
from pullback_kernels.runtime.cpu.simd import lane_numbers, select, splat
from pullback_kernels.window import Pair, Window

Array = NDArray[Any]

LEAST_WORK = 1 << 14


class _Geometry(NamedTuple):
    images: int
    height: int
    width: int
    channels: int
    rows: int
    columns: int
    window_height: int
    window_width: int
    row_stride: int
    column_stride: int
    top: int
    left: int
    tasks: int


def max_pool2d(x: Array, y: Array, argmax: Array, *, window: Window) -> None:
    geometry = _geometry(x, y, window)
    _forward(host.lanes(x.itemsize))(geometry.tasks, x, y, argmax, geometry)


def max_pool2d_bp(dy: Array, argmax: Array, dx: Array, *, window: Window, image: Pair) -> None:
    geometry = _geometry(dx, dy, window)
    _backward(host.lanes(dy.itemsize))(geometry.tasks, dy, argmax, dx, geometry)


def avg_pool2d(x: Array, y: Array, *, window: Window, count_include_pad: bool) -> None:
    geometry = _geometry(x, y, window)
    _average(host.lanes(x.itemsize))(geometry.tasks, x, y, geometry, int(count_include_pad))


def avg_pool2d_bp(
    dy: Array, dx: Array, *, window: Window, count_include_pad: bool, image: Pair
) -> None:
    geometry = _geometry(dx, dy, window)
    _spread(host.lanes(dy.itemsize))(geometry.tasks, dy, dx, geometry, int(count_include_pad))


def _geometry(x: Array, y: Array, window: Window) -> _Geometry:
    (top, _), (left, _) = window.padding
    tasks = pool.task_count(x.size, LEAST_WORK)
    fields = (*x.shape, *y.shape[1:3], *window.size, *window.stride, top, left, tasks)
    return _Geometry._make(fields)


@specialized
def _forward(lanes: int) -> Callable[..., None]:
    def max_pool(task: int, scratch: Any, x: Any, y: Any, argmax: Any, g: _Geometry) -> None:
        first, end = share(task, g.tasks, g.images * g.rows)
        for line in range(first, end):
            image = x + line // g.rows * g.height * g.width * g.channels
            top = line % g.rows * g.row_stride - g.top
            top, bottom = max(top, 0), min(top + g.window_height, g.height)
            for column in range(g.columns):
                left = column * g.column_stride - g.left
                left, right = max(left, 0), min(left + g.window_width, g.width)
                out = (line * g.columns + column) * g.channels
                for c in range(0, g.channels, lanes):
                    count = g.channels - c
                    at = (top * g.width + left) * g.channels + c
                    best, where = load(image + at, lanes, count), splat(at, lanes)
                    for h in range(top, bottom):
                        for w in range(left + (h == top), right):
                            at = (h * g.width + w) * g.channels + c
                            new = load(image + at, lanes, count)
                            wins = ~(new <= best) & (best == best)
                            best, where = select(wins, new, best), select(wins, at, where)
                    store(y + out + c, best, count)
                    store(argmax + out + c, where + lane_numbers(lanes), count)

    return max_pool


@specialized
def _backward(lanes: int) -> Callable[..., None]:
    def max_pool_bp(task: int, scratch: Any, dy: Any, argmax: Any, dx: Any, g: _Geometry) -> None:
        first, end = share(task, g.tasks, g.images * g.height)
        span = g.width * g.channels
        for line in range(first, end):
            image, h = line // g.height, line % g.height
            target = dx + line * span
            for i in range(0, span, lanes):
                store(target + i, splat(0, lanes), span - i)
            first_row = max((h + g.top - g.window_height) // g.row_stride + 1, 0)
            for row in range(first_row, min((h + g.top) // g.row_stride + 1, g.rows)):
                for column in range(g.columns):
                    left = column * g.column_stride - g.left
                    left, right = max(left, 0), min(left + g.window_width, g.width)
                    source = ((image * g.rows + row) * g.columns + column) * g.channels
                    for c in range(0, g.channels, lanes):
                        count = g.channels - c
                        slope = load(dy + source + c, lanes, count)
                        where = load(argmax + source + c, lanes, count) - lane_numbers(lanes)
                        for w in range(left, right):
                            at = w * g.channels + c
                            mine = select(where == h * span + at, slope, 0)
                            store(target + at, load(target + at, lanes, count) + mine, count)

    return max_pool_bp


@helper
def _pixels(position: int, stride: int, padding: int, size: int, extent: int) -> tuple[int, int]:
    """Along one axis, the range of pixels in the window at a position."""
    first = position * stride - padding
    return max(first, 0), min(first + size, extent)


@helper
def _divisor(g: _Geometry, counts_padding: int, pixels: int) -> int:
    return g.window_height * g.window_width if counts_padding else pixels


@simd.primitive
def _zeros(like: Any, lanes: int) -> Any:
    return simd.constant(0, like.dtype, lanes)


@specialized
def _average(lanes: int) -> Callable[..., None]:
    def avg_pool(task: int, scratch: Any, x: Any, y: Any, g: _Geometry, with_pad: int) -> None:
        first, end = share(task, g.tasks, g.images * g.rows)
        for line in range(first, end):
            image = x + line // g.rows * g.height * g.width * g.channels
            top, bottom = _pixels(line % g.rows, g.row_stride, g.top, g.window_height, g.height)
            for column in range(g.columns):
                left, right = _pixels(column, g.column_stride, g.left, g.window_width, g.width)
                divisor = _divisor(g, with_pad, (bottom - top) * (right - left))
                out = y + (line * g.columns + column) * g.channels
                for c in range(0, g.channels, lanes):
                    count, total = g.channels - c, _zeros(x, lanes)
                    for h in range(top, bottom):
                        across = _zeros(x, lanes)  # a sum of sums rounds less in a large window
                        for w in range(left, right):
                            across += load(image + (h * g.width + w) * g.channels + c, lanes, count)
                        total += across
                    store(out + c, total / divisor, count)

    return avg_pool


@specialized
def _spread(lanes: int) -> Callable[..., None]:
    def avg_pool_bp(task: int, scratch: Any, dy: Any, dx: Any, g: _Geometry, with_pad: int) -> None:
        first, end = share(task, g.tasks, g.images * g.height)
        span = g.width * g.channels
        for line in range(first, end):
            image, h = line // g.height, line % g.height
            target = dx + line * span
            for i in range(0, span, lanes):
                store(target + i, _zeros(dx, lanes), span - i)
            first_row = max((h + g.top - g.window_height) // g.row_stride + 1, 0)
            for row in range(first_row, min((h + g.top) // g.row_stride + 1, g.rows)):
                top, bottom = _pixels(row, g.row_stride, g.top, g.window_height, g.height)
                for column in range(g.columns):
                    left, right = _pixels(column, g.column_stride, g.left, g.window_width, g.width)
                    divisor = _divisor(g, with_pad, (bottom - top) * (right - left))
                    source = dy + ((image * g.rows + row) * g.columns + column) * g.channels
                    for c in range(0, g.channels, lanes):
                        count = g.channels - c
                        part = load(source + c, lanes, count) / divisor
                        for w in range(left, right):
                            at = target + w * g.channels + c
                            store(at, load(at, lanes, count) + part, count)

    return avg_pool_bp
