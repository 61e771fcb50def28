"""The files that only a GPU can run, against mocks that hold them to the real interfaces."""

import contextlib
import ctypes
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from pullback_kernels.matmul.cuda import matmul
from pullback_kernels.runtime import sim
from pullback_kernels.runtime.cuda import (
    CompileError,
    CudaKernel,
    Unavailable,
    cublas,
    gpu,
    launch_numba,
    numba_kernels,
)
from pullback_kernels.runtime.sim import toolchain

SOURCE = 'extern "C" __global__ void k(const T* x, T* y, T a, int n, unsigned char c) {}'
STREAM = 0x7F00_0000_1000  # beyond 32 bits, as real handles and addresses are


class RuntimeFailure(Exception):
    def __init__(self, status):
        self.status = status


class CompileFailure(Exception):
    pass


def mock_cupy():
    """Two cards. `launches` records each launch, with the card that was current."""
    cupy = ModuleType("cupy")
    cupy.card, cupy.launches = 0, []

    @contextlib.contextmanager
    def device(card):
        previous, cupy.card = cupy.card, card
        try:
            yield
        finally:
            cupy.card = previous

    class Array:
        def __init__(self, shape, card=0, dtype="float32", ptr=0):
            layout = np.empty(shape, dtype)
            for name in ("shape", "strides", "dtype", "itemsize", "flags"):
                setattr(self, name, getattr(layout, name))
            self.data = SimpleNamespace(ptr=ptr, device_id=card)

        device = property(lambda self: device(self.data.device_id))

    class RawKernel:
        max_dynamic_shared_size_bytes = 48 << 10

        def __init__(self, code, name, options):
            assert type(options) is tuple
            self.code = code

        def __call__(self, grid, block, args, *, shared_mem):
            if "broken" in self.code:
                raise CompileFailure("k.cu(1): error")
            assert type(grid) is type(block) is type(args) is tuple
            assert shared_mem <= self.max_dynamic_shared_size_bytes
            cupy.launches.append((cupy.card, self.code, args))

    properties = {"name": b"H100", "major": 9, "minor": 0, "totalGlobalMem": 79 << 30}
    cupy.ndarray, cupy.RawKernel = Array, RawKernel
    cupy.cuda = SimpleNamespace(
        Device=device,
        alloc=lambda size: SimpleNamespace(ptr=STREAM + 1),
        get_current_stream=lambda: SimpleNamespace(ptr=STREAM),
        compiler=SimpleNamespace(CompileException=CompileFailure),
        driver=SimpleNamespace(CUDADriverError=RuntimeFailure),
        runtime=SimpleNamespace(
            CUDARuntimeError=RuntimeFailure,
            getDevice=lambda: cupy.card,
            getDeviceCount=lambda: 2,
            getDeviceProperties=lambda card: {**properties, "multiProcessorCount": 132},
            driverGetVersion=lambda: 0,
        ),
    )
    return cupy


@pytest.fixture
def cupy(monkeypatch):
    caches = gpu.load, gpu.multiprocessors, cublas._library, cublas._handle, numba_kernels._stream
    monkeypatch.setitem(sys.modules, "cupy", mock_cupy())
    for cache in caches:
        cache.cache_clear()
    yield sys.modules["cupy"]
    for cache in caches:
        cache.cache_clear()


def test_the_mock_has_nothing_that_cupy_lacks():
    def missing(mock, real):
        for name, value in vars(mock).items():
            if not hasattr(real, name):
                yield name
            elif isinstance(value, SimpleNamespace):
                yield from missing(value, getattr(real, name))

    real = pytest.importorskip("cupy")
    assert not list(missing(mock_cupy().cuda, real.cuda))
    assert hasattr(real.RawKernel, "max_dynamic_shared_size_bytes")
    assert hasattr(real.cuda.MemoryPointer, "device_id")


def test_describes_the_cards(cupy):
    assert gpu.count() == 2
    assert gpu.describe(1) == "H100 (sm_90, 132 multiprocessors, 79 GiB)"


