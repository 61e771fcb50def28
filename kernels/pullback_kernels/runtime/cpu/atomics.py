"""What threads in native code meet by: atomic int64 words, and ways to wait."""

from typing import Any

from llvmlite import binding, ir

from pullback_kernels.runtime.cpu import simd
from pullback_kernels.runtime.cpu.simd import I32, INT64, Value, as_value, builder, primitive

_VOID = ir.VoidType()


@primitive
def atomic_read(word: Any) -> Any:
    return Value(builder().load_atomic(word.typed(), "seq_cst", 8), INT64)


@primitive
def atomic_exchange(word: Any, new: Any) -> Any:
    return Value(builder().atomic_rmw("xchg", word.typed(), as_value(new).ir, "seq_cst"), INT64)


@primitive
def atomic_add(word: Any, by: Any) -> None:
    builder().atomic_rmw("add", word.typed(), as_value(by).ir, "seq_cst")


@primitive
def compare_and_swap(word: Any, old: Any, new: Any) -> Any:
    outcome = builder().cmpxchg(word.typed(), as_value(old).ir, as_value(new).ir, "seq_cst")
    return Value(builder().extract_value(outcome, 1), simd.BOOL)


@primitive
def pause() -> None:
    if binding.get_process_triple().startswith("x86"):
        simd.call("llvm.x86.sse2.pause", _VOID)
    elif binding.get_process_triple().startswith(("aarch64", "arm64")):
        simd.call("llvm.aarch64.isb", _VOID, I32(15))


@primitive
def yield_core() -> None:
    simd.call("sched_yield", I32)
