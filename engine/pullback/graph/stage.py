"""Traces a Python function into a pure one: what it reads and writes become inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core import convert, dtypes
from pullback.core.interpreter import Rule, Tracer, on_top, top
from pullback.core.live import Number, Setting
from pullback.core.op import Op
from pullback.core.spec import Spec
from pullback.core.tensor import Operand, Tensor
from pullback.core.variable import Variable
from pullback.core.weak import WeakFloat
from pullback.errors import NoValueError
from pullback.graph.body import Body, Value
from pullback.graph.trace import Trace
from pullback.ops.update import unless_faulty
from pullback_kernels.runtime import faults

HOST_FLOAT = Spec.of((), dtypes.float64)

# A setting and the object that has it.
Place = tuple[Setting[Any], Any]


@dataclasses.dataclass(eq=False)
class Staged:
    """The body's inputs are the arguments, then the `variables`, `numbers` and `captured`.

    Its outputs are the results, then the new values of the variables that are `written`.
    """

    body: Body
    variables: list[Variable]
    numbers: list[Place]
    captured: list[Tensor]
    written: list[Variable]
    # The settings that steered the function, with their values then; and those that it set.
    guards: list[tuple[Place, Any]]
    assignments: list[tuple[Place, Any]]
    made_variables: bool

    def __post_init__(self) -> None:
        # A module can move its variables.
        self.devices = [variable._device for variable in self.variables]

    def still_holds(self) -> bool:
        if [variable._device for variable in self.variables] != self.devices:
            return False
        for (setting, owner), value in self.guards:
            now = setting.stored(owner)
            if now is not value and (type(now) is not type(value) or not _equal(now, value)):
                return False
        return True


class Stage(Trace):
    """A `nested` one, for a branch or a loop's body, leaves settings to the interpreter below."""

    def __init__(self, nested: bool) -> None:
        super().__init__()
        self.nested = nested
        self.first_reads: dict[Variable, Tensor] = {}
        self.current: dict[Variable, Tensor] = {}
        self.written: dict[Variable, Tensor] = {}
        self.numbers: dict[Any, tuple[Place, Tensor]] = {}
        self.guards: dict[Any, tuple[Place, Any]] = {}
        self.assignments: dict[Any, tuple[Place, Any]] = {}

    def read(self, variable: Variable) -> Tensor:
        if variable not in self.first_reads:
            first = self.first_reads[variable] = self.input(variable._spec, variable.device)
            self.current.setdefault(variable, first)
            if not self.nested:
                self.examples[first._data] = variable._value
        if variable not in self.current:
            with on_top(self):
                self.current[variable] = assigned(
                    self.written[variable], self.first_reads[variable]
                )
        return self.current[variable]._alias()

    def write(self, variable: Variable, value: Tensor) -> None:
        old = self.read(variable)
        if (flag := variable.device.fault_flag(variable._value._data)) is not None:
            value = self.apply(unless_faulty, (convert.wrap(flag, variable.device), old, value), {})
        self._store(variable, value)

    def update(self, targets: Sequence[Variable], op: Op, inputs: Sequence[Any]) -> None:
        with on_top(self):
            args, old = [x._tensor() for x in inputs], [self.read(target) for target in targets]
        for target, value in zip(targets, self.apply_over(op, args, old), strict=True):
            self._store(target, value)

    def _store(self, variable: Variable, value: Tensor) -> None:
        self.written[variable] = value._alias()
        del self.current[variable]

    def read_setting(self, setting: Setting[Any], owner: Any) -> Any:
        key = setting, id(owner)
        if key in self.assignments:
            return self.assignments[key][1]
        if self.nested:
            return self.below.read_setting(setting, owner)
        value = setting.stored(owner)
        if not (isinstance(setting, Number) and type(value) is float):
            self.guards.setdefault(key, ((setting, owner), value))
            return value
        if key not in self.numbers:
            number = self.input(HOST_FLOAT, None)
            self.numbers[key] = (setting, owner), number
            self.examples[number._data] = convert.number(value, dtypes.float64)
        return WeakFloat(self.numbers[key][1])

    def write_setting(self, setting: Setting[Any], owner: Any, value: Any) -> None:
        if setting.name not in vars(owner):  # the object is being made
            vars(owner)[setting.name] = value
        elif self.nested or (isinstance(value, Operand) and not isinstance(value, Variable)):
            where = "in a traced branch or loop" if self.nested else "to a traced value"
            raise NoValueError(f"{type(owner).__name__}.{setting.name} cannot be set {where}")
        else:
            self.assignments[setting, id(owner)] = (setting, owner), value

    def staged(self, arguments: Sequence[Value], results: Sequence[Tensor]) -> Staged:
        body = self.finish([*results, *self.written.values()])
        if not self.nested:
            self.refuse_escaped()
        # Only plain numbers stay inside, since anything else may need a gradient.
        captured = {
            value: x
            for value, x in body.constants.items()
            if x._device is not None or isinstance(x._data, Tracer)
        }
        hidden = [*self.first_reads.values(), *(number for _, number in self.numbers.values())]
        body.inputs = [*arguments, *(x._data for x in hidden), *captured]
        body.constants = {v: x for v, x in body.constants.items() if v not in captured}
        return Staged(
            body,
            list(self.first_reads),
            [place for place, _ in self.numbers.values()],
            list(captured.values()),
            list(self.written),
            list(self.guards.values()),
            list(self.assignments.values()),
            self.made_variables,
        )


def _equal(a: Any, b: Any) -> bool:
    return not isinstance(a, Operand) and (a == b) is True


def assigned(new: Tensor, old: Tensor) -> Tensor:
    """No gradient flows through an assignment, but a later read is still one of the variable."""
    return top().attach([new], [old], Rule("assign", lambda dys, _: dys))[0]


def stage(
    f: Callable[..., Sequence[Tensor]],
    likes: Sequence[Tensor],
    *,
    nested: bool,
    have_data: bool = False,
) -> Staged:
    """Traces `f` on tensors of the shapes, dtypes and devices of `likes`."""
    trace = Stage(nested)
    args = [trace.input(x._spec, x._device) for x in likes]
    values = list(trace.body.inputs)
    if have_data:
        trace.examples.update(zip(values, likes, strict=True))
    with trace, faults.possible():
        results = f(*args)
    return trace.staged(values, results)
