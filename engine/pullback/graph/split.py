"""A compiled function under a tape: one program forward, and one for its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback.autodiff.tape import Recorder, gradient_or_zeros
from pullback.core.sparse import SparseRows
from pullback.core.tensor import Tensor
from pullback.graph.body import Body, Node
from pullback.graph.program import Program
from pullback.graph.simplify import simplified, without_dead_work


def spread(present: Sequence[Any], where_to: Sequence[Any]) -> list[Any]:
    """The items in the places that are true, with None between them."""
    remaining = iter(present)
    return [next(remaining) if place else None for place in where_to]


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
    """Takes a body whose `seeds` are gradients, and that gives `outputs` values and then gradients.

    `forward` maps the other inputs to those values, and to what `backward` takes before the seeds.
    """

    def __init__(self, both: Body, seeds: slice, outputs: int) -> None:
        both = simplified(both)
        ins, dys = both.inputs[: seeds.start] + both.inputs[seeds.stop :], both.inputs[seeds]
        outs, grads = both.outputs[:outputs], both.outputs[outputs:]
        seeded = set(dys)
        for node in both.nodes:
            seeded.update(() if seeded.isdisjoint(node.inputs) else node.outputs)
        forward = both.needed_for(outs, lambda n: n.has_effects() and seeded.isdisjoint(n.inputs))
        done = set(forward)
        available = {*ins, *(value for node in forward for value in node.outputs)}
        backward = [node for node in both.needed_for(grads, Node.has_effects) if node not in done]
        read = dict.fromkeys([*grads, *(value for node in backward for value in node.inputs)])
        saved = [value for value in read if value in available]
        self.forward = Program(without_dead_work(Body(ins, both.constants, forward, outs + saved)))
        self.backward = Program(
            without_dead_work(Body(saved + dys, both.constants, backward, grads))
        )
