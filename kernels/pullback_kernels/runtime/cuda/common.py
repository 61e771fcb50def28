"""The host's half of common.cuh: when packs can be used, and how threads share rows."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from pullback_kernels.runtime.arrays import Array
from pullback_kernels.runtime.cuda.kernel import CudaKernel

PACK_BYTES = 16
LOADS_IN_FLIGHT = 4
MAX_TEAM = 512
THREADS = 256


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def is_aligned(*arrays: Array) -> bool:
    return all(array.data.ptr % PACK_BYTES == 0 for array in arrays)


def pack_size(itemsize: int, aligned: bool, *runs: int) -> int:
    """How many values a thread can move at once, if no access may straddle the end of a run."""
    size = PACK_BYTES // itemsize
    return size if aligned and all(run % size == 0 for run in runs) else 1


class PackKernel(NamedTuple):
    """A kernel that has a thread for each pack, for both values of its macro PACKED."""

    single: CudaKernel
    packed: CudaKernel

    @classmethod
    def of(cls, source: Path, name: str, **defines: object) -> Self:
        defines["THREADS"] = THREADS
        return cls(*(CudaKernel(source, name, PACKED=packed, **defines) for packed in (0, 1)))

    def over(self, values: int, pack: int) -> Callable[..., None]:
        return self[pack > 1][ceil_div(values, pack * THREADS), THREADS]


class RowTeams(NamedTuple):
    """The launch of a kernel that is built on `pb::RowTeam`."""

    blocks: int
    threads: int
    lanes: int


def row_teams(rows: int, row_bytes: int) -> RowTeams:
    """Teams just large enough to ask for a whole row at once, up to a block."""
    lanes = min(ceil_power_of_two(ceil_div(row_bytes, LOADS_IN_FLIGHT * PACK_BYTES)), MAX_TEAM)
    threads = max(lanes, THREADS)
    return RowTeams(ceil_div(rows * lanes, threads), threads, lanes)
