"""What the tests of checkpoints save, and how they compare it."""

import numpy as np

import pullback as pb

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
]


def described(x):
    """Equal only for the same types, order and bits."""
    if isinstance(x, dict):
        return [(repr(key), described(value)) for key, value in x.items()]
    if isinstance(x, list | tuple):
        return type(x), [*map(described, x)]
    if isinstance(x, np.ndarray) and x.dtype.kind == "T":
        return x.dtype, x.tolist()
    if isinstance(x, pb.Tensor | np.ndarray | np.generic):
        return type(x), x.shape, str(x.dtype), np.asarray(x).tobytes()
    return repr(x)
