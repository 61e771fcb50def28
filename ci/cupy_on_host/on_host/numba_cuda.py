"""The driver's calls that load and launch Numba's kernels.

Numba compiles the kernel and packs its arguments as for a GPU. The machine code is of no use here,
so the arguments are unpacked again, and the Python function runs on them under Numba's simulator.
"""

import ctypes
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from on_host.driver import Array, enqueue, view
from on_host.library import UNSUPPORTED, Handle, Int, Pointer, Refused, host, serves


class LaunchConfig(ctypes.Structure):
    """The start of CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_size_t),
    )


@serves("cuLibraryLoadData", "cuLibraryGetKernel", "cuLibraryGetModule", "cuKernelGetFunction")
def make_handle(result: Pointer) -> None:
    host(result, np.intp)[0] = Handle().number


@serves("cuKernelGetAttribute")
def attribute(result: Pointer, which: Int) -> None:
    host(result, np.int32)[0] = 0


@serves("cuLaunchKernelEx")
def launch(configuration: Pointer, handle: Pointer, parameters: Pointer) -> None:
    from pullback_kernels.runtime.sim import numba_kernels

    kernel, how = _calling_kernel(), LaunchConfig.from_address(configuration)
    addresses = iter(ctypes.cast(parameters, ctypes.POINTER(ctypes.c_size_t)))
    args = [_unpacked(kind, addresses) for kind in kernel.argument_types]
    shape = tuple(how.grid), tuple(how.block), how.shared_bytes

    @enqueue(how.stream)
    def run() -> None:
        numba_kernels.simulate(kernel, *shape, args)


def _calling_kernel() -> Any:
    frame: FrameType | None = sys._getframe()
    while frame:
        if hasattr(caller := frame.f_locals.get("self"), "argument_types"):
            return caller
        frame = frame.f_back
    raise Refused("the stand-in launches only Numba's kernels in this way", UNSUPPORTED)


def _unpacked(kind: Any, addresses: Iterator[int]) -> Array | np.generic:
    if not hasattr(kind, "ndim"):
        return host(next(addresses), str(kind))[0]
    words = [int(host(next(addresses), np.intp)[0]) for _ in range(5 + 2 * kind.ndim)]
    _, _, _, itemsize, address, *layout = words
    steps = [stride // itemsize for stride in layout[kind.ndim :]]
    return view(address, str(kind.dtype), layout[: kind.ndim], steps)
