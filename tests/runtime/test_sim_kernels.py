"""The simulator runs CUDA C++ as a GPU does, and catches the mistakes that a GPU may hide."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pullback_kernels.runtime import sim
from pullback_kernels.runtime.cuda import CompileError, CudaKernel, KernelError, Unavailable
from pullback_kernels.runtime.sim import launch, xp

pytestmark = pytest.mark.skipif(sim.compiler() is None, reason="cuda-sim needs a C++ compiler")


def kernel(body, parameters="float* y", attributes="", **defines):
    source = f"""extern "C" __global__ void {attributes} k({parameters}) {{
        const int t = threadIdx.x;
        {body}
    }}"""
    return CudaKernel(source, "k", **defines)


def run(body, threads=64, blocks=1, shared_bytes=0, library=xp, **defines):
    y = library.empty(blocks * threads, "float32")
    kernel(body, **defines)[blocks, threads, shared_bytes](y)
    return y.get()


# Each thread reads what an earlier one wrote, so ascending order hides the race.
NEIGHBOUR = """
    __shared__ float s[64];
    s[t] = t;
    if (BARRIER) __syncthreads();
    y[t] = s[t / 2];"""


@pytest.mark.parametrize("order", sim.THREAD_ORDERS)
def test_catches_a_missing_barrier(order):
    expected = np.arange(64) // 2
    with sim.thread_order(order):
        assert_array_equal(run(NEIGHBOUR, BARRIER=True), expected)
        assert np.array_equal(run(NEIGHBOUR, BARRIER=False), expected) == (order == "ascending")


def test_catches_a_missing_barrier_between_warps_that_shuffle():
    body = """
        __shared__ float s[2];
        if (t % 32 == 0) s[t / 32] = 1;
        __syncwarp();
        y[t] = s[0] + s[1];"""
    assert np.isnan(run(body)[:32]).all()


@pytest.mark.parametrize("order", sim.THREAD_ORDERS)
def test_every_thread_runs_once_in_the_order_asked_for(order):
    ticket = kernel(
        """const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t;
        turns[block * 70 + thread] = atomicAdd(next, 1);""",
        "int* turns, int* next",
    )
    turns = xp.empty(12 * 70, "int32")
    with sim.thread_order(order):
        ticket[(3, 2, 2), (7, 5, 2)](turns, xp.zeros(1, "int32"))
    turns, ascending = turns.get(), np.arange(12 * 70)
    assert_array_equal(np.sort(turns), ascending)
    assert np.array_equal(turns, ascending) == (order == "ascending")
    assert np.array_equal(turns, ascending[::-1]) == (order == "descending")


def test_an_unwritten_output_is_nan():
    assert_array_equal(run("if (t < 3) y[t] = 1;", threads=4), [1, 1, 1, np.nan])


def test_shared_memory_is_poisoned_for_each_block():
    body = """
        __shared__ float s;
        PB_DYNAMIC_SHARED(float, d);
        y[blockIdx.x] = isnan(s) && isnan(d[0]);
        s = d[0] = 1;"""
    assert_array_equal(run(body, threads=1, blocks=3, shared_bytes=4), 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[t + 1] = 0;", r"wrote past the end of `float\* y` \(shape \(64,\), float32\)"),
        ("y[t - 1] = 0;", "wrote before the start"),
        ("y[t + 1] *= 2;", "wrote past the end"),
        (
            "if (t < 5) { __syncthreads(); y[0] = 1; }\nelse __syncthreads();",
            r"divergent barrier: others wait at k.cu:3 while this thread waits at k.cu:4, "
            r"in thread \(5, 0, 0\) of block \(0, 0, 0\)",
        ),
        ("if (t % 2) __syncwarp(); else __syncthreads();", "deadlock"),
        ("y[t] = __shfl_sync(0xffff, t, 0);", "leaves out the lane"),
        ("*(float4*)y = *(float4*)(y + 1 + t % 2);", "misaligned access at k.cu:3"),
        ("__shared__ float s[8][8]; y[t] = s[0][t];", r"out of bounds at k.cu:3, in thread \(8,"),
        ("extern __shared__ float s[]; s[t] = 0;", "past the 0 bytes of dynamic shared"),
        ("assert(t < 9);", r"assert\(t < 9\) failed"),
        ("__shared__ float s[13000]; y[t] = s[t] = y[0]; y[0] = s[0];", "static shared memory"),
    ],
)
def test_catches(body, message):
    with pytest.raises(KernelError, match=message):
        run(body)
    assert_array_equal(run(NEIGHBOUR, BARRIER=True), np.arange(64) // 2)  # and carries on


def test_catches_a_null_pointer():
    with pytest.raises(KernelError, match="illegal access to address 0x0, in thread"):
        kernel("y[t] = x[t];", "const T* x, T* y")[1, 8](None, xp.empty(8))


def test_catches_an_overrun_that_copies_one_guard_to_another():
    copy = kernel("y[t] = x[t];", "const T* x, T* y")
    with pytest.raises(KernelError, match=r"past the end of `T\* y`"):
        copy[1, 8](xp.ones(7) + 1, xp.ones(7) + 1)


def test_catches_launches_that_a_gpu_would_refuse():
    bounded = kernel("y[t] = 0;", attributes="__launch_bounds__(2 * N, 1)", N=16)
    bounded[1, 32](xp.empty(32, "float32"))
    with pytest.raises(KernelError, match="33 threads exceeds its __launch_bounds__ of 32"):
        bounded[1, 33](xp.empty(33, "float32"))
    with pytest.raises(KernelError, match="shared memory is limited"):
        bounded[1, 32, 1 << 20](xp.empty(32, "float32"))


def test_catches_a_struct_of_the_wrong_size():
    source = """struct P { int a; double b; };
        extern "C" __global__ void k(P p, double* y) { *y = p.b; }"""
    packed = np.zeros((), [("a", "i4"), ("b", "f8")])
    with pytest.raises(TypeError, match="`P p` has 16 bytes, but its argument has 12"):
        CudaKernel(source, "k")[1, 1](packed, xp.empty(1))


@pytest.mark.parametrize("body", ["y[t] = INFINITY;", "y[t] = min(t, 1ll);", "std::size_t n;"])
def test_refuses_what_nvrtc_refuses(body):
    with pytest.raises(CompileError, match=r"k.cu:3"):
        run(body)


LANE = np.arange(64) % 32
FIRST = np.arange(64) - LANE


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl_sync(~0u, t, 3, 8)", np.arange(64) // 8 * 8 + 3),
        ("__shfl_up_sync(~0u, double(t), 2)", FIRST + np.where(LANE < 2, LANE, LANE - 2)),
        ("__shfl_down_sync(~0u, t, 3, 16)", FIRST + np.where(LANE % 16 < 13, LANE + 3, LANE)),
        ("__shfl_xor_sync(~0u, float(t), 5)", np.arange(64) ^ 5),
        ("__shfl_sync(t & 16 ? 0xffff0000 : 0xffff, t, 0, 16)", np.arange(64) // 16 * 16),
        ("__popc(__ballot_sync(~0u, t % 4 == 0 && t < 40))", np.where(FIRST, 2, 8)),
        ("2 * __all_sync(~0u, t < 40) + __any_sync(~0u, t == 40)", np.where(FIRST, 1, 2)),
        ("__syncthreads_count(t % 4 == 0)", 16),
        ("2 * !!__syncthreads_or(t == 63) + !!__syncthreads_and(t < 63)", 2),
    ],
)
def test_warp_and_block_operations(gpu_xp, expression, expected):
    for order in sim.THREAD_ORDERS:
        with sim.thread_order(order):
            assert_array_equal(run(f"y[t] = {expression};", library=gpu_xp), expected)


def test_threads_that_have_exited_are_not_waited_for(gpu_xp):
    body = "y[t] = 0; if (t >= 40) return; __syncthreads(); __syncwarp(); y[t] = 1;"
    assert_array_equal(run(body, library=gpu_xp), np.arange(64) < 40)


def test_dynamic_shared_memory_beyond_48_kilobytes(gpu_xp):
    body = """
        extern __shared__ __align__(16) float rows[][256];
        rows[t][255] = t;
        __syncthreads();
        y[t] = rows[63 - t][255];"""
    assert_array_equal(run(body, shared_bytes=64 << 10, library=gpu_xp), np.arange(64)[::-1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_mathematics_keeps_the_precision_of_its_arguments(gpu_xp, dtype):
    body = """
        const T x = __ldg(y), results[] = {
            rsqrt(x), erfc(x), expm1(x), pow(x, T(1.5)), max(x, log(-x)), fma(x, x, x), abs(-x)};
        static_assert(sizeof(tanh(x)) == sizeof(T), "");
        for (int i = 0; i < 7; ++i) y[i] = results[i];"""
    y = gpu_xp.full(7, 0.3, dtype)
    kernel(body, "T* y")[1, 1](y)
    expected = [0.3**-0.5, math.erfc(0.3), math.expm1(0.3), 0.3**1.5, 0.3, 0.39, 0.3]
    assert_allclose(y.get(), expected, rtol=8 * np.finfo(dtype).eps)


def test_python_threads_can_launch_at_once():
    total = kernel(
        "__shared__ int s; if (!t) s = 0; __syncthreads(); atomicAdd(&s, n); __syncthreads(); "
        "y[blockIdx.x] = s;",
        "int n, int* y",
    )

    def work(n):
        y = xp.empty(50, "int32")
        total[50, 128](n, y)
        return set(y.tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(24))) == [{128 * n} for n in range(24)]


def test_portable_fibers(monkeypatch):
    portable = launch.scheduler("-DPB_SIM_PORTABLE")
    monkeypatch.setattr(launch, "scheduler", lambda: portable)
    with sim.thread_order("shuffled"):
        assert_array_equal(run(NEIGHBOUR, BARRIER=True), np.arange(64) // 2)
    with pytest.raises(KernelError, match="deadlock"):
        run("if (t % 2) __syncwarp(); else __syncthreads();")


def test_says_when_there_is_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert sim.compiler() is None
    with pytest.raises(Unavailable, match=r"needs a C\+\+ compiler"):
        run("y[t] = 0;")


def test_refuses_an_unknown_order():
    with pytest.raises(ValueError, match="got 'random'"), sim.thread_order("random"):
        pass
