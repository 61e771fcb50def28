"""A GPU through CuPy, and the simulator that stands in for one."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback.devices.base import Array, Device
from pullback.errors import DeviceError
from pullback_kernels.runtime import cuda, faults

THREADS = 256


class _Cuda(Device):
    kind = "cuda"

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        with self.active():
            return self.xp.empty(shape, dtype)

    def from_host(self, array: NDArray[Any]) -> Array:
        with self.active():
            return self.xp.asarray(array, order="C")

    def to_host(self, array: Array) -> NDArray[Any]:
        with self.active():
            faults.raise_pending(array)
            return array.get()

    def contiguous(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        with self.active():
            return array.copy(order="C")

    def fault_flag(self, like: Array) -> Array | None:
        return faults.pending(like)

    def launcher(self, kernel: Any, inputs: int) -> Callable[..., None]:
        def launch(*arrays: Array, **params: Any) -> None:
            size = arrays[inputs].size
            with self.active(), cuda.accept_numba(arrays[-1]):
                if isinstance(kernel, cuda.CudaKernel):
                    kernel[-(-size // THREADS), THREADS](*arrays, size, *params.values())
                elif hasattr(kernel, "forall"):
                    kernel[-(-size // THREADS), THREADS](*arrays, *params.values())
                else:
                    kernel(*arrays, **params)

        return launch


class Gpu(_Cuda):
    def __init__(self, name: str) -> None:
        try:
            self.xp = cuda.gpu.load()
        except cuda.Unavailable as error:
            raise DeviceError(str(error)) from error
        self.card = int(name[5:] or 0)
        if self.card >= cuda.gpu.count():
            raise DeviceError(f"there is no {name}: this machine has {cuda.gpu.count()} cards")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), f"cuda:{self.card}")

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def describe(self) -> str:
        return cuda.gpu.describe(self.card)

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return cuda.gpu.using(self.card)

    def owns(self, root: Array) -> bool:
        # Memory that another library lent is of another class.
        return root.base is None and type(root.data.mem).__name__ in ("PooledMemory", "Memory")

    def synchronize(self) -> None:
        self.xp.cuda.Device(self.card).synchronize()


class Simulator(_Cuda):
    def __init__(self, name: str) -> None:
        from pullback_kernels.runtime import sim

        self.xp = sim.xp

    def describe(self) -> str:
        from pullback_kernels.runtime import sim

        return (
            f"CUDA kernels on the CPU, built by {sim.compiler() or 'a C++ compiler (none found)'}"
        )

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def owns(self, root: Array) -> bool:
        return root.base is None
