"""The one pool of threads that runs every CPU kernel.

Numba's own layers do not survive both `fork` and callers on several threads, so this is ours.
Workers are native threads that never hold the GIL. Each starts on its own share of the tasks,
which keeps data in the same core's cache from kernel to kernel, and then takes from the others.
They spin briefly between kernels, then sleep. A caller that finds the pool busy works alone.
"""

import ctypes
import os
import threading
from typing import Any

import numpy as np
from llvmlite import ir

from pullback_kernels.runtime import locks
from pullback_kernels.runtime.cpu import host, jit, memory, simd
from pullback_kernels.runtime.cpu.atomics import (
    atomic_add,
    atomic_exchange,
    atomic_read,
    compare_and_swap,
    pause,
    yield_core,
)
from pullback_kernels.runtime.cpu.pointers import Pointer, address_of, pointer_to
from pullback_kernels.runtime.cpu.simd import I32, I64, INT64, as_value, builder, primitive

# What each task may use as it likes, aligned to a cache line. Pages that none touches are free.
SCRATCH_BYTES = 1 << 22
# Some hundreds of microseconds: longer than the Python between two kernels of a step.
SPINS = 8192

# The state is int64 words: a header, then a slot for each thread. Words that different threads
# write are two cache lines apart.
LINE = 16
BUSY, GENERATION, PENDING = 0, LINE, 2 * LINE
FUNCTION, ARGUMENTS, THREADS = GENERATION + 1, GENERATION + 2, GENERATION + 3
SLOTS = 3 * LINE
# A slot's share is the next task in the high half, and the end in the low half.
SHARE, ASLEEP, ALARM = 0, 1, 2
HALF = 1 << 32

_VOID = ir.VoidType()


@primitive
def _sleep(alarm: Any) -> None:
    simd.call("PyThread_acquire_lock", I32, pointer_to(alarm, INT64).ir, I32(1))


@primitive
def _wake(alarm: Any) -> None:
    simd.call("PyThread_release_lock", _VOID, pointer_to(alarm, INT64).ir)


@primitive
def call_address(function: Any, *words: Any) -> None:
    """Calls native code that takes 64-bit words and returns nothing."""
    args = [(address_of(x) if isinstance(x, Pointer) else as_value(x)).ir for x in words]
    prototype = ir.FunctionType(_VOID, [I64] * len(args))
    builder().call(builder().inttoptr(function.ir, prototype.as_pointer()), args)


@jit.helper
def _work(state: Any, thread: int, scratch: Any) -> None:
    for turn in range(state[THREADS]):
        share = state + SLOTS + (thread + turn) % state[THREADS] * LINE + SHARE
        seen = atomic_read(share)
        while seen >> 32 < seen & (HALF - 1):
            if compare_and_swap(share, seen, seen + HALF):
                # Only now is the job safe to read: it cannot end while this task is pending.
                call_address(state[FUNCTION], seen >> 32, scratch, state[ARGUMENTS])
                atomic_add(state + PENDING, -1)
            seen = atomic_read(share)


def _serve(state: Any, thread: int, scratch: Any) -> None:
    slot = state + SLOTS + thread * LINE
    while True:
        generation = atomic_read(state + GENERATION)
        _work(state, thread, scratch)
        spins = 0
        while atomic_read(state + GENERATION) == generation and spins < SPINS:
            spins += 1
            pause()
        if spins == SPINS:
            atomic_exchange(slot + ASLEEP, 1)
            # Whoever clears the flag decides: if a caller did, its wake-up must be consumed.
            if (
                atomic_read(state + GENERATION) == generation
                or atomic_exchange(slot + ASLEEP, 0) == 0
            ):
                _sleep(slot[ALARM])


