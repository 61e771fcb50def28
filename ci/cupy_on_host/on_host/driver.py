"""The stand-in's libcuda.so.1 as Python sees it: its memory, its queues and its counts."""

import copy
import ctypes
import gc
import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Work: TypeAlias = Callable[[], None]

_UNKNOWN_ERROR = 999
_cuda = ctypes.CDLL("libcuda.so.1")
_cuda.on_host_owner.argtypes = ctypes.c_void_p, ctypes.c_size_t
_cuda.on_host_enqueue.argtypes = ctypes.c_void_p, ctypes.c_long, ctypes.c_int, ctypes.c_void_p
_cuda.on_host_counts.restype = ctypes.c_void_p
_cuda.cudaGetErrorString.restype = ctypes.c_char_p

_works: dict[int, tuple[Work, ctypes.c_int]] = {}
_tickets = itertools.count(1)
_connected: list[object] = []  # the driver holds only their addresses


class QueueError(RuntimeError):
    """The driver takes no work on that stream."""


class Counts(ctypes.Structure):
    """Kernels and graphs launched, captures begun, and the times that the host waited."""

    _fields_ = tuple((name, ctypes.c_long) for name in ("kernels", "graphs", "captures", "waits"))


def counts() -> Counts:
    return copy.copy(Counts.from_address(_cuda.on_host_counts()))


def current_card() -> int:
    return _cuda.on_host_card()


def refuse(status: int, why: str) -> int:
    return _cuda.on_host_refuse(status, why.encode())


def is_on_host(address: int) -> bool:
    return bool(address and _cuda.on_host_owner(address, 1) < 0)


def view(
    address: int, dtype: DTypeLike, shape: Sequence[int], steps: Sequence[int] = (1,)
) -> Array:
    """Device memory, which only queued work may touch. The steps count elements."""
    if not all(shape):
        return np.empty(shape, dtype)
    size = np.dtype(dtype).itemsize
    reaches = [size * (n - 1) * step for n, step in zip(shape, steps, strict=True)]
    before, span = -sum(min(reach, 0) for reach in reaches), size + sum(map(abs, reaches))
    if _cuda.on_host_owner(address - before, span) < 0 or address % np.dtype(dtype).alignment:
        raise ValueError(f"illegal access to {span} bytes at {address:#x}")
    memory = memoryview((ctypes.c_char * span).from_address(address - before))
    return np.ndarray(shape, dtype, memory, before, [step * size for step in steps])


def matrix(address: int, dtype: DTypeLike, rows: int, columns: int, leading: int) -> Array:
    return view(int(address), dtype, (rows, columns), (1, leading))


def enqueue(stream: int, *, at_once: bool = False) -> Callable[[Work], None]:
    """Decorates a function, which is to run in that stream's order."""

    def add(work: Work) -> None:
        ticket, captured = next(_tickets), ctypes.c_int()
        _works[ticket] = work, captured
        if _cuda.on_host_enqueue(stream, ticket, at_once, ctypes.byref(captured)):
            del _works[ticket]
            raise QueueError(_cuda.cudaGetErrorString(0).decode())

    return add


def _run(ticket: int) -> None:
    work, captured = _works[ticket]
    if not captured.value:
        del _works[ticket]
    collecting = gc.isenabled()
    gc.disable()  # it could free device memory, which waits for this very work
    try:
        with np.errstate(all="ignore"):
            work()
    except BaseException as error:
        _cuda.on_host_fail(f"{work.__qualname__}: {error!r}".encode())
    finally:
        if collecting:
            gc.enable()


def connect(
    build: Callable[[bytes, str, int], int], call: Callable[[str, Sequence[int]], int]
) -> None:
    """Fills in `Python` of driver.h."""
    text, word = ctypes.c_char_p, ctypes.c_long

    @ctypes.CFUNCTYPE(ctypes.c_int, text, text, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def build_kernel(image: bytes, name: bytes, address: int) -> int:
        try:
            return build(image, name.decode(), address)
        except BaseException:
            return refuse(_UNKNOWN_ERROR, traceback.format_exc())

    work = ctypes.CFUNCTYPE(None, word)(_run)
    call_library = ctypes.CFUNCTYPE(word, text, ctypes.POINTER(word))(
        lambda name, words: call(name.decode(), words)
    )

    class Python(ctypes.Structure):
        _fields_ = tuple((name, ctypes.c_void_p) for name in ("build", "work", "call"))

    _connected[:] = callbacks = build_kernel, work, call_library
    _cuda.on_host_connect(Python(*(ctypes.cast(each, ctypes.c_void_p) for each in callbacks)))
