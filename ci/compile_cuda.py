"""Compiles every CUDA kernel with NVRTC, which needs no GPU. Fails on an error or a spill."""

import importlib
import itertools
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pullback as pb
import pullback_kernels
from pullback.core import settings
from pullback.core.eager import Call
from pullback.ops.elementwise import Elementwise
from pullback.ops.registry import builtin_ops
from pullback.testing.samples import trials
from pullback_kernels.attention import cuda_mma as attention_on_tensor_cores
from pullback_kernels.conv import cuda as conv
from pullback_kernels.conv import cuda_implicit, cuda_mma
from pullback_kernels.conv.cuda_problem import Pass
from pullback_kernels.elementwise import cuda as generator
from pullback_kernels.elementwise import cuda_epilogue, cuda_sets, cuda_sum
from pullback_kernels.elementwise.formula import Formula
from pullback_kernels.elementwise.layout import Access
from pullback_kernels.runtime.cuda import CudaKernel, gpu
from pullback_kernels.runtime.cuda.common import PACK_BYTES
from pullback_kernels.runtime.cuda.mma import FORMATS

# Real architectures: the virtual `compute_80` stops at PTX, before registers are assigned.
ARCHITECTURES = ("sm_80", "sm_90")
DTYPES = ("float32", "float64")

_SPILL = re.compile(
    r"Function properties for (\S+)\s[^\n]*?(\d+) bytes spill stores, (\d+) bytes spill loads"
)


class Job(NamedTuple):
    """One compilation, which serves all the kernels that share a source and its defines."""

    code: str
    architecture: str


def module_kernels() -> Iterator[CudaKernel]:
    """The kernels in each family's `cuda*` modules, alone or in containers."""
    for family in pkgutil.iter_modules(pullback_kernels.__path__, "pullback_kernels."):
        folder = importlib.import_module(family.name).__path__ if family.ispkg else []
        for module in pkgutil.iter_modules(folder):
            if module.name.startswith("cuda"):
                yield from kernels_in(vars(importlib.import_module(f"{family.name}.{module.name}")))


def convolution_kernels() -> Iterator[CudaKernel]:
    """Each main loop for each pass, and those that need most registers with an epilogue."""
    variants: list[conv.Variant] = [None, *itertools.product(conv.TILES, (False, True))]
    loops = [
        *map(conv.main_loop, variants),
        *itertools.starmap(cuda_mma.main_loop, itertools.product(cuda_mma.TILES, FORMATS)),
    ]
    chain = Elementwise("chain", lambda y, gain, skip: (pb.nn.gelu(y * gain + skip), y > 0))
    formula = chain.formula([pb.Spec((), pb.float32)] * 3, {})
    fused = cuda_epilogue.store(formula, (Access.CONTIGUOUS,) * 3, 2, 4, False, True)
    for loop in loops:
        yield from (cuda_implicit.kernel(loop, pass_) for pass_ in Pass)
    largest = [cuda_mma.main_loop(cuda_mma.TILES[0], precision) for precision in FORMATS]
    for loop in (*map(conv.main_loop, variants[:3]), *largest):
        yield from (cuda_implicit.kernel(loop, p, fused) for p in (Pass.FORWARD, Pass.INPUT))


def generated_kernels() -> Iterator[CudaKernel]:
    """The kernel of each elementwise op and of its slopes, and one formula in every layout."""
    formulas = {repr(formula): formula for formula in _formulas() if generator.supports(formula)}
    for formula in formulas.values():
        width = PACK_BYTES // max(4, *(dtype.itemsize for dtype in formula.dtypes))
        yield generator.kernel(formula, (Access.CONTIGUOUS,) * len(formula.inputs), 1, width, False)
    widest = max(formulas.values(), key=lambda formula: len(formula.inputs))
    mixed = tuple(itertools.islice(itertools.cycle(Access), len(widest.inputs)))
    for ndim, width, huge in itertools.product((1, 3), (1, 2), (False, True)):
        yield generator.kernel(widest, mixed, ndim, width, huge)
        yield cuda_sum.kernel(widest, mixed, ndim, huge, width)
    add = Elementwise("add", lambda a, b: a + b)
    for dtype in pb.int8, pb.int16:
        narrow, width = (
            add.formula([pb.Spec((), dtype)] * 2, {}),
            PACK_BYTES // dtype.itemsize,
        )
        yield generator.kernel(narrow, (Access.CONTIGUOUS,) * 2, 1, width, False)
    flat = tuple(Access.CONTIGUOUS if i < 4 else Access.UNIFORM for i in range(len(widest.inputs)))
    yield cuda_sets.kernel(widest, flat, 2, cuda_sets.MOST_SETS)


