"""Connects the parts. The private copy of CuPy calls `install` as its import ends."""

import os
import sys
from pathlib import Path

# Importing a library's module is what lists its functions in `library.served`.
from on_host import blas, compiler, driver, fft, library, nccl, numba_cuda, solver, sorting  # noqa: F401


def install() -> None:
    home = Path(os.environ["CUDA_PATH"]).parents[2]
    sys.path.append(str(home / "spare"))
    driver.connect(compiler.Builder(home / "kernels").build, library.call)
    compiler.install()
    sorting.install()
