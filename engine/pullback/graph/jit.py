"""`jit`: trace a function once for each kind of arguments, and then replay it compiled."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from pullback.autodiff.tape import Recorder
from pullback.core import convert, dtypes, settings
from pullback.core.interpreter import BOTTOM, on_top, top
from pullback.core.tensor import Tensor
from pullback.devices import Device
from pullback.errors import DerivativeError, DeviceError, RetraceWarning
from pullback.graph import arguments
from pullback.graph.arguments import Form
from pullback.graph.program import Program
from pullback.graph.simplify import simplified
from pullback.graph.split import Split
from pullback.graph.stage import Staged, stage

Function = Callable[..., Any]

MOST_TRACES_KEPT = 32
TRACES_BEFORE_WARNING = 8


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
        self._lock = threading.RLock()
        self._traces = 0

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        now = top()
        if now is not BOTTOM and not (isinstance(now, Recorder) and now.below is BOTTOM):
            # An outer jit compiles it, and other transforms work on its ops.
            return self._f(*args, **kwargs)
        leaves: list[Any] = []
        form = arguments.take_apart((args, kwargs), leaves)
        entry = self._entry(form, leaves)
        inputs = entry.placed(leaves)
        if now is BOTTOM:
            return entry.run(inputs)
        return entry.run_recorded(inputs)

    def _entry(self, form: Form, leaves: list[Any]) -> Entry:
        now = settings.current()
        key = form, now.kernels, now.device, now.precision
        with self._lock:
            for entry in reversed(self._entries):
                if entry.key == key and entry.reusable and entry.staged.still_holds():
                    if entry is not self._entries[-1]:
                        self._entries.remove(entry)
                        self._entries.append(entry)
                    return entry
            entry = Entry(self._name, self._f, key, leaves)
            self._traces += 1
            if self._traces == TRACES_BEFORE_WARNING:
                reasons = "; ".join(self._entries[-1].what_changed(key))
                message = f"{self._name} has been traced {self._traces} times. This time, {reasons}"
                warnings.warn(message, RetraceWarning, stacklevel=3)
            kept = [each for each in self._entries if each.reusable]
            self._entries = [*kept[1 - MOST_TRACES_KEPT :], entry]
            return entry


class Entry:
    """One trace of a function, and what was compiled from it."""

    def __init__(self, name: str, f: Function, key: tuple[Any, ...], leaves: list[Any]) -> None:
        self.name, self.key = name, key
        placed = (x._device for x in leaves if isinstance(x, Tensor) and x._device is not None)
        self.device: Device = next(placed, settings.current().device)
        caller = top()
        try:
            self.staged = self._trace(f, leaves)
        except DeviceError as error:
            # Eagerly, NumPy arguments follow the tensors that they meet, such as the weights.
            others = [device for device in error.devices if device is not self.device]
            if not others or all(isinstance(x, Tensor) for x in leaves):
                raise
            self.device = others[0]
            self.staged = self._trace(f, leaves)
        # A first call that makes state, or one that closes over what a tape follows, is unique.
        followed = any(map(caller.follows, self.staged.captured))
        self.reusable = not self.staged.made_variables and not followed
        self._splits: dict[tuple[bool, ...], Split | None] = {}
        # Calls that write variables take turns, or they would lose each other's updates.
        self._turn: Any = threading.RLock() if self.staged.written else contextlib.nullcontext()

    def placed(self, leaves: Sequence[Any]) -> list[Tensor]:
        return [x if type(x) is Tensor else convert.asarray(x, device=self.device) for x in leaves]

    def _trace(self, f: Function, leaves: list[Any]) -> Staged:
        def flat(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = arguments.put_together(self.key[0], iter(tensors), traced=True)
            results: list[Any] = []
            self.result_form = arguments.take_apart(f(*args, **kwargs), results)
            return self.placed(results)

        with on_top(BOTTOM):
            return stage(flat, self.placed(leaves), nested=False, have_data=True)

    @functools.cached_property
    def program(self) -> Program:
        staged = self.staged
        first = (
            len(staged.body.inputs)
            - len(staged.captured)
            - len(staged.numbers)
            - len(staged.variables)
        )
        places = {variable: i for i, variable in enumerate(staged.variables, first)}
        written = enumerate(staged.written, len(staged.body.outputs) - len(staged.written))
        with on_top(BOTTOM):
            body = simplified(staged.body, staged.captured)
            return Program(
                body, {out: places[variable] for out, variable in written}, places.values()
            )

    @functools.cached_property
    def _written_places(self) -> list[int]:
        written = set(self.staged.written)
        return [i for i, variable in enumerate(self.staged.variables) if variable in written]

    def _numbers(self) -> list[Tensor]:
        stored = (setting.stored(owner) for setting, owner in self.staged.numbers)
        return [convert.number(value, dtypes.float64) for value in stored]

    def run(self, inputs: list[Tensor]) -> Any:
        program, variables = self.program, self.staged.variables
        with self._turn:
            given_up = [
                len(inputs) + i
                for i in self._written_places
                if variables[i].device.is_sole_owner(variables[i]._value)
            ]
            tensors = [*inputs, *[variable._value for variable in variables], *self._numbers()]
            return self._finish(program.tensors(program.run([x._data for x in tensors], given_up)))

    def run_recorded(self, inputs: list[Tensor]) -> Any:
        staged, recorder = self.staged, top()
        with self._turn:
            hidden = [*map(recorder.read, staged.variables), *self._numbers(), *staged.captured]
            tensors = [*inputs, *hidden]
            split = self._split(tuple(map(recorder.follows, tensors)))
            return self._finish(split(tensors) if split else staged.body.replay(*tensors))

    def _split(self, wanted: tuple[bool, ...]) -> Split | None:
        if wanted not in self._splits:
            body, written = self.staged.body, len(self.staged.written)
            try:
                with on_top(BOTTOM):
                    self._splits[wanted] = Split(
                        self.name, body, len(body.outputs) - written, wanted
                    )
            except DerivativeError:  # which is an error only if that gradient is asked for
                self._splits[wanted] = None
        return self._splits[wanted]

    def _finish(self, outputs: Sequence[Tensor]) -> Any:
        written = self.staged.written
        for variable, value in zip(written, outputs[len(outputs) - len(written) :], strict=True):
            variable._value = value._holding(variable.device.contiguous(value._data))
        for (setting, owner), assigned in self.staged.assignments:
            BOTTOM.write_setting(setting, owner, assigned)
        return arguments.put_together(self.result_form, iter(outputs), traced=False)

    def what_changed(self, key: tuple[Any, ...]) -> list[str]:
        if not self.reusable:
            return ["it made a variable, or closed over a tensor that is being differentiated"]
        forms = zip(("args", "kwargs"), self.key[0].parts, key[0].parts, strict=True)
        found = [text for name, old, new in forms for text in arguments.differences(old, new, name)]
        for (setting, owner), value in self.staged.guards:
            if setting.stored(owner) is not value:
                found.append(f"{type(owner).__name__}.{setting.name} changed")
        return found or ["a device, the precision or the choice of kernels changed"]
