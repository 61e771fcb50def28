"""Trading time for memory: a function's intermediate values are computed again, not kept."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pullback.autodiff.capture import Capture
from pullback.autodiff.forward import Forward
from pullback.autodiff.reverse import as_tensors
from pullback.autodiff.tape import Recorder, gradient_or_zeros
from pullback.core import interpreter, settings, tree
from pullback.core.interpreter import BOTTOM, Interpreter, Rule
from pullback.core.op import Op
from pullback.core.tensor import Tensor
from pullback.core.variable import Variable
from pullback.errors import DerivativeError

Function = Callable[..., Any]


def checkpoint(f: Function) -> Function:
    """The same function, but a backward pass runs it again instead of keeping what it computed.

    The second run sees the variables and random numbers that the first saw, and assigns nothing.
    """
    name = f"checkpoint({getattr(f, '__name__', 'f')})"

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        tapes = [each for each in interpreter.stack() if isinstance(each, Recorder)]
        # Forward mode needs the inside of the function now.
        if not tapes or any(isinstance(each, Forward) for each in interpreter.stack()):
            return as_tensors(name, f(*args, **kwargs))
        kept, chosen = _snapshot((args, kwargs)), settings.current()

        def run(capture: Capture, scope: int) -> Any:
            args, kwargs = _snapshot(kept)
            with settings.changed(**chosen._replace(scope=scope)._asdict()), capture:
                value = as_tensors(name, f(*args, **kwargs))
                capture.note(tree.leaves(value))
            return value

        first = Capture()
        with _paused(tapes):
            value = run(first, chosen.scope)
        inputs, specs = first.followed(), [y._spec for y in tree.leaves(value)]
        first.below = _without_tapes(first.below)

        def pull(dys: Any, wanted: Sequence[bool]) -> list[Tensor | None]:
            recorder, second = Recorder(), _Replay(name, first)
            recorder.followed.update(
                x._id for x, needed in zip(inputs, wanted, strict=True) if needed
            )
            with recorder:
                outputs = tree.leaves(run(second, second.first_id))
            second.require(second.outside.keys() == first.outside.keys())
            second.require([y._spec for y in outputs] == specs)
            seeds = [(y._id, dy) for y, dy in zip(outputs, dys, strict=True) if dy is not None]
            found = recorder.pull(seeds, (x._id for x in inputs), keep=False)
            return [
                (found[x._id] if x._id in found else gradient_or_zeros(None, x)) if needed else None
                for x, needed in zip(inputs, wanted, strict=True)
            ]

        outputs = interpreter.top().attach(tree.leaves(value), inputs, Rule(name, pull))
        return tree.rebuild(value, outputs)

    return call


def _without_tapes(top: Interpreter) -> Interpreter:
    """What the second run needs to know of the transforms around the first."""
    if top is BOTTOM:
        return top
    if isinstance(top, Recorder):
        return _without_tapes(top.below)
    made = top.again()
    made.below = _without_tapes(top.below)
    return made


def _snapshot(args: Any) -> Any:
    """So that `+=` on an argument, inside the function or after it, changes no later run."""

    def one(x: Any) -> Any:
        return x._alias() if isinstance(x, Tensor) else x.copy() if hasattr(x, "strides") else x

    return tree.map_leaves(one, args)


@contextlib.contextmanager
def _paused(tapes: Sequence[Recorder]) -> Iterator[None]:
    for tape in tapes:
        tape.paused += 1
    try:
        yield
    finally:
        for tape in tapes:
            tape.paused -= 1


class _Replay(Capture):
    def __init__(self, name: str, first: Capture) -> None:
        super().__init__()
        self.name, self.first, self.remaining = name, first, iter(first.reads)

    def require(self, same: bool) -> None:
        if not same:
            raise DerivativeError(
                f"{self.name}: used other tensors or variables when it ran again for the backward "
                "pass. Something it closes over, such as a loop's variable, has changed since: "
                "pass that as an argument"
            )

    def read(self, variable: Variable) -> Tensor:
        recorded, value = next(self.remaining, (None, None))
        self.require(recorded is variable)
        assert value is not None
        if value._id > self.first.first_id:
            self.outside[value._id] = value
        return value._alias()

    def write(self, variable: Variable, value: Tensor) -> None:
        pass

    def update(self, targets: Sequence[Variable], op: Op, inputs: Sequence[Any]) -> None:
        self.note([x._tensor() for x in inputs])
