"""Branches and loops as single ops over traced bodies, on flat lists of tensors.

Each rule builds the same kind of op again around a transformed replay of the body, so these ops
are closed under every transform, and nothing is ever unrolled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pullback.autodiff.forward import jvp
from pullback.autodiff.vmap import vmap
from pullback.core import settings
from pullback.core.eager import Plan
from pullback.core.interpreter import BOTTOM, NO_PARAMS, Params, on_top, top
from pullback.core.op import Op
from pullback.core.spec import Spec
from pullback.core.tensor import Tensor
from pullback.devices import CPU, Device
from pullback.errors import DerivativeError
from pullback.graph.body import Body, Value
from pullback.graph.program import Program
from pullback.graph.refusals import guarded
from pullback.graph.simplify import simplified
from pullback.graph.split import replay_and_pull, spread
from pullback.graph.stage import stage
from pullback.ops import batching
from pullback.ops.arithmetic import where
from pullback.ops.creation import filled_view
from pullback.ops.shape import moveaxis

Flat = Callable[..., Sequence[Tensor]]
Tensors = Sequence[Tensor]


class Control(Op):
    """`run` takes a program for each body, then the input arrays. `reaches` is as in `Body`."""

    _trusted = True
    # For a scan, how its inputs divide.
    loop: Any = None

    def __init__(
        self,
        name: str,
        bodies: dict[str, Body],
        outputs: Sequence[Value],
        run: Any,
        reaches: Callable[[Any], list[bool]],
        **rules: Any,
    ) -> None:
        specs = tuple(value.spec for value in outputs)
        super().__init__(name, lambda *_: specs, reference=run, **rules)
        self.bodies, self._specs, self._run = bodies, specs, run
        self._dependence = reaches
        self._placement = [value.device for value in outputs]
        inside = [node.op for body in bodies.values() for node in body.nodes]
        self._checks_values = any(op._checks_values for op in inside)
        self._collective = any(op._collective for op in inside)

    def _devices(self, inputs: Tensors, params: Params, count: int) -> list[Device | None]:
        return self._placement

    def _reaches(self, marked: Sequence[bool], count: int) -> list[bool]:
        return self._dependence(marked)

    def _own_plan(self, which: str) -> Plan:
        with on_top(BOTTOM), settings.kernels(which):
            programs = [Program(simplified(body)) for body in self.bodies.values()]
        run = functools.partial(self._run, *programs)
        return Plan(run, self._specs, CPU, "control", devices=self._placement)

    def on(self, inputs: Tensors) -> Tensors:
        carried = self.loop.carried if self.loop else len(self._specs) * (self.name != "cond")
        return top().apply(self, guarded(inputs, self.bodies.values(), carried), NO_PARAMS)


def closed(functions: Sequence[Flat], likes: Tensors) -> tuple[list[Body], list[Tensor]]:
    """Bodies that all take the arguments and then the same extra tensors, which are returned."""
    staged = [stage(f, likes, nested=True) for f in functions]
    assert not any(each.variables for each in staged)
    bodies = []
    for each in staged:
        inputs = each.body.inputs[: len(likes)]
        for other in staged:
            own = each.body.inputs[len(likes) :]
            inputs += (
                own if other is each else [placeholder(x._spec, x)._data for x in other.captured]
            )
        bodies.append(Body(inputs, each.body.constants, each.body.nodes, each.body.outputs))
    return bodies, [x for each in staged for x in each.captured]


def placeholder(spec: Spec, beside: Tensor) -> Tensor:
    return Value(spec, beside._device, None).tensor()


def _reaches_in_a_loop(body: Body, carried: int, marked: Sequence[bool]) -> list[bool]:
    """What reaches the carry in one step is an input of the next."""
    marked = list(marked)
    while True:
        found = body.reaches(marked)
        grown = [a or b for a, b in zip(marked[:carried], found, strict=False)]
        if grown == marked[:carried]:
            return grown + found[carried:]
        marked[:carried] = grown


def _is_true(array: Any, value: Value) -> bool:
    return bool((value.device or CPU).to_host(array))


def _pulled(body: Body, inputs: Tensors, wanted: Sequence[bool], dys: Any) -> list[Tensor]:
    return [g._tensor() for g in replay_and_pull(body, inputs, wanted, dys)[1] if g is not None]


def _pushed(body: Body, inputs: Tensors, tangents: Sequence[Tensor | None]) -> tuple[Any, Any]:
    """The outputs, and the tangents of the float ones."""
    places = [i for i, tangent in enumerate(tangents) if tangent is not None]

    def of_varied(*varied: Tensor) -> Tensors:
        given = dict(zip(places, varied, strict=True))
        return body.replay(*(given.get(i, x) for i, x in enumerate(inputs)))

    outputs, found = jvp(of_varied, [inputs[i] for i in places], [tangents[i] for i in places])
    return outputs, [t for t in found if t._spec.inexact]


def _floats(xs: Sequence[Any]) -> list[bool]:
    return [x._spec.inexact for x in xs]


def _or_zeros(tangents: Sequence[Tensor | None], xs: Tensors) -> list[Tensor]:
    """A tangent for each float."""
    pairs = zip(tangents, xs, strict=False)
    return [filled_view(0, x, x.device) if t is None else t for t, x in pairs if x._spec.inexact]


def _mapped(body: Body, mapped: Sequence[bool], inputs: Tensors, like: Tensor) -> Tensors:
    """The body over a batch, which is the first axis of `like`."""
    axes = (0, *(0 if has else None for has in mapped))
    return vmap(lambda _, *xs: body.replay(*xs), axes)(like, *inputs)


def _chosen(flags: Tensor, if_true: Tensors, if_false: Tensors) -> list[Tensor]:
    return [
        where(flags.to_device(a.device).reshape(len(flags), *[1] * (a.ndim - 1)), a, b)
        for a, b in zip(if_true, if_false, strict=True)
    ]


def cond(pred: Tensor, if_true: Flat, if_false: Flat, xs: Tensors = ()) -> Tensors:
    bodies, extra = closed([if_true, if_false], xs)
    flag = placeholder(pred._spec, pred)._data

    def run(yes: Program, no: Program, truth: Any, *arrays: Any) -> list[Any]:
        return (yes if _is_true(truth, flag) else no).run(arrays)

    def again(pred: Tensor, transformed: Callable[[Body], Tensors]) -> Tensors:
        return cond(pred, *(functools.partial(transformed, body) for body in bodies))  # type: ignore[arg-type]

    def backward(dys: Any, pred: Tensor, *inputs: Tensor, wanted: Any) -> list[Any]:
        return spread(again(pred, lambda body: _pulled(body, inputs, wanted[1:], dys)), wanted)

    def push(tangents: Any, pred: Tensor, *inputs: Tensor, out: Any, wanted: Any) -> list[Any]:
        return spread(again(pred, lambda b: _pushed(b, inputs, tangents[1:])[1]), _floats(out))

    def batch(mapped: Any, pred: Tensor, *inputs: Tensor) -> Tensors:
        like = (pred, *inputs)[mapped.index(True)]
        if mapped[0]:  # examples disagree, so both branches run
            return _chosen(pred, *(_mapped(body, mapped[1:], inputs, like) for body in bodies))
        return again(pred, lambda body: _mapped(body, mapped[1:], inputs, like))

    def reaches(marked: Any) -> list[bool]:
        either = zip(*(body.reaches(marked[1:]) for body in bodies), strict=True)
        return [marked[0] or any(pair) for pair in either]

    named = dict(zip(("if_true", "if_false"), bodies, strict=True))
    op = Control(
        "cond", named, bodies[0].outputs, run, reaches, backward=backward, jvp=push, batch=batch
    )
    return op.on([pred, *xs, *extra])


def while_loop(test: Flat, step: Flat, state: Tensors) -> Tensors:
    (check, body), extra = closed([test, step], state)
    count = len(state)

    def run(tester: Program, stepper: Program, *arrays: Any) -> list[Any]:
        now, fixed = list(arrays[:count]), arrays[count:]
        while _is_true(tester.run([*now, *fixed])[0], check.outputs[0]):
            now = stepper.run([*now, *fixed])
        return now

    def backward(*_: Any) -> Any:
        raise DerivativeError("while_loop: a traced loop needs `max_steps` for reverse mode")

    def push(tangents: Any, *inputs: Tensor, wanted: Any) -> list[Any]:
        start, fixed = inputs[:count], inputs[count:]

        def both(*carried: Tensor) -> Tensors:
            moving = [*spread(carried[count:], _floats(start)), *tangents[count:]]
            outputs, pushed = _pushed(body, [*carried[:count], *fixed], moving)
            return [*outputs, *pushed]

        initial = [*start, *_or_zeros(tangents, start)]
        final = while_loop(lambda *xs: check.replay(*xs[:count], *fixed), both, initial)
        return spread(final[count:], _floats(start))

    def batch(mapped: Any, *inputs: Tensor) -> Tensors:
        start, axes = (
            batching.all_mapped(mapped, inputs)[:count],
            [True] * count + [*mapped[count:]],
        )

        def over(part: Body, now: Tensors) -> Tensors:
            return _mapped(part, axes, [*now, *inputs[count:]], now[0])

        # An example that has finished keeps its state.
        return while_loop(
            lambda *now: [over(check, now)[0].max()],
            lambda *now: _chosen(over(check, now)[0], over(body, now), now),
            start,
        )

    def reaches(marked: Any) -> list[bool]:
        found = _reaches_in_a_loop(body, count, marked)
        return [True] * count if check.reaches([*found, *marked[count:]])[0] else found

    rules = {"backward": backward, "keeps": (), "jvp": push, "batch": batch}
    op = Control("while_loop", {"test": check, "body": body}, body.outputs, run, reaches, **rules)
    return op.on([*state, *extra])


def scan(step: Flat, carry: Tensors, xs: Tensors, length: int, reverse: bool) -> Tensors:
    """`step` maps the carry and a row of each of `xs` to the carry and more, which is stacked."""
    rows = [placeholder(x._spec.replace(x.shape[1:]), x) for x in xs]
    (body,), extra = closed([step], [*carry, *rows])
    return _Scan(body, len(carry), len(xs), length, reverse).op(False).on([*carry, *xs, *extra])


class _Scan:
    def __init__(self, body: Body, carried: int, sliced: int, length: int, reverse: bool) -> None:
        self.body, self.length, self.reverse = body, length, reverse
        self.carried, self.varying = carried, carried + sliced

    def parts(self, items: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Of anything in the order of the inputs: for the carry, the rows, and what is fixed."""
        return items[: self.carried], items[self.carried : self.varying], items[self.varying :]

    def op(self, keeps_carries: bool) -> Control:
        """A tape needs the carry that entered each step, so for it the op stacks those too."""
        body = self.body
        stacked = [
            Value(v.spec.replace((self.length, *v.spec.shape)), v.device, None)
            for v in body.outputs
        ]
        outputs = [*body.outputs[: self.carried], *stacked[self.carried :]]
        rules: dict[str, Any] = {"jvp": self.push, "batch": self.batch}
        if keeps_carries:
            rules["backward"] = self.backward
        else:
            rules["composition"] = self.with_carries_kept
        reaches = functools.partial(_reaches_in_a_loop, body, self.carried)
        op = Control("scan", {"step": body}, outputs, self.run, reaches, **rules)
        op.loop = self
        return op

    def with_carries_kept(self, *inputs: Tensor) -> Tensors:
        body = self.body
        longer = Body(
            body.inputs, body.constants, body.nodes, body.outputs + body.inputs[: self.carried]
        )
        keeping = _Scan(
            longer, self.carried, self.varying - self.carried, self.length, self.reverse
        )
        return keeping.op(True).on(inputs)[: len(body.outputs)]

    def run(self, program: Program, *arrays: Any) -> list[Any]:
        carry, xs, fixed = self.parts(arrays)
        rows = [(v.device or CPU, v.spec) for v in self.body.outputs[self.carried :]]
        stacks = [device.empty((self.length, *spec.shape), spec.dtype) for device, spec in rows]
        for t in reversed(range(self.length)) if self.reverse else range(self.length):
            outputs = program.run([*carry, *[x[t, ...] for x in xs], *fixed])
            carry = outputs[: self.carried]
            for (device, _), stack, row in zip(rows, stacks, outputs[self.carried :], strict=True):
                device.copy(row, stack[t, ...])
        return [*carry, *stacks]

    def backward(self, dys: Any, *inputs: Tensor, out: Tensors, wanted: Any) -> list[Any]:
        start, xs, fixed = self.parts(inputs)
        _, wants_rows, wants_fixed = self.parts(wanted)
        needed = [*_floats(start), *wants_rows, *wants_fixed]
        moving = [dy for dy in dys[: self.carried] if dy is not None]
        totals = [filled_view(0, x, x.device) for x, w in zip(fixed, wants_fixed, strict=True) if w]
        sliced = [*out[len(out) - self.carried :], *xs]
        carried, first_total = len(moving) + len(totals), len(moving) + sum(wants_rows)

        def step(*args: Tensor) -> Tensors:
            rows, row_dys = args[carried:][: len(sliced)], args[carried + len(sliced) :]
            seeds = spread([*args[: len(moving)], *row_dys], _floats(out))
            found = _pulled(self.body, [*rows, *fixed], needed, seeds)
            sums = [
                a + b for a, b in zip(args[len(moving) : carried], found[first_total:], strict=True)
            ]
            return [*found[: len(moving)], *sums, *found[len(moving) : first_total]]

        stacked_dys = [dy for dy in dys[self.carried :] if dy is not None]
        final = scan(
            step, [*moving, *totals], [*sliced, *stacked_dys], self.length, not self.reverse
        )
        return spread(
            [*final[: len(moving)], *final[carried:], *final[len(moving) : carried]], needed
        )

    def push(self, tangents: Any, *inputs: Tensor, out: Tensors, wanted: Any) -> list[Any]:
        (start, xs, fixed), (_, dxs, dfixed) = self.parts(inputs), self.parts(tangents)
        moving, count = _or_zeros(tangents, start), self.carried
        carried = count + len(moving)

        def step(*args: Tensor) -> Tensors:
            rows, drows = args[carried:][: len(xs)], args[carried + len(xs) :]
            given = spread(
                [*args[count:carried], *drows], [*_floats(start), *self.parts(wanted)[1]]
            )
            outputs, found = _pushed(self.body, [*args[:count], *rows, *fixed], [*given, *dfixed])
            return [*outputs[:count], *found]

        sliced = [*xs, *(dx for dx in dxs if dx is not None)]
        final = scan(step, [*start, *moving], sliced, self.length, self.reverse)
        return spread(final[count:], _floats(out))

    def batch(self, mapped: Any, *inputs: Tensor) -> Tensors:
        like, (_, xs, fixed) = inputs[mapped.index(True)], self.parts(inputs)
        start = batching.all_mapped(mapped, inputs)[: self.carried]
        axes = [True] * self.carried + [*mapped[self.carried :]]
        rows = [
            moveaxis(x, 0, 1) if has else x
            for x, has in zip(xs, self.parts(mapped)[1], strict=True)
        ]

        def step(*args: Tensor) -> Tensors:
            return _mapped(self.body, axes, [*args, *fixed], like)

        final = scan(step, start, rows, self.length, self.reverse)
        return [*final[: self.carried], *(moveaxis(y, 0, 1) for y in final[self.carried :])]
