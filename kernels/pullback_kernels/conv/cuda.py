"""Launches the implicit matrix products of cuda.cu, with a tile chosen for their shape."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pullback_kernels.reduce import cuda as reduce
from pullback_kernels.runtime.arrays import Array, namespace
from pullback_kernels.runtime.cuda import CudaKernel, multiprocessors
from pullback_kernels.runtime.cuda.common import (
    PACK_BYTES,
    THREADS,
    ceil_div,
    is_aligned,
    pack_size,
)
from pullback_kernels.window import Pair, Window

TILE_K = 8
LOAD_COST = 16  # of bringing one value into a tile, in multiply-adds: a count of instructions
BUSY_THREADS = 384  # on each multiprocessor: what the registers of the largest tile allow
MIN_SLICE_DEPTH = 128  # a shallower slice would spend its time setting up and writing
THIN_COLUMNS = 4  # groups with fewer columns than this are not tiled
THIN_BUSY_THREADS = 1024  # these wait on every load, and have few registers
THIN_ROWS = 4  # for each thread, in such a group


class Tile(NamedTuple):
    """What a block makes, and what each of its threads makes. A pack is 4 columns of float32."""

    rows: int
    packs: int
    thread_rows: int
    thread_packs: int


TILES = (
    Tile(128, 16, 8, 2),
    Tile(128, 8, 8, 1),
    Tile(128, 2, 4, 1),  # the gradient of an image with 1 or 3 channels
    Tile(32, 8, 4, 1),  # the gradient of a filter for such an image, and small products
)

# A tile and whether it loads whole packs, or None for thin groups.
Variant = tuple[Tile, bool] | None


def _variants(name: str) -> dict[Variant, CudaKernel]:
    source = Path(__file__).with_name("cuda.cu")
    kernels: dict[Variant, CudaKernel] = {
        (tile, packed): CudaKernel(
            source,
            name,
            TILE_M=tile.rows,
            TILE_PACKS=tile.packs,
            TILE_K=TILE_K,
            THREAD_M=tile.thread_rows,
            THREAD_PACKS=tile.thread_packs,
            BUSY_THREADS=BUSY_THREADS,
            PACKED=int(packed),
        )
        for tile in TILES
        for packed in (False, True)
    }
    kernels[None] = CudaKernel(source, name, THIN_GROUPS=1, THREADS=THREADS, THREAD_M=THIN_ROWS)
    return kernels


FORWARD = _variants("conv2d")
INPUT_GRADIENT = _variants("conv2d_input_bp")
FILTER_GRADIENT = _variants("conv2d_filter_bp")

# The structs of the same names in cuda.cu.
AXIS = np.dtype(
    [
        (field, "i4")
        for field in ("extent", "positions", "size", "stride", "padding", "dilation", "period")
    ]
)
CONV = np.dtype(
    [(field, "i4") for field in ("batch", "groups", "inputs", "outputs")]
    + [("down", AXIS), ("across", AXIS)]
)


def conv2d(x: Array, w: Array, *bias_and_y: Array, window: Window, groups: int) -> None:
    *bias, y = bias_and_y
    inputs, outputs = w.shape[2], w.shape[3] // groups
    rows = math.prod(y.shape[:3])
    plan = _plan(rows, outputs, groups, _operands(x, w, inputs, outputs))
    conv = _describe(window, groups, x.shape, outputs)
    FORWARD[plan.variant][plan.blocks, plan.threads](x, w, bias[0] if bias else None, y, conv, rows)


def conv2d_input_bp(
    dy: Array, w: Array, dx: Array, *, window: Window, groups: int, image: Pair
) -> None:
    inputs, outputs = w.shape[2], w.shape[3] // groups
    phases = math.prod(map(min, image, window.stride))
    rows = dy.shape[0] * math.prod(map(ceil_div, image, window.stride))
    plan = _plan(rows, inputs, groups, _operands(dy, w, outputs), slices=phases)
    conv = _describe(window, groups, dx.shape, outputs)
    INPUT_GRADIENT[plan.variant][plan.blocks, plan.threads](dy, w, dx, conv, rows)


def conv2d_filter_bp(x: Array, dy: Array, dw: Array, *, window: Window, groups: int) -> None:
    inputs, outputs = dw.shape[2], dw.shape[3] // groups
    rows, depth = math.prod(dw.shape[:3]), math.prod(dy.shape[:3])
    plan = _plan(rows, outputs, groups, _operands(x, dy, inputs, outputs), depth_to_slice=depth)
    conv = _describe(window, groups, x.shape, outputs)
    copies = namespace(x).empty((plan.slices, *dw.shape), dw.dtype) if plan.slices > 1 else dw
    kernel = FILTER_GRADIENT[plan.variant]
    kernel[plan.blocks, plan.threads](x, dy, copies, conv, rows, ceil_div(depth, plan.slices))
    if plan.slices > 1:
        reduce.sum(copies, dw, axes=(0,), keepdims=False)


class Operands(NamedTuple):
    """All that a plan needs to know of the two factors, besides their shape."""

    itemsize: int
    packed: bool
    processors: int


def _operands(a: Array, b: Array, *channels: int) -> Operands:
    packed = pack_size(a.dtype.itemsize, is_aligned(a, b), *channels) > 1
    return Operands(a.dtype.itemsize, packed, multiprocessors(a))


class Plan(NamedTuple):
    variant: Variant
    blocks: int
    threads: int
    slices: int


@functools.lru_cache(maxsize=1024)
def _plan(
    rows: int,
    columns: int,
    groups: int,
    operands: Operands,
    *,
    slices: int = 1,
    depth_to_slice: int = 0,
) -> Plan:
    """For `slices` products in each group, or for one whose depth may be cut to fill the GPU."""
    itemsize, packed, processors = operands
    pack = PACK_BYTES // itemsize

    def sliced(variant: Variant, blocks: int, threads: int) -> Plan:
        filling = (
            processors * (BUSY_THREADS if variant else THIN_BUSY_THREADS) // (blocks * threads)
        )
        count = max(slices, min(filling, depth_to_slice // MIN_SLICE_DEPTH))
        return Plan(variant, blocks * count, threads, count)

    def tiled(tile: Tile) -> Plan:
        blocks = groups * ceil_div(rows, tile.rows) * ceil_div(columns, tile.packs * pack)
        threads = tile.rows * tile.packs // (tile.thread_rows * tile.thread_packs)
        return sliced((tile, packed), blocks, threads)

    def cost(tile: Tile) -> float:
        """The instructions that the busiest multiprocessor runs, for each unit of depth."""
        plan, width = tiled(tile), tile.packs * pack
        per_block = tile.rows * width + LOAD_COST * (tile.rows + width)
        return ceil_div(plan.blocks, processors) * per_block / plan.slices

    if groups > 1 and columns < THIN_COLUMNS:
        threads = ceil_div(rows, THIN_ROWS) * groups * columns
        return sliced(None, ceil_div(threads, THREADS), THREADS)
    return tiled(min(TILES, key=cost))


@functools.lru_cache(maxsize=1024)
def _describe(window: Window, groups: int, shape: tuple[int, ...], outputs: int) -> Array:
    batch, height, width, channels = shape
    positions = window.positions(height, width)
    axes = [
        (extent, count, size, stride, before, dilation, stride // math.gcd(stride, dilation))
        for extent, count, size, stride, (before, _), dilation in zip(
            (height, width), positions, *window, strict=True
        )
    ]
    return np.array((batch, groups, channels // groups, outputs, *axes), CONV)
