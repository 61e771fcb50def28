"""Elementwise ops, reductions and optimizer steps."""

from collections.abc import Iterator
from typing import Any

import pullback as pb
from bench.cases.case import LARGE, Case, Run, call, normal
from pullback import nn, optim


def elementwise() -> Iterator[Case]:
    one, two = normal((LARGE,)), normal((LARGE,), (LARGE,))
    yield Case(
        "leaky_relu 16M",
        one,
        call(nn.leaky_relu),
        call(lambda torch, x: torch.nn.functional.leaky_relu(x)),
        bytes=8 * LARGE,
    )
    yield Case(
        "leaky_relu_bp 16M",
        two,
        call(nn.leaky_relu_bp),
        call(lambda torch, x, dy: torch.ops.aten.leaky_relu_backward(dy, x, 0.01, False)),
        bytes=12 * LARGE,
    )
    yield Case("tanh 16M", one, call(pb.tanh), call(lambda _, x: x.tanh()), bytes=8 * LARGE)
    yield Case("multiply 16M", two, call(pb.multiply), call(lambda _, a, b: a * b), 12 * LARGE)
    rows = normal((LARGE // 64, 64), (64,))
    yield Case("add 256K×64 + 64", rows, call(pb.add), call(lambda _, a, b: a + b), 8 * LARGE)


def reductions() -> Iterator[Case]:
    for name, shape, axis in [
        ("sum", (LARGE,), 0),
        ("sum", (LARGE // 64, 64), 0),
        ("sum", (4096, 4096), 1),
        ("max", (4096, 4096), 1),
    ]:

        def ours(x: pb.Tensor, name: str = name, axis: int = axis) -> Any:
            return getattr(pb, name)(x, axis)

        def peer(torch: Any, x: Any, name: str = name, axis: int = axis) -> Any:
            return x.sum(axis) if name == "sum" else x.amax(axis)

        label = f"{name} {'×'.join(map(str, shape))}, axis {axis}"
        yield Case(label, normal(shape), call(ours), call(peer), bytes=4 * LARGE)


def update(name: str, arrays_moved: int) -> Case:
    def ours(w: pb.Tensor, gradient: pb.Tensor) -> Run:
        variable, optimizer = pb.Variable(w), getattr(optim, name)(0.1)

        def step() -> pb.Variable:
            optimizer.apply_gradients([(gradient, variable)])
            return variable

        return step

    def peer(torch: Any, w: Any, gradient: Any) -> Run:
        w.grad = gradient
        return getattr(torch.optim, name)([w], 0.1, fused=True).step

    return Case(f"{name} 16M", normal((LARGE,), (LARGE,)), ours, peer, 4 * arrays_moved * LARGE)
