"""The table from ONNX's names to functions, and what a function's signature says."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

from pullback.onnx.values import Form

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

# By the op's name, or "domain.name" outside the default domain. A function takes the node's inputs
# by position and its attributes by keyword; the keywords `opset` and `outputs`, if it has them,
# get the version of its domain and the number of outputs.
OPS: dict[str, Function] = {}

# The functions that give the same result for the same inputs, and so may run on the host.
PURE: set[Function] = set()
# Those that treat each element alone, and so do not care where the channels are.
ELEMENTWISE: set[Function] = set()


def op(name: str, *, elementwise: bool = False, pure: bool = True) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPS[name] = function
        if pure:
            PURE.add(function)
        if elementwise:
            ELEMENTWISE.add(function)
        return function

    return register


class Signature:
    """Annotations give each parameter's form, and with `Literal` the values that it supports."""

    def __init__(self, function: Function) -> None:
        self.parameters = inspect.signature(function).parameters
        try:
            self.hints = typing.get_type_hints(function, include_extras=True)
        except (NameError, TypeError):
            self.hints = {}
        each = self.parameters.values()
        self.inputs = [p for p in each if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        self.keywords = {
            p.name for p in each if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)
        }
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in each)
        self.bind = inspect.signature(function).bind

    def form(self, name: str) -> Form:
        return next((x for x in _parts(self.hints.get(name)) if isinstance(x, Form)), Form.TENSOR)

    def input_forms(self, count: int) -> list[Form]:
        return [self.form(self.inputs[min(i, len(self.inputs) - 1)].name) for i in range(count)]

    def choices(self, name: str) -> tuple[Any, ...]:
        literals = (x for x in _parts(self.hints.get(name)) if typing.get_origin(x) is Literal)
        return typing.get_args(next(literals, None))


signature = functools.lru_cache(maxsize=1024)(Signature)


def _parts(hint: Any) -> Iterator[Any]:
    yield hint
    for part in typing.get_args(hint):
        yield from _parts(part)
