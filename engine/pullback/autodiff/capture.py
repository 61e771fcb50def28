"""Watches a function run, to learn what it takes from outside besides its arguments."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from pullback.core.interpreter import Interpreter, Params, Rule
from pullback.core.op import Op
from pullback.core.tensor import Tensor, new_id
from pullback.core.variable import Variable


class Call(Protocol):
    """Many ops that run as one, such as a compiled function."""

    # For each input, whether any gradient may flow to it.
    @property
    def may_need_gradients(self) -> Sequence[bool]: ...

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def reaches(self, followed: Sequence[bool]) -> Sequence[bool]:
        """The outputs that a tape follows if it follows these inputs."""


class Capture(Interpreter):
    """Ids only grow, so a tensor from outside is one that is older than the call, or a read."""

    def __init__(self) -> None:
        self.first_id = new_id()
        self.outside: dict[int, Tensor] = {}

    def note(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            if x._id < self.first_id and x._device is not None:
                self.outside.setdefault(x._id, x._alias())

    def followed(self) -> list[Tensor]:
        """What came from outside and is being differentiated."""
        return [x for x in self.outside.values() if x._spec.inexact and self.below.follows(x)]

    def apply(self, op: Op, inputs: Sequence[Tensor], params: Params) -> Any:
        self.note([x for i, x in enumerate(inputs) if i not in op.constant])
        return self.below.apply(op, inputs, params)

    def attach(
        self, values: Sequence[Tensor], inputs: Sequence[Tensor], rule: Rule
    ) -> list[Tensor]:
        self.note(inputs)
        return self.below.attach(values, inputs, rule)

    def call(self, call: Call, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """It runs with the interpreter below on top."""
        self.note(list(itertools.compress(inputs, call.may_need_gradients)))
        return call(inputs)

    def read(self, variable: Variable) -> Tensor:
        value = self.below.read(variable)
        if value._id > self.first_id:  # assigned during the call
            self.outside[value._id] = value._alias()
        return value
