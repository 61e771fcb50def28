"""A formula that a product applies to each part of its result while that is in the cache."""

import math
from typing import Any

from pullback_kernels.elementwise import cpu
from pullback_kernels.elementwise.formula import Formula
from pullback_kernels.runtime.cpu.simd import Value


class _Span(cpu.Loop):
    def emit(self, task: Value, scratch: Value) -> None:
        self.span(task, start=task, end=scratch)


class Epilogue:
    """`arrays` are the formula's inputs, the product's result among them, and then its outputs."""

    def __init__(self, formula: Formula, *arrays: Any) -> None:
        self.formula, self.arrays = formula, arrays

    def native(self) -> tuple[int, list[Any]]:
        """A function of (first element, end, words), and those words."""
        inputs = cpu.described(self.arrays[: len(self.formula.inputs)])
        launch = cpu.prepare(self.formula, self.arrays[-1].shape, inputs, _Span, math.inf)
        return launch.function, launch.words(self.arrays)

    def run_alone(self) -> None:
        """For a product that has no finished part until it ends."""
        cpu.run(self.formula, *self.arrays)
