"""`jit`: trace a function once for each kind of arguments, and then replay it compiled."""

from __future__ import annotations

import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from pullback.core import settings
from pullback.core.interpreter import BOTTOM, top
from pullback.errors import RetraceWarning
from pullback.graph import arguments
from pullback.graph.arguments import Form
from pullback.graph.caller import Caller
from pullback.graph.entry import Entry
from pullback_kernels.runtime import locks, shortage

Function = Callable[..., Any]

MOST_TRACES_KEPT = 32
TRACES_BEFORE_WARNING = 8
_PLAIN = Caller(BOTTOM)


def jit(f: Function) -> Jitted:
    """Compiles `f`, with the same results, into fused kernels over planned memory.

    Tensors, arrays and floats are traced. Other arguments are static: each new value, like each
    new shape, traces again. Variables, optimizers, a module's mode and random numbers stay live.
    Anything else that `f` closes over is read once, and its Python side effects happen once.

    >>> jit(lambda x, scale: (x * scale).sum())([1.0, 2.0], 0.5)
    Tensor(1.5, dtype=float32)
    """
    if not callable(f):
        raise TypeError(f"jit: takes a function, not {type(f).__name__}")
    return Jitted(f)


class Jitted:
    def __init__(self, f: Function) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._name = f, f"jit({getattr(f, '__name__', type(f).__name__)})"
        # The most recently used comes last.
        self._entries: list[Entry] = []
        self._lock = locks.freed_by_fork()
        self._traces = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<{self._name}>"

    def __reduce__(self) -> Any:
        """A decorated function goes by its name, as others do. A copy starts with no traces."""
        name = vars(self).get("__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self._f,))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caller = _PLAIN if top() is BOTTOM else Caller(top())
        if caller.needs_each_op:
            return self._f(*args, **kwargs)
        leaves: list[Any] = []
        form = arguments.take_apart((args, kwargs), leaves)
        entry = self._entry(form, leaves, caller)
        try:
            return entry.run(leaves, caller)
        except MemoryError as error:
            raise shortage.explained(self._name, entry.device, error) from error

    def _entry(self, form: Form, leaves: list[Any], caller: Caller) -> Entry:
        now = settings.current()
        key = form, now.kernels, now.device, now.precision
        with self._lock:
            for entry in reversed(self._entries):
                if entry.key == key and entry.serves(caller):
                    if entry is not self._entries[-1]:
                        self._entries.remove(entry)
                        self._entries.append(entry)
                    return entry
            entry = Entry(self._name, self._f, key, leaves, caller)
            self._traces += 1
            if self._traces == TRACES_BEFORE_WARNING:
                reasons = "; ".join(self._entries[-1].what_changed(key, caller))
                message = f"{self._name} has been traced {self._traces} times. This time, {reasons}"
                warnings.warn(message, RetraceWarning, stacklevel=3)
            kept = [each for each in self._entries if each.reusable]
            self._entries = [*kept[1 - MOST_TRACES_KEPT :], entry]
            return entry
