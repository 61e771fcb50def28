"""Activations, softmax, the norms and the losses."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import pullback as pb
from bench.cases.case import LARGE, Array, Case, Run, call, normal
from pullback import nn
from pullback.nn.loss import cross_entropy_bp_op, cross_entropy_op


def _pair(
    name: str,
    shape: tuple[int, ...],
    ours: Callable[..., Any],
    peer: Callable[..., Any],
    *,
    vectors: int = 0,
    passes: tuple[int, int] = (2, 3),
    note: str = "",
) -> Iterator[Case]:
    """A function of x and some vectors along its last axis, and its gradient by all of them.

    `passes` counts the arrays of x's size that each of the two must read or write.
    """

    def backward(dy: pb.Tensor, *inputs: pb.Tensor) -> Run:
        _, pull = pb.vjp(ours, *inputs)
        return lambda: pull(dy)[0]

    def peer_backward(torch: Any, dy: Any, *inputs: Any) -> Run:
        y = peer(torch, *(x.requires_grad_() for x in inputs))
        return lambda: torch.autograd.grad(y, inputs, dy, retain_graph=True)

    label, shapes = "×".join(map(str, shape)) + note, (shape, *[shape[-1:]] * vectors)
    there, back = (4 * math.prod(shape) * count for count in passes)
    yield Case(f"{name} {label}", normal(*shapes), call(ours), call(peer), there)
    yield Case(f"{name}_bp {label}", normal(shape, *shapes), backward, peer_backward, back)


def activations() -> Iterator[Case]:
    shape = (4096, 4096)
    yield from _pair("gelu", shape, nn.gelu, lambda torch, x: torch.nn.functional.gelu(x))
    yield from _pair("silu", shape, nn.silu, lambda torch, x: torch.nn.functional.silu(x))
    yield from _pair("softmax", shape, nn.softmax, lambda _, x: x.softmax(-1))
    yield from _pair("log_softmax", shape, nn.log_softmax, lambda _, x: x.log_softmax(-1))
    ours, peer = (lambda x: nn.softmax(x, 1)), (lambda _, x: x.softmax(1))
    yield from _pair("softmax", (256, 64, 1024), ours, peer, note=", axis 1")


def norms() -> Iterator[Case]:
    def layer_norm(torch: Any, x: Any, gain: Any, bias: Any) -> Any:
        return torch.nn.functional.layer_norm(x, gain.shape, gain, bias)

    def rms_norm(torch: Any, x: Any, gain: Any) -> Any:
        return torch.nn.functional.rms_norm(x, gain.shape, gain, 1e-6)

    def batch_norm(torch: Any, x: Any, gain: Any, bias: Any) -> Any:
        y = torch.nn.functional.batch_norm(x.permute(0, 3, 1, 2), None, None, gain, bias, True)
        return y.permute(0, 2, 3, 1)

    for rows in (1024, 256), (16384, 1024):
        yield from _pair("layer_norm", rows, nn.layer_norm, layer_norm, vectors=2)
    yield from _pair("rms_norm", (16384, 1024), nn.rms_norm, rms_norm, vectors=1)
    # The moments need all of x before any result can be written, so the inputs are read twice.
    for images in (32, 32, 32, 64), (64, 32, 32, 256):
        yield from _pair("batch_norm", images, nn.batch_norm, batch_norm, vectors=2, passes=(3, 5))


def losses() -> Iterator[Case]:
    def inputs() -> list[Array]:
        return [*normal((4096, 4096), (4096,))(), np.random.default_rng(0).permutation(4096)]

    def peer(torch: Any, logits: Any, dy: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    def peer_backward(torch: Any, logits: Any, dy: Any, labels: Any) -> Run:
        losses = peer(torch, logits.requires_grad_(), dy, labels)
        return lambda: torch.autograd.grad(losses, logits, dy, retain_graph=True)

    forward = call(lambda logits, dy, labels: cross_entropy_op(logits, labels))
    backward = call(lambda logits, dy, labels: cross_entropy_bp_op(logits, labels, dy))
    yield Case("cross_entropy 4096×4096", inputs, forward, call(peer), bytes=4 * LARGE)
    yield Case("cross_entropy_bp 4096×4096", inputs, backward, peer_backward, bytes=8 * LARGE)
