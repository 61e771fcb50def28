"""What a GPU and the simulator both provide, and the choice between them."""

import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

from pullback_kernels.runtime.arrays import Array, namespace

Dim3: TypeAlias = tuple[int, int, int]
Extent: TypeAlias = int | Sequence[int]

# The same on every card that CUDA 12 and 13 support.
MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)


class Program(NamedTuple):
    """One kernel, ready for a compiler."""

    name: str
    code: str  # with includes inlined, and the defines and `T` in front
    listing: str  # as its author wrote it, for error messages
    parameters: tuple[str, ...]
    launch_bounds: str  # the arguments of its `__launch_bounds__`, if any


class Limits(NamedTuple):
    """How cards differ."""

    architecture: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that a block may have


Launcher: TypeAlias = Callable[[int, Dim3, Dim3, int, Sequence[Any]], None]
"""Takes the card, grid, block, bytes of dynamic shared memory, and arguments already checked."""


class Backend(Protocol):
    def build(self, program: Program) -> Launcher: ...

    def limits(self, card: int) -> Limits: ...


def backend_of(array: Array) -> Backend:
    return _backend_for(namespace(array).__name__)


def on_simulator(array: Array) -> bool:
    return bool(namespace(array).__name__ != "cupy")


@functools.cache
def _backend_for(library: str) -> Backend:
    if library == "numpy":
        raise TypeError("expected an array on cuda or cuda-sim, got a NumPy array")
    module = "cuda.launch" if library == "cupy" else "sim.launch"
    return cast(Backend, importlib.import_module(f"pullback_kernels.runtime.{module}"))


def limits(array: Array) -> Limits:
    """Of the device that holds `array`."""
    return backend_of(array).limits(array.data.device_id)


def multiprocessors(array: Array) -> int:
    return limits(array).multiprocessors


def launch_shape(kernel: str, grid: Extent, block: Extent) -> tuple[Dim3, Dim3]:
    """The grid and the block in three dimensions, if a GPU would take them or the grid is empty."""
    blocks, threads = (
        _dim3(kernel, "grid", grid, MAX_GRID),
        _dim3(kernel, "block", block, MAX_BLOCK),
    )
    count = threads[0] * threads[1] * threads[2]
    if count > MAX_THREADS or (count == 0 and all(blocks)):
        raise ValueError(
            f"{kernel}: a block has 1 to {MAX_THREADS} threads, but block {block} has {count}"
        )
    return blocks, threads


def _dim3(kernel: str, what: str, extent: Any, limit: Dim3) -> Dim3:
    try:
        if isinstance(extent, tuple | list):
            first, *rest = map(operator.index, extent)
            x, y, z = first, *rest, *(1,) * (2 - len(rest))
        else:
            x, y, z = operator.index(extent), 1, 1
    except (TypeError, ValueError):
        raise TypeError(
            f"{kernel}: the {what} must be an int or a tuple of 1 to 3 ints, got {extent!r}"
        ) from None
    if not (0 <= x <= limit[0] and 0 <= y <= limit[1] and 0 <= z <= limit[2]):
        raise ValueError(f"{kernel}: the {what} {extent} is negative or beyond the limit {limit}")
    return x, y, z
