"""Checks that a kernel's result depends on its inputs alone, and that it writes nothing else.

Each array lies between two margins. The kernel runs once with the margins and the outputs holding
zeros, and once with them holding huge numbers. Only if the results differ is it run again, with one
thing changed at a time, to name the fault.
"""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from pullback.core.eager import Plan
from pullback.core.interpreter import as_tuple
from pullback.testing.compare import Array, differing_bits, first_place
from pullback.testing.samples import Trial

MARGIN = 256  # bytes
DIRT = 0x7F


def check_memory(what: str, trial: Trial, plan: Plan) -> None:
    inputs = range(len(trial.arrays))
    everything = range(len(inputs) + len(as_tuple(plan.outputs)))
    clean, dirty = (_run(what, trial, plan, soiled) for soiled in ((), everything))
    if not (change := trial.first_change(clean, dirty)):
        return
    check_repeated(what, trial, dirty, _run(what, trial, plan, everything))
    check_repeated(what, trial, clean, _run(what, trial, plan, ()))
    for number in inputs:
        if moved := trial.first_change(clean, _run(what, trial, plan, [number])):
            raise AssertionError(
                f"{what} read outside input {number}: output {moved[0]} at {moved[1]} depends on "
                "what lies beside that input"
            )
    raise AssertionError(
        f"{what} left output {change[0]} unwritten at {change[1]}, or added to what was there. "
        "Outputs arrive holding anything"
    )


def check_repeated(
    what: str, trial: Trial, first: Sequence[Array], second: Sequence[Array]
) -> None:
    if change := trial.first_change(first, second):
        advice = ". If it adds floats with atomics, pass repeatable=False" * trial.repeatable
        raise AssertionError(
            f"{what} is not repeatable: output {change[0]} changed at {change[1]}{advice}"
        )


def check_inputs_intact(what: str, trial: Trial, inputs: Sequence[Array]) -> None:
    for number, (x, original) in enumerate(zip(inputs, trial.arrays, strict=True)):
        if (changed := differing_bits(x, original)).any():
            raise AssertionError(f"{what} overwrote input {number} at {first_place(changed)}")


def _run(what: str, trial: Trial, plan: Plan, soiled: Container[int]) -> list[Array]:
    """The outputs. `soiled` are the kernel's arguments, by position, that lie in dirt."""
    assert plan.fill is not None
    count, arguments = len(trial.arrays), [*trial.arrays, *as_tuple(plan.outputs)]
    bytes_ = [DIRT * (i in soiled) for i in range(len(arguments))]
    blocks = []
    for i, like in enumerate(arguments):
        block = np.full(like.size * like.dtype.itemsize + 2 * MARGIN, bytes_[i], "u1")
        if i < count:
            _middle(block, like)[...] = like
        blocks.append(trial.device.from_host(block))
    arrays = [*map(_middle, blocks, arguments)]
    plan.fill(arrays[:count], arrays[count:], trial.params)

    blocks = [*map(trial.device.to_host, blocks)]
    for i, (block, like) in enumerate(zip(blocks, arguments, strict=True)):
        name = f"input {i}" if i < count else f"output {i - count}"
        for margin, side in (block[MARGIN - 1 :: -1], "before"), (block[-MARGIN:], "after"):
            if (touched := margin != bytes_[i]).any():
                distance = touched.argmax() // like.dtype.itemsize + 1
                raise AssertionError(
                    f"{what} wrote outside {name}, at element {distance} {side} it"
                )
    arrays = [*map(_middle, blocks, arguments)]
    check_inputs_intact(what, trial, arrays[:count])
    return arrays[count:]


def _middle(block: Any, like: Any) -> Any:
    return block[MARGIN:-MARGIN].view(like.dtype).reshape(like.shape)
