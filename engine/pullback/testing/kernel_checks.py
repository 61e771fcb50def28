"""Checks an op's forward: its shape rule, and each kernel against the reference in float64."""

import contextlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import convert, dtypes, settings
from pullback.core.dtypes import Dtype
from pullback.core.eager import Plan, make_plan
from pullback.core.interpreter import as_tuple
from pullback.core.op import Op
from pullback.core.tensor import Tensor
from pullback.devices import CPU
from pullback.errors import DeviceError, DtypeError, ShapeError
from pullback.testing.compare import Array, assert_close, differing_bits, first_place
from pullback.testing.samples import Trial, trials

# Bytes kept before and after each output, to see stray writes.
GUARD = 256


def check_kernels(op: Op, floats: Sequence[Dtype]) -> set[str]:
    """Runs every sample on the default device, and tells which kinds of kernel ran."""
    ran: set[str] = set()
    for trial in trials(op, floats):
        if trial.sample.error:
            _check_refusal(trial)
            continue
        try:
            ran |= _check_each_kernel(trial)
        except (ShapeError, DtypeError) as error:
            raise AssertionError(f"{trial}: {error}") from error
    return ran


def _check_each_kernel(trial: Trial) -> set[str]:
    expected, tried = _oracle(trial), set()
    for which in _choices(trial):
        plan = make_plan(trial.op, trial.tensors(), trial.params, which)
        if plan.choice not in tried:
            with settings.kernels(which):
                _check_plan(trial, plan, expected)
            tried.add(plan.choice)
    return tried


def _choices(trial: Trial) -> list[str]:
    launchable = trial.device == "cuda-sim" or importlib.util.find_spec("numba_cuda")
    return ["reference", "tuned", *(["numba-cuda"] if launchable else [])]


def _check_refusal(trial: Trial) -> None:
    assert trial.sample.error is not None
    for which in "reference", "tuned":
        try:
            with settings.kernels(which):
                trial.results()
        except trial.sample.error as error:
            if trial.op.name not in str(error):
                raise AssertionError(f"{trial}: the error does not name the op: {error}") from None
        else:
            raise AssertionError(f"{trial}: expected {trial.sample.error.__name__}, got a result")


def _oracle(trial: Trial) -> list[Array]:
    """The most trustworthy result: on the CPU, by the reference, in float64, where it can be."""
    on_host = trial._replace(device=CPU)
    with settings.kernels("reference"):
        for candidate in on_host.converted(dtypes.float64), on_host:
            with contextlib.suppress(DeviceError):
                if not candidate.refusal():
                    return candidate.results()
        return trial.results()


def _check_plan(trial: Trial, plan: Plan, expected: list[Array]) -> None:
    what = f"{trial}: the {plan.choice}" + (" kernel" if plan.fill else "")
    if plan.fill:
        _check_writes(what, trial, plan)
    inputs = trial.tensors()
    outputs = trial.call(*inputs)
    found = [y.numpy() for y in outputs]
    promised = [(spec.shape, spec.dtype) for spec in as_tuple(plan.outputs)]
    if (given := [(y.shape, y.dtype) for y in found]) != promised:
        raise AssertionError(f"{what} gave {given}, but the shape rule says {promised}")
    _check_inputs_intact(what, trial, inputs)
    assert_close(f"{what} is wrong", found, expected, trial.dtype)
    for number, (first, second) in enumerate(zip(found, trial.results(), strict=True)):
        if (changed := differing_bits(first, second)).any():
            at = list(first_place(changed))
            raise AssertionError(f"{what} is not repeatable: output {number} changed at {at}")
    scattered = trial.call(*(_strided(trial, x) for x in trial.arrays))
    found = [y.numpy() for y in scattered]
    assert_close(f"{what} is wrong on inputs that are views", found, expected, trial.dtype)


def _check_inputs_intact(what: str, trial: Trial, inputs: Sequence[Tensor]) -> None:
    for number, (x, original) in enumerate(zip(inputs, trial.arrays, strict=True)):
        if (changed := differing_bits(x.numpy(), original)).any():
            raise AssertionError(f"{what} overwrote input {number} at {list(first_place(changed))}")


def _check_writes(what: str, trial: Trial, plan: Plan) -> None:
    """Runs the kernel into memory filled one way, then another. No trace of either may remain."""
    assert plan.fill is not None
    device, runs = trial.device, []
    for byte in 0x00, 0x7F:
        sizes = [spec.size * spec.dtype.itemsize for spec in as_tuple(plan.outputs)]
        blocks = [device.from_host(np.full(size + 2 * GUARD, byte, "u1")) for size in sizes]
        outputs = [
            block[GUARD:-GUARD].view(spec.dtype).reshape(spec.shape)
            for block, spec in zip(blocks, as_tuple(plan.outputs), strict=True)
        ]
        inputs = trial.tensors()
        plan.fill([x._data for x in inputs], outputs, trial.params)
        _check_inputs_intact(what, trial, inputs)
        for number, block in enumerate(map(device.to_host, blocks)):
            if (block[:GUARD] != byte).any() or (block[-GUARD:] != byte).any():
                raise AssertionError(f"{what} wrote outside output {number}")
        runs.append([device.to_host(output) for output in outputs])
    for number, (clean, dirty) in enumerate(zip(*runs, strict=True)):
        if (changed := differing_bits(clean, dirty)).any():
            raise AssertionError(
                f"{what} left output {number} unwritten at {list(first_place(changed))}, added to "
                "what was there, or is not repeatable. Outputs arrive holding anything"
            )


def _strided(trial: Trial, array: Array) -> Any:
    """The same values, transposed in memory, with gaps, and off alignment."""
    if not array.ndim:
        return convert.asarray(array, device=trial.device)
    spread = np.repeat(array.T, 2, axis=-1)
    return convert.wrap(trial.device.from_host(spread)[..., 1::2].T, trial.device)
