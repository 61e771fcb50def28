"""A convolution, or its gradient for the input, by Winograd's method.

One launch transforms the filters into packed panels. In the next, a task transforms a few patches,
multiplies them by each panel at each of the 36 points, and transforms the products back, all within
its second-level cache. The transforms would spread an infinity or a NaN over the whole patch, so a
patch whose results are not all finite is computed again by the definition.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pullback_kernels.conv import cpu_patches as patches
from pullback_kernels.conv import cpu_transforms as transforms
from pullback_kernels.conv.cpu_patches import POINTS, TABLE, Grid, Image, Patch
from pullback_kernels.conv.cpu_transforms import PATCH, SIDE, Square
from pullback_kernels.elementwise.cpu_epilogue import Epilogue
from pullback_kernels.matmul import cpu_tile
from pullback_kernels.matmul.cpu_packing import fill, pack_columns
from pullback_kernels.runtime.cpu import host, pool, simd
from pullback_kernels.runtime.cpu.kernel import EmittedKernel
from pullback_kernels.runtime.cpu.launches import workspace
from pullback_kernels.runtime.cpu.pointers import Pointer, gather, load, prefetch, recast, store
from pullback_kernels.runtime.cpu.pool import call_address
from pullback_kernels.runtime.cpu.simd import Local, Value, loop, minimum, select, when
from pullback_kernels.window import Pair

Array = NDArray[Any]
Shape = tuple[int, ...]

# What a task takes. With fewer, reading the filters would cost more than using them.
PATCHES = 24
# With more channels, the points of that many patches would overrun a task's scratch.
MOST_INPUTS = 1024
# The filters are transformed this many inputs at a time.
STRIP = 16


class Filter(NamedTuple):
    """Where the weight for (tap down, tap across, input, output) lies."""

    start: int
    down: int
    across: int
    input: int
    output: int


class _Plan(NamedTuple):
    patches: int
    # A task takes this many patches, and one of `parts` shares of the panels.
    block: int
    parts: int
    panels: int
    width: int
    # The distances between patches and between points of the input, then between the points of
    # the products and of a panel.
    patch_pitch: int
    input_pitch: int
    product_pitch: int
    panel_pitch: int
    tile_rows: int
    tile: int
    last_tile: int


def convolve(
    x: Array, w: Array, layout: Filter, before: Pair, bias: Array | None, y: Array,
    then: Epilogue | None,
) -> None:  # fmt: skip
    """`before` is the padding above and to the left of `x`, which may be negative."""
    taps, source, target = w.shape[:2], Image.of(x, before), Image.of(y)
    grid = patches_of(y.shape, taps)
    plan, offsets = _plan(x.dtype, len(x) * grid.rows * grid.columns, x.shape[3], y.shape[3])
    panels = workspace((plan.panels, POINTS, plan.panel_pitch), x.dtype)
    _filters(taps)(plan.panels * -(-x.shape[3] // STRIP), plan, source, target, layout, w, panels)
    _kernel(taps, bool(x.shape[3] % host.lanes(x.itemsize)))(
        -(-plan.patches // plan.block) * plan.parts,
        *(plan, grid, source, target, layout, offsets, x, w, panels),
        *(int(bias is not None), y if bias is None else bias, y),
        *(then.native() if then else (0, [])),
    )


def patches_of(y: Shape, taps: Shape) -> Grid:
    steps = [SIDE + 1 - each for each in taps]
    return Grid(-(-y[1] // steps[0]), -(-y[2] // steps[1]), *steps)


@functools.lru_cache(maxsize=512)
def _plan(dtype: np.dtype[Any], count: int, inputs: int, outputs: int) -> tuple[_Plan, Array]:
    lanes, line = host.lanes(dtype.itemsize), cpu_tile.CACHE_LINE // dtype.itemsize
    vectors = min(cpu_tile.widest(), -(-outputs // lanes))
    width, height = vectors * lanes, cpu_tile.tallest(vectors)
    panels, padded = -(-outputs // width), -(-inputs // lanes) * lanes
    blocks = -(-count // PATCHES)
    blocks += -blocks % host.threads() if blocks > host.threads() else 0
    block = -(-count // (blocks * height)) * height
    # The hardware alone fetches the filters soon enough, unless they are far larger than the cache.
    far = int(POINTS * inputs * outputs * dtype.itemsize > 4 * host.cache_bytes())
    last_vectors = -(-(outputs - (panels - 1) * width) // lanes)
    plan = _Plan(
        patches=count,
        block=block,
        parts=min(panels, -(-host.threads() // -(-count // block))),
        panels=panels,
        width=width,
        patch_pitch=padded,
        input_pitch=patches.odd_lines(block * padded, line),
        product_pitch=patches.odd_lines(block * width, line),
        panel_pitch=patches.odd_lines(inputs * width, line),
        tile_rows=height,
        tile=cpu_tile.tile(dtype, height, vectors, False, far),
        last_tile=cpu_tile.tile(dtype, height, last_vectors, False, far),
    )
    needed = POINTS * (plan.input_pitch + plan.product_pitch) + padded
    assert 8 * TABLE + needed * dtype.itemsize <= pool.SCRATCH_BYTES
    rows = np.arange(cpu_tile.MOST_ROWS)
    return plan, np.concatenate([rows * padded, rows * width, np.arange(inputs)], dtype=np.int64)


@functools.cache
def _filters(taps: Pair) -> EmittedKernel:
    matrices = [transforms.filter_matrix(each) for each in taps]

    def winograd_filters(
        task: Value, scratch: Pointer, plan: Any, source: Any, target: Any, layout: Any,
        w: Pointer, panels: Pointer,
    ) -> None:  # fmt: skip
        lanes, strips = host.lanes(w.dtype.itemsize), (source.channels + STRIP - 1) // STRIP
        panel, first = task // strips, task % strips * STRIP
        depth, column = minimum(source.channels - first, STRIP), panel * plan.width
        offsets = Pointer(scratch.ir, simd.INT64)
        packed, size = recast(offsets + 2 * STRIP, w), STRIP * plan.width
        for k in loop(0, 2 * STRIP):
            offsets[k] = (first + k) * layout.input
        for tap in loop(0, taps[0] * taps[1]):
            corner = layout.start + tap // taps[1] * layout.down + tap % taps[1] * layout.across
            pack_columns(
                w + corner + column * layout.output, offsets, depth, layout.output,
                minimum(target.channels - column, plan.width), plan.width, packed + tap * size,
            )  # fmt: skip
        out = panels + panel * POINTS * plan.panel_pitch + first * plan.width
        for at in loop(0, depth * plan.width, lanes):
            square = [
                [load(packed + size * (i * taps[1] + j) + at, lanes) for j in range(taps[1])]
                for i in range(taps[0])
            ]
            patches.store_points(transforms.to_points(matrices, square), out + at, plan.panel_pitch)

    return EmittedKernel(winograd_filters, taps)


@functools.cache
def _kernel(taps: Pair, ragged: bool) -> EmittedKernel:
    return EmittedKernel(functools.partial(_Task, taps, ragged), (taps, ragged), "winograd")


class _Task:
    """Emits the kernel. Its scratch holds a table of pixels, the points, the products, zeros."""

    def __init__(
        self, taps: Pair, ragged: bool, task: Value, scratch: Pointer, plan: Any, grid: Any,
        source: Any, target: Any, layout: Any, offsets: Pointer, x: Pointer, w: Pointer,
        panels: Pointer, has_bias: Value, bias: Pointer, y: Pointer, epilogue: Value,
        words: Pointer,
    ) -> None:  # fmt: skip
        self.taps, self.plan, self.grid, self.source, self.target = taps, plan, grid, source, target
        self.layout, self.offsets, self.x, self.w, self.y = layout, offsets, x, w, y
        self.bias, self.has_bias, self.lanes = bias, has_bias != 0, host.lanes(x.dtype.itemsize)
        self.table = recast(scratch, offsets)
        self.points = recast(self.table + TABLE, x)
        self.products = self.points + POINTS * plan.input_pitch
        self.zeros = self.products + POINTS * plan.product_pitch
        fill(self.zeros, source.channels, 0)

        first, part = task // plan.parts * plan.block, task % plan.parts
        count = minimum(plan.block, plan.patches - first)
        rows = (count + plan.tile_rows - 1) // plan.tile_rows * plan.tile_rows
        for i in loop(0, rows):  # the last patch fills up the last tile
            Patch(first + minimum(i, count - 1), grid, source).list_pixels(
                x, self.zeros, self.table
            )
            patches.transform_pixels(
                self.table, (PATCH, PATCH), source.channels, ragged,
                self.points + i * plan.patch_pitch, plan.input_pitch,
                SIDE + 1 - taps[1], source.channels,
            )  # fmt: skip
        start, stop = (plan.panels * (part + i) // plan.parts for i in (0, 1))
        for panel in loop(start, stop):
            self.multiply(panels + panel * POINTS * plan.panel_pitch, panel, rows)
            for i in loop(0, count):
                self.write(first + i, self.products + i * plan.width, panel * plan.width)
        with when(epilogue != 0):
            columns = start * plan.width, minimum(stop * plan.width, target.channels)
            for i in loop(0, count):
                self.finish(Patch(first + i, grid, target), *columns, epilogue, words)

    def multiply(self, panel: Pointer, number: Value, rows: Value) -> None:
        plan, depth, most = self.plan, self.source.channels, cpu_tile.MOST_ROWS
        tile = select(number == plan.panels - 1, plan.last_tile, plan.tile)
        share = plan.width * plan.tile_rows // rows + 1
        for point in loop(0, POINTS):
            own = panel + point * plan.panel_pitch
            # Between them, the tiles of one point fetch the panel of the next.
            fetched = Local(plan.panel_pitch)
            for i in loop(0, rows, plan.tile_rows):
                call_address(
                    tile, self.points + point * plan.input_pitch + i * plan.patch_pitch,
                    self.offsets, self.offsets + 2 * most, depth, own, plan.width,
                    self.products + point * plan.product_pitch + i * plan.width,
                    self.offsets + most, plan.width, 0, 0, own + fetched.value, share,
                )  # fmt: skip
                fetched.value += share * depth

    def write(self, number: Value, products: Pointer, column: Value) -> None:
        patch = Patch(number, self.grid, self.target)
        matrices = [transforms.spread(SIDE + 1 - each) for each in self.taps]
        columns = minimum(self.plan.width, self.target.channels - column)
        for j in loop(0, columns, self.lanes):
            points = patches.load_points(products + j, self.plan.product_pitch)
            results = transforms.from_points(matrices, points)
            self.store(patch, results, column + j, columns - j)
            with when(~patches.is_finite(results)):
                self.store(patch, self.by_definition(number, column + j), column + j, columns - j)

    def store(self, patch: Patch, results: Square, column: Value, count: Value) -> None:
        bias = load(self.bias + column, self.lanes, select(self.has_bias, count, 0))
        counts = [select(patch.has(0, j), count, 0) for j in range(len(results[0]))]
        for i, row in enumerate(results):
            with when(patch.has(i, 0)):
                for j, result in enumerate(row):
                    prefetch(self.y + patch.offset(i, j + len(row)) + column, 2, 1)
                    store(self.y + patch.offset(i, j) + column, result + bias, counts[j])

    def by_definition(self, number: Value, column: Value) -> Square:
        layout, (height, width) = self.layout, (SIDE + 1 - each for each in self.taps)
        Patch(number, self.grid, self.source).list_pixels(self.x, self.zeros, self.table)
        zero = simd.constant(0, self.x.dtype, self.lanes)
        sums = [[Local(zero) for _ in range(width)] for _ in range(height)]
        for down in loop(0, self.taps[0]):
            for across in loop(0, self.taps[1]):
                tap = self.w + layout.start + down * layout.down + across * layout.across
                for k in loop(0, self.source.channels):
                    weights = gather(
                        tap + k * layout.input + column * layout.output, layout.output,
                        self.lanes, self.target.channels - column,
                    )  # fmt: skip
                    for i, j in itertools.product(range(height), range(width)):
                        given = patches.pixel(self.table, down + i, across + j, self.x)[k]
                        sums[i][j].value = simd.fma(given, weights, sums[i][j].value)
        return [[each.value for each in row] for row in sums]

    def finish(self, patch: Patch, first: Value, end: Value, epilogue: Value, words: Any) -> None:
        """Runs the epilogue on these columns: once for each row, if they are all there are."""
        image, grid = self.target, self.grid
        pixels = minimum(grid.column_step, image.width - patch.left)
        run = select(end - first == image.channels, pixels, 1)
        for i in loop(0, minimum(grid.row_step, image.height - patch.top)):
            for j in loop(0, pixels, run):
                start, last = patch.offset(i, j), patch.offset(i, j + run - 1)
                call_address(epilogue, start + first, last + end, words)