def _formulas() -> list[Formula]:
    """Those that run when each elementwise op and its gradient go through the op's samples."""
    found = []

    def note(call: Call, run: Callable[[], object]) -> object:
        if isinstance(call.op, Elementwise):
            found.append(call.op.formula([x._spec for x in call.inputs], call.params))
        return run()

    with settings.observing(note), pb.kernels("reference"):
        for op in builtin_ops().values():
            for trial in (
                trials(op, (pb.float32, pb.float64)) if isinstance(op, Elementwise) else ()
            ):
                if not trial.sample.error:
                    inputs = trial.tensors()
                    with pb.Tape() as tape:
                        tape.watch(floats := [x for x in inputs if x._spec.inexact])
                        outputs = [y for y in trial.call(*inputs) if y._spec.inexact]
                    tape.gradient(outputs, floats)
    return found


def kernels_in(value: object) -> Iterator[CudaKernel]:
    if isinstance(value, CudaKernel):
        yield value
    elif isinstance(value, Mapping):
        yield from kernels_in([item for key, item in value.items() if key != "__builtins__"])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from kernels_in(item)


def overlooked(kernels: Iterable[CudaKernel]) -> list[str]:
    """The files of CUDA C++ that none of `kernels` comes from."""
    codes = {kernel.program(DTYPES[0] if kernel.generic else None).code for kernel in kernels}
    return [
        f"{path} is not checked: make its CudaKernel a name at the top of a cuda*.py in a package"
        for path in sorted(Path(pullback_kernels.__path__[0]).rglob("*.cu"))
        if not any(_longest_line(path) in code for code in codes)
    ]


def _longest_line(path: Path) -> str:
    return max(path.read_text("utf-8").splitlines(), key=len)


def check(kernels: Iterable[CudaKernel]) -> list[str]:
    """What is wrong with `kernels`, on any architecture and for any dtype."""
    labels: dict[Job, set[str]] = {}
    for kernel in kernels:
        for dtype in DTYPES if kernel.generic else (None,):
            for architecture in ARCHITECTURES:
                job = Job(kernel.program(dtype).code, architecture)
                labels.setdefault(job, set()).add(
                    f"{kernel.name}<{dtype or ''}>".removesuffix("<>")
                )
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC runs without the interpreter's lock
        return [
            f"{', '.join(sorted(labels[job]))} for {job.architecture}: {problem}"
            for job, problems in zip(labels, pool.map(_problems, labels), strict=True)
            for problem in problems
        ]


def _problems(job: Job) -> list[str]:
    compiled, log = compile_with_nvrtc(job.code, job.architecture)
    if not compiled:
        return [f"does not compile\n{log}"]
    report = _SPILL.findall(log)
    if not report:
        return [f"ptxas said nothing of spills, so they cannot be ruled out\n{log}"]
    return [
        f"{function} spills registers ({stores} bytes stored, {loads} loaded)"
        for function, stores, loads in report
        if int(stores) or int(loads)
    ]


def compile_with_nvrtc(code: str, architecture: str) -> tuple[bool, str]:
    """Whether `code` compiles with the options that CuPy would use, and the compiler's log."""
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    options = [*gpu.COMPILER_OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.rstrip(b"\0").decode(errors="replace")


def main() -> int:
    kernels = [*module_kernels(), *convolution_kernels(), *generated_kernels()]
    kernels += attention_on_tensor_cores.every_kernel()
    problems = [*overlooked(kernels), *check(kernels)]
    for problem in problems:
        print(problem, file=sys.stderr)
    print(f"{len(kernels)} kernels for {' and '.join(ARCHITECTURES)}: {len(problems)} problems")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
