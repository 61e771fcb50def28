"""Aligned host arrays whose memory is reused, because fresh pages cost more than most kernels."""

import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64
SMALLEST_POOLED = 1 << 14
# The pool may hold this many times the most that was ever in use at once.
HEADROOM = 1.5

# Where NumPy's ABI puts an array's address, and a scalar's value, in the Python object.
DATA_FIELD = object.__basicsize__
_read_pointer = ctypes.c_size_t.from_address

# An aligned address, and the array that keeps it allocated.
Block = tuple[int, NDArray[np.uint8]]


def address(array: NDArray[Any]) -> int:
    """`array.ctypes.data`, five times sooner."""
    return _read_pointer(id(array) + DATA_FIELD).value


class _Shelf:
    """The blocks of one size. Taking and returning one is a list operation, and needs no lock."""

    def __init__(self, size: int) -> None:
        self.size, self.count = size, 0
        self.idle: list[Block] = []
        give_back = self.idle.append

        class Lease(ctypes.c_char * size):  # type: ignore[misc]
            """The base of a pooled array, which returns the block when the array is gone."""

            __slots__ = ("block",)
            is_pooled = True

            def __del__(self) -> None:
                give_back(self.block)

        self.lease = Lease.from_address


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        # The size that grew longest ago comes first, and is trimmed first.
        self.shelves: dict[int, _Shelf] = {}
        self.peak_bytes = 0

    def shelf(self, size: int) -> _Shelf:
        with self.lock:
            return self.shelves.get(size) or self.shelves.setdefault(size, _Shelf(size))

    def grow(self, shelf: _Shelf) -> Block:
        with self.lock:
            needed = self._used_bytes() + shelf.size
            self._trim(int(HEADROOM * max(self.peak_bytes, needed)) - needed)
            try:
                raw = np.empty(shelf.size + ALIGNMENT, np.uint8)
            except MemoryError:
                self._trim(0)
                raw = np.empty(shelf.size + ALIGNMENT, np.uint8)
            shelf.count += 1
            self.shelves[shelf.size] = self.shelves.pop(shelf.size)
            self.peak_bytes = max(self.peak_bytes, needed)
            return address(raw) + -address(raw) % ALIGNMENT, raw

    def release(self) -> None:
        with self.lock:
            self._trim(0)
            self.peak_bytes = self._used_bytes()

    def _used_bytes(self) -> int:
        return sum(each.size * (each.count - len(each.idle)) for each in self.shelves.values())

    def _trim(self, keep: int) -> None:
        excess = sum(each.size * len(each.idle) for each in self.shelves.values()) - keep
        for shelf in self.shelves.values():
            while excess > 0:
                try:
                    del shelf.idle[0]
                except IndexError:
                    break
                shelf.count -= 1
                excess -= shelf.size


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_pool, "lock", threading.RLock()))


@functools.lru_cache(maxsize=4096)
def allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], NDArray[Any]]:
    """A function that gives a new array of this shape and dtype."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_POOLED:
        return functools.partial(np.empty, shape, dtype)
    too_large = f"cannot allocate {size:,} bytes on cpu for an array of shape {shape} and dtype"
    # Eight sizes for each doubling, so that near misses share blocks.
    step = 1 << (size.bit_length() - 4)
    try:
        shelf = _pool.shelf(-(-size // step) * step)
    except OverflowError:
        raise MemoryError(f"{too_large} {dtype}") from None
    take, lend = shelf.idle.pop, shelf.lease

    def allocate() -> NDArray[Any]:
        try:
            block = take()
        except IndexError:
            try:
                block = _pool.grow(shelf)
            except (MemoryError, ValueError):
                raise MemoryError(f"{too_large} {dtype}") from None
        lease = lend(block[0])
        lease.block = block
        return np.ndarray(shape, dtype, lease)

    return allocate


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return allocator(shape, dtype)()


def release() -> None:
    """Gives idle memory back to the operating system."""
    _pool.release()


def is_pooled(root: NDArray[Any]) -> bool:
    return hasattr(root.base, "is_pooled")
