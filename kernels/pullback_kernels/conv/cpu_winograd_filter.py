"""A convolution's gradient for the filter, by Winograd's method.

A task takes a block of inputs, a panel of outputs and a range of patches. It transforms a few
patches of the image and of the gradient at a time, and sums their products at each of the 36 points
in its second-level cache. At the end it transforms those sums to taps.

Their rounding goes by the largest values in the two channels, whichever tap those meet. So the task
then sums the magnitudes of a scattered sample of each tap's own terms, which is a lower bound on all
of them. An input with a tap for which that stays too small, or that is not finite, is computed again
as a plain sum.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pullback_kernels.conv import cpu_patches as patches
from pullback_kernels.conv import cpu_transforms as transforms
from pullback_kernels.conv.cpu_patches import POINTS, TABLE, Image, Patch
from pullback_kernels.conv.cpu_transforms import PATCH, SIDE, Square
from pullback_kernels.conv.cpu_winograd import patches_of
from pullback_kernels.matmul import cpu_tile
from pullback_kernels.matmul.cpu_packing import fill
from pullback_kernels.reduce import cpu as reduce
from pullback_kernels.runtime.cpu import host, pool, simd
from pullback_kernels.runtime.cpu.kernel import EmittedKernel
from pullback_kernels.runtime.cpu.launches import workspace
from pullback_kernels.runtime.cpu.pointers import Pointer, address_of, load, recast, store
from pullback_kernels.runtime.cpu.pool import call_address
from pullback_kernels.runtime.cpu.simd import Local, Value, loop, minimum, select, when
from pullback_kernels.window import Pair

Array = NDArray[Any]

MOST_BLOCK = 64
# Patches are transformed this many at a time.
DEPTH = 24
# A longer sum would round more than the direct kernel's does.
MOST_PATCHES = 1024
TASKS_PER_THREAD = 2
# Plain sums take this many pixels at a time.
PIXELS = 32
# A sample starts as a share of the pixels, or that many if it is more, and may double so often.
FIRST_SHARE, DOUBLINGS = 128, 3
# Over the largest |x|, it must reach the sum of these shares: of the largest |dy|, and of what it
# would expect to hold of the sum of |dy|.
LARGEST_SHARE, SUM_SHARE = 1 / 8, 1 / 64


class _Plan(NamedTuple):
    patches: int
    partials: int
    blocks: int
    block: int
    panels: int
    width: int
    depth: int
    # The distances between the points of the image, of the gradient, and of the sums.
    input_pitch: int
    output_pitch: int
    sum_pitch: int
    tile_rows: int
    tile: int
    last_tile: int


def filter_gradient(x: Array, dy: Array, before: Pair, dw: Array) -> None:
    taps, lanes = dw.shape[:2], host.lanes(x.itemsize)
    grid = patches_of(dy.shape, taps)
    plan, offsets = _plan(x.dtype, len(x) * grid.rows * grid.columns, *dw.shape[2:])
    out = dw if plan.partials == 1 else workspace((plan.partials, dw.size), dw.dtype)
    _kernel(taps, bool(x.shape[3] % lanes or dy.shape[3] % lanes))(
        plan.partials * plan.blocks * plan.panels,
        *(plan, grid, Image.of(x, before), Image.of(dy), offsets, x, dy, out),
    )
    if out is not dw:
        reduce.sum(out, dw, axes=(0,), keepdims=False)


@functools.lru_cache(maxsize=512)
def _plan(dtype: np.dtype[Any], count: int, inputs: int, outputs: int) -> tuple[_Plan, Array]:
    lanes, line = host.lanes(dtype.itemsize), cpu_tile.CACHE_LINE // dtype.itemsize
    vectors = min(cpu_tile.widest(), -(-outputs // lanes))
    width, height = vectors * lanes, cpu_tile.tallest(vectors)
    block = -(-inputs // (-(-inputs // MOST_BLOCK) * lanes)) * lanes
    panels, blocks = -(-outputs // width), -(-inputs // block)
    wanted = -(-TASKS_PER_THREAD * host.threads() // (panels * blocks)) if host.threads() > 1 else 1
    plan = _Plan(
        patches=count,
        partials=max(min(wanted, count // DEPTH), -(-count // MOST_PATCHES)),
        blocks=blocks,
        block=block,
        panels=panels,
        width=width,
        depth=DEPTH,
        # The last tile may reach past the block, into what is then not used.
        input_pitch=patches.odd_lines(DEPTH * block + height, line),
        output_pitch=patches.odd_lines(DEPTH * width, line),
        sum_pitch=patches.odd_lines((block + height) * width, line),
        tile_rows=height,
        tile=cpu_tile.tile(dtype, height, vectors, False),
        last_tile=cpu_tile.tile(
            dtype, height, -(-(outputs - (panels - 1) * width) // lanes), False
        ),
    )
    needed = POINTS * (plan.input_pitch + plan.output_pitch + plan.sum_pitch)
    needed += 2 * block + 3 * width + PIXELS * POINTS * (block + width)
    assert 8 * (TABLE + POINTS + 2 * (MOST_BLOCK + cpu_tile.MOST_ROWS)) + needed * dtype.itemsize <= pool.SCRATCH_BYTES
    rows = np.arange(cpu_tile.MOST_ROWS)
    return plan, np.concatenate([rows, rows * width, np.arange(PIXELS) * block], dtype=np.int64)


@functools.cache
def _kernel(taps: Pair, ragged: bool) -> EmittedKernel:
    return EmittedKernel(
        functools.partial(_Task, taps, ragged), (taps, ragged), "winograd_filter_bp"
    )


def _gather_sizes(combine: Callable[[Value, Value], Value], pixels: Square, into: Pointer) -> None:
    rows = [functools.reduce(combine, map(abs, row)) for row in pixels]
    store(into, functools.reduce(combine, rows, load(into, rows[0].lanes)))


class _Task:
    """Emits the kernel. Its scratch holds a table of pixels, two sets of points, sums, zeros.

    Then come the sizes of each channel, the pixels of a plain sum, and the inputs still in doubt:
    their places in the block, and in the sums.
    """

    def __init__(
        self, taps: Pair, ragged: bool, task: Value, scratch: Pointer, plan: Any, grid: Any,
        source: Any, target: Any, offsets: Pointer, x: Pointer, dy: Pointer, dw: Pointer,
    ) -> None:  # fmt: skip
        self.taps, self.plan, self.grid, self.source, self.target = taps, plan, grid, source, target
        self.ragged, self.offsets, self.lanes = ragged, offsets, host.lanes(x.dtype.itemsize)
        self.table = recast(scratch, offsets)
        self.inputs = recast(self.table + TABLE, x)
        self.outputs = self.inputs + POINTS * plan.input_pitch
        self.sums = self.outputs + POINTS * plan.output_pitch
        self.zeros = self.sums + POINTS * plan.sum_pitch
        self.largest_x = self.zeros + plan.block + plan.width
        self.largest_dy = self.largest_x + plan.block
        self.total_dy = self.largest_dy + plan.width
        fill(self.zeros, 2 * plan.block + 3 * plan.width, 0)
        self.slopes = self.total_dy + plan.width
        self.windows = self.slopes + PIXELS * POINTS * plan.width
        self.doubted = recast(self.windows + PIXELS * POINTS * plan.block, offsets)
        self.doubted_sums = self.doubted + MOST_BLOCK + cpu_tile.MOST_ROWS
        self.depths = self.doubted_sums + MOST_BLOCK + cpu_tile.MOST_ROWS
        self.doubts = Local(simd.as_value(0))

        panel, rest = task % plan.panels, task // plan.panels
        row, column, partial = (
            rest % plan.blocks * plan.block,
            panel * plan.width,
            rest // plan.blocks,
        )
        self.x, self.dy = x + row, dy + column
        self.rows = minimum(plan.block, source.channels - row)
        self.columns = minimum(plan.width, target.channels - column)
        self.first, self.end = (plan.patches * (partial + i) // plan.partials for i in (0, 1))

        rounds = (self.end - self.first + plan.depth - 1) // plan.depth
        depth = (self.end - self.first + rounds - 1) // rounds
        tile = select(panel == plan.panels - 1, plan.last_tile, plan.tile)
        for start in loop(self.first, self.end, depth):
            count = minimum(depth, self.end - start)
            for i in loop(0, count):
                self.transform(start + i, i)
            self.multiply(tile, count, start > self.first)
        self.tap_step = source.channels * target.channels
        self.dw = dw + partial * taps[0] * taps[1] * self.tap_step + row * target.channels + column
        for tap in loop(0, POINTS):
            self.depths[tap] = 0
        self.write()
        self.sample(tile)
        with when(self.doubts.value > 0):
            self.sum_plainly(tile)

    def transform(self, number: Value, place: Value) -> None:
        plan, (down, across) = self.plan, (transforms.spread(SIDE + 1 - n) for n in self.taps)
        Patch(number, self.grid, self.source).list_pixels(self.x, self.zeros, self.table)
        patches.transform_pixels(
            self.table, (PATCH, PATCH), self.rows, self.ragged,
            self.inputs + place * plan.block, plan.input_pitch,
            SIDE + 1 - self.taps[1], self.source.channels, self.measure_x,
        )  # fmt: skip
        Patch(number, self.grid, self.target).list_pixels(self.dy, self.zeros, self.table)
        patches.transform_pixels(
            self.table, (down, across), self.columns, self.ragged,
            self.outputs + place * plan.width, plan.output_pitch,
            SIDE + 1 - self.taps[1], self.target.channels, self.measure_dy,
        )  # fmt: skip

    def measure_x(self, first: Value, pixels: Square) -> None:
        _gather_sizes(patches.larger, pixels, self.largest_x + first)

    def measure_dy(self, first: Value, pixels: Square) -> None:
        _gather_sizes(patches.larger, pixels, self.largest_dy + first)
        _gather_sizes(Value.__add__, pixels, self.total_dy + first)

    def multiply(self, tile: Value, depth: Value, adds: Value) -> None:
        plan, most = self.plan, cpu_tile.MOST_ROWS
        for point in loop(0, POINTS):
            for i in loop(0, self.rows, plan.tile_rows):
                sums = self.sums + point * plan.sum_pitch + i * plan.width
                call_address(
                    tile, self.inputs + point * plan.input_pitch + i, self.offsets,
                    self.offsets + 2 * most, depth, self.outputs + point * plan.output_pitch,
                    plan.width, sums, self.offsets + most, plan.width,
                    select(adds, address_of(sums), 0), self.offsets + most,
                )  # fmt: skip

    def write(self) -> None:
        """Also puts every input in doubt. One that is not finite counts as too large for any sample."""
        matrices = [transforms.filter_matrix(each) for each in self.taps]
        for row in loop(0, self.rows):
            for j in loop(0, self.columns, self.lanes):
                points = patches.load_points(
                    self.sums + row * self.plan.width + j, self.plan.sum_pitch
                )
                results = transforms.from_points(matrices, points)
                self.store_taps(row, j, [*itertools.chain(*results)])
                with when(~patches.is_finite(results)):
                    self.largest_x[row] = math.nan
            self.doubt(row)

    def store_taps(self, row: Value, column: Value, results: list[Value]) -> None:
        target = self.dw + row * self.target.channels + column
        for tap, result in enumerate(results):
            store(target + self.tap_step * tap, result, self.columns - column)

    def load_taps(self, row: Value, column: Value) -> list[Value]:
        source, taps = self.sums + row * self.plan.width + column, math.prod(self.taps)
        return [load(source + self.plan.sum_pitch * tap, self.lanes) for tap in range(taps)]

    def doubt(self, row: Value) -> None:
        self.doubted[self.doubts.value] = row
        self.doubts.value += 1

    def sample(self, tile: Value) -> None:
        """Clears the inputs whose taps all have enough terms of their own."""
        each = math.prod(SIDE + 1 - n for n in self.taps)
        # Steps of the golden ratio scatter evenly, and come to no pixel twice.
        span = MOST_PATCHES * each
        step = next(n for n in itertools.count(int(0.618034 * span)) if math.gcd(n, span) == 1)
        least = simd.maximum(PIXELS * MOST_PATCHES // (self.end - self.first), span // FIRST_SHARE)
        start, stop = Local(simd.as_value(0)), Local(minimum(least, span))
        most = minimum(least << DOUBLINGS, span)
        self.started = Local(simd.as_value(0))
        with simd.repeat(lambda: (self.doubts.value > 0) & (start.value < most)):
            self.add_terms(tile, start.value, stop.value, lambda k: k * step % span, abs)
            self.clear(stop.value.astype(self.x.dtype) * (SUM_SHARE / span))
            start.value, stop.value = stop.value, minimum(2 * stop.value, most)

    def clear(self, share: Value) -> None:
        count, self.doubts.value = self.doubts.value, 0
        for i in loop(0, count):
            row, short = self.doubted[i], Local(simd.constant(0, simd.BOOL, self.lanes))
            for j in loop(0, self.columns, self.lanes):
                largest, total = (load(p + j, self.lanes) for p in (self.largest_dy, self.total_dy))
                needed = (largest * LARGEST_SHARE + total * share) * self.largest_x[row]
                found = functools.reduce(lambda a, b: select(a < b, a, b), self.load_taps(row, j))
                short.value |= ~(found >= needed)
            with when((self.started.value == 0) | simd.across_lanes(Value.__or__, short.value)):
                self.doubt(row)

    def sum_plainly(self, tile: Value) -> None:
        self.started.value = 0
        pixels = (self.end - self.first) * self.grid.row_step * self.grid.column_step
        self.add_terms(tile, 0, pixels, lambda k: k, lambda x: x)
        for i in loop(0, self.doubts.value):
            for j in loop(0, self.columns, self.lanes):
                self.store_taps(self.doubted[i], j, self.load_taps(self.doubted[i], j))

    def add_terms(
        self, tile: Value, start: Value | int, stop: Value, place: Callable[[Value], Value],
        form: Callable[[Value], Value],
    ) -> None:  # fmt: skip
        """To each tap's sums for the inputs in doubt: the products of `form`s at these `place`s."""
        plan, (height, width) = self.plan, (SIDE + 1 - n for n in self.taps)
        for i in loop(0, self.doubts.value + cpu_tile.MOST_ROWS):  # the last fills up the last tile
            self.doubted[i] = self.doubted[minimum(i, self.doubts.value - 1)]
            self.doubted_sums[i] = self.doubted[i] * plan.width
        count = Local(simd.as_value(0))
        for k in loop(start, stop):
            at = place(k)
            number, down, across = self.first + at // (height * width), at // width % height, at % width
            with when(number < self.end):
                patch = Patch(number, self.grid, self.target)
                with when(patch.has(down, across)):
                    self.pack_terms(number, self.dy + patch.offset(down, across), down, across, form)
                    count.value += 1
            with when((count.value == PIXELS) | ((k + 1 == stop) & (count.value > 0))):
                self.multiply_windows(tile)
                count.value, self.started.value = 0, 1

    def pack_terms(
        self, number: Value, slopes: Pointer, down: Value, across: Value, form: Callable[[Value], Value]
    ) -> None:
        """For each tap that meets the image, since padding is skipped and not read."""
        patch, plan = Patch(number, self.grid, self.source), self.plan
        for i in loop(0, self.taps[0]):
            for j in loop(0, self.taps[1]):
                with when(patch.has(down + i, across + j)):
                    tap, pixel = i * self.taps[1] + j, self.x + patch.offset(down + i, across + j)
                    place = tap * PIXELS + self.depths[tap]
                    self.depths[tap] += 1
                    self.pack(pixel, self.rows, self.windows + place * plan.block, form)
                    self.pack(slopes, self.columns, self.slopes + place * plan.width, form)

    def pack(
        self, pixel: Pointer, channels: Value, target: Pointer, form: Callable[[Value], Value]
    ) -> None:
        for first, count in patches.vectors(channels, pixel, self.ragged):
            store(target + first, form(load(pixel + first, self.lanes, count)))

    def multiply_windows(self, tile: Value) -> None:
        plan = self.plan
        for tap in loop(0, math.prod(self.taps)):
            sums = self.sums + tap * plan.sum_pitch
            for i in loop(0, self.doubts.value, plan.tile_rows):
                call_address(
                    tile, self.windows + tap * PIXELS * plan.block, self.doubted + i,
                    self.offsets + 2 * cpu_tile.MOST_ROWS, self.depths[tap],
                    self.slopes + tap * PIXELS * plan.width, plan.width,
                    sums, self.doubted_sums + i, plan.width,
                    select(self.started.value != 0, address_of(sums), 0), self.doubted_sums + i,
                )  # fmt: skip
            self.depths[tap] = 0
