"""Launches the attention kernels of cuda.cu."""

from pathlib import Path
from typing import Any

import numpy as np

from pullback_kernels.attention.layout import MaskSteps, Steps, mask_steps, with_steps
from pullback_kernels.runtime.arrays import Array, namespace
from pullback_kernels.runtime.cuda import CudaKernel, strided
from pullback_kernels.runtime.cuda.common import PACK_BYTES, ceil_div, is_aligned, pack_size

# As in cuda_tiles.cuh.
SIDE = 16
THREADS = SIDE * SIDE
OWN = 64
CHUNK_BYTES = SIDE * PACK_BYTES
STEPS = np.dtype([(field, "i8") for field in (*Steps._fields, "packed")], align=True)
SIZES = ("heads", "queries", "keys", "depth", "value_depth", "causal", "slices")
PROBLEM = np.dtype(
    [(operand, STEPS) for operand in ("q", "k", "v", "y", "dy")]
    + [("mask", np.dtype([(field, "i8") for field in MaskSteps._fields]))]
    + [(size, np.dtype("i4")) for size in SIZES],
    align=True,
)

SOURCE = Path(__file__).with_name("cuda.cu")
TAINTS = CudaKernel(SOURCE, "attention_taints", SPAN=1)
MEANS = CudaKernel(SOURCE, "attention_means", SPAN=1)
# By how many chunks of depth a block sums.
FORWARD, QUERY_GRADIENT, KEY_GRADIENT = (
    {span: CudaKernel(SOURCE, name, SPAN=span) for span in (1, 2)}
    for name in ("attention", "attention_query_bp", "attention_key_bp")
)


def attention(q: Array, k: Array, v: Array, *rest: Array, causal: bool, scale: float) -> None:
    *mask, y, lse = rest
    call = _Call(causal, scale, mask, q=q, k=k, v=v)
    batch, keys, heads, _ = v.shape
    taints = namespace(v).empty((batch, heads, keys), v.dtype)
    call.over_rows(TAINTS, call.operands["v"], taints)
    call.over_tiles(FORWARD, y.shape, (2, 1), taints, y, lse)


def attention_bp(q: Array, k: Array, v: Array, *rest: Array, causal: bool, scale: float) -> None:
    y, lse, dy, dlse, *mask, dq, dk, dv = rest
    xp = namespace(q)
    call = _Call(causal, scale, mask, q=q, k=k, v=v, y=y, dy=dy)
    y, dy, means = call.operands["y"], call.operands["dy"], xp.empty(lse.shape, lse.dtype)
    call.over_rows(MEANS, y, dy, xp.ascontiguousarray(dlse), means)
    saved = dy, xp.ascontiguousarray(lse), means
    call.over_tiles(QUERY_GRADIENT, dq.shape, (3, 1), *saved, dq)
    call.over_tiles(KEY_GRADIENT, max(dk.shape, dv.shape), (3, 2), *saved, dk, dv)


class _Call:
    """What the launches of one pass share."""

    def __init__(self, causal: bool, scale: float, masks: list[Array], **operands: Array) -> None:
        q, v = operands["q"], operands["v"]
        self.itemsize, self.scale = q.dtype.itemsize, scale
        self.mask = strided(masks[0]) if masks else None
        self.problem = np.zeros((), PROBLEM)
        self.problem["mask"] = mask_steps(masks[0] if masks else None)
        sizes = q.shape[2], q.shape[1], v.shape[1], q.shape[3], v.shape[3], causal, 1
        for name, size in zip(SIZES, sizes, strict=True):
            self.problem[name] = size
        self.operands = {}
        for name, given in operands.items():
            x, steps = with_steps(given)
            packed = pack_size(self.itemsize, is_aligned(x), x.shape[3], *steps) > 1
            self.operands[name], self.problem[name] = strided(x), (*steps, packed)

    def over_rows(self, kernel: CudaKernel, *arrays: Any) -> None:
        rows = arrays[-1].size
        kernel[ceil_div(rows * SIDE, THREADS), THREADS](self.problem, *arrays, rows)

    def over_tiles(
        self,
        kernels: dict[int, CudaKernel],
        shape: tuple[int, ...],
        tiles: tuple[int, int],
        *arrays: Any,
    ) -> None:
        """For an output of `shape`, with so many `tiles` of owned rows and of streaming ones."""
        batch, length, heads, depth = shape
        chunk = CHUNK_BYTES // self.itemsize
        span = 1 if depth <= chunk else 2
        problem = self.problem.copy()
        problem["slices"] = slices = ceil_div(depth, span * chunk)
        blocks = batch * heads * ceil_div(length, OWN) * slices
        shared_bytes = (tiles[0] * OWN + tiles[1] * chunk) * (CHUNK_BYTES + PACK_BYTES)
        inputs = (self.operands[name] for name in "qkv")
        kernels[span][blocks, THREADS, shared_bytes](
            problem, self.scale, self.mask, *inputs, *arrays
        )
