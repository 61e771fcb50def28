"""Launches the softmax kernels of cuda.cu."""

import functools
from pathlib import Path

from pullback_kernels.runtime.arrays import Array
from pullback_kernels.runtime.cuda import CudaKernel
from pullback_kernels.runtime.cuda.common import (
    LOADS_IN_FLIGHT,
    THREADS,
    ceil_div,
    ceil_power_of_two,
    is_aligned,
    pack_size,
    row_teams,
)
from pullback_kernels.softmax.reference import around

SOURCE = Path(__file__).with_name("cuda.cu")
FORWARD = [CudaKernel(SOURCE, "softmax", LOG=log) for log in (False, True)]
BACKWARD = [CudaKernel(SOURCE, "softmax_bp", LOG=log) for log in (False, True)]

# Neighbouring lines that a block takes at least, where there are as many, so that loads coalesce.
LEAST_LINES = 16


def _launch(kernel: CudaKernel, *arrays: Array, axis: int) -> None:
    outer, length, inner = around(arrays[0].shape, axis)
    itemsize = arrays[0].dtype.itemsize
    if inner == 1:
        blocks, threads, lanes = row_teams(outer, length * itemsize)
    else:
        teams = ceil_power_of_two(ceil_div(length, LOADS_IN_FLIGHT))
        lanes = max(THREADS // teams, min(ceil_power_of_two(inner), LEAST_LINES))
        blocks, threads = ceil_div(outer * inner, lanes), THREADS
    packed = inner == 1 and pack_size(itemsize, is_aligned(*arrays), length) > 1
    kernel[blocks, threads](*arrays, outer, length, inner, lanes, int(packed))


softmax, log_softmax = (functools.partial(_launch, kernel) for kernel in FORWARD)
softmax_bp, log_softmax_bp = (functools.partial(_launch, kernel) for kernel in BACKWARD)
