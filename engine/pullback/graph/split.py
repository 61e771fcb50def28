"""A compiled function under a tape: one program forward, and one for its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback.autodiff.tape import Recorder, gradient_or_zeros
from pullback.core.interpreter import BOTTOM, Rule, top
from pullback.core.sparse import SparseRows
from pullback.core.tensor import Tensor
from pullback.graph import arguments
from pullback.graph.body import Body
from pullback.graph.program import Program
from pullback.graph.simplify import Simplifier, without_dead_work


def replay_and_pull(
    body: Body, inputs: Sequence[Tensor], wanted: Sequence[bool], dys: Sequence[Tensor | None]
) -> tuple[Sequence[Tensor], list[Tensor | None]]:
    """The outputs, and the gradient of each wanted input. `dys` are for the first outputs."""
    own = [x._fresh() if needed else x for x, needed in zip(inputs, wanted, strict=True)]
    sources = [x._id for x, needed in zip(own, wanted, strict=True) if needed]
    recorder = Recorder()
    recorder.followed.update(sources)
    with recorder:
        outputs = body.replay(*own)
    seeds = [(y._id, dy) for y, dy in zip(outputs, dys, strict=False) if dy is not None]
    found = recorder.pull(seeds, sources, keep=False)

    def gradient(x: Tensor) -> Tensor:
        return (
            found[x._id]
            if type(found.get(x._id)) is SparseRows
            else gradient_or_zeros(found.get(x._id), x)
        )

    return outputs, [gradient(x) if needed else None for x, needed in zip(own, wanted, strict=True)]


class Split:
    """`results` is how many of the body's outputs are the function's, and so may have gradients."""

    def __init__(self, name: str, body: Body, results: int, wanted: Sequence[bool]) -> None:
        self.name, self.body, self.results = name, body, results
        trace = Simplifier()
        inputs = [trace.input(value.spec, value.device) for value in body.inputs]
        dys = [
            trace.input(v.spec, v.device) if v.spec.inexact else None
            for v in body.outputs[:results]
        ]
        leaves: list[Tensor] = []
        with trace:
            outputs, gradients = replay_and_pull(body, inputs, wanted, dys)
            self.form = arguments.take_apart(gradients, leaves)
        both = trace.finish([*outputs, *leaves])

        ins, seeds = both.inputs[: len(inputs)], both.inputs[len(inputs) :]
        outs, grads = both.outputs[: len(outputs)], both.outputs[len(outputs) :]
        seeded = set(seeds)
        for node in both.nodes:
            seeded.update(() if seeded.isdisjoint(node.inputs) else node.outputs)
        forward = both.needed_for(
            outs, lambda n: n.op._checks_values and n.outputs[0] not in seeded
        )
        available = {*ins, *(value for node in forward for value in node.outputs)}
        backward = [node for node in both.needed_for(grads) if node.outputs[0] not in available]
        read = dict.fromkeys([*grads, *(value for node in backward for value in node.inputs)])
        saved = [value for value in read if value in available]
        self.forward = Program(without_dead_work(Body(ins, both.constants, forward, outs + saved)))
        self.backward = Program(
            without_dead_work(Body(saved + seeds, both.constants, backward, grads))
        )

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        inputs, count = [x._alias() for x in inputs], len(self.body.outputs)
        arrays = self.forward.run([x._data for x in inputs])
        outputs, saved = self.forward.tensors(arrays)[:count], arrays[count:]

        def pull(dys: Any, wanted: Sequence[bool]) -> list[Tensor | None]:
            if top() is not BOTTOM:  # the backward pass is itself being transformed
                return replay_and_pull(self.body, inputs, wanted, dys)[1]
            found = self.backward.run([*saved, *(dy._data for dy in dys if dy is not None)])
            gradients = arguments.put_together(
                self.form, iter(self.backward.tensors(found)), traced=False
            )
            return [g if needed else None for g, needed in zip(gradients, wanted, strict=True)]

        results = top().attach(outputs[: self.results], inputs, Rule(self.name, pull))
        return [*results, *outputs[self.results :]]
