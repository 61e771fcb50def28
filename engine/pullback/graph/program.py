"""Runs an optimized body over planned memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes, settings
from pullback.core.eager import Plan
from pullback.core.interpreter import BOTTOM, on_top
from pullback.core.op import Op
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor, new_id
from pullback.graph import memory
from pullback.graph.body import Body, Node, Value, last_uses
from pullback.graph.fusion import fused
from pullback.graph.simplify import VIEWS, compiled_plan

Step = Callable[[], None]


class Program:
    """Takes a simplified body. `successors` maps outputs to the inputs that they replace."""

    def __init__(self, body: Body, successors: Mapping[int, int] | None = None) -> None:
        self.body = fused(body)
        self._kernels = settings.current().kernels
        self.plans = [self._plan(node) for node in self.body.nodes]
        replaced = {body.outputs[out]: body.inputs[i] for out, i in (successors or {}).items()}
        self.placement = memory.place(self.body, self.plans, replaced)
        # Each call in progress has a frame to itself.
        self._idle: list[_Frame] = []

    def _plan(self, node: Node) -> Plan:
        assert isinstance(node.op, Op)
        which = node.settings.get("kernels", self._kernels)
        return compiled_plan(node.op, [value.tensor() for value in node.inputs], node.params, which)

    def run(self, arrays: Sequence[Any], given_up: Collection[int] = ()) -> list[Any]:
        """The outputs' arrays. It may write over the inputs whose positions are `given_up`."""
        if settings.current().observers:
            return self._run_observed(arrays)
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self)
        try:
            return frame.run(arrays, {self.body.inputs[i] for i in given_up})
        finally:
            frame.forget()
            self._idle.append(frame)

    def tensors(self, arrays: Sequence[Any]) -> list[Tensor]:
        pairs = zip(arrays, self.body.outputs, strict=True)
        return [Tensor(array, value.spec, value.device, new_id()) for array, value in pairs]

    def _run_observed(self, arrays: Sequence[Any]) -> list[Any]:
        """The same kernels, one call of the eager interpreter each."""
        pairs = zip(arrays, self.body.inputs, strict=True)
        inputs = [Tensor(array, value.spec, value.device, new_id()) for array, value in pairs]
        which = "tuned" if self._kernels == "auto" else self._kernels
        with on_top(BOTTOM), settings.kernels(which):
            return [y._data for y in self.body.replay(*inputs)]


class _Frame:
    """The arenas, and each kernel bound to its arrays as far as those never change."""

    def __init__(self, program: Program) -> None:
        body, placement = program.body, program.placement
        self.body, self.heirs = body, placement.heirs
        arenas = {
            device: device.empty((size,), dtypes.uint8)
            for device, size in placement.arena_bytes.items()
        }
        self.fixed: dict[Value, Any] = {value: x._data for value, x in body.constants.items()}
        for value, offset in placement.offsets.items():
            assert value.device is not None
            block = arenas[value.device][offset:][: value.spec.size * value.spec.dtype.itemsize]
            self.fixed[value] = block.view(value.spec.dtype).reshape(value.spec.shape)
        # The arrays of one call, and the inputs that it may write over.
        self.passing: dict[Value, Any] = {}
        self.given_up: set[Value] = set()

        self.steps: list[Step] = []
        last_use = last_uses(body.nodes, body.outputs)
        for number, (node, plan) in enumerate(zip(body.nodes, program.plans, strict=True)):
            self._bind(node, plan)
            spent = {v for v in (*node.inputs, *node.outputs) if last_use.get(v, number) == number}
            if spent := spent - self.fixed.keys():
                self.steps.append(functools.partial(self._drop, spent))

    def _bind(self, node: Node, plan: Plan) -> None:
        assert plan.run is not None
        inputs_fixed = all(value in self.fixed for value in node.inputs)
        if node.op in VIEWS and inputs_fixed:
            view = plan.run(self.fixed[node.inputs[0]], **node.params)
            if not view.size or _overlap(view, self.fixed[node.inputs[0]]):
                self.fixed[node.outputs[0]] = view
                return
        if plan.fill is None:
            self.steps.append(functools.partial(self._by_reference, node, plan))
        elif inputs_fixed and all(value in self.fixed for value in node.outputs):
            inputs, outputs = (
                [self.fixed[v] for v in each] for each in (node.inputs, node.outputs)
            )
            self.steps.append(functools.partial(plan.fill, inputs, outputs, node.params))
        else:
            self.steps.append(functools.partial(self._by_kernel, node, plan))

    def _arrays(self, values: Sequence[Value]) -> list[Any]:
        fixed, passing = self.fixed, self.passing
        return [fixed[value] if value in fixed else passing[value] for value in values]

    def _by_kernel(self, node: Node, plan: Plan) -> None:
        assert plan.fill is not None and plan.device is not None
        for value in node.outputs:
            if self.heirs.get(value) in self.given_up:
                self.passing[value] = self.passing[self.heirs[value]]
            elif value not in self.fixed:
                self.passing[value] = plan.device.empty(value.spec.shape, value.spec.dtype)
        plan.fill(self._arrays(node.inputs), self._arrays(node.outputs), node.params)

    def _by_reference(self, node: Node, plan: Plan) -> None:
        assert plan.run is not None
        inputs = self._arrays(node.inputs)
        results = plan.run(*inputs, **node.params)
        for value, array in zip(
            node.outputs, [results] if type(plan.outputs) is Spec else results, strict=True
        ):
            # A reference may hand back part of an input, whose memory will be used again.
            borrowed = (
                value.device and node.op not in VIEWS and any(_overlap(array, x) for x in inputs)
            )
            self.passing[value] = array.copy(order="C") if borrowed else array

    def _drop(self, values: set[Value]) -> None:
        for value in values:
            del self.passing[value]

    def run(self, arrays: Sequence[Any], given_up: set[Value]) -> list[Any]:
        self.passing.update(zip(self.body.inputs, arrays, strict=True))
        self.given_up = given_up
        for step in self.steps:
            step()
        return self._arrays(self.body.outputs)

    def forget(self) -> None:
        self.passing.clear()


def _overlap(a: Any, b: Any) -> bool:
    """Whether two arrays may share memory, judged by the bounds of their addresses."""
    if type(a) is not type(b):
        return False
    if type(a) is np.ndarray:
        return np.may_share_memory(a, b)
    (a_start, a_end), (b_start, b_end) = _bounds(a), _bounds(b)
    return a_start < b_end and b_start < a_end


def _bounds(array: Any) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.data.ptr + sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + array.itemsize
