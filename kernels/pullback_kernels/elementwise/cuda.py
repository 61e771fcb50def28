"""A formula as CUDA C++.

Each thread takes one pack of neighbouring elements, 16 bytes of the widest array wherever
alignment allows, so every access is coalesced and as wide as the hardware has. Indices are 32-bit
while the output is small enough, since 64-bit division is slow; offsets are always 64-bit.
An output may share its memory with an input of the same shape.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback_kernels.elementwise.cuda_primitives import EXPRESSIONS
from pullback_kernels.elementwise.formula import Dtype, Formula, Step
from pullback_kernels.elementwise.layout import Access, Layout, Shape, collapse
from pullback_kernels.runtime.cuda import CudaKernel, strided
from pullback_kernels.runtime.cuda.common import PACK_BYTES, THREADS, ceil_div, is_aligned

_C_TYPES = {
    "b1": "bool",
    "i1": "signed char",
    "i2": "short",
    "i4": "int",
    "i8": "long long",
    "u1": "unsigned char",
    "u2": "unsigned short",
    "u4": "unsigned",
    "u8": "unsigned long long",
    "f4": "float",
    "f8": "double",
}

# Computes N neighbouring elements. If the last output is summed, it is returned, not stored.
_PROCESS = """\
template <class E, int N>
struct alignas(sizeof(E) * N) Pack {{
  E at[N];
}};

template <int N>
__device__ __forceinline__ auto process({index} element, {parameters}) {{
  {loads}
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {{
    {steps}
  }}
  {stores}
}}
"""

# The 1 frees the compiler from spilling registers to fit more blocks on a multiprocessor.
_KERNEL = """
extern "C" __global__ void __launch_bounds__({threads}, 1) {name}({index} size, {parameters}) {{
  const {index} element = (({index})blockIdx.x * {threads} + threadIdx.x) * {width};
  if (element + {width} <= size) {{
    process<{width}>(element, {arguments});
  }} else {{
    for ({index} rest = element; rest < size; ++rest) process<1>(rest, {arguments});
  }}
}}
"""


def supports(formula: Formula) -> bool:
    return formula.has_plain_dtypes and all(
        step.primitive in ("constant", "astype", *EXPRESSIONS[formula.operand_dtype(step).kind])
        for step in formula.steps.values()
    )


def run(formula: Formula, *arrays: Any) -> None:
    """`arrays` are the inputs, of any strides, and then the outputs."""
    inputs, outputs = arrays[: len(formula.inputs)], arrays[len(formula.inputs) :]
    layout = layout_of(outputs[0].shape, inputs)
    launch = _prepare(formula, layout, can_pack(layout, inputs, outputs))
    launch(outputs[0].size, *arguments(layout, inputs, outputs))


def is_huge(size: int) -> bool:
    """Whether indices need 64 bits. Below this, 32 have room for the last block's overhang too."""
    return size >= 1 << 31


def layout_of(shape: Shape, inputs: Sequence[Any]) -> Layout:
    described = (
        None if isinstance(x, np.generic) else (x.shape, x.strides, x.itemsize) for x in inputs
    )
    return collapse(shape, tuple(described))


