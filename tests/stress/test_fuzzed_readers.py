"""Each reader gives a result or a clear error for a damaged file, under caps on time and memory.

PULLBACK_FUZZ_CASES sets the number of cases of each test, and PULLBACK_FUZZ_SEED their seed.
"""

import os
import sys

import pytest

from tests.stress.fuzzing import harness

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
slow = pytest.mark.slow


def fuzz(fuzzer, count, folder, *options):
    seed = int(os.environ.get("PULLBACK_FUZZ_SEED", 0))
    count = int(os.environ.get("PULLBACK_FUZZ_CASES", count))
    outcomes, reports = harness.run(fuzzer, seed, count, folder, *options)
    assert not reports, "\n".join([f"{len(reports)} of {count} cases fail", *reports[:5]])
    # Cases that all fail at the first check, or that change nothing, would test nothing.
    assert min(outcomes["result"], outcomes["error"]) > count // 20


@slow
def test_the_harness_reports_each_kind_of_fault(tmp_path):
    outcomes, reports = harness.run("planted", 7, 6, tmp_path, "--seconds", 0.2)
    assert outcomes == {"result": 1, "error": 1}
    faults = "KeyError", "MemoryError", "killed by SIGSEGV", "out of time"
    for number, (report, fault) in enumerate(zip(reports, faults, strict=True), 2):
        assert report.startswith(f"planted, seed 7, case {number}: ") and fault in report


@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=slow)])
@pytest.mark.parametrize("fuzzer", ["idx_files", "csv_files", "checkpoint_files"])
def test_fuzzed_data(fuzzer, count, tmp_path):
    fuzz(fuzzer, count, tmp_path)


@pytest.mark.parametrize(
    ("count", "options"),
    [(40, []), pytest.param(1000, [], marks=slow), pytest.param(60, ["--compiled"], marks=slow)],
    ids=["short", "long", "compiled"],
)
def test_fuzzed_tflite_models(count, options, tmp_path):
    pytest.importorskip("tflite")
    fuzz("tflite_models", count, tmp_path, *options)


@slow
@pytest.mark.parametrize(
    ("count", "options"), [(2000, []), (100, ["--compiled"])], ids=["long", "compiled"]
)
def test_fuzzed_onnx_models(count, options, tmp_path, tmp_path_factory, pytestconfig):
    pytest.importorskip("onnx")
    from tests.onnx.builders import node_cases

    corpus = node_cases(pytestconfig, tmp_path_factory)
    fuzz("onnx_models", count, tmp_path, "--corpus", corpus, *options)
