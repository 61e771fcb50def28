"""The choice among ways, with a clock that the tests set. On a GPU, with the real one."""

import ctypes
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

from pullback_kernels.conv import cuda as conv
from pullback_kernels.conv.cuda_patches import Patches
from pullback_kernels.conv.cuda_problem import Pass, Problem
from pullback_kernels.runtime import cache, sim
from pullback_kernels.runtime.cuda import CompileError, KernelError, autotune, cublas, gpu
from pullback_kernels.runtime.sim import toolchain
from pullback_kernels.window import Window

SAME = Window((3, 3), (1, 1), ((1, 1), (1, 1)))
needs_compiler = pytest.mark.skipif(sim.compiler() is None, reason="needs a C++ compiler")


class Card:
    """Its ways add two arrays, each in the time that `times` gives. Some get it wrong."""

    def __init__(self):
        self.times = {"first": 3.0, "quick": 1.0, "slow": 5.0}
        self.name, self.version, self.capturing, self.timed = "H100", "1", False, []

    def clock(self, like):
        return autotune.Clock(lambda: self.name, lambda: self.capturing, self.seconds)

    def seconds(self, launch):
        self.timed.append(launch.args[0])
        return self.times.get(launch.args[0], 9.0)

    def run(self, way, a, b, out):
        if way in ("broken", "greedy"):
            raise CompileError("k does not compile") if way == "broken" else MemoryError
        if way != "idle":
            out[...] = a + b
        if way == "wrong":
            out[-1, -1] += 1

    def choose(self, problem="sum"):
        shapes = [(300, 250)] * 2
        contest = autotune.Contest("add", [*self.times], self.version, shapes, sim.xp.add, self.run)
        return autotune.fastest(problem, sim.xp.empty(1, "float32"), lambda: contest)

    def choose_in_a_new_process(self, problem="sum"):
        autotune._chosen.clear()
        self.timed.clear()
        return self.choose(problem)


@pytest.fixture
def untuned(monkeypatch):
    monkeypatch.delenv("PULLBACK_AUTOTUNE", raising=False)
    monkeypatch.setattr(autotune, "_chosen", {})


@pytest.fixture
def card(untuned, monkeypatch, tmp_path):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(autotune, "clock_of", (card := Card()).clock)
    return card


@pytest.fixture
def no_choices_on_disk(untuned, monkeypatch):
    """Compiled kernels still come from the cache."""
    monkeypatch.setattr(autotune, "cache", SimpleNamespace(cached=lambda name, key, tune: tune()))


def test_the_fastest_way_is_found_once_and_kept_on_disk(card):
    assert card.choose() == card.choose() == "quick"
    assert card.timed == ["first", "quick", "slow"]
    card.times["slow"] = 0.1
    assert (card.choose_in_a_new_process(), card.timed) == ("quick", [])


def test_a_near_tie_goes_to_the_untuned_way(card):
    card.times["quick"] = 2.98
    assert card.choose() == "first"


@pytest.mark.parametrize("change", ["name", "version", "problem", "ways"])
def test_a_choice_holds_only_for_what_it_was_made_for(card, change):
    card.choose()
    card.times["another" if change == "ways" else "slow"] = 0.1
    if change in ("name", "version"):
        setattr(card, change, "other")
    assert (
        card.times[card.choose_in_a_new_process("other" if change == "problem" else "sum")] == 0.1
    )


@pytest.mark.parametrize(
    ("way", "why"),
    [("wrong", "disagrees .* in 1 of 75000"), ("idle", "in 75000 of"), ("broken", "not compile")],
)
def test_a_wrong_way_is_dropped_however_fast(card, way, why):
    card.times[way] = 0.0
    with pytest.warns(RuntimeWarning, match=f"add: {way} is dropped for sum, since it .*{why}"):
        assert card.choose() == "quick"


def test_it_is_an_error_if_no_way_is_right(card):
    card.times = {"wrong": 1.0}
    with pytest.warns(RuntimeWarning), pytest.raises(KernelError, match="add: no way agrees"):
        card.choose()


def test_without_memory_to_tune_nothing_is_kept_on_disk(card):
    card.times["greedy"] = 1.0
    with pytest.warns(RuntimeWarning, match="add: no memory to tune sum"):
        assert card.choose() is None
    assert card.choose() is None and not cache.folder().exists()


def test_a_corrupt_or_unwritable_cache_costs_only_the_timing(card, monkeypatch):
    card.choose()
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"quick", b"first"))
    assert card.choose_in_a_new_process() == "quick" and card.timed
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(entry / "below a file"))
    assert card.choose_in_a_new_process() == card.choose() == "quick" and len(card.timed) == 3


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_choice_is_made_again(card, kept):
    card.choose()
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert card.choose_in_a_new_process() == "quick" and card.timed


def test_a_capture_is_never_tuned_in_but_uses_what_is_known(card):
    card.capturing = True
    assert (card.choose(), card.timed) == (None, [])
    card.capturing = False
    assert card.choose() == "quick"
    card.capturing = True
    assert card.choose() == "quick"


def test_the_environment_fixes_the_choices(card, monkeypatch):
    card.choose()
    monkeypatch.setenv("PULLBACK_AUTOTUNE", "0")
    assert card.choose() is None


def test_the_simulator_is_never_timed(untuned):
    assert Card().choose() is None


