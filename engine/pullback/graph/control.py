"""Branches and loops on the values of tensors.

Where the values are at hand they are plain Python. In a graph, or when examples under `vmap`
disagree, each is one op, and the variables that its functions write go through that op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pullback.autodiff.reverse import is_list_of_numbers
from pullback.core import convert, dtypes, tree
from pullback.core.interpreter import top
from pullback.core.tensor import Operand, Tensor
from pullback.core.variable import Variable
from pullback.errors import DeviceError, DtypeError, NoValueError, ShapeError
from pullback.graph import control_ops
from pullback.graph.stage import assigned, stage
from pullback.graph.trace import is_traced
from pullback.ops.shape import stack

Function = Callable[..., Any]


def cond(pred: Any, if_true: Function, if_false: Function, *xs: Any) -> Any:
    """`if_true(*xs)` if the one element of `pred` is true, and else `if_false(*xs)`.

    Only one runs. Both must give the same shapes and dtypes.

    >>> cond(True, lambda x: x + 1, lambda x: x - 1, 1.0)
    Tensor(2., dtype=float32)
    """
    xs = _own("cond", xs)
    known = bool(pred) if isinstance(pred, int) else _known(pred := _flag("cond", pred))
    if known is not None:
        return _own("cond", (if_true if known else if_false)(*xs), xs)
    branches = [_Part("cond", f, xs) for f in (if_true, if_false)]
    _require_alike("cond: if_false gives", branches[1].result, branches[0].result, "if_true")
    written = _written(branches)
    pure = (branch.pure(written, branches[0].result) for branch in branches)
    outputs = control_ops.cond(pred, next(pure), next(pure), [*_read(written), *tree.leaves(xs)])
    return tree.rebuild(branches[0].result, _write(written, outputs))


def while_loop(test: Function, body: Function, state: Any, *, max_steps: int | None = None) -> Any:
    """Repeats `state = body(state)` while `test(state)` holds, and at most `max_steps` times.

    In a graph it has forward mode, and reverse mode if it has `max_steps`.

    >>> while_loop(lambda x: x < 10, lambda x: 2 * x, 1.0)
    Tensor(16., dtype=float32)
    """
    if max_steps is not None and max_steps < 0:
        raise ValueError(f"while_loop: max_steps is {max_steps}, but cannot be negative")
    state, steps = _own("while_loop", state), 0

    def flag(now: Any) -> Tensor:
        return _flag("while_loop", test(_own("while_loop", now)))

    def step(now: Any) -> Any:
        return _carried("while_loop: the body gives", body(_own("while_loop", now)), now)

    while steps != max_steps and not is_traced() and (going := _known(flag(state))) is not None:
        if not going:
            return state
        state, steps = step(state), steps + 1
    if max_steps is not None:

        def bounded(now: Any, _: None) -> tuple[Any, None]:
            return cond(flag(now), step, lambda same: same, now), None

        return (
            scan(bounded, state, None, length=max_steps - steps)[0] if max_steps > steps else state
        )

    check, advance = _Part("while_loop", flag, (state,)), _Part("while_loop", step, (state,))
    if check.staged.written:
        raise NoValueError(
            "while_loop: a traced test cannot assign variables or draw random numbers"
        )
    written = _written([advance])
    tested = check.pure(written, check.result)
    start = [*_read(written), *tree.leaves(state)]
    outputs = control_ops.while_loop(
        lambda *xs: tested(*xs)[-1:], advance.pure(written, state), start
    )
    return tree.rebuild(state, _write(written, outputs))


def scan(
    f: Function, carry: Any, xs: Any = None, *, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along the first axis of `xs`.

    Gives the last carry and the stacked `y`s. Without `xs`, it takes `length` steps.

    With `reverse` it goes from the last `x` to the first, and the `y`s stay in the order of `xs`.

    >>> scan(lambda total, x: (total + x, total), 0.0, [1.0, 2.0, 3.0])
    (Tensor(6., dtype=float32), Tensor([0., 1., 3.], dtype=float32))
    """
    xs, carry = _own("scan", (xs, carry))
    length = _length(xs, length)

    def step(now: Any, x: Any) -> tuple[Any, Any]:
        result = f(_own("scan", now), x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the function must return a pair, (carry, y)")
        return _carried("scan: the function carries on", result[0], now), _own("scan", result[1])

    if length and not is_traced():
        ys: list[Any] = [None] * length
        for t in reversed(range(length)) if reverse else range(length):
            carry, ys[t] = step(carry, tree.map_leaves(functools.partial(_row, t), xs))
        columns = zip(*(tree.matching(ys[0], y, "scan: y") for y in ys), strict=True)
        return carry, tree.rebuild(ys[0], map(stack, columns))

    rows = tree.map_leaves(lambda x: control_ops.placeholder(x._spec.replace(x.shape[1:]), x), xs)
    part = _Part("scan", step, (carry, rows))
    written = _written([part])
    start = [*_read(written), *tree.leaves(carry)]
    outputs = control_ops.scan(
        part.pure(written, part.result), start, tree.leaves(xs), length, reverse
    )
    return tree.rebuild(part.result, _write(written, outputs))


class _Part:
    """A user's function, traced once."""

    def __init__(self, name: str, f: Function, args: Any) -> None:
        def flat(*tensors: Tensor) -> list[Tensor]:
            self.result = _own(name, f(*tree.rebuild(args, tensors)), tensors)
            return tree.leaves(self.result)

        self.staged = stage(flat, tree.leaves(args), nested=True)
        self.fixed = {v: top().read(v) for v in self.staged.variables}

    def pure(self, written: Sequence[Variable], structure: Any) -> control_ops.Flat:
        """From the values of `written` and the arguments, to their new values and the results."""
        staged = self.staged

        def run(*inputs: Tensor) -> list[Tensor]:
            values = self.fixed | dict(zip(written, inputs, strict=False))
            hidden = [*(values[variable] for variable in staged.variables), *staged.captured]
            outputs = staged.body.replay(*inputs[len(written) :], *hidden)
            count = len(outputs) - len(staged.written)
            for variable, value in zip(staged.written, outputs[count:], strict=True):
                values[variable] = assigned(value, values[variable])
            results = tree.matching(structure, tree.rebuild(self.result, outputs), "the result")
            return [*(values[variable] for variable in written), *results]

        return run


def _written(parts: Sequence[_Part]) -> list[Variable]:
    return list(dict.fromkeys(variable for part in parts for variable in part.staged.written))


def _read(variables: Sequence[Variable]) -> list[Tensor]:
    return [top().read(variable) for variable in variables]


def _write(variables: Sequence[Variable], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    for variable, value in zip(variables, outputs, strict=False):
        top().write(variable, value)
    return outputs[len(variables) :]


def _own(name: str, values: Any, given: Any = None) -> Any:
    """Tensors that `+=` may change without reaching the caller's.

    Python floats take the dtype of the first tensor, among these or else those `given` to the
    function that made them. Ints stay ints, since they may count.
    """
    beside = next((x for x in tree.leaves((values, given)) if isinstance(x, Operand)), None)

    def one(leaf: Any) -> Tensor:
        whole = all(isinstance(x, int) for x in tree.leaves(leaf))
        dtype = convert.common_dtype(name, tree.leaves(leaf)) if whole else None
        return convert.asarray(leaf, dtype, beside=beside, name=name)._alias()

    return tree.map_leaves(one, values, is_leaf=is_list_of_numbers)


def _row(t: int, x: Tensor) -> Tensor:
    return x[t]


def _flag(name: str, pred: Any) -> Tensor:
    tensor = convert.asarray(pred, name=name)
    if tensor.size != 1:
        raise ShapeError(
            f"{name}: the condition has shape {tensor.shape}; pb.where picks by element"
        )
    return tensor.reshape(()).astype(dtypes.bool_)


def _known(flag: Tensor) -> bool | None:
    if is_traced():
        return None
    try:
        return bool(flag)
    except NoValueError:
        return None


def _length(xs: Any, length: int | None) -> int:
    sizes = {x.shape[:1] for x in tree.leaves(xs)} | ({(length,)} if length is not None else set())
    if len(sizes) != 1 or min(sizes) < (0,):
        raise ShapeError(f"scan: needs one length, from xs or `length`, but has {sorted(sizes)}")
    return sizes.pop()[0]


def _carried(what: str, new: Any, old: Any) -> Any:
    pairs = zip(
        tree.matching(old, new, f"{what} a state whose part "), tree.leaves(old), strict=True
    )
    new = tree.rebuild(
        old, [convert.asarray(x, beside=like, name=what)._alias() for x, like in pairs]
    )
    _require_alike(what, new, old, "the state")
    return new


def _require_alike(what: str, found: Any, wanted: Any, other: str) -> None:
    pairs = zip(
        tree.matching(wanted, found, f"{what} a result that"), tree.leaves(wanted), strict=True
    )
    for (x, like), path in zip(pairs, tree.paths(wanted), strict=True):
        if not isinstance(x, Tensor) or x._spec is not like._spec or x.device is not like.device:
            gave = f"{x._spec} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
            error: type[Exception] = ShapeError
            if getattr(x, "shape", None) == like.shape:
                error = DeviceError if x.dtype is like.dtype else DtypeError
            raise error(
                f"{what} {gave}{f' at {path}' * bool(path)}, "
                f"but {other} has {like._spec} on {like.device}"
            )
    if extra := sorted({*tree.paths(found)} - {*tree.paths(wanted)}):
        raise ValueError(
            f"{what} a value{f' at {extra[0]}' * bool(extra[0])}, but {other} has None"
        )
