"""Pullback: tensors and their derivatives, on the CPU and the GPU.

>>> import pullback as pb
>>> pb.grad(lambda x: pb.sum(x * x))([1.0, 2.0])
Tensor([2., 4.], dtype=float32)
"""

import importlib as _importlib
import typing as _typing

from pullback.autodiff.checkpoint import checkpoint
from pullback.autodiff.custom import custom_gradient
from pullback.autodiff.forward import jvp
from pullback.autodiff.jacobian import hessian, jacobian
from pullback.autodiff.reverse import grad, stop_gradient, value_and_grad, vjp
from pullback.autodiff.tape import Tape
from pullback.autodiff.vmap import vmap
from pullback.core import eager as _eager  # noqa: F401 (it puts itself at the bottom of the stack)
from pullback.core.dtypes import bool_ as bool
from pullback.core.dtypes import (
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from pullback.core.kernel import Kernel
from pullback.core.op import Op
from pullback.core.sample import Sample
from pullback.core.settings import device, kernels
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.core.variable import Variable
from pullback.errors import (
    AxisError,
    DerivativeError,
    DeviceError,
    DtypeError,
    KinkWarning,
    NoValueError,
    RetraceWarning,
    ShapeError,
)
from pullback.ops import methods as _methods
from pullback.ops.arithmetic import (
    abs,
    add,
    astype,
    conj,
    divide,
    floor,
    imag,
    maximum,
    minimum,
    multiply,
    negative,
    real,
    sign,
    square,
    strong_multiply,
    subtract,
    where,
)
from pullback.ops.creation import (
    arange,
    asarray,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from pullback.ops.cumulative import cumulative_prod, cumulative_sum, prod
from pullback.ops.elementwise import elementwise
from pullback.ops.exponential import cos, erf, erfc, exp, expm1, log, log1p, pow, sin, sqrt, tanh
from pullback.ops.gather import take, take_along_axis
from pullback.ops.logic import (
    bitwise_and,
    bitwise_invert,
    bitwise_or,
    bitwise_xor,
    equal,
    greater,
    greater_equal,
    isnan,
    less,
    less_equal,
    not_equal,
)
from pullback.ops.matmul import matmul
from pullback.ops.reduce import argmax, argmin, max, mean, min, sum
from pullback.ops.shape import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
    stack,
)
from pullback.ops.sorting import argsort, searchsorted, sort
from pullback.ops.triangles import eye, tril, triu

__all__ = [
    "AxisError",
    "CudaKernel",
    "DerivativeError",
    "DeviceError",
    "DtypeError",
    "Kernel",
    "KinkWarning",
    "NoValueError",
    "Op",
    "RetraceWarning",
    "Sample",
    "ShapeError",
    "Spec",
    "Tape",
    "Tensor",
    "Variable",
    "abs",
    "add",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "astype",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_or",
    "bitwise_xor",
    "bool",
    "broadcast_to",
    "check_gradients",
    "check_op",
    "checkpoint",
    "complex64",
    "complex128",
    "concat",
    "conj",
    "cos",
    "cumulative_prod",
    "cumulative_sum",
    "custom_gradient",
    "debug_nans",
    "device",
    "divide",
    "elementwise",
    "equal",
    "erf",
    "erfc",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "full",
    "full_like",
    "grad",
    "gradient_error",
    "greater",
    "greater_equal",
    "hessian",
    "imag",
    "int8",
    "int16",
    "int32",
    "int64",
    "isnan",
    "jacobian",
    "jvp",
    "kernels",
    "less",
    "less_equal",
    "log",
    "log1p",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "negative",
    "nn",
    "not_equal",
    "ones",
    "ones_like",
    "optim",
    "permute_dims",
    "pow",
    "prod",
    "real",
    "reshape",
    "searchsorted",
    "sign",
    "sin",
    "sort",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "stop_gradient",
    "strong_multiply",
    "subtract",
    "sum",
    "take",
    "take_along_axis",
    "tanh",
    "tril",
    "triu",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "vjp",
    "vmap",
    "where",
    "zeros",
    "zeros_like",
]


__version__ = "0.1.0"

_methods.install()

# These load on first use, which keeps `import pullback` quick.
_LAZY = {
    "nn": "pullback.nn",
    "optim": "pullback.optim",
    "Graph": "pullback.graph.graph",
    "cond": "pullback.graph.control",
    "jit": "pullback.graph.jit",
    "make_graph": "pullback.graph.graph",
    "profile": "pullback.graph.profile",
    "scan": "pullback.graph.control",
    "vectorize": "pullback.graph.vectorize",
    "while_loop": "pullback.graph.control",
    "fft": "pullback.fft",
    "io": "pullback.io",
    "linalg": "pullback.linalg",
    "random": "pullback.random",
    "load": "pullback.io.checkpoints",
    "save": "pullback.io.checkpoints",
    "CudaKernel": "pullback_kernels.runtime.cuda",
    "check_gradients": "pullback.testing.gradients",
    "check_op": "pullback.testing.op_checks",
    "debug_nans": "pullback.testing.nans",
    "gradient_error": "pullback.testing.gradients",
}

if _typing.TYPE_CHECKING:
    from pullback import nn, optim
    from pullback.testing.gradients import check_gradients, gradient_error
    from pullback.testing.nans import debug_nans
    from pullback.testing.op_checks import check_op
    from pullback_kernels.runtime.cuda import CudaKernel
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'pullback' has no attribute {name!r}")
        module = _importlib.import_module(_LAZY[name])
        found = module if module.__name__ == f"pullback.{name}" else getattr(module, name)
        return globals().setdefault(name, found)

    def __dir__():
        return __all__
