"""Aligned host arrays whose memory is reused, because fresh pages cost more than most kernels."""

import ctypes
import math
import os
import threading
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
SMALLEST_POOLED = 1 << 14
# The pool may hold this many times the most that was ever in use at once.
HEADROOM = 1.5

_DATA_FIELD = object.__basicsize__
_read_pointer = ctypes.c_size_t.from_address


def address(array: NDArray[Any]) -> int:
    """`array.ctypes.data`, five times sooner: NumPy's ABI puts it first in the array object."""
    return _read_pointer(id(array) + _DATA_FIELD).value


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        # Finalizers run at any moment, even under the lock, so they only append here.
        self.returned: deque[NDArray[np.uint8]] = deque()
        self.idle: dict[int, list[NDArray[np.uint8]]] = {}
        self.idle_bytes = self.used_bytes = self.peak_bytes = 0

    def take(self, size: int) -> NDArray[np.uint8]:
        with self.lock:
            self._collect()
            if blocks := self.idle.pop(size, None):
                block = blocks.pop()
                self.idle[size] = blocks  # now last in line for eviction
                self.idle_bytes -= size
            else:
                needed = self.used_bytes + size
                self._trim(int(HEADROOM * max(self.peak_bytes, needed)) - needed)
                block = self._allocate(size)
            self.used_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)
            return block

    def release(self) -> None:
        with self.lock:
            self._collect()
            self._trim(0)
            self.peak_bytes = self.used_bytes

    def _collect(self) -> None:
        while self.returned:
            block = self.returned.popleft()
            self.idle.setdefault(block.size, []).append(block)
            self.used_bytes -= block.size
            self.idle_bytes += block.size

    def _trim(self, keep: int) -> None:
        for size, blocks in list(self.idle.items()):
            while blocks and self.idle_bytes > keep:
                blocks.pop()
                self.idle_bytes -= size
            if not blocks:
                del self.idle[size]

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        try:
            raw = np.empty(size + ALIGNMENT, np.uint8)
        except MemoryError:
            self._trim(0)
            raw = np.empty(size + ALIGNMENT, np.uint8)
        start = -address(raw) % ALIGNMENT
        return raw[start : start + size]


class _Lease:
    """The base of a pooled array and of all its views. It returns the block when they are gone."""

    __slots__ = ("__array_interface__", "block", "returned")

    def __init__(self, block: NDArray[np.uint8], size: int) -> None:
        self.block = block
        self.returned = _pool.returned
        self.__array_interface__ = {
            "data": (address(block), False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        self.returned.append(self.block)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_pool, "lock", threading.Lock()))


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_POOLED:
        return np.empty(shape, dtype)
    # Eight sizes for each doubling, so that near misses share blocks.
    step = 1 << (size.bit_length() - 4)
    try:
        block = _pool.take(-(-size // step) * step)
    except (MemoryError, ValueError):
        raise MemoryError(
            f"cannot allocate {size:,} bytes on cpu for an array of shape {shape} and dtype {dtype}"
        ) from None
    return np.ndarray(shape, dtype, np.asarray(_Lease(block, size)))


def release() -> None:
    """Gives idle memory back to the operating system."""
    _pool.release()


def is_pooled(root: NDArray[Any]) -> bool:
    return isinstance(root.base, _Lease)
