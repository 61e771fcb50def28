"""A formula that a product applies to each pack of its result, in place of storing it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback_kernels.elementwise import cuda
from pullback_kernels.elementwise.formula import Formula
from pullback_kernels.elementwise.layout import Access
from pullback_kernels.runtime.cuda.signature import C_TYPES


class Store(NamedTuple):
    """The struct `Store`, which a kernel makes from its last parameters.

    The kernel calls `store(offset, pack)` once for each part of its contiguous result of `T`s.
    """

    code: str
    parameters: str
    arguments: str
    prelude: str = ""  # fixes `T`, if the store suits only one


_STORE = """
struct Store {{
  {members};

  template <int N>
  __device__ __forceinline__ void operator()(long long offset, const pb::Pack<T, N>& pack) const {{
    {statements}
  }}
}};
"""
_KEEP = "pb::store(out + offset, pack);"
_PROCESS = """constexpr int WIDTH = pb::least(N, {width});
#pragma unroll
    for (int at = 0; at < N; at += WIDTH) process<WIDTH>(offset + at, pack.values + at, {rest});"""


def _store(code: str, parameters: Sequence[str], *statements: str) -> Store:
    struct = _STORE.format(members=";\n  ".join(parameters), statements="\n    ".join(statements))
    names = (parameter.split()[-1] for parameter in parameters)
    return Store(code + struct, ", ".join(parameters), ", ".join(names))


PLAIN_STORE = _store("", ["T* out"], _KEEP)


class Epilogue:
    """`arrays` are the product's result, the formula's other inputs, and then its outputs.

    Unless it is `needed`, the result is only room for a product that cannot take the formula in.
    """

    def __init__(self, formula: Formula, *arrays: Any, needed: bool = True) -> None:
        self.formula, self.arrays, self.needed = formula, arrays, needed

    def fused(self) -> tuple[Store, list[Any]]:
        """The store for the product's kernel, and the arguments for its parameters."""
        count = len(self.formula.inputs)
        inputs, outputs = self.arrays[:count], self.arrays[count:]
        layout = cuda.layout_of(inputs[0].shape, inputs)
        packs = cuda.can_pack(layout, inputs, outputs)
        width = math.gcd(cuda.pack_width(self.formula, layout), layout.shape[-1]) if packs else 1
        ndim, huge = len(layout.shape), cuda.is_huge(math.prod(layout.shape))
        # The result is read from registers, as an array whose strides are 0.
        layout = layout._replace(access=(Access.CONTIGUOUS, *layout.access[1:]))
        arguments = cuda.arguments(layout, inputs, outputs)
        first_stride = len(self.arrays) + ndim - 1
        del arguments[first_stride : first_stride + ndim]
        return store(self.formula, layout.access, ndim, width, huge, self.needed), arguments

    def run_alone(self) -> None:
        """For a product that has no finished part until it ends, or that is not our kernel."""
        cuda.run(self.formula, *self.arrays)


@functools.lru_cache(maxsize=1024)
def store(
    formula: Formula, access: tuple[Access, ...], ndim: int, width: int, huge: bool, needed: bool
) -> Store:
    parts = cuda.source_parts(formula, access, ndim, huge, summed=False)
    others = list(
        zip(parts["parameters"].split(", "), parts["arguments"].split(", "), strict=True)
    )[1:]
    own_strides = {f"stride0_{axis}" for axis in range(ndim)}
    parameters = [parameter for parameter, name in others if name not in own_strides]
    rest = ", ".join("0" if name in own_strides else name for _, name in others)
    process = _PROCESS.format(width=width, rest=rest)
    made = _store(parts["process"], ["T* out", *parameters], *[_KEEP] * needed, process)
    return made._replace(prelude=f"using T = {C_TYPES[formula.inputs[0]]};")
