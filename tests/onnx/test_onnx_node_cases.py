"""ONNX's own cases for each op: each gives the expected values, or is refused by name."""

import pickle
import zlib

import numpy as np
import pytest

import pullback as pb

onnx = pytest.importorskip("onnx")

from tests.onnx.builders import node_cases, plain  # noqa: E402

# By the version of onnx, which decides the cases. Any other must pass 900.
PASSING = {"1.24.0": 1296}
REQUIRED = {"Resize", "MaxPool", "AveragePool", "ConvTranspose", "LSTM", "If", "Loop"}
# The runner of ONNX allows bfloat16 two units in the last place.
BFLOAT16_RTOL = 2**-6


@pytest.fixture(scope="module")
def cases(request, tmp_path_factory):
    return pickle.loads(node_cases(request.config, tmp_path_factory).read_bytes())


def compare(found, expected, case):
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            compare(*pair, case)
    elif expected is None:
        assert found is None
    else:
        found, expected, rtol = found.numpy(), np.asarray(expected), case.rtol
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype.name == "bfloat16":
            found, expected, rtol = found.astype("f"), expected.astype("f"), BFLOAT16_RTOL
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(found, expected)
        np.testing.assert_allclose(found, expected, rtol, case.atol)


def passes(case, run=lambda model, inputs: model(*inputs)):
    try:
        model = pb.onnx.load(case.model)
        for inputs, outputs in case.data_sets:
            compare(run(model, plain(inputs)), plain(outputs), case)
    except pb.onnx.UnsupportedError as error:
        named = {*(node.op_type for node in case.model.graph.node), "dtype", "values of"}
        assert all(any(name in each for name in named) for each in error.missing), case.name
        return False
    except Exception as error:
        error.add_note(f"in {case.name}")
        raise
    return True


def sample(cases, one_in):
    return [case for case in cases if zlib.crc32(case.name.encode()) % one_in == 0]


def test_every_case_passes_or_is_refused_by_name(cases):
    passed = [case for case in cases if passes(case)]
    assert len(passed) >= PASSING.get(onnx.__version__, 900)
    assert {case.model.graph.node[0].op_type for case in passed} >= REQUIRED


def compiled(model, inputs):
    """The first input is traced. The others are constants, as they may set shapes."""
    if not inputs or not isinstance(inputs[0], np.ndarray):
        return model(*inputs)
    try:
        return pb.jit(lambda x: model(x, *inputs[1:]))(inputs[0])
    except pb.NoValueError as error:
        sized_by_data = "NonZero Unique Compress NonMaxSuppression ConstantOfShape Range Loop If"
        assert str(error).split()[1] in sized_by_data.split()
        return model(*inputs)


@pytest.mark.parametrize(("kernels", "full", "usual"), [("reference", 1, 10), ("auto", 10, 100)])
def test_cases_under_jit(cases, request, kernels, full, usual):
    chosen = sample(cases, full if request.config.getoption("--full") else usual)
    with pb.kernels(kernels):
        assert sum(passes(case, compiled) for case in chosen) > len(chosen) // 2


def test_cases_on_a_gpu(cases, gpu_xp, request):
    chosen = sample(cases, 20 if request.config.getoption("--full") else 100)
    with pb.device(request.node.callspec.params["gpu_xp"]):
        assert sum(map(passes, chosen)) >= len(chosen) // 2 > 0
