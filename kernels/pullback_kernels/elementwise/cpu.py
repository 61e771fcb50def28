"""A formula as one vector loop, emitted straight to LLVM, which takes some tens of milliseconds.

A task fills a contiguous range of the outputs, a row at a time. An output may share its memory
with an input of the same shape.
"""

import functools
import math
import struct
from typing import Any, NamedTuple

import numpy as np

from pullback_kernels.elementwise.cpu_primitives import EMITTERS
from pullback_kernels.elementwise.formula import Formula
from pullback_kernels.elementwise.layout import Access, Layout, Shape, Strided, collapse
from pullback_kernels.runtime.cpu import host, native, pool, simd
from pullback_kernels.runtime.cpu.memory import address
from pullback_kernels.runtime.cpu.pointers import Pointer, gather, load, pointer_to, store
from pullback_kernels.runtime.cpu.simd import INT64, Local, Value

# In elements times steps, what a task must hold to repay waking a thread.
LEAST_WORK = 1 << 16
# Tasks start on a multiple of this many elements, so they share no cache line.
GRAIN = 64


def supports(formula: Formula) -> bool:
    return formula.has_plain_dtypes and all(
        step.primitive in ("constant", "astype", *EMITTERS[formula.operand_dtype(step).kind])
        for step in formula.steps.values()
    )


def run(formula: Formula, *arrays: Any) -> None:
    """`arrays` are the inputs, of any strides, and then the outputs."""
    inputs = arrays[: len(formula.inputs)]
    described = [
        (x.shape, x.strides, x.itemsize) if type(x) is np.ndarray else None for x in inputs
    ]
    launch = _prepare(formula, arrays[-1].shape, tuple(described))
    words = [address(x) if type(x) is np.ndarray else x.tobytes() for x in arrays]
    pool.run(launch.function, launch.tasks, launch.pack(*words) + launch.geometry)


class _Launch(NamedTuple):
    function: int
    tasks: int
    pack: Any
    geometry: bytes


@functools.lru_cache(maxsize=4096)
def _prepare(formula: Formula, shape: Shape, inputs: tuple[Strided, ...]) -> _Launch:
    layout = collapse(shape, inputs)
    size = math.prod(shape)
    tasks = pool.task_count(size * (len(formula.steps) + len(inputs)), LEAST_WORK)
    chunk = -(-size // (tasks * GRAIN)) * GRAIN
    geometry = [size, chunk, *layout.shape, *(s for i in layout.moving for s in layout.strides[i])]
    key = repr((formula, layout.access, len(layout.shape)))
    function = native.load("elementwise", key, lambda: module(formula, layout))
    codes = ["q" if strided else "8s" for strided in inputs] + ["q"] * len(formula.outputs)
    pack = struct.Struct("=" + "".join(codes)).pack
    return _Launch(function, -(-size // chunk), pack, np.array(geometry, np.int64).tobytes())


def module(formula: Formula, layout: Layout) -> Any:
    def body(task: Any, _scratch: Any, words: Any) -> None:
        _Loop(formula, layout, pointer_to(Value(words, INT64), INT64)).emit(Value(task, INT64))

    return native.function([simd.I64] * 3, body)


def evaluate(formula: Formula, inputs: dict[int, Value]) -> dict[int, Value]:
    """Emits each step that is not yet among the values, and whose inputs are."""
    values = dict(inputs)
    for number, step in formula.steps.items():
        if number in values or not formula.sources[number] <= inputs.keys():
            continue
        args = [values[arg] for arg in step.args]
        if step.primitive == "constant":
            values[number] = simd.constant(step.number, step.dtype)
        elif step.primitive == "astype":
            values[number] = args[0].astype(step.dtype)
        else:
            values[number] = EMITTERS[formula.operand_dtype(step).kind][step.primitive](*args)
    return values


class _Loop:
    """The words are each array's address or value, the size, a task's size, the shape, strides."""

    def __init__(self, formula: Formula, layout: Layout, words: Pointer) -> None:
        self.formula, self.access = formula, layout.access
        self.lanes = host.lanes(
            4 if any(d.itemsize <= 4 for d in formula.dtypes if d.kind != "b") else 8
        )
        dtypes = (*formula.inputs, *formula.output_dtypes)
        self.arrays = [
            Pointer((words + i).ir, dtype)
            if layout.access[i : i + 1] == (Access.NUMBER,)
            else pointer_to(words[i], dtype)
            for i, dtype in enumerate(dtypes)
        ]
        following = (words[i] for i in range(len(dtypes), 1 << 16))
        self.size, self.chunk = next(following), next(following)
        self.shape = [next(following) for _ in layout.shape]
        self.strides = {i: [next(following) for _ in layout.shape] for i in layout.moving}
        # What depends on single numbers alone is computed once.
        still = {i: self.arrays[i][0] for i in range(len(self.access)) if i not in self.strides}
        self.hoisted = evaluate(formula, still)

    def emit(self, task: Value) -> None:
        position = Local(task * self.chunk)
        end = simd.minimum(position.value + self.chunk, self.size)
        index, rest = [], position.value
        for size in reversed(self.shape):
            index.append(Local(rest % size))
            rest = rest // size
        index.reverse()

        with simd.repeat(lambda: position.value < end):
            length = simd.minimum(self.shape[-1] - index[-1].value, end - position.value)
            starts = {
                i: self.arrays[i] + sum(at.value * s for at, s in zip(index, strides, strict=True))
                for i, strides in self.strides.items()
            }
            whole = length & -self.lanes
            for column in simd.loop(0, whole, self.lanes):
                self._vector(starts, position.value, column, None)
            with simd.when(whole < length):
                self._vector(starts, position.value, whole, length - whole)
            position.value += length

            index[-1].value, carry = 0, simd.constant(1, INT64)
            for at, size in zip(index[-2::-1], self.shape[-2::-1], strict=True):
                moved = at.value + carry
                at.value, carry = (
                    simd.select(moved == size, 0, moved),
                    (moved == size).astype(INT64),
                )

    def _vector(self, starts: dict[int, Pointer], row: Value, column: Value, count: Any) -> None:
        values = dict(self.hoisted)
        for i, start in starts.items():
            if self.access[i] is Access.REPEATED:
                values[i] = start[0]
            elif self.access[i] is Access.CONTIGUOUS:
                values[i] = load(start + column, self.lanes, count)
            else:
                step, lanes = self.strides[i][-1], self.lanes
                values[i] = gather(
                    start + column * step, step, lanes, lanes if count is None else count
                )
        values = evaluate(self.formula, values)
        outputs = self.arrays[len(self.access) :]
        for out, number in zip(outputs, self.formula.outputs, strict=True):
            store(out + (row + column), simd.splat(values[number], self.lanes), count)