def _run_tasks(state: Any, scratch: Any, function: int, tasks: int, arguments: int) -> None:
    threads = state[THREADS]
    if tasks == 1 or threads == 1 or not compare_and_swap(state + BUSY, 0, 1):
        for task in range(tasks):
            call_address(function, task, scratch, arguments)
        return
    state[FUNCTION], state[ARGUMENTS] = function, arguments
    atomic_exchange(state + PENDING, tasks)
    team = tasks if tasks < threads else threads
    for thread in range(team):
        first, end = tasks * thread // team, tasks * (thread + 1) // team
        atomic_exchange(state + SLOTS + thread * LINE + SHARE, first * HALF + end)
    atomic_add(state + GENERATION, 1)
    for thread in range(1, team):
        slot = state + SLOTS + thread * LINE
        if atomic_read(slot + ASLEEP) and atomic_exchange(slot + ASLEEP, 0):
            _wake(slot[ALARM])
    _work(state, 0, scratch)
    spins = 0
    while atomic_read(state + PENDING):
        spins += 1
        pause()
        if spins % 256 == 0:
            yield_core()
    atomic_exchange(state + BUSY, 0)


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class _Pool:
    def __init__(self) -> None:
        word, byte = ctypes.c_int64, memory.BYTE
        run = jit.load(_run_tasks, (INT64, byte, int, int, int), direct=5)
        serve = jit.load(_serve, (INT64, int, byte), direct=0)
        prototype = ctypes.CFUNCTYPE(None, word, word, word, word, ctypes.c_char_p)
        self.run, self.run_address = prototype(run), run

        threads = host.threads()
        state = self._forever(SLOTS + threads * LINE)
        state[THREADS] = threads
        self.state = memory.address(state)
        for thread in range(1, threads):
            alarm = _python_api("PyThread_allocate_lock", word)()
            _python_api("PyThread_acquire_lock", ctypes.c_int, word, ctypes.c_int)(alarm, 0)
            state[SLOTS + thread * LINE + ALARM] = alarm
            arguments = self._forever(3)
            arguments[:] = self.state, thread, memory.address(self._forever(SCRATCH_BYTES // 8))
            # If a thread cannot start, the others take its share.
            start = _python_api("PyThread_start_new_thread", word, word, word)
            start(serve, memory.address(arguments))

    @staticmethod
    def _forever(words: int) -> Any:
        """Zeroed and aligned words that are never freed, since workers never stop."""
        allocate = _python_api("PyMem_RawCalloc", ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t)
        start = allocate(words + LINE, 8)
        if not start:
            raise MemoryError(f"cannot allocate {8 * words:,} bytes on cpu for the pool of threads")
        start += -start % (8 * LINE)
        return np.ctypeslib.as_array((ctypes.c_int64 * words).from_address(start)).view(INT64)


class _Caller(threading.local):
    def __init__(self) -> None:
        self.buffer = memory.unpooled((SCRATCH_BYTES + memory.ALIGNMENT,), memory.BYTE)
        start = memory.address(self.buffer)
        self.scratch = start + -start % memory.ALIGNMENT


current: _Pool | None = None
_caller = _Caller()


def _started() -> _Pool:
    global current
    with locks.compiling, locks.uninterrupted():
        current = current or _Pool()
        return current


def run(function: int, tasks: int, arguments: bytes) -> None:
    """Calls `function(task, scratch, arguments)` for each task, and waits, without the GIL."""
    pool = current or _started()
    pool.run(pool.state, _caller.scratch, function, tasks, arguments)


def entry() -> tuple[int, int, int]:
    """For native code on this thread: `run`'s address, and the two words that go before its own."""
    pool = current or _started()
    return pool.run_address, pool.state, _caller.scratch


def task_count(work: float, least: float, per_thread: int = 4) -> int:
    """How many tasks to cut `work` into: a few for each thread, but none under `least`."""
    threads = host.threads()
    most = int(work // least)
    if threads == 1 or most < 2:
        return 1
    return most if most < threads else min(most // threads, per_thread) * threads


def _forget_workers() -> None:
    global current
    current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
