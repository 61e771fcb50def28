"""A GPU through CuPy, and the simulator that stands in for one."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback.devices.base import Array, Device
from pullback.errors import DeviceError
from pullback_kernels.runtime import cuda, faults, shortage

THREADS = 256


class _Cuda(Device):
    kind = "cuda"

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        shortage.require_addressable(self, shape, dtype)
        with self.active():
            return self.xp.empty(shape, dtype)

    def from_host(self, array: NDArray[Any]) -> Array:
        with self.active():
            return self.xp.asarray(array, order="C")

    def to_host(self, array: Array) -> NDArray[Any]:
        with self.active():
            faults.raise_pending(array)
            return shortage.insisting(array.get)

    def contiguous(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        with self.active():
            return array.copy(order="C")

    def fault_flag(self, like: Array) -> Array | None:
        return faults.pending(like)

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def copy(self, source: Array, target: Array) -> None:
        with self.active():
            self.xp.copyto(target, source)

    def launcher(self, kernel: Any, inputs: int) -> Callable[..., None]:
        names = _parameter_names(kernel)

        def launch(*arrays: Array, **params: Any) -> Any:
            with self.active(), cuda.accept_numba(arrays[-1]):
                if names is None:
                    return kernel(*arrays, **params)
                size = arrays[inputs].size
                args = [*arrays, size] if isinstance(kernel, cuda.CudaKernel) else [*arrays]
                if sorted(rest := names[len(args) :]) != sorted(params):
                    raise TypeError(
                        f"the kernel's last parameters are {rest}, "
                        f"but the op was given {list(params)}"
                    )
                return kernel[-(-size // THREADS), THREADS](*args, *map(params.get, rest))

        return launch


def _parameter_names(kernel: Any) -> list[str] | None:
    """For a kernel that needs a grid. None for a function that launches its own."""
    if isinstance(kernel, cuda.CudaKernel):
        return [parameter.name for parameter in kernel._parameters]
    return list(inspect.signature(kernel.py_func).parameters) if hasattr(kernel, "forall") else None


def _in_turn(launchers: Sequence[Callable[[], None]]) -> Callable[[], None]:
    def launch() -> None:
        for launcher in launchers:
            launcher()

    return launch


class Gpu(_Cuda):
    def __new__(cls, card: int, name: str) -> "Gpu":
        return super().__new__(cls, name)

    def __init__(self, card: int, name: str) -> None:
        try:
            self.xp = cuda.gpu.load()
        except cuda.Unavailable as error:
            raise DeviceError(str(error)) from error
        self.card = card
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

    def record(
        self, launchers: Sequence[Callable[[], None]], borrowed: Sequence[Array]
    ) -> Callable[[], None]:
        return faults.rearming(lambda: cuda.gpu.capture(self.card, _in_turn(launchers)))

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

    def record(
        self, launchers: Sequence[Callable[[], None]], borrowed: Sequence[Array]
    ) -> Callable[[], None]:
        """It launches again each time, and refuses what a GPU could not capture."""
        from pullback_kernels.runtime import sim

        def replay() -> None:
            before = sim.transfers
            _in_turn(launchers)()
            if sim.transfers != before:
                raise cuda.KernelError(
                    "a launcher that is captured in a graph read from the device"
                )

        return replay
