"""Training in several processes, which `mpiexec` starts. Without it, there is one rank."""

from pullback.distributed.collectives import all_reduce, barrier
from pullback.distributed.data_parallel import DataParallel
from pullback.distributed.joining import rank, size

__all__ = ["DataParallel", "all_reduce", "barrier", "rank", "size"]
