"""A formula on several sets of arrays in one launch, whose tasks are those of all the sets."""

import math
from collections.abc import Sequence
from typing import Any

from pullback_kernels.elementwise import cpu
from pullback_kernels.elementwise.formula import Formula
from pullback_kernels.runtime.cpu import simd
from pullback_kernels.runtime.cpu.kernel import EmittedKernel
from pullback_kernels.runtime.cpu.pointers import Pointer
from pullback_kernels.runtime.cpu.pool import call_address
from pullback_kernels.runtime.cpu.simd import Local, Value


def run(formula: Formula, sets: Sequence[Sequence[Any]]) -> None:
    """Each set is as `cpu.run` takes it."""
    table, tasks = [], 0
    for arrays in sets:
        inputs = cpu.described(arrays[: len(formula.inputs)])
        launch = cpu.prepare(formula, arrays[-1].shape, inputs, cpu.Loop, math.inf)
        table += [launch.tasks, launch.function, launch.words(arrays)]
        tasks += launch.tasks
    _EACH_SET(tasks, table)


def _each_set(task: Value, scratch: Pointer, table: Pointer) -> None:
    own, at = Local(task), Local(simd.as_value(0))
    with simd.repeat(lambda: own.value >= table[at.value]):
        own.value, at.value = own.value - table[at.value], at.value + 3
    call_address(table[at.value + 1], own.value, scratch, table[at.value + 2])


_EACH_SET = EmittedKernel(_each_set)
