"""Numba functions as native code: `@helper` for those that kernels call, `load` for an entry."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pullback_kernels.runtime.cpu import native, simd
from pullback_kernels.runtime.cpu.pointers import pointer_to

F = TypeVar("F", bound=Callable[..., Any])

_helpers: list[Callable[..., Any]] = []


def helper(function: F) -> F:
    _helpers.append(function)
    return function


def load(function: Callable[..., Any], kinds: Sequence[Any], direct: int, variant: Any = ()) -> int:
    """Compiles `function` for arguments of these kinds, and gives its address.

    The entry takes the first `direct` arguments as 64-bit words, then the address of the others,
    which are packed as such words too.
    """

    def build() -> Any:
        from pullback_kernels.runtime.cpu import numba_bridge

        module, emit_call = numba_bridge.compile_function(function, kinds, _helpers)
        packed = sum(len(getattr(kind, "_fields", "1")) for kind in kinds[direct:])

        def unpack(*words: Any) -> None:
            block = pointer_to(simd.Value(words[-1], simd.INT64), simd.INT64)
            emit_call(*words[:direct], *(block[i].ir for i in range(packed)))

        entry = native.function([simd.I64] * (direct + bool(packed)), unpack)
        entry.triple, entry.data_layout = module.triple, module.data_layout
        entry.link_in(module)
        return entry

    key = repr((function.__module__, function.__qualname__, tuple(kinds), variant))
    return native.load(function.__name__.strip("_"), key, build)
