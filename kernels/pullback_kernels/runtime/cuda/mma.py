"""The host's half of mma.cuh: which cards can run it, and the format for each precision."""

from pullback_kernels.runtime.arrays import Array
from pullback_kernels.runtime.cuda.backend import limits

FORMATS = {"tf32": "pb::Tf32", "bfloat16": "pb::Bfloat16", "float16": "pb::Float16"}

# What a block can have on every card with these tensor cores: sm_86 and sm_89 have the least.
MAX_SHARED_BYTES = 99 << 10


def has_tensor_cores(array: Array) -> bool:
    """Whether the device that holds `array` is sm_80 or later, as the simulator is."""
    return limits(array).architecture >= 80