def test_says_that_cupy_is_missing(cupy, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert gpu.count() == 0
    with pytest.raises(Unavailable, match=r'CuPy, which is not installed.*install ".\[cuda13\]"'):
        gpu.load()


@pytest.mark.parametrize(
    ("status", "version", "message"),
    [
        (35, 0, "driver, which is not installed"),
        (35, 12040, r'supports CUDA 12.4, which is too old.*".\[cuda12\]"'),
        (100, 13000, "needs an NVIDIA card"),
        (999, 13000, "cannot start: 999"),
    ],
)
def test_says_what_else_is_missing(cupy, status, version, message):
    def fail():
        raise RuntimeFailure(status)

    cupy.cuda.runtime.getDeviceCount, cupy.cuda.runtime.driverGetVersion = fail, lambda: version
    assert gpu.count() == 0
    with pytest.raises(Unavailable, match=message):
        gpu.load()


def test_launches_on_the_arrays_card_with_exact_types(cupy):
    x = cupy.ndarray(4, card=1, dtype="float64")
    CudaKernel(SOURCE, "k")[2, 32, 100 << 10](x, None, 1, 2, 3)
    [(card, code, args)] = cupy.launches
    assert (card, cupy.card) == (1, 0)
    assert code.startswith("typedef double T;")
    assert args == (x, None, 1, 2, 3)
    assert [type(arg) for arg in args[2:]] == [np.float64, np.int32, np.uint8]


def test_refuses_mixed_devices(cupy):
    launch, x = CudaKernel(SOURCE, "k")[1, 1], cupy.ndarray(4)
    with pytest.raises(ValueError, match=r"`T\* y` is on cuda:1, but .*x` is on cuda:0"):
        launch(x, cupy.ndarray(4, card=1), 1, 2, 3)
    with pytest.raises(ValueError, match=r"`T\* y` is on cuda-sim, but .*x` is on cuda:0"):
        launch(x, sim.xp.empty(4, "float32"), 1, 2, 3)


def test_passes_on_the_compilers_message(cupy):
    with pytest.raises(CompileError, match=r"k does not compile:\nk.cu\(1\): error"):
        CudaKernel(SOURCE + " broken", "k")[1, 1](cupy.ndarray(4), None, 1, 2, 3)


def test_numba_gets_cupys_stream_and_never_waits(cupy, monkeypatch):
    numba_cuda = SimpleNamespace(
        as_cuda_array=lambda array, sync: (array, sync), external_stream=lambda handle: [handle]
    )
    monkeypatch.setattr(numba_kernels, "load_numba_cuda", lambda: numba_cuda)
    launches = []
    kernel = SimpleNamespace(
        py_func=len, configure=lambda *how: lambda *args: launches.append((cupy.card, how, args))
    )
    x = cupy.ndarray(4, card=1)
    launch_numba(kernel, 2, (8, 4), x, np.float32(3))
    assert launches == [(1, ((2, 1, 1), (8, 4, 1), [STREAM], 0), ((x, False), 3))]


# The prototypes of cublas_api.h. Each call is written down as it arrives through the C ABI.
MOCK_CUBLAS = r"""
#include <stdio.h>
#include <string.h>
#pragma GCC visibility push(default)
#define LOG(...) (sprintf(calls + strlen(calls), __VA_ARGS__), status)
#define GEMM(name, T)                                                                            \
  int name(void* handle, int ta, int tb, int m, int n, int k, const T* alpha, const T* a, int lda, \
           long long sa, const T* b, int ldb, long long sb, const T* beta, T* c, int ldc,        \
           long long sc, int batch) {                                                            \
    return LOG(#T " %p %d%d %dx%dx%d %g %p/%d/%lld %p/%d/%lld %g %p/%d/%lld %d\n", handle, ta, tb, \
               m, n, k, *alpha, a, lda, sa, b, ldb, sb, *beta, c, ldc, sc, batch);               \
  }
extern "C" {
char calls[4096];
int status;
const char* cublasGetStatusName(int) { return "CUBLAS_STATUS_ALLOC_FAILED"; }
int cublasCreate_v2(void** handle) { *handle = (void*)0xabc00000000; return LOG("create\n"); }
int cublasSetStream_v2(void*, void* stream) { return LOG("stream %p\n", stream); }
int cublasSetWorkspace_v2(void*, void* at, size_t size) { return LOG("work %p %zu\n", at, size); }
GEMM(cublasSgemmStridedBatched, float)
GEMM(cublasDgemmStridedBatched, double)
}
"""


@pytest.mark.skipif(sim.compiler() is None, reason="needs a C++ compiler")
@pytest.mark.parametrize(("dtype", "c_type"), [("float32", "float"), ("float64", "double")])
def test_cublas_gets_its_arguments_intact(cupy, monkeypatch, dtype, c_type):
    library = toolchain.load("mock_cublas", MOCK_CUBLAS, ())
    pathfinder = SimpleNamespace(
        load_nvidia_dynamic_lib=lambda name: SimpleNamespace(abs_path=library._name)
    )
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", pathfinder)
    shapes = {0xA: (2, 3, 4), 0xB: (2, 4, 5), 0xC: (2, 3, 5)}
    arrays = [cupy.ndarray(shape, 1, dtype, ptr << 40) for ptr, shape in shapes.items()]

    matmul(*arrays)
    assert (ctypes.c_char * 4096).in_dll(library, "calls").value.decode().splitlines() == [
        "create",
        f"stream {STREAM:#x}",
        f"work {STREAM + 1:#x} {32 << 20}",
        f"{c_type} 0xabc00000000 00 5x3x4 1 0xb0000000000/5/20 0xa0000000000/4/12 0 "
        "0xc0000000000/5/15 2",
    ]
    ctypes.c_int.in_dll(library, "status").value = 3
    with pytest.raises(MemoryError, match="cublasSetStream_v2: CUBLAS_STATUS_ALLOC_FAILED"):
        matmul(*arrays)


def test_capture_uses_its_own_stream_and_pool_and_launches_on_the_current_stream(monkeypatch):
    log = []

    class Stream(contextlib.AbstractContextManager):
        def __init__(self, null=False, non_blocking=False, ptds=False):
            assert non_blocking

        def __exit__(self, *error):
            log.append("leave stream")

        def begin_capture(self, mode=None):
            log.append(f"begin {mode}")

        def end_capture(self):
            log.append("end")
            return SimpleNamespace(launch=lambda stream=None: log.append(f"launch on {stream}"))

    @contextlib.contextmanager
    def using_allocator(allocator=None):
        log.append(allocator)
        yield

    cuda = SimpleNamespace(
        Stream=Stream,
        MemoryPool=lambda: SimpleNamespace(malloc="own pool"),
        using_allocator=using_allocator,
        get_current_stream=lambda: "current",
        runtime=SimpleNamespace(getDevice=lambda: 0, streamCaptureModeRelaxed="relaxed"),
    )
    monkeypatch.setattr(gpu, "load", lambda: SimpleNamespace(cuda=cuda))
    gpu.capture(0, lambda: log.append("kernel"))()
    assert log == [
        "own pool",
        "begin relaxed",
        "kernel",
        "end",
        "leave stream",
        "launch on current",
    ]
    log.clear()
    with pytest.raises(ZeroDivisionError):
        gpu.capture(0, lambda: 1 / 0)
    assert log[-2:] == ["end", "leave stream"]
