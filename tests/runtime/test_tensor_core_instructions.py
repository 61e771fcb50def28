"""mma.cuh: its fragments, its rounding, and the mistakes with it that the simulator catches."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pullback_kernels.runtime import sim
from pullback_kernels.runtime.cuda import CudaKernel, KernelError

pytestmark = pytest.mark.skipif(sim.compiler() is None, reason="cuda-sim needs a C++ compiler")


@pytest.fixture
def xp(gpu_xp):
    return gpu_xp


def kernel(parameters, body, **defines):
    source = f"""#include "mma.cuh"
    extern "C" __global__ void k({parameters}) {{
      using namespace pb;
      const int t = threadIdx.x;
      {body}
    }}"""
    return CudaKernel(source, "k", **defines)


def layout(threads, values):
    """The flat index that each lane's values have, from CuTe's (size, stride) pairs."""

    def offsets(modes):
        sizes, strides = zip(*modes, strict=True)
        return np.dot(strides, np.unravel_index(np.arange(np.prod(sizes)), sizes, order="F"))

    return offsets(threads)[:, None] + offsets(values)


def bfloat16_bits(x):
    return (x.astype("float32").view("uint32") >> 16).astype("uint16")


# As NVIDIA's CUTLASS states them, into column-major (M, K), (N, K) and (M, N).
C_LAYOUT = layout([(4, 32), (8, 1)], [(2, 16), (2, 8)])
HALF_LAYOUTS = (
    layout([(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)]),
    layout([(4, 16), (8, 1)], [(2, 8), (2, 64)]),
)
FORMATS = {
    "Tf32": (
        lambda x: x.astype("float32"),
        layout([(4, 16), (8, 1)], [(2, 8), (2, 64)]),
        layout([(4, 8), (8, 1)], [(2, 32)]),
    ),
    "Bfloat16": (bfloat16_bits, *HALF_LAYOUTS),
    "Float16": (lambda x: x.astype("float16"), *HALF_LAYOUTS),
    "Int8": (
        lambda x: x.astype("int8"),
        layout([(4, 64), (8, 1)], [(4, 16), (2, 8), (2, 256)]),
        layout([(4, 32), (8, 1)], [(4, 8), (2, 128)]),
    ),
}
PRODUCTS = {
    name: kernel(
        "const unsigned* a, const unsigned* b, double* c",
        """FORMAT::Total sums[4];
        for (int i = 0; i < 4; ++i) sums[i] = c[4 * t + i];
        const unsigned own[4] = {a[4 * t], a[4 * t + 1], a[4 * t + 2], a[4 * t + 3]};
        mma<FORMAT>(sums, own, b[2 * t], b[2 * t + 1]);
        for (int i = 0; i < 4; ++i) c[4 * t + i] = sums[i];""",
        FORMAT=name,
    )
    for name in FORMATS
}


@pytest.mark.parametrize("name", FORMATS)
def test_fragments_lie_as_nvidia_says(xp, name):
    encode, a_layout, b_layout = FORMATS[name]
    depth, rng = a_layout.size // 16, np.random.default_rng(0)
    a, b, c = (rng.integers(-128, 128, shape) for shape in ((16, depth), (8, depth), (16, 8)))
    registers = [
        xp.asarray(np.ascontiguousarray(encode(x.ravel("F")[at])).view("uint32"))
        for x, at in ((a, a_layout), (b, b_layout))
    ]
    sums = xp.asarray(c.ravel("F")[C_LAYOUT].astype("float64"))
    PRODUCTS[name][1, 32](*registers, sums)
    assert_array_equal(sums.get(), (c + a @ b.T).ravel("F")[C_LAYOUT])


MATRICES = kernel(
    "unsigned* y",
    """__shared__ __align__(16) unsigned short s[256];
    for (int i = t; i < 256; i += 32) s[i] = i;
    __syncwarp();
    unsigned x4[2][4], x2[2][2], x1[2][1];
    load_matrices(x4[0], s + 8 * t), load_matrices_transposed(x4[1], s + 8 * t);
    load_matrices(x2[0], s + 8 * t), load_matrices_transposed(x2[1], s + 8 * t);
    load_matrices(x1[0], s + 8 * t), load_matrices_transposed(x1[1], s + 8 * t);
    for (int i = 0; i < 2; ++i) {
      const unsigned all[] = {x4[i][0], x4[i][1], x4[i][2], x4[i][3], x2[i][0], x2[i][1], x1[i][0]};
      for (int j = 0; j < 7; ++j) y[(32 * i + t) * 7 + j] = all[j];
    }""",
)


def test_matrices_load_as_nvidia_says(xp):
    y = xp.empty((2, 32, 7), "uint32")
    MATRICES[1, 32](y)
    plain, transposed = (
        layout([(32, 2)], [(2, 1), (4, 64)]),
        layout([(4, 16), (8, 1)], [(2, 8), (4, 64)]),
    )
    for got, want in zip(y.get().view("uint16"), (plain, transposed), strict=True):
        assert_array_equal(got, np.hstack([want, want[:, :4], want[:, :2]]))


ROUNDING = kernel(
    "const float* x, unsigned* y",
    """const int i = blockIdx.x * blockDim.x + t;
    y[3 * i] = to_tf32(x[i]);
    y[3 * i + 1] = pack_pair<Bfloat16>(x[i], 1);
    y[3 * i + 2] = pack_pair<Float16>(x[i], 1);""",
)


def test_rounds_to_nearest(xp):
    # Every exponent that float16 has and some beyond, at the ties and on either side of them.
    near_ties = (np.arange(96 << 11, 146 << 11, 3, dtype="int64")[:, None] << 12) + [-1, 0, 1]
    x = near_ties.astype("uint32").view("float32").ravel()
    x = np.resize(np.concatenate([[0, np.inf, 65519, 65520], x, -x]).astype("float32"), 1 << 18)
    y = xp.empty((x.size, 3), "uint32")
    ROUNDING[x.size // 256, 256](xp.asarray(x), y)
    tf32, bfloat16, float16 = y.get().T
    fraction, exponent = np.frexp(x.astype("float64"))
    away = np.copysign(np.floor(np.abs(fraction) * 2**11 + 0.5), x)
    assert_array_equal(tf32.view("float32"), np.ldexp(away, exponent - 11))
    even = np.ldexp(np.rint(fraction * 2**8), exponent - 8)
    assert_array_equal(bfloat16, bfloat16_bits(even).astype("uint32") | 0x3F80 << 16)
    with np.errstate(over="ignore"):
        halves = x.astype("float16").view("uint16")
    assert_array_equal(float16, halves.astype("uint32") | 0x3C00 << 16)


# Two stages in turn. Each thread reads what one in the other warp has copied.
PIPELINE = kernel(
    "const float* x, float* y, int mistake",
    """__shared__ __align__(16) float s[2][64][8];
    for (int step = -1; step < 4; ++step) {
      float* to = s[(step + 1) % 2][t];
      const float* from = x + ((step + 1) * 64 + t) * 8;
      copy_async<16>(to, from, step < 3);
      copy_async<8>(to + 4, from + 4, step < 3);
      copy_async<4>(to + 6, from + 6, step < 3);
      copy_async<4>(to + 7, from + 7, false);
      if (mistake != 1) commit_copies();
      if (step < 0) continue;
      if (mistake == 2) wait_for_copies<2>(); else wait_for_copies<1>();
      if (mistake != 3) __syncthreads();
      for (int i = 0; i < 8; ++i) y[(step * 64 + 63 - t) * 8 + i] = s[step % 2][63 - t][i];
      if (mistake != 4) __syncthreads();
    }""",
)
MISTAKES = ("none", "no commit", "too short a wait", "no barrier after it", "none before reuse")


def pipeline_is_right(xp, mistake):
    x = np.arange(1, 1 + 4 * 64 * 8, dtype="float32").reshape(-1, 8)
    y = xp.empty(x.shape, "float32")
    PIPELINE[1, 64](xp.asarray(x), y, MISTAKES.index(mistake))
    return np.array_equal(y.get(), x * (np.arange(8) < 7))


def test_copies_land_and_fill_with_zeros(xp):
    assert pipeline_is_right(xp, "none")


@pytest.mark.parametrize("order", sim.THREAD_ORDERS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_missing_wait_or_barrier_gives_a_wrong_result(mistake, order):
    with sim.thread_order(order):
        assert pipeline_is_right(sim.xp, mistake) == (mistake == "none")


MISUSES = {
    "copy_async<16>(s + 2, x)": "target of cp.async: misaligned access of 16 bytes",
    "copy_async<8>(s, x + 1)": "source of cp.async: misaligned access of 8 bytes",
    "copy_async<4>(s + 64, x)": "target of cp.async: address outside shared memory",
    "copy_async<4>(s, s + 1)": "source of cp.async is in shared memory",
    "load_matrices(a, s + 1)": "ldmatrix: misaligned access of 16 bytes",
    "load_matrices(a, x)": "ldmatrix: address outside shared memory",
    "if (t) mma<Tf32>(c, a, 0, 0)": "mma.sync needs a whole warp, but has only lanes 0xfffffffe",
    "if (t) mma<Tf32>(c, a, 0, 0); else load_matrices(a, s)": "diverges",
}
MISUSE = kernel(
    "const float* x, int which",
    "PB_DYNAMIC_SHARED(float, s); unsigned a[4] = {}; float c[4] = {};"
    + "".join(f"if (which == {i}) {{ {code}; }}" for i, code in enumerate(MISUSES)),
)


@pytest.mark.parametrize("code", MISUSES)
def test_misuse_is_an_error(code):
    with pytest.raises(KernelError, match=MISUSES[code]):
        MISUSE[1, 32, 256](sim.xp.zeros(64, "float32"), list(MISUSES).index(code))


def test_every_instruction_compiles_for_a_gpu():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    try:
        nvrtc.nvrtcVersion()
    except RuntimeError:
        pytest.skip("needs NVRTC")
    check = runpy.run_path(str(Path(__file__).parents[2] / "ci/compile_cuda.py"))["check"]
    assert check([*PRODUCTS.values(), MATRICES, ROUNDING, PIPELINE]) == []
