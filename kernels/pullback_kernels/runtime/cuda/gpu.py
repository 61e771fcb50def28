"""The calls to CuPy that only a real GPU can run: finding cards, compiling, launching, timing."""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from pullback_kernels.runtime import cache
from pullback_kernels.runtime.cuda.backend import Dim3, Launcher, Program
from pullback_kernels.runtime.cuda.errors import CompileError, Unavailable

COMPILER_OPTIONS = ("--std=c++17",)

INSTALL = (
    'In a clone of Pullback, run `pip install ".[cuda13]"`, or `pip install ".[cuda12]"` if '
    "`nvidia-smi` shows CUDA 12."
)
_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100  # cudaError_t
_TIMED_LAUNCHES, _TIMED_ROUNDS = 4, 4
_ALREADY_CURRENT = contextlib.nullcontext()


@functools.cache
def load() -> Any:
    """The `cupy` module, with a card to run on. Otherwise raises `Unavailable`, saying why."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        problem = "is not installed" if error.name == "cupy" else f"fails to import ({error})"
        raise Unavailable(f"cuda needs CuPy, which {problem}. {INSTALL}") from error
    runtime = cupy.cuda.runtime
    try:
        status = 0 if runtime.getDeviceCount() else _NO_DEVICE
    except runtime.CUDARuntimeError as error:
        status = error.status
        if status not in (_INSUFFICIENT_DRIVER, _NO_DEVICE):
            raise Unavailable(f"cuda cannot start: {error}. Check `nvidia-smi`.") from error
    if status == _NO_DEVICE:
        raise Unavailable(
            "cuda needs an NVIDIA card, and the driver finds none. "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        )
    if status == _INSUFFICIENT_DRIVER:
        raise Unavailable(_driver_problem(runtime))
    return cupy


def _driver_problem(runtime: Any) -> str:
    version = runtime.driverGetVersion()
    if not version:
        return (
            "cuda needs NVIDIA's driver, which is not installed (CuPy is). On a machine with an "
            "NVIDIA card, get it from https://www.nvidia.com/drivers and check `nvidia-smi`."
        )
    return (
        f"NVIDIA's driver supports CUDA {version // 1000}.{version % 1000 // 10}, which is too old "
        f"for the CuPy that is installed. Update the driver, or uninstall that CuPy. {INSTALL}"
    )


def count() -> int:
    """How many cards can be used: 0 if CuPy or the driver is missing."""
    try:
        return int(load().cuda.runtime.getDeviceCount())
    except Unavailable:
        return 0


def describe(card: int) -> str:
    """For example "NVIDIA H100 (sm_90, 132 multiprocessors, 79 GiB)"."""
    found = load().cuda.runtime.getDeviceProperties(card)
    name, size = found["name"].decode(), found["totalGlobalMem"] / 2**30
    architecture = f"sm_{found['major']}{found['minor']}"
    return f"{name} ({architecture}, {multiprocessors(card)} multiprocessors, {size:.0f} GiB)"


def versions() -> str:
    """Of the software that decides how fast a kernel runs."""
    cupy = load()
    driver, compiler = cupy.cuda.runtime.driverGetVersion(), cupy.cuda.nvrtc.getVersion()
    return f"CuPy {cupy.__version__}, driver {driver}, NVRTC {compiler}"


@functools.cache
def multiprocessors(card: int) -> int:
    return int(load().cuda.runtime.getDeviceProperties(card)["multiProcessorCount"])


def using(card: int) -> contextlib.AbstractContextManager[Any]:
    """Makes `card` the current one."""
    cuda = load().cuda
    return _ALREADY_CURRENT if cuda.runtime.getDevice() == card else cuda.Device(card)


def current_stream() -> int:
    """The handle of CuPy's current stream on the current card."""
    return int(load().cuda.get_current_stream().ptr)


def capture(card: int, launch: Callable[[], None]) -> Callable[[], None]:
    """The launches as a CUDA graph, which runs on whichever stream is current then.

    Each must have run before, so that nothing is compiled and no handle is made meanwhile.
    """
    try:
        return _capture(card, launch)
    except MemoryError:
        pass
    # A pool that finds no memory frees only its own idle blocks, and the graph's has none.
    with using(card):
        load().get_default_memory_pool().free_all_blocks()
    return _capture(card, launch)


def _capture(card: int, launch: Callable[[], None]) -> Callable[[], None]:
    cuda = load().cuda
    # The shared pool would give the graph's scratch away, and the default stream cannot capture.
    with using(card), cuda.Stream(non_blocking=True) as stream:
        pool = cuda.MemoryPool()
        with cuda.using_allocator(pool.malloc):
            stream.begin_capture(cuda.runtime.streamCaptureModeRelaxed)
            try:
                launch()
            finally:
                graph = stream.end_capture()

    def replay(_kept: Any = (pool, stream)) -> None:
        with using(card):
            graph.launch(cuda.get_current_stream())

    return replay


def is_capturing(card: int) -> bool:
    """Whether launches now go into a CUDA graph, ours or the user's."""
    with using(card):
        stream = load().cuda.get_current_stream()
        return bool(stream.ptr and stream.is_capturing())


def seconds(card: int, launch: Callable[[], None]) -> float:
    """The card's least time for `launch`, which must have run before.

    It is replayed as a graph, or the time of a short kernel would be that of Python.
    """
    cuda = load().cuda

    def repeatedly() -> None:
        for _ in range(_TIMED_LAUNCHES):
            launch()

    replay = capture(card, repeatedly)
    with using(card):
        marks = [cuda.Event() for _ in range(_TIMED_ROUNDS + 1)]
        for mark in marks:
            replay()
            mark.record(cuda.get_current_stream())
        marks[-1].synchronize()
        milliseconds = min(cuda.get_elapsed_time(*pair) for pair in itertools.pairwise(marks))
    return float(milliseconds) / 1000 / _TIMED_LAUNCHES


def build(program: Program) -> Launcher:
    cupy = load()
    # CuPy compiles it for each card on first use, and keeps the result on disk.
    cache.announce(program.name)
    kernel = cupy.RawKernel(program.code, program.name, options=COMPILER_OPTIONS)

    def launch(card: int, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[Any]) -> None:
        with using(card):
            try:
                if shared_bytes and shared_bytes > kernel.max_dynamic_shared_size_bytes:
                    kernel.max_dynamic_shared_size_bytes = shared_bytes
                kernel(grid, block, tuple(args), shared_mem=shared_bytes)
            except cupy.cuda.compiler.CompileException as error:
                raise CompileError(f"{program.name} does not compile:\n{error}") from None
            except cupy.cuda.driver.CUDADriverError as error:
                error.add_note(f"while launching {program.name}[{grid}, {block}, {shared_bytes}]")
                raise

    return launch
