"""A formula whose last output is summed over leading or trailing axes instead of being stored.

A block is a rectangle of `across` sums by terms, laid out so that neighbouring threads read
neighbouring elements. Threads add their terms in double and meet in shared memory, in a fixed
order. With few sums, the terms are cut into parts, and a small reduction over the parts follows.
"""

import functools
import math
from typing import Any

from pullback_kernels.elementwise import cuda
from pullback_kernels.elementwise.cuda import THREADS
from pullback_kernels.elementwise.formula import Formula
from pullback_kernels.elementwise.layout import Access, Shape
from pullback_kernels.reduce import cuda as reduce
from pullback_kernels.runtime.arrays import namespace
from pullback_kernels.runtime.cuda import CudaKernel, multiprocessors

WARP = 32
BLOCKS_PER_MULTIPROCESSOR = 8
LEAST_TERMS_PER_THREAD = 4

_KERNEL = """
extern "C" __global__ void __launch_bounds__({threads}) {name}(
    T* partials, long long sums, long long terms, long long sum_step, long long term_step,
    int across, {parameters}) {{
  __shared__ double totals[{threads}];
  const int along = {threads} / across;
  const long long sum = (long long)blockIdx.x * across + threadIdx.x % across;
  const long long first = (long long)blockIdx.y * along + threadIdx.x / across;
  double total = 0;
  for (long long term = first; sum < sums && term < terms; term += (long long)gridDim.y * along) {{
    total += process<1>(({index})(sum * sum_step + term * term_step), {arguments});
  }}
  totals[threadIdx.x] = total;
  for (int half = {threads} / 2; half >= across; half /= 2) {{
    __syncthreads();
    if (threadIdx.x < half) totals[threadIdx.x] += totals[threadIdx.x + half];
  }}
  if (threadIdx.x < across && sum < sums) partials[blockIdx.y * sums + sum] = totals[threadIdx.x];
}}
"""


def run(formula: Formula, shape: Shape, axes: Shape, *arrays: Any) -> None:
    """`arrays` are the inputs, the outputs that are stored, and the sums."""
    inputs, (*stored, out) = arrays[: len(formula.inputs)], arrays[len(formula.inputs) :]
    sums, terms = out.size, math.prod(shape) // out.size
    trailing = axes[-1] == len(shape) - 1
    across = 1 if trailing else min(WARP, 1 << (sums - 1).bit_length())
    blocks = -(-sums // across)
    wanted = -(-BLOCKS_PER_MULTIPROCESSOR * multiprocessors(out) // blocks)
    parts = max(min(wanted, terms * across // (THREADS * LEAST_TERMS_PER_THREAD)), 1)
    partials = out if parts == 1 else namespace(out).empty((parts, sums), out.dtype)

    layout = cuda.layout_of(shape, inputs)
    launch = kernel(formula, layout.access, len(layout.shape), sums * terms >= 1 << 31)
    steps = (terms, 1) if trailing else (1, sums)
    launch[(blocks, parts), THREADS](
        partials, sums, terms, *steps, across, *cuda.arguments(layout, inputs, stored)
    )
    if partials is not out:
        reduce.sum(partials, out, axes=(0,), keepdims=False)


@functools.lru_cache(maxsize=1024)
def kernel(formula: Formula, access: tuple[Access, ...], ndim: int, huge: bool) -> CudaKernel:
    parts = cuda.source_parts(formula, access, ndim, huge, summed=True)
    return CudaKernel(parts["process"] + _KERNEL.format(threads=THREADS, **parts), parts["name"])
