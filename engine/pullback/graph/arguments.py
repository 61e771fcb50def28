"""Splits the arguments or results of a compiled function into tensors and all that is static."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback.autodiff.reverse import is_list_of_numbers
from pullback.core import convert, dtypes, tree
from pullback.core.sparse import SparseRows
from pullback.core.tensor import Operand, Tensor
from pullback.core.variable import Variable
from pullback.core.weak import WeakFloat

_STATIC_TYPES = frozenset({int, bool, str, bytes, type(None)})


class Same:
    """A static value that equals only itself, such as a variable or a module."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value

    def __repr__(self) -> str:
        return f"a {type(self.value).__name__} at {id(self.value):#x}"


class Form(NamedTuple):
    """One node of a structure, hashable. A branch's `detail` is its keys, and its parts follow."""

    kind: Any
    detail: Any = None
    parts: tuple[Form, ...] = ()


_FLOAT = Form("float")


def take_apart(node: Any, leaves: list[Any]) -> Form:
    """Appends the traced leaves: tensors, and host data that is not yet on a device."""
    kind = type(node)
    if kind is Tensor:
        leaves.append(node)
        return Form("tensor", (node._spec, node._device))
    if kind in _STATIC_TYPES:
        return Form(kind, node)
    if isinstance(node, float):
        leaves.append(convert.number(float(node), dtypes.float64))
        return _FLOAT
    if kind is SparseRows and node.parts:
        return Form("sparse", node._spec, tuple([take_apart(x, leaves) for x in node.parts]))
    if is_list_of_numbers(node) and any(type(x) is not int for x in tree.leaves(node)):
        node = convert.asarray(node, device="cpu").numpy()
    if isinstance(node, np.ndarray | np.inexact | complex):
        leaves.append(array := np.asarray(node, "complex64" if kind is complex else None))
        return Form("array", (array.shape, array.dtype))
    if isinstance(node, dict):
        parts = tuple([take_apart(part, leaves) for part in node.values()])
        return Form(dict, tuple(node), parts)
    if isinstance(node, tuple | list):
        return Form(kind, None, tuple([take_apart(part, leaves) for part in node]))
    if isinstance(node, slice):
        ends = node.start, node.stop, node.step
        return Form(slice, None, tuple([take_apart(end, leaves) for end in ends]))
    is_array = isinstance(node, Operand) or hasattr(kind, "strides") or hasattr(kind, "__dlpack__")
    if is_array and not isinstance(node, Variable | np.generic):
        return take_apart(convert.asarray(node, name="jit")._alias(), leaves)
    if inspect.getattr_static(kind, "__hash__") is object.__hash__:
        return Form("object", Same(node))
    try:
        hash(node)
    except TypeError:
        raise TypeError(
            f"jit: a {kind.__name__} can be neither traced nor static, as it may change unseen. "
            "Use a tuple, list or dict of tensors, or something hashable"
        ) from None
    return Form(kind, node)


def put_together(form: Form, leaves: Iterator[Tensor], *, traced: bool) -> Any:
    """A float comes back as a `WeakFloat` if it is `traced`, and as itself otherwise."""
    kind, detail, forms = form
    if kind in ("tensor", "array"):
        return next(leaves)
    if kind == "float":
        return WeakFloat(next(leaves)) if traced else float(next(leaves)._data)
    if kind == "object":
        return detail.value
    parts = [put_together(part, leaves, traced=traced) for part in forms]
    if kind == "sparse":
        return SparseRows(parts[0], parts[1], detail)
    if kind is dict:
        return dict(zip(detail, parts, strict=True))
    if kind is slice:
        return slice(*parts)
    if issubclass(kind, tuple | list):
        return kind._make(parts) if hasattr(kind, "_make") else kind(parts)
    return detail


def differences(old: Form, new: Form, path: str = "") -> Iterator[str]:
    """In words, for a warning."""
    if old == new:
        return
    if old[:2] != new[:2] or len(old.parts) != len(new.parts):
        yield f"{path} was {_describe(old)} and is now {_describe(new)}"
        return
    names: Sequence[Any] = old.detail if old.kind is dict else range(len(old.parts))
    for name, before, now in zip(names, old.parts, new.parts, strict=True):
        yield from differences(before, now, f"{path}[{name!r}]")


def _describe(form: Form) -> str:
    if form.kind == "tensor":
        return f"{form.detail[0].dtype}{list(form.detail[0].shape)} on {form.detail[1]}"
    if form.kind == "array":
        return f"an array {form.detail[1]}{list(form.detail[0])}"
    if form.parts or form.kind in (dict, list, tuple):
        return f"a {getattr(form.kind, '__name__', form.kind)} of {len(form.parts)}"
    return "a float" if form.kind == "float" else repr(form.detail)
