"""Our enums and the signatures that we call through ctypes, against NVIDIA's own headers.

The C++ compiler reads the headers, so nothing here repeats a number or a prototype.
"""

import ctypes
import importlib.metadata
import re
import subprocess

import pytest

from pullback.core.convert import DLPACK_HOST_TYPES
from pullback_kernels.runtime import sim
from pullback_kernels.runtime.cuda import cublas, gpu, streams

VALUES = {
    "CUBLAS_OP_N": cublas.OP_N,
    "CUBLAS_OP_T": cublas.OP_T,
    "CUBLAS_COMPUTE_32F_FAST_16F": cublas.COMPUTE_TYPES["float16"],
    "CUBLAS_COMPUTE_32F_FAST_16BF": cublas.COMPUTE_TYPES["bfloat16"],
    "CUBLAS_COMPUTE_32F_FAST_TF32": cublas.COMPUTE_TYPES["tf32"],
    "CUDA_R_32F": cublas.REAL_32,
    "CUBLAS_GEMM_DEFAULT": cublas.DEFAULT_ALGORITHM,
    "CUBLAS_STATUS_ALLOC_FAILED": cublas.ALLOC_FAILED,
    "CUBLAS_STATUS_SUCCESS": 0,
    "CUDA_SUCCESS": 0,
    "cudaErrorInsufficientDriver": gpu.INSUFFICIENT_DRIVER,
    "cudaErrorNoDevice": gpu.NO_DEVICE,
    "kDLCPU": DLPACK_HOST_TYPES[0],
    "kDLCUDAHost": DLPACK_HOST_TYPES[1],
}
# What ctypes gets right or wrong about a parameter: whether it is a pointer, and else its width.
PRELUDE = """
#include <cuda.h>
#include <dlpack.h>
#include <type_traits>
#include <utility>
template <class T>
constexpr int kind = std::is_pointer_v<T> ? 0 : std::is_floating_point_v<T> ? -1 : int(sizeof(T));
template <class Result, class... Parameter>
std::integer_sequence<int, kind<Result>, kind<Parameter>...> kinds(Result (*)(Parameter...));
template <int... kind>
using Kinds = std::integer_sequence<int, kind...>;
#define HAS_KINDS(f, ...) std::is_same_v<decltype(kinds(&f)), Kinds<__VA_ARGS__>>
"""


def header_folder(package, header):
    try:
        files = importlib.metadata.files(package)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs the headers in {package}")
    return next(file for file in files if file.name == header).locate().parent


@pytest.fixture(scope="module")
def objections():
    """The claims, by name, that the compiler finds false."""
    if sim.compiler() is None:
        pytest.skip("needs a C++ compiler")
    folders = [
        header_folder("nvidia-cublas", "cublas_api.h"),
        header_folder("nvidia-cuda-runtime", "cuda.h"),
        header_folder("nvidia-cuda-crt", "host_defines.h").parent,
        header_folder("nvidia-cuda-cccl", "target").parent,
        header_folder("cupy-cuda13x", "dlpack.h"),
    ]
    # Without its C++ overloads, which forward to the functions that the library exports.
    header = (folders[0] / "cublas_api.h").read_text()
    header = re.sub(r"(?ms)^static inline .*?^}", "", header)

    def ask(claims):
        lines = (f'static_assert({claim}, "{name} differs");' for name, claim in claims.items())
        command = [sim.compiler(), "-std=c++17", "-fsyntax-only", "-DCUBLASAPI=", "-xc++", "-"]
        done = subprocess.run(
            [*command, *(f"-isystem{folder}" for folder in folders)],
            input=header + PRELUDE + "\n".join(lines),
            capture_output=True,
            text=True,
        )
        found = [name for name in claims if f" {name} differs" in done.stderr]
        assert found or not done.returncode, done.stderr
        return found

    return ask


def signature_claims(signatures, result=ctypes.c_int):
    def kind(parameter):
        return 0 if parameter is ctypes.c_void_p else ctypes.sizeof(parameter)

    return {
        name: f"HAS_KINDS({name}, {', '.join(str(kind(p)) for p in (result, *parameters))})"
        for name, parameters in signatures.items()
    }


def test_enums(objections):
    assert objections({name: f"{name} == {value}" for name, value in VALUES.items()}) == []


def test_signatures(objections):
    claims = signature_claims(cublas.SIGNATURES | streams.SIGNATURES)
    claims |= signature_claims({"cublasGetStatusName": [ctypes.c_int]}, ctypes.c_void_p)
    assert objections(claims) == []


def test_a_wrong_value_width_or_count_is_found(objections):
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    wrong = {"cublasSetWorkspace_v2": (pointer, pointer, integer), "cublasSetStream_v2": (pointer,)}
    claims = {"CUBLAS_OP_T": "CUBLAS_OP_T == 2", **signature_claims(wrong)}
    assert objections(claims) == list(claims)


def test_the_stand_in_for_cublas_has_them_too(objections, stand_in):
    from on_host import blas, library

    served = {n: s.parameters for n, s in library.served.items() if n.startswith("cublas")}
    del served["cublasGetStatusName"]
    names = {
        "CUDA_R_32F CUDA_R_64F CUDA_R_16F CUDA_R_16BF": "R32 R64 R16 R16BF",
        "CUDA_C_32F CUDA_C_64F CUDA_R_8I CUDA_R_32I": "C32 C64 R8I R32I",
        "CUBLAS_OP_N CUBLAS_OP_T CUBLAS_OP_C CUBLAS_COMPUTE_32F": "OP_N OP_T OP_C COMPUTE_32F",
        "CUBLAS_COMPUTE_32F_FAST_16F CUBLAS_COMPUTE_32F_FAST_16BF": "FAST_16F FAST_16BF",
        "CUBLAS_COMPUTE_32F_FAST_TF32 CUBLAS_COMPUTE_64F": "FAST_TF32 COMPUTE_64F",
    }
    pairs = zip(" ".join(names).split(), " ".join(names.values()).split(), strict=True)
    claims = {theirs: f"{theirs} == {getattr(blas, ours)}" for theirs, ours in pairs}
    assert len(served) > 20 and objections(claims | signature_claims(served)) == []
