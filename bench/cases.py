"""The kernels that `bench.kernels` times, each beside the PyTorch call for the same work."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pullback as pb
from pullback import nn, optim
from pullback.nn.conv import conv2d_filter_bp_op, conv2d_input_bp_op
from pullback.nn.loss import cross_entropy_bp_op, cross_entropy_op
from pullback.nn.pool import max_pool2d_bp_op
from pullback.nn.window import as_window

Array = NDArray[Any]
Run = Callable[[], Any]

LARGE = 1 << 24


class Case(NamedTuple):
    """`ours` and `peer` take the inputs on their device, do any setup, and give what to time."""

    name: str
    inputs: Callable[[], list[Array]]
    ours: Callable[..., Run]
    peer: Callable[..., Run]
    # The bytes that must be read and written, or else the floating-point operations.
    bytes: int = 0
    flops: int = 0


def _normal(*shapes: tuple[int, ...]) -> Callable[[], list[Array]]:
    return lambda: [
        np.random.default_rng(len(s) + i).standard_normal(s, "f") for i, s in enumerate(shapes)
    ]


def _call(function: Callable[..., Any]) -> Callable[..., Run]:
    return lambda *inputs: lambda: function(*inputs)


def _elementwise() -> Iterator[Case]:
    one, two = _normal((LARGE,)), _normal((LARGE,), (LARGE,))
    yield Case(
        "leaky_relu 16M",
        one,
        _call(nn.leaky_relu),
        _call(lambda torch, x: torch.nn.functional.leaky_relu(x)),
        bytes=8 * LARGE,
    )
    yield Case(
        "leaky_relu_bp 16M",
        two,
        _call(nn.leaky_relu_bp),
        _call(lambda torch, x, dy: torch.ops.aten.leaky_relu_backward(dy, x, 0.01, False)),
        bytes=12 * LARGE,
    )
    yield Case("tanh 16M", one, _call(pb.tanh), _call(lambda _, x: x.tanh()), bytes=8 * LARGE)
    yield Case("multiply 16M", two, _call(pb.multiply), _call(lambda _, a, b: a * b), 12 * LARGE)
    rows = _normal((LARGE // 64, 64), (64,))
    yield Case("add 256K×64 + 64", rows, _call(pb.add), _call(lambda _, a, b: a + b), 8 * LARGE)


def _reductions() -> Iterator[Case]:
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
        yield Case(label, _normal(shape), _call(ours), _call(peer), bytes=4 * LARGE)


def _products(m: int, k: int, n: int) -> Iterator[Case]:
    label, flops = f"{m}×{k}×{n}", 2 * m * k * n
    with_bias = _normal((m, k), (k, n), (n,))
    peer = _call(lambda torch, x, w, b: torch.addmm(b, x, w))
    yield Case(f"linear {label}", with_bias, _call(nn.linear), peer, flops=flops)
    ours, peer = _call(lambda dy, w: dy @ w.T), _call(lambda _, dy, w: dy @ w.T)
    yield Case(f"linear dx {label}", _normal((m, n), (k, n)), ours, peer, flops=flops)
    ours, peer = _call(lambda x, dy: x.T @ dy), _call(lambda _, x, dy: x.T @ dy)
    yield Case(f"linear dw {label}", _normal((m, k), (m, n)), ours, peer, flops=flops)


def _convolutions(batch: int, side: int, inputs: int, outputs: int) -> Iterator[Case]:
    shapes = (batch, side, side, inputs), (3, 3, inputs, outputs), (batch, side, side, outputs)
    params = {"window": as_window("conv2d", shapes[0], 3, 1, 1), "groups": 1}
    # The usual count, which takes in the products with padding.
    flops = 2 * 9 * batch * side * side * inputs * outputs

    def peer(wanted: int | None) -> Callable[..., Run]:
        def prepare(torch: Any, x: Any, w: Any, dy: Any) -> Run:
            x, dy = x.permute(0, 3, 1, 2), dy.permute(0, 3, 1, 2)
            w = w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
            if wanted is None:
                return lambda: torch.conv2d(x, w, padding=1)
            geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
            mask = [i == wanted for i in range(3)]
            return lambda: torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, mask)

        return prepare

    passes: dict[str, tuple[Callable[..., Any], int | None]] = {
        "conv2d": (lambda x, w, dy: nn.conv2d(x, w, padding=1), None),
        "conv2d dx": (lambda x, w, dy: conv2d_input_bp_op(dy, w, image=(side, side), **params), 0),
        "conv2d dw": (lambda x, w, dy: conv2d_filter_bp_op(x, dy, **params), 1),
    }
    for name, (ours, wanted) in passes.items():
        label = f"{name} {batch}×{side}×{side}, {inputs}→{outputs}"
        yield Case(label, _normal(*shapes), _call(ours), peer(wanted), flops=flops)


def _pooling() -> Iterator[Case]:
    shape = (256, 32, 32, 64)
    window = as_window("max_pool2d", shape, 2, 2, 0)

    def backward(x: pb.Tensor) -> Run:
        y, argmax = nn.max_pool2d_with_argmax(x, 2)
        return lambda: max_pool2d_bp_op(y, argmax, window=window, image=shape[1:3])

    def peer(torch: Any, x: Any) -> Any:
        return torch.nn.functional.max_pool2d_with_indices(x.permute(0, 3, 1, 2), 2)

    def peer_backward(torch: Any, x: Any) -> Run:
        (y, argmax), images = peer(torch, x), x.permute(0, 3, 1, 2)
        geometry = [2, 2], [2, 2], [0, 0], [1, 1], False
        return lambda: torch.ops.aten.max_pool2d_with_indices_backward(y, images, *geometry, argmax)

    forward = _call(lambda x: nn.max_pool2d(x, 2))
    yield Case("max_pool2d 16M", _normal(shape), forward, _call(peer), bytes=7 * LARGE)
    yield Case("max_pool2d_bp 16M", _normal(shape), backward, peer_backward, bytes=7 * LARGE)


def _losses() -> Iterator[Case]:
    def inputs() -> list[Array]:
        return [*_normal((4096, 4096), (4096,))(), np.random.default_rng(0).permutation(4096)]

    def peer(torch: Any, logits: Any, dy: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    def peer_backward(torch: Any, logits: Any, dy: Any, labels: Any) -> Run:
        losses = peer(torch, logits.requires_grad_(), dy, labels)
        return lambda: torch.autograd.grad(losses, logits, dy, retain_graph=True)

    forward = _call(lambda logits, dy, labels: cross_entropy_op(logits, labels))
    backward = _call(lambda logits, dy, labels: cross_entropy_bp_op(logits, labels, dy))
    yield Case("cross_entropy 4096×4096", inputs, forward, _call(peer), bytes=4 * LARGE)
    yield Case("cross_entropy_bp 4096×4096", inputs, backward, peer_backward, bytes=8 * LARGE)


def _update(name: str, arrays_moved: int) -> Case:
    def ours(w: pb.Tensor, gradient: pb.Tensor) -> Run:
        variable, optimizer = pb.Variable(w), getattr(optim, name)(0.1)

        def step() -> pb.Variable:
            optimizer.apply_gradients([(gradient, variable)])
            return variable

        return step

    def peer(torch: Any, w: Any, gradient: Any) -> Run:
        w.grad = gradient
        return getattr(torch.optim, name)([w], 0.1, fused=True).step

    return Case(f"{name} 16M", _normal((LARGE,), (LARGE,)), ours, peer, 4 * arrays_moved * LARGE)


def all_cases() -> Iterator[Case]:
    yield from _elementwise()
    yield from _reductions()
    yield from _pooling()
    yield from _losses()
    yield from (_update("SGD", 3), _update("Adam", 7))
    for product in (128, 3136, 128), (1024, 256, 1024):
        yield from _products(*product)
    for layer in (
        (64, 32, 32, 32),
        (128, 14, 32, 64),
        (32, 32, 64, 64),
        (32, 16, 128, 128),
        (32, 8, 256, 256),
    ):
        yield from _convolutions(*layer)
