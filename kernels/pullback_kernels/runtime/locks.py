"""What keeps shared state sound among threads, across `fork`, and under Ctrl-C.

A forked child has only the thread that forked, so whatever another thread held would stay held.
A fork therefore waits for work that cannot be left half done, and the child frees all other locks.
"""

import _imp
import _signal  # type: ignore[import-not-found]
import contextlib
import functools
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

# Packages that are imported on first use, and so perhaps while another thread forks.
_IMPORTED_LATE = {"pullback", "pullback_kernels", "numpy", "numba", "llvmlite", "ml_dtypes"}

# Held while any compiler runs, so that threads that need one kernel compile it once.
compiling = threading.RLock()

_awaited: list[Any] = [compiling]
_freed: weakref.WeakSet[Any] = weakref.WeakSet()
# For each thread that is forking, how to let go of what it holds.
_held: dict[int, contextlib.ExitStack] = {}


def once(make: Callable[..., T]) -> Callable[..., T]:
    """As `functools.cache`, but threads that call at once all get the same object."""
    made: dict[tuple[Any, ...], T] = {}

    @functools.wraps(make)
    def get(*args: Any) -> T:
        return made[args] if args in made else made.setdefault(args, make(*args))

    get.cache_clear = made.clear  # type: ignore[attr-defined]
    return get


def freed_by_fork() -> threading.RLock:
    """A lock for work that a child can drop, or do again from the start."""
    _freed.add(lock := threading.RLock())
    return lock


def awaited_by_fork(lock: Any) -> Any:
    """Makes `fork` wait for `lock`. Whoever holds it must not wait for `compiling`."""
    _awaited.append(lock)
    return lock


class Interruptions:
    """From `hold` until `release`, Ctrl-C is put off, unless it is pressed again."""

    _handler: Any = None
    _put_off: tuple[int, Any] | None = None

    def hold(self) -> None:
        if self._handler is not None or threading.get_ident() != threading.main_thread().ident:
            return
        # Not `signal`, whose conversions to enums would show in the time of a small step.
        if callable(handler := _signal.getsignal(_signal.SIGINT)):
            self._handler = handler
            _signal.signal(_signal.SIGINT, self._note)

    def _note(self, number: int, frame: Any) -> None:
        first, self._put_off = self._put_off, None if self._put_off else (number, frame)
        if first:
            self._handler(*first)

    def release(self) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._put_off:
                self._handler(*self._put_off)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts Ctrl-C off to the end of the block, unless it is pressed again."""
    interruptions = Interruptions()
    try:
        interruptions.hold()
        yield
    finally:
        interruptions.release()


def _imports_of_other_threads() -> dict[str, Any]:
    """For each module, the thread that imports it, or None if that has yet to begin."""
    references = dict(getattr(importlib._bootstrap, "_module_locks", {}))
    owners = {name: getattr(lock(), "owner", None) for name, lock in references.items()}
    return {name: owner for name, owner in owners.items() if owner != threading.get_ident()}


def _before_fork() -> None:
    held = _held[threading.get_ident()] = contextlib.ExitStack()
    while True:
        for lock in _awaited:
            held.enter_context(lock)
        _imp.acquire_lock()  # no import starts while this is held
        held.callback(_imp.release_lock)
        begun = (name for name, owner in _imports_of_other_threads().items() if owner)
        if _IMPORTED_LATE.isdisjoint(name.partition(".")[0] for name in begun):
            break
        held.close()
        time.sleep(0.01)
    # Last, since any thread's cycle collector may enter LLVM, to free what a compilation left.
    if llvm := sys.modules.get("llvmlite.binding.ffi"):
        held.enter_context(llvm.lib._lock)


def _after_fork() -> None:
    if held := _held.pop(threading.get_ident(), None):
        held.close()


def _after_fork_in_child() -> None:
    # An import whose code has not yet run can start afresh.
    for name in _imports_of_other_threads().keys() - sys.modules.keys():
        importlib._bootstrap._module_locks.pop(name, None)  # type: ignore[attr-defined]
    _after_fork()
    for lock in (*_freed, *_locks_of_cached_properties()):
        if not lock._is_owned():
            lock._at_fork_reinit()


def _locks_of_cached_properties() -> Iterator[Any]:
    """Before Python 3.12, each has one lock for all the objects of its class."""
    if sys.version_info >= (3, 12):
        return
    ours = [module for name, module in [*sys.modules.items()] if name.startswith("pullback")]
    named = (value for module in ours if module for value in vars(module).values())
    for kind in {value for value in named if isinstance(value, type)}:
        for member in vars(kind).values():
            if type(member) is functools.cached_property:
                yield vars(member)["lock"]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
