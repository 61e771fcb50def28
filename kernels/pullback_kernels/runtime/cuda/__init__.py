"""Launching CUDA kernels, on a GPU through CuPy or on the simulator."""

from pullback_kernels.runtime.cuda import gpu, graphs, streams
from pullback_kernels.runtime.cuda.arguments import strided
from pullback_kernels.runtime.cuda.backend import multiprocessors
from pullback_kernels.runtime.cuda.errors import CompileError, KernelError, Unavailable
from pullback_kernels.runtime.cuda.kernel import CudaKernel
from pullback_kernels.runtime.cuda.numba_kernels import accept_numba, launch_numba

__all__ = [
    "CompileError",
    "CudaKernel",
    "KernelError",
    "Unavailable",
    "accept_numba",
    "gpu",
    "graphs",
    "launch_numba",
    "multiprocessors",
    "streams",
    "strided",
]
