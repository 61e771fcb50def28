"""Convolution and pooling."""

from collections.abc import Callable, Iterator
from typing import Any

import pullback as pb
from bench.cases.case import LARGE, Case, Run, call, normal
from pullback import nn
from pullback.nn.conv import conv2d_filter_bp_op, conv2d_input_bp_op
from pullback.nn.pool import max_pool2d_bp_op
from pullback.nn.window import as_window


def convolutions(batch: int, side: int, inputs: int, outputs: int) -> Iterator[Case]:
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
        yield Case(label, normal(*shapes), call(ours), peer(wanted), flops=flops)


def pooling() -> Iterator[Case]:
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

    forward = call(lambda x: nn.max_pool2d(x, 2))
    yield Case("max_pool2d 16M", normal(shape), forward, call(peer), bytes=7 * LARGE)
    yield Case("max_pool2d_bp 16M", normal(shape), backward, peer_backward, bytes=7 * LARGE)