@needs_compiler
@pytest.mark.parametrize("pass_", [Pass.FORWARD, Pass.INPUT, Pass.FILTER])
def test_a_convolution_takes_the_way_that_wins(no_choices_on_disk, monkeypatch, pass_):
    card, like = Card(), sim.xp.empty(1, "float32")
    card.times[Patches()] = 1.0
    monkeypatch.setattr(autotune, "clock_of", card.clock)
    monkeypatch.setattr(conv, "TILES", conv.TILES[-1:])
    problem = Problem(pass_, (2, 5, 5, 8), (3, 3, 8, 32), SAME, 1, 4, "full", True)
    assert conv.choose(problem, like) != Patches() and not card.timed
    monkeypatch.setattr(conv, "LEAST_WORK_TO_TUNE", 1)
    with warnings.catch_warnings(action="error"):
        assert conv.choose(problem, like) == Patches() and len(card.timed) >= 2


@pytest.mark.parametrize("gpu_xp", ["cuda"], indirect=True)  # the simulator is never timed
@pytest.mark.parametrize("pass_", Pass)
@pytest.mark.parametrize("precision", ["full", "tf32", "bfloat16", "float16"])
def test_every_way_passes_on_a_gpu(gpu_xp, no_choices_on_disk, precision, pass_):
    problem = Problem(pass_, (8, 19, 20, 72), (3, 3, 72, 136), SAME, 1, 4, precision, True)
    with warnings.catch_warnings(action="error"):
        way = conv.choose(problem, gpu_xp.empty(1, "float32"))
    assert list(autotune._chosen.values()) == [way]


# What only a GPU can run, against mocks


def test_timing_replays_a_graph_between_events(monkeypatch):
    log, now, rounds = [], [0.0], iter([50.0, 12.0, 8.0, 9.0, 30.0])

    class Event:
        def record(self, stream=None):
            assert stream == "current"
            self.time = now[0]

        def synchronize(self):
            log.append("wait")

    def capture(card, launch):
        launch()
        return lambda: now.__setitem__(0, now[0] + next(rounds))

    cuda = SimpleNamespace(
        Event=Event,
        get_current_stream=lambda: "current",
        get_elapsed_time=lambda start, end: log.index("wait") and end.time - start.time,
        runtime=SimpleNamespace(getDevice=lambda: 0),
    )
    monkeypatch.setattr(gpu, "load", lambda: SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(gpu, "capture", capture)
    assert gpu.seconds(0, lambda: log.append("kernel")) == 0.008 / log.count("kernel")


def test_cupy_has_what_tuning_calls():
    cuda = pytest.importorskip("cupy").cuda
    assert all(map(callable, [cuda.Event.record, cuda.Event.synchronize, cuda.get_elapsed_time]))
    assert all(map(callable, [cuda.Stream.is_capturing, cuda.nvrtc.getVersion]))
    assert issubclass(cuda.memory.OutOfMemoryError, MemoryError)


# The prototypes of cublas_api.h. The product is written down as it arrives through the C ABI.
MOCK_CUBLAS = r"""
#include <stdio.h>
#pragma GCC visibility push(default)
extern "C" {
char call[512];
const char* cublasGetStatusName(int) { return ""; }
int cublasCreate_v2(void**) { return 0; }
int cublasSetStream_v2(void*, void*) { return 0; }
int cublasSetWorkspace_v2(void*, void*, size_t) { return 0; }
int cublasSgemmStridedBatched() { return !sprintf(call, "full"); }
int cublasGemmStridedBatchedEx(void*, int ta, int tb, int m, int n, int k, const float* alpha,
    const void* a, int at, int lda, long long sa, const void* b, int bt, int ldb, long long sb,
    const float* beta, void* c, int ct, int ldc, long long sc, int batch, int compute, int algo) {
  return !sprintf(call, "%d%d %dx%dx%d %g %p/%d/%d/%lld %p/%d/%d/%lld %g %p/%d/%d/%lld %d %d %d",
      ta, tb, m, n, k, *alpha, a, at, lda, sa, b, bt, ldb, sb, *beta, c, ct, ldc, sc, batch,
      compute, algo);
}
}
"""


@needs_compiler
@pytest.mark.parametrize(("precision", "code"), [("float16", 74), ("bfloat16", 75), ("tf32", 77)])
def test_cublas_gets_the_compute_type(monkeypatch, precision, code):
    library = toolchain.load("mock_cublas_ex", MOCK_CUBLAS, ())
    found = SimpleNamespace(abs_path=library._name)
    pathfinder = SimpleNamespace(load_nvidia_dynamic_lib=lambda name: found)
    cuda = SimpleNamespace(
        alloc=lambda size: SimpleNamespace(ptr=1),
        get_current_stream=lambda: SimpleNamespace(ptr=0),
        runtime=SimpleNamespace(getDevice=lambda: 0),
    )
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", pathfinder)
    monkeypatch.setattr(gpu, "load", lambda: SimpleNamespace(cuda=cuda))
    for name in "_library", "_handle":
        monkeypatch.setattr(cublas, name, getattr(cublas, name).__wrapped__)
    a, b, c = (cublas.Matrices(n << 40, n, n << 32) for n in (10, 11, 12))
    call = cublas.Gemm(0, 1, 3, 4, 5, a, b, 1, c, 2, precision)
    written = (ctypes.c_char * 512).in_dll(library, "call")

    cublas.gemm(call, [sim.xp.empty(1, np.float32)])
    assert written.value.decode() == (
        f"01 3x4x5 1 0xa0000000000/0/10/{10 << 32} 0xb0000000000/0/11/{11 << 32} 1 "
        f"0xc0000000000/0/12/{12 << 32} 2 {code} -1"
    )
    monkeypatch.setattr(cublas, "has_tensor_cores", lambda array: False)
    cublas.gemm(call, [sim.xp.empty(1, np.float32)])
    assert written.value == b"full"
