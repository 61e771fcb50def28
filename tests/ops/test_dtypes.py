"""Every built-in op in every dtype that it takes: a GPU against the CPU."""

import numpy as np
import pytest

import pullback as pb
from pullback.core import dtypes
from pullback.devices import CPU
from pullback.ops.elementwise import Elementwise
from pullback.ops.registry import builtin_ops
from pullback.testing.samples import trials

OPS = builtin_ops()
FORMULAS = {name: op for name, op in OPS.items() if isinstance(op, Elementwise)}
on_gpus = pytest.mark.parametrize("device", ["cuda-sim", "cuda"], indirect=True)


def compare(trial, tolerance):
    with pb.kernels("reference"):
        expected = trial._replace(device=CPU).results()
    for found, right in zip(trial.results(), expected, strict=True):
        assert found.dtype == right.dtype
        if dtypes.is_inexact(right.dtype):
            found, right = (x.astype(np.promote_types(x.dtype, "f8")) for x in (found, right))
            scale = np.abs(right[np.isfinite(right)]).max(initial=0)
            bound = tolerance * min(scale, 1e3)
            np.testing.assert_allclose(found, right, tolerance, bound, err_msg=str(trial))
        else:
            np.testing.assert_array_equal(found, right, err_msg=str(trial))


@on_gpus
@pytest.mark.sampled(8)
@pytest.mark.parametrize(("dtype", "epsilon"), [("float16", 2**-10), ("bfloat16", 2**-7)], ids=str)
@pytest.mark.parametrize("op", OPS.values(), ids=OPS.keys())
def test_half_precision(op, dtype, epsilon, device):
    for trial in trials(op, [pb.float32]):
        halved = trial.converted(dtypes.as_dtype(dtype))
        if not (trial.sample.error or halved.refusal()):
            compare(halved, 4 * epsilon)


def whole_numbers(shape, dtype, seed):
    limits = np.iinfo("u1" if dtype == "bool" else dtype)
    values = [limits.min, limits.max, *(n for n in range(-3, 9) if n >= limits.min)]
    return np.random.default_rng(seed).choice(np.array(values, limits.dtype), shape).astype(dtype)


@on_gpus
@pytest.mark.sampled(8)
@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "int64", "uint8", "uint64"])
@pytest.mark.parametrize("op", FORMULAS.values(), ids=FORMULAS.keys())
def test_formulas_of_whole_numbers(op, dtype, device):
    trial = next(trials(op, [pb.float32]))
    trial = trial._replace(arrays=[whole_numbers(200, dtype, i) for i in range(len(trial.arrays))])
    if not trial.refusal():
        compare(trial, 1e-5)
