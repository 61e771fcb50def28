"""A base class that finds the variables of a model, and names them."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from pullback import devices
from pullback.core import convert, live
from pullback.core.interpreter import BOTTOM, top
from pullback.core.tensor import Tensor
from pullback.core.variable import Variable
from pullback.devices import Device

MOST_NAMES_SHOWN = 8


class Buffer(Variable):
    """A variable that a module saves and moves, but does not offer for training.

    It starts as `value`, and takes a `name`, as a `Variable` does.
    """

    __slots__ = ()


class Module:
    """A function with variables. A subclass sets attributes, and defines `forward`.

    Variables and other modules are found in attributes, and in lists, tuples and dicts there, in
    the order in which they were set. One that is shared counts once, under its first name.

    `training` says whether dropout drops and batch norm uses the batch. It starts as True.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.factors = [Variable(2.0), Variable(3.0)]
    ...     def forward(self, x):
    ...         return x * self.factors[0] * self.factors[1]
    >>> Scale()(1.0), list(Scale().state())
    (Tensor(6., dtype=float32), ['factors.0', 'factors.1'])
    """

    # Whether dropout drops, and batch norm uses the batch. `train` and `eval` set it.
    training = live.Setting[bool](lambda module, name, value: bool(value))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that no subclass has to call our __init__.
        module = super().__new__(cls)
        vars(module)["training"] = True
        return module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward`."""
        return self.forward(*args, **kwargs)

    def _missing_forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes. Each subclass defines it."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    # Typed loosely, since each subclass has a signature of its own.
    forward: Any = _missing_forward

    def named_modules(self) -> dict[str, Module]:
        """This module, under the name "", and all those inside it."""
        return _named(self, Module)

    def named_variables(self) -> dict[str, Variable]:
        """Every variable, buffers too, under a name such as `blocks.0.weight`."""
        return _named(self, Variable)

    def trainable_variables(self) -> list[Variable]:
        """What an optimizer should move: the float variables that are not buffers."""
        return list(filter(_is_trainable, self.named_variables().values()))

    def state(self) -> dict[str, Tensor]:
        """The present value of each variable. Later steps do not change it."""
        return {name: variable._tensor() for name, variable in self.named_variables().items()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Assigns every variable from what `state()` gave, or raises and assigns none.

        The values go to the dtype and device of their variables.
        """
        caller, variables = f"{type(self).__name__}.load_state", self.named_variables()
        if not isinstance(state, Mapping):
            raise TypeError(f"{caller}: takes a dict of tensors, not {type(state).__name__}")
        values = {
            name: convert.asarray(
                state[name], device=variable.device, beside=variable, name=f"{caller}: {name}"
            )
            for name, variable in variables.items()
            if name in state
        }
        problems = {
            "missing": [name for name in variables if name not in state],
            "unexpected": [str(name) for name in state if name not in variables],
            "of the wrong shape": [
                f"{name} is {value.shape}, not {variables[name].shape}"
                for name, value in values.items()
                if value.shape != variables[name].shape
            ],
        }
        if lines := [f"\n  {kind}: {_listed(names)}" for kind, names in problems.items() if names]:
            raise ValueError(
                f"{caller}: the state does not fit, so none is loaded.{''.join(lines)}"
            )
        values = {
            name: variables[name]._conform(f"{caller}: {name}", values[name]) for name in values
        }
        for name, value in values.items():
            variables[name].assign(value)

    def train(self, training: bool = True) -> Self:
        """Sets `training` here and in all modules inside."""
        for module in self.named_modules().values():
            module.training = training
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def to_device(self, device: str | Device) -> Self:
        """Moves all variables, which stay the same objects. An optimizer's state follows them."""
        if top() is not BOTTOM:
            raise RuntimeError(
                f"{type(self).__name__}.to_device: variables cannot move inside a Tape or a "
                "transformed function"
            )
        target, variables = devices.find(device), self.named_variables().values()
        # All copies come first, so that running out of memory leaves the module in one place.
        copies = [variable._tensor().to_device(target) for variable in variables]
        for variable, copy in zip(variables, copies, strict=True):
            variable._value, variable._device = copy, target
        return self

    def summary(self) -> str:
        """A table of the variables, with their totals."""
        modules, variables = self.named_modules(), self.named_variables()
        rows = [("name", "module", "shape", "dtype", "device", "size", "")]
        for name, x in variables.items():
            owner = name
            while (owner := owner.rpartition(".")[0]) not in modules:
                pass
            cells = name, type(modules[owner]).__name__, str(x.shape), str(x.dtype), str(x.device)
            rows.append((*cells, f"{x.size:,}", "" if _is_trainable(x) else "buffer"))
        trainable = sum(x.size for x in variables.values() if _is_trainable(x))
        others = sum(x.size for x in variables.values()) - trainable
        size = sum(x.size * x.dtype.itemsize for x in variables.values())
        totals = f"{trainable:,} trainable values and {others:,} in buffers, in {size:,} bytes"
        return "\n".join([*_aligned(rows, "<<<<<><"), totals])

    def __repr__(self) -> str:
        variables = self.named_variables().values()
        count = sum(x.size for x in variables)
        return f"<{type(self).__name__}: {len(variables)} variables, {count:,} values>"


def _named(root: Module, kind: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, node in _walk(root, "", set()):
        if isinstance(node, kind) and found.setdefault(name, node) is not node:
            raise ValueError(f"{type(root).__name__}: two of its parts are both named {name!r}")
    return found


def _walk(node: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    children: Iterable[tuple[Any, Any]]
    if callable(node) and not isinstance(node, Module):  # such as jit(layer) or checkpoint(layer)
        node = inspect.unwrap(node, stop=lambda each: isinstance(each, Module))
    if isinstance(node, Module | Mapping):
        children = (vars(node) if isinstance(node, Module) else node).items()
    elif isinstance(node, list | tuple):
        children = enumerate(node)
    elif isinstance(node, Variable):
        children = ()
    elif isinstance(node, set | frozenset) and any(isinstance(x, Module | Variable) for x in node):
        raise TypeError(f"Module: {name} is a set, whose members have no names. Use a list")
    else:
        return
    if id(node) not in seen:
        seen.add(id(node))
        yield name, node
        for key, child in children:
            yield from _walk(child, f"{name}.{key}" if name else str(key), seen)


def _is_trainable(variable: Variable) -> bool:
    return variable._spec.inexact and not isinstance(variable, Buffer)


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - MOST_NAMES_SHOWN
    return "; ".join(names[:MOST_NAMES_SHOWN]) + (f"; and {rest} more" if rest > 0 else "")


def _aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, sides, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