def arguments(layout: Layout, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """What `process` takes after the element."""
    passed = [x if isinstance(x, np.generic) else strided(x) for x in inputs]
    strides = [stride for i in layout.moving for stride in layout.strides[i]]
    return [*passed, *outputs, *layout.shape[1:], *strides]


def can_pack(layout: Layout, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    packed = (x for x, how in zip(inputs, layout.access, strict=True) if how is Access.CONTIGUOUS)
    return is_aligned(*packed, *outputs)


@functools.lru_cache(maxsize=4096)
def pack_width(formula: Formula, layout: Layout) -> int:
    """How many elements a thread can take at once, if the arrays start aligned."""
    packed = [i for i, how in enumerate(layout.access) if how is Access.CONTIGUOUS]
    arrays = [*(formula.inputs[i] for i in packed), *formula.output_dtypes]
    # Sixteen lanes of wider values than the arrays hold would crowd the registers.
    computed = min(max(dtype.itemsize for dtype in formula.dtypes), 4)
    # A pack may not straddle two rows, and each row must start aligned.
    starts = [stride for i in packed for stride in layout.strides[i][:-1]]
    if len(layout.shape) > 1:
        starts.append(layout.shape[-1])
    return math.gcd(PACK_BYTES // max(computed, *(dtype.itemsize for dtype in arrays)), *starts)


@functools.lru_cache(maxsize=4096)
def _prepare(formula: Formula, layout: Layout, aligned: bool) -> Any:
    size, width = math.prod(layout.shape), pack_width(formula, layout) if aligned else 1
    compiled = kernel(formula, layout.access, len(layout.shape), width, is_huge(size))
    return compiled[ceil_div(size, width * THREADS), THREADS]


@functools.lru_cache(maxsize=1024)
def kernel(
    formula: Formula, access: tuple[Access, ...], ndim: int, width: int, huge: bool
) -> CudaKernel:
    parts = source_parts(formula, access, ndim, huge, summed=False)
    return CudaKernel(
        parts["process"] + _KERNEL.format(threads=THREADS, width=width, **parts), parts["name"]
    )


def source_parts(
    formula: Formula, access: tuple[Access, ...], ndim: int, huge: bool, *, summed: bool
) -> dict[str, str]:
    """The function `process`, and what a kernel's template needs to call it."""
    stored = formula.output_dtypes[: len(formula.outputs) - summed]
    index = "long long" if huge else "unsigned"
    moving = Layout((), (), access).moving
    parameters = [
        (_c_type(dtype) if how is Access.NUMBER else f"const {_c_type(dtype)}*", f"in{i}")
        for i, (dtype, how) in enumerate(zip(formula.inputs, access, strict=True))
    ]
    parameters += [(f"{_c_type(d)}*", f"out{i}") for i, d in enumerate(stored)]
    parameters += [(index, f"size{axis}") for axis in range(1, ndim)]
    parameters += [("long long", f"stride{i}_{axis}") for i in moving for axis in range(ndim)]

    loads = [f"{index} rest = element;"]
    for axis in range(ndim - 1, 0, -1):
        loads += [f"const {index} at{axis} = rest % size{axis};", f"rest /= size{axis};"]
    loads.append(f"const {index} at0 = rest;")
    steps, stores = [], []
    for i, (dtype, how) in enumerate(zip(formula.inputs, access, strict=True)):
        load, use = _input(i, _c_type(dtype), how, ndim)
        loads.append(load)
        steps.append(f"const {_c_type(dtype)} v{i} = {use};")
    for number, step in formula.steps.items():
        kind = _c_type(step.dtype)
        steps.append(f"const {kind} v{number} = ({kind})({_expression(formula, step)});")
    for i, number in enumerate(formula.outputs):
        pack = f"Pack<{_c_type(formula.dtypes[number])}, N>"
        loads.append(f"{pack} result{i};")
        steps.append(f"result{i}.at[lane] = v{number};")
        store = f"*({pack}*)(out{i} + element) = result{i};"
        stores.append(store if i < len(stored) else f"return result{i};")

    parts = {
        "name": "pb_" + re.sub(r"\W+", "_", formula.name, flags=re.ASCII).strip("_"),
        "index": index,
        "parameters": ", ".join(map(" ".join, parameters)),
        "arguments": ", ".join(parameter for _, parameter in parameters),
    }
    body = {
        "loads": "\n  ".join(loads),
        "steps": "\n    ".join(steps),
        "stores": "\n  ".join(stores),
    }
    return parts | {"process": _PROCESS.format(**parts, **body)}


def _c_type(dtype: Dtype) -> str:
    return _C_TYPES[dtype.str[1:]]


def _input(i: int, kind: str, how: Access, ndim: int) -> tuple[str, str]:
    """The statement that fetches an input, and the expression for one lane of it."""
    offset = " + ".join(f"at{axis} * stride{i}_{axis}" for axis in range(ndim))
    if how is Access.CONTIGUOUS:
        return f"const auto x{i} = *(const Pack<{kind}, N>*)(in{i} + {offset});", f"x{i}.at[lane]"
    if how is Access.STRIDED:
        return f"const auto x{i} = in{i} + {offset};", f"x{i}[lane * stride{i}_{ndim - 1}]"
    source = {Access.NUMBER: f"in{i}", Access.UNIFORM: f"*in{i}"}.get(how, f"in{i}[{offset}]")
    return f"const auto x{i} = {source};", f"x{i}"


def _expression(formula: Formula, step: Step) -> str:
    args = [f"v{arg}" for arg in step.args]
    if step.primitive == "astype":
        return args[0]
    if step.primitive != "constant":
        return EXPRESSIONS[formula.operand_dtype(step).kind][step.primitive].format(*args)
    if step.dtype.kind != "f":
        return f"{int(step.number) % 2**64}ull"
    if np.isfinite(step.number):
        return float(step.number).hex()
    return f"__longlong_as_double({np.float64(step.number).view(np.uint64)}ull)"
