"""A function's graph, to look at, run and differentiate."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from pullback.autodiff.reverse import is_list_of_numbers
from pullback.autodiff.tape import Tape
from pullback.core import convert, settings, tree
from pullback.core.interpreter import BOTTOM, on_top, top
from pullback.core.spec import Spec
from pullback.core.tensor import Operand, Tensor
from pullback.core.variable import Variable
from pullback.core.weak import WeakFloat
from pullback.errors import DtypeError, ShapeError
from pullback.graph import display
from pullback.graph.body import Value
from pullback.graph.jit import Jitted
from pullback.graph.simplify import without_dead_work
from pullback.graph.stage import HOST_FLOAT, stage


def make_graph(f: Callable[..., Any], *specs: Any) -> Graph:
    """Traces `f` on `Spec`s or example tensors, or containers of them. No kernel runs.

    >>> graph = make_graph(lambda x: (x * x).sum(), Spec((3,)))
    >>> graph.gradients()([1.0, 2.0, 3.0])
    [Tensor([2., 4., 6.], dtype=float32)]
    """
    return Graph(f, tree.map_leaves(_placeholder, specs, is_leaf=is_list_of_numbers))


def _placeholder(given: Any) -> Tensor:
    if isinstance(given, Spec):
        return Value(given, settings.current().device, None).tensor()
    if not isinstance(given, Operand):
        given = convert.asarray(given, name="make_graph")
    return Value(given._spec, given.device, None).tensor()


class Graph:
    """Made by `make_graph`. `inputs` and `outputs` are lists of `Spec`, containers flattened.

    Call it as the function. It reads and writes the function's `variables` on each call.
    """

    def __init__(self, f: Callable[..., Any], args: tuple[Any, ...]) -> None:
        def flat(*tensors: Tensor) -> list[Tensor]:
            result = f(*tree.rebuild(args, tensors))
            self._result = tree.map_leaves(lambda _: 0, result)
            return [convert.asarray(y, name="make_graph") for y in tree.leaves(result)]

        self._args = args
        with on_top(BOTTOM):
            self._staged = stage(flat, tree.leaves(args), nested=False)
        self.variables = list(self._staged.variables)
        self.inputs = [x._spec for x in tree.leaves(args)]
        results = self._staged.body.outputs[: len(tree.leaves(self._result))]
        self.outputs = [value.spec for value in results]
        self._compiled = Jitted(self._replay)

    def __call__(self, *xs: Any) -> Any:
        given = tree.matching(self._args, xs, "Graph: the arguments")
        pairs = zip(given, tree.leaves(self._args), strict=True)
        inputs = [_checked(number, x, like) for number, (x, like) in enumerate(pairs)]
        return tree.rebuild(self._result, self._compiled(*inputs))

    def _replay(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        staged, now = self._staged, top()
        numbers = [_as_number(now.read_setting(*place)) for place in staged.numbers]
        outputs = staged.body.replay(
            *inputs, *map(now.read, staged.variables), *numbers, *staged.captured
        )
        for variable, value in zip(staged.written, outputs[len(self.outputs) :], strict=True):
            now.write(variable, value)
        for place, value in staged.assignments:
            now.write_setting(*place, value)
        return outputs[: len(self.outputs)]

    def gradients(self, wrt: Sequence[int | Variable] | None = None) -> Graph:
        """The graph from the same inputs to a list of gradients of the summed first output.

        `wrt` lists positions in `inputs`, or variables. By default, it is the float inputs.
        """
        if isinstance(wrt, int | Variable):
            wrt = [wrt]
        chosen = [i for i, x in enumerate(self.inputs) if x.inexact] if wrt is None else list(wrt)
        for item in chosen:
            if not isinstance(item, Variable) and item not in range(len(self.inputs)):
                raise ValueError(
                    f"Graph.gradients: {item!r} is neither a variable nor the position of one of "
                    f"the {len(self.inputs)} inputs"
                )

        def gradients(*args: Any) -> list[Tensor]:
            inputs = tree.leaves(args)
            sources = [item if isinstance(item, Variable) else inputs[item] for item in chosen]
            with Tape() as tape:
                tape.watch(sources)
                first = self._replay(*inputs)[0]._fresh()
            return tape.gradient(first, sources)

        return Graph(gradients, self._args)

    def _names(self) -> dict[Value, str]:
        staged = self._staged
        names = itertools.chain(
            (f"x{i}" for i in range(len(self.inputs))),
            (variable.name or f"variable{i}" for i, variable in enumerate(staged.variables)),
            (f"{type(owner).__name__}.{setting.name}" for setting, owner in staged.numbers),
            (f"constant{i}" for i in range(len(staged.captured))),
        )
        return dict(zip(staged.body.inputs, names, strict=True))

    def _listing(self) -> display.Listing:
        names, body = self._names(), self._staged.body
        targets = dict(
            zip(self._staged.variables, list(names.values())[len(self.inputs) :], strict=False)
        )
        written = [targets[variable] for variable in self._staged.written]
        return display.Listing(without_dead_work(body), names, written)

    def __str__(self) -> str:
        return self._listing().text()

    __repr__ = __str__

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        return self._listing().dot()

    def _repr_svg_(self) -> str | None:
        return display.svg(self.to_dot())


def _as_number(value: Any) -> Tensor:
    return value._exact if isinstance(value, WeakFloat) else convert.number(value, HOST_FLOAT.dtype)


def _checked(number: int, given: Any, like: Tensor) -> Tensor:
    x = convert.asarray(given, beside=like, name="Graph")
    if x._spec is not like._spec:
        error = ShapeError if x.shape != like.shape else DtypeError
        raise error(f"Graph: input {number} is {x._spec}, but the graph was made for {like._spec}")
    return x
